"""What each protocol's two legs carry, as stub servers see them."""

import hashlib
import hmac
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from tests.support.routers import CHAT, COMPLETIONS, ids, running
from tests.support.stubs import SSE, Stub, usage
from tests.support.waiting import until

PARAMS = {"do_remote_prefill": True, "do_remote_decode": False, "remote_block_ids": [[1, 2]], "new_key": {"a": 1}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
ASKED = {
    "model": "tuned",
    "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}, IMAGE]}],
    "cache_salt": "red",
    "unknown": {"kept": [1, 2.5]},
    "max_tokens": 9,
}
ENGINES = {"nixl": "vllm", "mooncake": "vllm", "sglang": "sglang", "trtllm": "trtllm"}


def prefilled(protocol):
    reply = {"choices": [{"finish_reason": "length"}], "usage": usage(40, 16)}
    if protocol == "trtllm":
        handed = {"ctx_request_id": 7, "encoded_opaque_state": "c3RhdGU=", "ctx_info_endpoint": "tcp://p:1"}
        reply["choices"][0]["disaggregated_params"], reply["prompt_token_ids"] = handed, [5, 6, 7]
    return reply | ({"kv_transfer_params": PARAMS} if protocol == "nixl" else {})


@asynccontextmanager
async def split(protocol, decoded=None, transfer=None, **top):
    directory = {"/query": {"0": {"engine_id": "zero"}, "1": {"engine_id": "one"}}}
    async with Stub(prefilled(protocol), directory) as prefill, Stub(decoded) as decode:
        shared = {"engine": ENGINES[protocol], "ranks": 1 if protocol == "trtllm" else 2}
        endpoints = (
            {"url": prefill.url, "role": "prefill", "bootstrap_port": prefill.port, **shared},
            {"url": decode.url, "role": "decode", **shared},
        )
        pool = {"transfer": {"protocol": protocol, "conditional": False, **(transfer or {})}, "adapters": ["tuned"]}
        async with running(*endpoints, pool=pool, **top) as router:
            yield router, prefill, decode


@pytest.mark.parametrize("protocol", ENGINES)
async def test_both_legs_carry_all_that_the_client_sent(protocol):
    async def after_the_prefill(request):
        await until(lambda: prefill.seen)
        return web.json_response({"choices": [{"text": "ok"}]})

    async with split(protocol, after_the_prefill) as (router, prefill, decode):
        reply = await router.post(ASKED, headers={"x-request-id": "mine"})
        assert reply.json["choices"] == [{"text": "ok"}]
        [first], [second] = prefill.seen, decode.seen
        assert (ASKED | {"max_tokens": first.json["max_tokens"]}).items() <= first.json.items()
        assert ASKED.items() <= second.json.items()
        assert first.headers.getall("x-request-id") == second.headers.getall("x-request-id")
        assert first.headers["x-request-id"].startswith("mine-")
        assert (reply.headers["x-adp-prefill-rank"], reply.rank) == (f"a/{first.pin or 0}", f"b/{second.pin or 0}")
        await until(router.is_idle)
        assert await router.metric("adp_pairs_total", outcome="paired") == 1


async def test_nixl_hands_the_prefills_parameters_over_unchanged():
    async with split("nixl") as (router, prefill, decode):
        await router.post(ASKED | {"stream": True, "stream_options": {"include_usage": True}})
        [first], [second] = prefill.seen, decode.seen
        assert (first.json["max_tokens"], first.json["stream"], "stream_options" in first.json) == (1, False, False)
        assert first.json["kv_transfer_params"]["do_remote_decode"] is True
        assert (second.json["kv_transfer_params"], second.json["stream"]) == (PARAMS, True)


async def test_mooncake_names_the_engine_of_the_rank_that_prefilled():
    async with split("mooncake", trust_client_pins=True) as (router, prefill, decode):
        await router.complete(ids(40), headers={"x-data-parallel-rank": "a/1"})
        first, second = (stub.seen[0].json["kv_transfer_params"] for stub in (prefill, decode))
        assert (prefill.seen[0].pin, prefill.seen[0].json["min_tokens"]) == ("1", 1)
        assert second == {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "transfer_id": first["transfer_id"],
            "remote_bootstrap_addr": prefill.url,
            "remote_engine_id": "one",
        }


async def test_trtllm_goes_on_from_the_prefills_ids_and_signs_them():
    async with split("trtllm", transfer={"auth_key": "key"}) as (router, prefill, decode):
        await router.complete("Hello", max_tokens=9)
        [first], [second] = prefill.seen, decode.seen
        handed = second.json["disaggregated_params"]
        assert (first.json["max_tokens"], first.json["disaggregated_params"]["request_type"]) == (9, "context_only")
        assert (second.json["prompt"], handed["request_type"]) == ([5, 6, 7], "generation_only")
        assert handed["disagg_request_id"] == first.json["disaggregated_params"]["disagg_request_id"]
        assert handed["ctx_usage"] == usage(40, 16)
        signed = b'{"ctx_info_endpoint":"tcp://p:1","encoded_opaque_state":"c3RhdGU="}'
        assert (
            second.headers["x-trtllm-disagg-auth"] == "sha256=" + hmac.new(b"key", signed, hashlib.sha256).hexdigest()
        )


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
async def test_a_decode_rank_that_counts_all_as_cached_is_corrected(route):
    async def streamed(request):
        events = [{"choices": [{"text": '"usage":{"cached_tokens":1}'}]}, {"choices": [], "usage": usage(40, 39)}]
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        return web.Response(text=text + "data: [DONE]\n\n", headers=SSE)

    async with split("mooncake", streamed) as (router, _, _):
        reply = await router.post(ASKED | {"stream": True, "stream_options": {"include_usage": True}}, route)
        text, counts = (json.loads(event[6:]) for event in reply.body.split(b"\n\n")[:2])
        assert (text["choices"][0]["text"], counts["usage"]) == ('"usage":{"cached_tokens":1}', usage(40, 16))
        await until(lambda: router.lines)
        assert router.lines[0]["cached_tokens"] == 16
