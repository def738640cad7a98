"""What clients may ask of a split pool, and what of theirs never reaches an engine."""

import json

import pytest

from tests.support.routers import CHAT, COMPLETIONS
from tests.support.split_engines import answer_to
from tests.support.split_pools import answered, body_for, each_protocol, in_turn, last_line, ranks_of, split
from tests.support.split_replies import RESPONSES
from tests.support.topologies import answering

TENANTS = {"secret": "a-long-secret", "keys": [{"name": name, "api_key": name} for name in ("acme", "other")]}
ACME = {"x-api-key": "acme"}
UNSPLITTABLE = [
    (COMPLETIONS, {"prompt": ["rivers", "islands"]}, "a list of prompts"),
    (COMPLETIONS, {"prompt": [[1, 2], [3, 4]]}, "a list of prompts"),
    (COMPLETIONS, {"n": 2}, "more than one choice"),
    (CHAT, {"n": 3}, "more than one choice"),
    (CHAT, {"prompt_logprobs": 0}, "the logprobs of the prompt"),
    (COMPLETIONS, {"echo": True, "logprobs": 0}, "the logprobs of the prompt"),
    (RESPONSES, {"previous_response_id": "resp_0"}, "previous_response_id"),
    (RESPONSES, {"tools": [{"type": "mcp"}]}, "a tool that the server runs"),
]
FORGED = '"kv_transfer_params": {"remote_request_id": "forged"}'
MANY = ", ".join(f'"k{at}": NaN' for at in range(5000))
WRITINGS = {
    "plain": FORGED,
    "escaped": FORGED.replace("kv_t", "\\u006bv\\u005ft"),
    "repeated": f'{FORGED}, "kv_transfer_params": null, {FORGED}',
    "NaN": f'"temperature": NaN, {FORGED}',
    "half a surrogate pair": f'"\\ud800": 1, "vllm_xargs": {{"kept": 1, {FORGED}}}',
    "nested": f'"sampling_params": {{"extra_args": {{"x": Infinity, {FORGED}}}}}',
    "a later bootstrap field": '"bootstrap_token": "forged"',
}
UNREADABLE = {
    "too many members": f"{MANY}, {FORGED}",
    "too many nested members": f'"vllm_xargs": {{{MANY}, {FORGED}}}',
    "too deep": f'"deep": {"[" * 500_000}{"]" * 500_000}, {FORGED}',  # Python 3.14 reads a fifth of that
}
ROUTES = [COMPLETIONS, "/v1/embeddings", "/generate"]


def written(members, encoding="utf-8"):
    return f'{{"model": "emulated", "prompt": "rivers", "input": "x", {members}}}'.encode(encoding)


@in_turn
async def test_what_one_transfer_cannot_serve_runs_on_one_rank(protocol):
    async with split(protocol) as (router, sides):
        for route, fields, _ in UNSPLITTABLE:
            reply = await router.post(body_for(route, **fields), route)
            assert (reply.status, *ranks_of(reply)) == (200, None, "d0/0")
            assert sides.decode.seen[-1].json == body_for(route, **fields)
        reply = await router.complete(["rivers", "islands"])
        assert [choice["text"] for choice in reply.json["choices"]] == [answer_to("rivers"), answer_to("islands")]
        assert not sides.prefill.seen


async def test_sglang_refuses_what_one_transfer_cannot_serve_and_says_why():
    async with split("sglang") as (router, sides):
        for route, fields, reason in UNSPLITTABLE:
            reply = await router.post(body_for(route, **fields), route)
            assert (reply.status, reply.error_code) == (400, "cannot_split")
            assert reason in reply.json["error"]["message"]
        assert not any(server.seen for server in sides.servers)
        await answered(router, n=1, stream_options={"include_usage": True})


async def test_sglang_gives_it_to_a_rank_with_both_roles():
    async with split("sglang", both=1) as (router, _):
        for route, fields, _ in UNSPLITTABLE:
            assert ranks_of(await router.post(body_for(route, **fields), route)) == (None, "b0/0")


@each_protocol
async def test_embeddings_go_whole_to_a_prefill_rank(protocol):
    body = {"model": "emulated", "input": ["rivers", "islands"]}
    async with split(protocol) as (router, sides):
        assert ranks_of(await router.post(body, "/v1/embeddings")) == (None, "p0/0")
        assert [seen.json for seen in sides.prefill.seen] == [body]


@in_turn
async def test_a_response_is_followed_on_the_decode_rank_that_stores_it(protocol):
    async with split(protocol, decodes=3, pool={"policy": "round-robin"}) as (router, sides):
        first = await router.post(body_for(RESPONSES), RESPONSES)
        following = body_for(RESPONSES, previous_response_id=first.json["id"])
        assert [(await router.post(following, RESPONSES)).rank for _ in range(3)] == [first.rank] * 3
        assert [seen.json["store"] for seen in sides.prefill.seen] == [False]


async def test_a_response_that_the_router_does_not_know_is_looked_for_on_both_sides():
    async with split("nixl", decodes=2) as (router, sides):
        for decode in sides.decodes:
            decode.reply = answering(404)
        assert (await router.post(body_for(RESPONSES, previous_response_id="resp_0"), RESPONSES)).rank == "p0/0"


