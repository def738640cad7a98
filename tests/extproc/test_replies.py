"""What the picker learns from a reply, and how leases end where it sees none."""

import json

import grpc
import pytest

from adp_policies.kernels import OUTPUT_TOKENS
from tests.support.gateway import BUFFERED, DUPLEX, JSON, NONE, STREAMED, address_of, completion, header_map, picking
from tests.support.routers import ids
from tests.support.split_pools import await_active, last_line
from tests.support.stubs import SSE, usage
from tests.support.topologies import DONE, ERROR_EVENT, TOKEN_EVENT, await_states, states
from tests.support.waiting import Clock, until

USAGE_EVENT = b"data: %b\n\n" % json.dumps({"choices": [], "usage": usage(100, 64) | {"completion_tokens": 2}}).encode()


async def queued_tokens(router):
    return (await router.ranks())["a/0"]["queued_prefill_tokens"]


@pytest.mark.parametrize("mode", [DUPLEX, STREAMED])
async def test_each_event_is_passed_on_at_once_and_the_first_token_ends_the_prefill(engine, mode):
    async with picking(engine.url) as (router, gateway):
        stream = gateway.stream(DUPLEX, mode)
        await stream.ask(completion(ids(100), stream=True))
        headers = await stream.head(200, SSE | {"x-adp-held-ms": "3", "x-engine": "kept"})
        assert await queued_tokens(router) == 100
        assert await stream.piece(TOKEN_EVENT) == TOKEN_EVENT
        assert await queued_tokens(router) == 0
        assert await stream.piece(USAGE_EVENT + DONE, is_last=True) == USAGE_EVENT + DONE
        line = await last_line(router)
    assert (headers.get("x-adp-held-ms"), headers["x-engine"]) == (None, "kept")
    assert line["billed"] == {"prompt": 100, "cached": 64, "output": 2}
    assert line["ttft_ms"] is not None


@pytest.mark.parametrize("mode", [DUPLEX, STREAMED, BUFFERED])
async def test_usage_that_the_router_asked_for_is_kept_from_the_client(engine, mode):
    events = [TOKEN_EVENT, TOKEN_EVENT + USAGE_EVENT + DONE]
    async with picking(engine.url, pool={"request_usage": True}) as (router, gateway):
        stream = gateway.stream(DUPLEX, mode)
        assert (await stream.ask(completion(stream=True))).json["stream_options"] == {"include_usage": True}
        reply = await stream.reply([b"".join(events)] if mode == BUFFERED else events)
        line = await last_line(router)
    assert reply.body == 2 * TOKEN_EVENT + DONE
    assert (line["cached_tokens"], line["ttft_ms"] is None) == (64, mode == BUFFERED)


async def test_no_usage_is_asked_for_that_could_not_be_taken_out(engine):
    async with picking(engine.url, pool={"request_usage": True}) as (_, gateway):
        assert "stream_options" not in (await gateway.stream(DUPLEX, NONE).ask(completion(stream=True))).json


async def test_a_reply_may_end_with_trailers(engine):
    async with picking(engine.url) as (router, gateway):
        stream = gateway.stream()
        await stream.ask(completion())
        await stream.head()
        await stream.piece(json.dumps({"usage": usage(1, 1)}).encode())
        await stream.send(response_trailers={"trailers": header_map({"x-sum": 1})})
        assert (await stream.read()).HasField("response_trailers")
        line = await last_line(router)
    assert (line["ended_by"], line["cached_tokens"]) == ("complete", 1)


@pytest.mark.parametrize(
    ("events", "ended_by"), [([], "client"), ([TOKEN_EVENT], "client"), ([TOKEN_EVENT, DONE], "complete")]
)
async def test_a_stream_that_closes_ends_its_lease(engine, events, ended_by):
    async with picking(engine.url) as (router, gateway):
        stream = gateway.stream()
        await stream.ask(completion(stream=True))
        await stream.head(200, SSE)
        for event in events:
            await stream.piece(event)
        stream.close()
        assert (await last_line(router))["ended_by"] == ended_by
        assert await router.is_idle()


async def test_an_error_event_is_logged(engine):
    async with picking(engine.url) as (router, gateway):
        stream = gateway.stream()
        await stream.ask(completion(stream=True))
        assert (await stream.reply([TOKEN_EVENT, ERROR_EVENT, DONE])).body == TOKEN_EVENT + ERROR_EVENT + DONE
        assert (await last_line(router))["error"] == "stream_error"


@pytest.mark.parametrize("mode", [DUPLEX, NONE])
async def test_a_rank_that_answers_503_with_a_green_health_check_is_ejected(engine, other, mode):
    async with picking(engine.url, other.url, health={"max_ejected": 1}) as (router, gateway):
        for count in range(1, 6):
            stream = gateway.stream(DUPLEX, mode)
            await stream.ask(completion(), subset=[address_of(engine)])
            await stream.head(503)
            if mode == DUPLEX:
                await stream.piece(b"{}", is_last=True)
            assert (await last_line(router, count))["status"] == 503
        await await_states(router, "ejected", "up")
        assert (await gateway.ask(completion())).destination == address_of(other)


async def test_an_engine_that_never_answers_gives_504(engine):
    async with picking(engine.url, timeouts={"first_byte": "50ms"}) as (router, gateway):
        stream = gateway.stream()
        await stream.ask(completion())
        assert (await stream.picked(None)).error_code == "upstream_timeout"
        assert (await last_line(router))["status"] == 504
        assert await router.is_idle()


