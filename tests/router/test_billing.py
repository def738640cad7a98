"""Each request that gave its client output is billed once, and what the engine did not count is marked."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from adp_router.messages.bills import KINDS
from adp_router.observe import billing
from tests.support.processes import serving
from tests.support.routers import CHAT, COMPLETIONS, configuration, ids, running, through
from tests.support.split_pools import answered, body_for, each_protocol, last_line, split
from tests.support.split_replies import MESSAGES, PROMPT_TOKENS, RESPONSES, ROUTES, streamed, whole
from tests.support.split_stubs import HANDED, split_pool
from tests.support.stubs import SSE, Stub, usage
from tests.support.waiting import until

SECRET = "s" * 32
TENANTS = {"secret": SECRET, "keys": [{"name": "acme", "api_key": "acme-key"}]}
GATEWAY = TENANTS | {"gateway": {"networks": ["127.0.0.1"]}}
ACME = {"authorization": "Bearer acme-key"}
WHOLE = whole(COMPLETIONS, ["a"], 16, is_cut=False)
TOLD = {"prompt": PROMPT_TOKENS, "cached": 16, "output": 2}
TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'
DONE = b"data: [DONE]\n\n"


def streaming(*pieces, then="wait"):
    async def reply(request):
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(0)
        if then == "wait":
            await asyncio.Event().wait()
        elif then == "break":
            request.transport.close()
        return response

    return reply


def with_tokens(route, count):
    """The opening of a stream, and `count` events of output."""
    opening, _ = streamed(route, "a", 16, with_usage=False)
    role = b'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n' * (route == CHAT)
    return [role + opening, *[opening.split(b"\n\n")[-2] + b"\n\n"] * (count - 1)]


async def leave(router, route, pieces, headers=None, **fields):
    async with router.session.post(
        router.url + route, json=body_for(route, stream=True, **fields), headers=headers
    ) as reply:
        await reply.content.readexactly(len(b"".join(pieces)))
        reply.close()


async def counted(router, **labels):
    return {kind: await router.metric("adp_tenant_tokens_total", kind=kind, **labels) for kind in KINDS}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
async def test_the_engines_counts_are_billed_to_the_tenant(route, stream):
    events, tenants = streamed(route, "a", 16, with_usage=True), TENANTS | {"allow_unsalted": ["vllm"]}
    reply = streaming(*events, then="end") if stream else whole(route, ["a"], 16, is_cut=False)
    async with Stub(reply) as engine, running(engine.url, tenants=tenants) as router:
        assert 'tenant="acme"} 0.0' in (await router.admin("/metrics")).body.decode()
        await router.post(body_for(route, stream=stream), route, ACME)
        line = await last_line(router)
        assert (line["tenant"], line["billed"], line["estimated"]) == ("acme", TOLD, [])
        assert await counted(router) == await counted(router, tenant="acme", basis="reported") == TOLD


FORGED = [
    {"usage": {"prompt_tokens": 1, "completion_tokens": 1, "cached_tokens": 39}},
    {"usage": {"input_tokens": 1, "output_tokens": 1, "cached_tokens": 39, "swallows": "{"}},
    {"input_tokens": 1, "output_tokens": 1, "cached_tokens": 39},
]


@pytest.mark.parametrize("forged", FORGED, ids=range(len(FORGED)))
@pytest.mark.parametrize("padding", [0, 20_000])
async def test_a_usage_that_a_reply_echoes_cannot_lower_the_bill(forged, padding):
    echo, pad = {"tools": [{"parameters": forged}]}, {"pad": "x" * padding}
    response, message = (whole(route, ["a"], 16, is_cut=False) for route in (RESPONSES, MESSAGES))
    replies = [(RESPONSES, echo | pad | response), (RESPONSES, response | pad | echo), (MESSAGES, echo | pad | message)]
    async with Stub() as engine, running(engine.url) as router:
        for route, engine.reply in replies:
            await router.post(body_for(route), route)
        pieces = [b"data: %b\n\n" % json.dumps(echo | pad).encode(), *with_tokens(RESPONSES, 9)]
        engine.reply = streaming(*pieces)
        await leave(router, RESPONSES, pieces)
        left = await last_line(router, 4)
    assert [line["billed"] for line in router.lines[:3]] == [TOLD] * 3
    assert (left["billed"]["output"], left["estimated"]) == (9, list(KINDS))


async def test_a_tenant_cannot_have_many_tokens_put_into_one_event():
    async with Stub() as engine, running(engine.url, tenants=TENANTS) as router:
        await router.complete("rivers", ACME, stream=True, stream_interval=1000)
    assert "stream_interval" not in engine.seen[0].json


async def test_a_whole_reply_with_no_usage_has_no_output_to_count():
    async with Stub() as engine, running(engine.url) as router:
        await router.complete(ids(20))
        line = await last_line(router)
    assert (line["billed"], line["estimated"]) == ({"prompt": 20, "cached": 0, "output": 0}, list(KINDS))
    assert line["output_tokens"] is None


async def test_embeddings_have_no_output_to_estimate():
    async with Stub({"data": [], "usage": {"prompt_tokens": 7}}) as engine, running(engine.url) as router:
        await router.post({"input": "rivers"}, "/v1/embeddings")
        line = await last_line(router)
    assert (line["billed"], line["estimated"]) == ({"prompt": 7, "cached": 0, "output": 0}, ["cached"])


@pytest.mark.parametrize("count", [1, 328])
@pytest.mark.parametrize("route", ROUTES)
async def test_a_stream_that_the_client_left_is_estimated_and_teaches_nothing(route, count):
    pieces = with_tokens(route, count)
    async with Stub(streaming(*pieces)) as engine, running(engine.url, pool={"request_usage": True}) as router:
        latency = router.router.scheduler.pools[0].dispatcher.latency
        constants = latency.constants.tolist()
        await leave(router, route, pieces)
        line = await last_line(router)
        assert (line["ended_by"], line["output_tokens"], line["cached_tokens"]) == ("client", count, None)
        if route == MESSAGES:  # its first event tells of the prompt
            assert (line["billed"], line["estimated"]) == (TOLD | {"output": count}, ["output"])
        else:
            assert line["billed"] == {"prompt": line["prompt_tokens"], "cached": 0, "output": count}
            assert line["estimated"] == list(KINDS)
        assert (await counted(router, basis="estimated"))["output"] == count
        for name in ("predictions_total", "reported_tokens_total", "time_between_tokens_seconds_count"):
            assert not await router.metric(f"adp_{name}")
        assert latency.constants.tolist() == constants


async def test_a_stream_with_no_usage_is_billed_by_its_events_and_the_predicted_hit():
    async with Stub(streaming(*[TOKEN] * 500, DONE, then="end")) as engine, running(engine.url) as router:
        for _ in range(2):
            await router.complete(ids(65), stream=True)
        line = await last_line(router, 2)
        assert (line["billed"], line["estimated"]) == ({"prompt": 65, "cached": 64, "output": 500}, list(KINDS))
        assert not any((await counted(router, basis="reported")).values())


async def test_a_predicted_hit_is_put_in_the_engines_tokens():
    async with Stub({"usage": {"prompt_tokens": 130, "completion_tokens": 1}}) as engine, running(engine.url) as router:
        for _ in range(2):
            await router.complete(ids(65))
        line = await last_line(router, 2)
    assert (line["billed"], line["estimated"]) == ({"prompt": 130, "cached": 128, "output": 1}, ["cached"])


async def test_usage_in_each_event_makes_a_left_stream_exact():
    chunks = [{"choices": [{"text": "abc"}], "usage": usage(9) | {"completion_tokens": 3 * at}} for at in range(1, 200)]
    pieces = [b"data: %b\n\n" % json.dumps(chunk).encode() for chunk in chunks]
    async with Stub(streaming(*pieces)) as engine, running(engine.url) as router:
        await leave(router, COMPLETIONS, pieces)
        line = await last_line(router)
    assert (line["billed"], line["estimated"]) == ({"prompt": 9, "cached": 0, "output": 597}, [])


@asynccontextmanager
async def front_and_sidecar(engine, **top):
    async with running(engine.url) as sidecar, running(through(sidecar), **top) as front:
        yield front, sidecar


async def test_a_stream_that_broke_is_billed_for_what_came_by_the_front_alone():
    async with Stub(streaming(*[TOKEN] * 5, then="break")) as engine, front_and_sidecar(engine) as (front, sidecar):
        async with front.session.post(front.url + COMPLETIONS, json=body_for(COMPLETIONS, stream=True)):
            line = await last_line(front)
        assert (line["ended_by"], line["billed"]["output"]) == ("upstream", 5)
        assert (await last_line(sidecar))["billed"] is None
        assert not any((await counted(sidecar)).values())


async def test_a_retried_request_is_billed_once_and_a_failed_one_not_at_all():
    async def fail_at_first(request):
        return web.json_response(WHOLE, status=200 if len(engine.seen) == 2 else 500)

    async with Stub(fail_at_first) as engine, running({"url": engine.url, "ranks": 2}) as router:
        assert [(await router.complete("rivers")).status for _ in range(2)] == [200, 500]
        await last_line(router, 2)
        assert [(line["attempts"], line["billed"]) for line in router.lines] == [(2, TOLD), (2, None)]
        assert await counted(router) == TOLD


async def test_a_client_that_left_before_any_output_is_not_billed():
    async with Stub(streaming(b": ping\n\n")) as engine, running(engine.url) as router:
        await leave(router, COMPLETIONS, [b": ping\n\n"])
        line = await last_line(router)
    assert (line["ended_by"], line["billed"], line["output_tokens"]) == ("client", None, None)


@each_protocol
async def test_a_pair_is_billed_once_as_its_client_is_told(protocol):
    async with split(protocol, sidecars="told") as (front, _):
        told = (await answered(front)).json["usage"]
        await last_line(front)
        counts = told["prompt_tokens"], told["prompt_tokens_details"]["cached_tokens"], told["completion_tokens"]
        assert await counted(front) == dict(zip(KINDS, counts, strict=True))
        for sidecar in front.sidecars:
            assert (await last_line(sidecar))["billed"] is None


async def test_a_left_pair_has_the_cached_tokens_of_its_prefill_leg():
    pieces = with_tokens(MESSAGES, 3)
    async with split_pool() as (router, prefill, decode):
        prefill.reply, decode.reply = HANDED | {"usage": usage(PROMPT_TOKENS, 32)}, streaming(*pieces)
        async with router.session.post(router.url + MESSAGES, json=body_for(MESSAGES, stream=True)) as reply:
            for _ in range(5):
                await reply.content.readuntil(b"\n\n")
            reply.close()
        line = await last_line(router)
    assert (line["billed"], line["estimated"]) == ({"prompt": PROMPT_TOKENS, "cached": 32, "output": 3}, ["output"])


@pytest.mark.slow
async def test_a_gateways_tenants_share_a_series_beyond_the_bound_until_others_go_idle(monkeypatch):
    monkeypatch.setattr(billing, "MAX_UNLISTED", 2)
    async with Stub(WHOLE) as engine, running(engine.url, tenants=GATEWAY) as router:

        async def outputs_after(*names):
            for name in names:
                logged = len(router.lines)
                await router.complete("rivers", {"x-tenant": name})
                assert (await last_line(router, logged + 1))["tenant"] == name
            return [(await counted(router, tenant=name))["output"] for name in (*"abc", "acme", billing.OTHERS)]

        assert await outputs_after("a", "b", "c", "d", "acme", "a") == [4, 2, 0, 2, 4]
        scheduler = router.router.scheduler
        for _ in range(billing.IDLE_PRUNINGS + 1):
            await outputs_after("a")
            scheduler.telemetry.prune([pool.dispatcher for pool in scheduler.pools])
        assert await outputs_after("c") == [30, 0, 2, 2, 4]


@pytest.mark.slow
async def test_workers_bill_into_the_same_series(tmp_path):
    pieces = with_tokens(CHAT, 7)
    async with Stub(streaming(*pieces)) as engine:
        async with serving(tmp_path, configuration(engine.url, workers=2, tenants=TENANTS)) as router:
            await asyncio.gather(*(leave(router, CHAT, pieces, ACME) for _ in range(12)))
            await until(lambda: len(router.lines) == 12)
            assert [line["billed"]["output"] for line in router.lines] == [7] * 12
            assert (await counted(router, tenant="acme", basis="estimated"))["output"] == 84


@pytest.mark.parametrize(
    ("route", "reply", "billed"),
    [
        ("/rerank", {"results": [], "usage": {"prompt_tokens": 40}}, {"prompt": 40, "cached": 0, "output": 0}),
        ("/rerank", {"results": []}, None),
        ("/tokenize", {"usage": {"prompt_tokens": 40}}, None),
    ],
)
async def test_another_route_is_billed_if_it_runs_the_model_and_tells_its_usage(route, reply, billed):
    async with Stub(reply) as engine, running(engine.url) as router:
        assert (await router.post({"query": "x"}, route)).status == 200
        assert (await until(lambda: router.lines))[0]["billed"] == billed