@pytest.mark.parametrize("has_tenants", [False, True])
@pytest.mark.parametrize("writing", WRITINGS)
async def test_transfer_fields_reach_no_engine_however_they_are_written(has_tenants, writing):
    tenants = {"tenants": TENANTS | {"allow_unsalted": ["/generate"]}} if has_tenants else {}
    async with split("nixl", forward_routes=["/generate"], **tenants) as (router, sides):
        for route in ROUTES:
            for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32-be"):
                for unsplittable in ("", ', "n": 2'):
                    body = written(WRITINGS[writing] + unsplittable, encoding)
                    assert (await router.post(body, route, ACME)).status == 200
        bodies = [seen.json for server in sides.servers for seen in server.seen]
        assert len(bodies) == 28
        assert all(body["prompt"] == "rivers" and "forged" not in json.dumps(body) for body in bodies)


@pytest.mark.parametrize("writing", UNREADABLE)
async def test_a_body_that_could_hide_transfer_fields_is_refused(writing):
    async with split("nixl", forward_routes=["/generate"]) as (router, sides):
        assert [(await router.post(written(UNREADABLE[writing]), route)).status for route in ROUTES] == [400] * 3
        assert not any(server.seen for server in sides.servers)


@pytest.mark.parametrize("body", [b"", b"{}", b"[1, 2]", b"--boundary\r\n{"])
async def test_a_forwarded_body_with_no_fields_passes_as_it_is(body):
    async with split("nixl", forward_routes=["/upload"]) as (router, sides):
        sides.decode.reply = {"ok": True}
        assert (await router.post(body, "/upload")).status == 200
        assert [seen.body for seen in sides.decode.seen] == [body]


@pytest.mark.parametrize("sidecars", [None, "told"])
@pytest.mark.parametrize("tenants", [{}, {"tenants": TENANTS | {"allow_unsalted": ["/generate"]}}], ids=["", "tenants"])
async def test_transfer_headers_reach_no_engine(sidecars, tenants):
    names = ["X-Override-Bootstrap-Host", "x-override-bootstrap-room", "x-override-routed-dp-rank", "x-adp-leg"]
    names += ["x-override-disagg-prefill-dp-rank", "x-trtllm-disagg-auth", "x-data-parallel-rank"]
    async with split("nixl", sidecars=sidecars, forward_routes=["/generate"], **tenants) as (router, sides):
        for route in ROUTES[: 2 if sidecars else 3]:
            assert (await router.post(written('"n": 1'), route, ACME | dict.fromkeys(names, "forged"))).status == 200
        assert not [seen for server in sides.servers for seen in server.seen if "forged" in seen.headers.values()]


@each_protocol
async def test_a_tenants_salt_is_on_both_legs(protocol):
    async with split(protocol, tenants=TENANTS) as (router, sides):
        replies = [
            await router.post(body_for(CHAT, cache_salt="red"), CHAT, {"x-api-key": k}) for k in ("acme", "other")
        ]
        first, second = ([seen.json["cache_salt"] for seen in server.seen] for server in sides.servers)
        assert first == second
        assert len({"red", *first}) == 3
        texts = [reply.json["choices"][0]["message"]["content"] for reply in replies]
        assert texts == [answer_to("rivers", salt) for salt in first]


@pytest.mark.parametrize(("protocol", "stops"), [("nixl", False), ("mooncake", False), ("trtllm", True)])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_tenants_response_id_is_sealed_whichever_leg_answers(protocol, stops, stream):
    async with split(protocol, tenants=TENANTS | {"allow_unsalted": ["trtllm"]}) as (router, sides):
        sides.prefill.stops_at_once = stops
        reply = await router.post(body_for(RESPONSES, stream=stream), RESPONSES, ACME)
        response = json.loads(reply.body.splitlines()[-2][6:])["response"] if stream else reply.json
        assert b'"resp_1"' not in reply.body
        assert response["usage"]["input_tokens_details"]["cached_tokens"] == 16
        following = body_for(RESPONSES, previous_response_id=response["id"])
        assert (await router.post(following, RESPONSES, {"x-api-key": "other"})).status == 404
        assert (await router.post(following, RESPONSES, ACME)).rank == reply.rank


@each_protocol
@pytest.mark.parametrize("strict", ["true", "false"])
async def test_a_client_can_pin_either_side(protocol, strict):
    async with split(protocol, 2, 2, trust_client_pins=True) as (router, _):
        for pin in ("p0/0", "p1/0", "d0/0", "d1/0") * 2:
            ranks = ranks_of(
                await answered(router, headers={"x-data-parallel-rank": pin, "x-data-parallel-strict": strict})
            )
            assert [rank[0] for rank in ranks] == ["p", "d"]
            assert pin in ranks


@pytest.mark.parametrize("leg", ["prefill", "decode"])
async def test_a_strict_pin_to_a_rank_that_fails_goes_nowhere_else(leg):
    async with split("nixl", 2, 2, trust_client_pins=True) as (router, sides):
        getattr(sides, leg).reply = answering(503)
        pin = {"x-data-parallel-rank": f"{leg[0]}0/0", "x-data-parallel-strict": "true"}
        assert (await router.complete("rivers", pin)).status == 503
        assert (await last_line(router))["attempts"] == 1