async def test_a_reply_that_falls_silent_is_cut_but_its_client_may_be_the_cause(engine, other):
    settings = {"timeouts": {"silence": "50ms"}, "health": {"eject_after": 1, "max_ejected": 1}}
    async with picking(engine.url, other.url, **settings) as (router, gateway):
        stream = gateway.stream()
        await stream.ask(completion(stream=True))
        await stream.head(200, SSE)
        await stream.piece(TOKEN_EVENT)
        with pytest.raises(grpc.RpcError, match="upstream_timeout"):
            await stream.read()
        line = await last_line(router)
        assert await router.is_idle()
        assert await states(router) == ["up", "up"]
    assert (line["status"], line["ended_by"]) == (200, "timeout")


async def test_without_bodies_a_reply_that_does_not_stream_ends_with_its_headers(engine):
    async with picking(engine.url) as (router, gateway):
        stream = gateway.stream(DUPLEX, NONE)
        await stream.ask(completion(ids(100)))
        assert (await stream.head(200, JSON))["x-adp-rank"] == "a/0"
        assert await stream.read() is None
        line = await last_line(router)
        assert await router.is_idle()
    assert (line["status"], line["ended_by"]) == (200, "complete")
    assert (line["billed"]["prompt"], line["estimated"]) == (100, ["prompt", "cached", "output"])


@pytest.mark.parametrize("has_head", [True, False])
async def test_without_bodies_a_lease_ends_with_the_stream_and_the_rank_has_the_prompt(engine, has_head):
    async with picking({"url": engine.url, "ranks": 4}, clock=(clock := Clock())) as (router, gateway):
        stream = gateway.stream(DUPLEX, NONE)
        pick = await stream.ask(completion(ids(300), stream=True, max_tokens=1000))
        if has_head:
            await stream.head(200, SSE)
        clock.now_s += 1
        assert sum(await router.active()) == 1
        stream.close()
        line = await last_line(router)
        assert await router.is_idle()
        again = gateway.stream()
        assert (await again.ask(completion(ids(300)))).pin == pick.pin
        assert (await again.head())["x-adp-matched-tokens"] == "288"
    assert (line["status"], line["ended_by"]) == (200 * has_head, "gateway")


@pytest.mark.parametrize("has_head", [True, False])
async def test_a_gateway_that_lets_go_at_once_leaves_the_lease_for_as_long_as_the_reply_should_take(engine, has_head):
    async with picking(engine.url, clock=(clock := Clock()), extproc={"max_lease": "3s"}) as (router, gateway):
        for most in (10, 100, 100_000):
            stream = gateway.stream(DUPLEX, NONE)
            await stream.ask(completion(stream=True, max_tokens=most))
            if has_head:
                await stream.head(200, SSE)
            stream.close()
        await last_line(router, 3)
        for left in (3, 2, 1, 0):  # a token is first taken to last 20 ms
            await await_active(router, left)
            clock.now_s += {3: 1, 2: 1.5}.get(left, 0.5)
        assert await router.is_idle()
    assert {line["ended_by"] for line in router.lines} == {"deadline"}


async def test_a_stream_that_tells_nothing_more_is_let_go_without_harm_to_the_reply(engine):
    async with picking(engine.url, extproc={"max_lease": "50ms"}) as (router, gateway):
        stream = gateway.stream(BUFFERED, NONE)
        await stream.ask(completion(stream=True))
        assert await stream.read() is None
        assert (await last_line(router))["ended_by"] == "deadline"
        assert await router.is_idle()


async def test_replies_that_are_not_seen_do_not_make_their_rank_look_silent(engine, other):
    async with picking(engine.url, other.url, clock=(clock := Clock())) as (router, gateway):
        for _ in range(6):
            await gateway.stream(DUPLEX, NONE).ask(completion(stream=True), subset=[address_of(engine)])
        for _ in range(3):
            clock.now_s += 20
            stream = gateway.stream()
            await stream.ask(completion(), subset=[address_of(other)])
            await stream.reply({"usage": usage()})
            router.router.scheduler.pools[0].review_health()
        await until(lambda: len(router.lines) == 3)
        assert [rank["state"] for rank in (await router.ranks()).values()] == ["up", "up"]


async def test_the_length_of_replies_that_are_not_seen_is_guessed_from_their_time(engine):
    async with picking(engine.url, clock=(clock := Clock())) as (router, gateway):
        for count in range(1, 41):
            stream = gateway.stream(DUPLEX, NONE)
            await stream.ask(completion(stream=True, max_tokens=1000))
            clock.now_s += 0.4  # 20 tokens, at the speed that is first assumed
            stream.close()
            await last_line(router, count)
        assert 15 < router.router.scheduler.pools[0].dispatcher.latency.constants[OUTPUT_TOKENS] < 64


@pytest.mark.parametrize(("usual_s", "odd_s", "ended_by"), [(0, 1, "deadline"), (1, 0, "gateway")])
async def test_a_gateways_habit_counts_for_more_than_the_time_of_one_closing(engine, usual_s, odd_s, ended_by):
    async with picking(engine.url, clock=(clock := Clock())) as (router, gateway):
        for count, after_s in enumerate([usual_s] * 4 + [odd_s], 1):
            stream = gateway.stream(DUPLEX, NONE)
            await stream.ask(completion(stream=True))
            await stream.head(200, SSE)
            clock.now_s += after_s
            stream.close()
            assert (await last_line(router, count))["ended_by"] == ended_by
