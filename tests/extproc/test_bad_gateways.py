"""A gateway may misbehave. That ends its own stream, and no other."""

import asyncio
import gzip
from contextlib import suppress

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.gateway import BUFFERED, DUPLEX, NONE, STREAMED, completion, header_map, picking
from tests.support.split_pools import last_line
from tests.support.stubs import SSE
from tests.support.topologies import TOKEN_EVENT
from tests.support.waiting import until

HEAD = {"request_headers": {"headers": header_map({":method": "POST", ":path": "/v1/completions"})}}
BODY = {"request_body": {"body": b"{}", "end_of_stream": True}}
STATUS = {"response_headers": {"headers": header_map({":status": 200})}}
PIECE = {"response_body": {"body": b"x"}}


async def play(stream, script):
    for message in script:
        await (stream.send_bytes(message) if isinstance(message, bytes) else stream.send(**message))


async def read_to_end(stream):
    while await stream.read() is not None:
        pass


@pytest.mark.parametrize(
    ("script", "told"),
    [
        ([b"\xff\xff\xff"], "not a ProcessingRequest"),
        ([HEAD, b"\xff"], "not a ProcessingRequest"),
        ([HEAD, BODY, STATUS, b"\xff"], "not a ProcessingRequest"),
        ([{}], "neither headers"),
        ([BODY], "out of turn"),
        ([PIECE], "out of turn"),
        ([HEAD, HEAD], "out of turn"),
        ([STATUS, HEAD], "out of turn"),
        ([HEAD, BODY, BODY], "out of turn"),
        ([HEAD, BODY, STATUS, STATUS], "out of turn"),
        ([HEAD, BODY, PIECE], "response_header_mode"),
        ([HEAD, BODY, {"response_headers": {"headers": header_map({":status": "2x0"})}}], ":status"),
        ([HEAD | {"observability_mode": True}], "observability_mode"),
    ],
)
async def test_a_malformed_message_ends_only_its_own_stream(engine, caplog, script, told):
    async with picking(engine.url) as (router, gateway):
        good = gateway.stream()
        await good.ask(completion())
        for _ in range(2):
            await play(bad := gateway.stream(), script)
            with pytest.raises(grpc.RpcError, match=told) as raised:
                await read_to_end(bad)
        assert await router.active() == [1]
        assert (await good.reply({"ok": 1})).json == {"ok": 1}
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert sum(told in message for message in caplog.messages) == 1


@pytest.mark.parametrize("before", [[], [HEAD], [HEAD, {"request_body": {"body": b"{"}}]])
async def test_a_reply_of_the_gateways_own_passes_unchanged(engine, before):
    async with picking(engine.url) as (router, gateway):
        await play(stream := gateway.stream(), before)
        reply = await stream.reply({"denied": True}, 403)
    assert (reply.json, reply.headers) == ({"denied": True}, {":status": 403, "content-type": "application/json"})
    assert [(line["status"], line["ended_by"]) for line in router.lines] == [(403, "gateway")] * bool(before)


async def test_a_stream_never_ends_well_without_a_pick(engine, monkeypatch):
    async def lose_scheduler(*_):
        raise ConnectionError

    async with picking(engine.url) as (router, gateway):
        monkeypatch.setattr(router.router.scheduler, "place", lose_scheduler)
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            await gateway.ask(completion())


def scripts():
    modes = st.fixed_dictionaries({"request_body_mode": st.integers(0, 6), "response_body_mode": st.integers(0, 6)})
    ends = [{"request_trailers": {}}, {"response_trailers": {}}, {"response_body": {"end_of_stream": True}}]
    served = STATUS | {"metadata": {"envoy.lb": {"x-gateway-destination-endpoint-served": "10.0.0.1:1"}}}
    later = st.sampled_from([BODY, BODY, {"request_body": {"body": b"["}}, STATUS, served, PIECE, *ends])
    found = []

    @settings(max_examples=150)
    @given(st.none() | modes, st.booleans(), st.lists(later, max_size=4))
    def collect(config, is_in_order, rest):
        found.append([HEAD | {"protocol_config": config}, *[BODY] * is_in_order, *rest, b"\xff"])

    collect()
    return found


async def test_no_order_of_messages_fails_the_router_or_leaves_a_lease(engine, caplog):
    async with picking(engine.url, extproc={"max_lease": "1s"}) as (router, gateway):
        for script in scripts():
            await play(stream := gateway.stream(), script)
            with suppress(grpc.RpcError):
                await read_to_end(stream)
            assert stream.call.code() in (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT), script
        await until(router.is_idle)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize(
    "headers",
    [
        {"x-a": "one\r\nx-data-parallel-rank: 1"},
        {"x a": "1"},
        {"x-a": "x" * 40_000},
        {f"x-{at}": 1 for at in range(200)},
    ],
)
async def test_a_head_that_the_proxy_would_refuse_is_refused(engine, headers):
    async with picking(engine.url) as (_, gateway):
        assert (await gateway.ask(completion(), headers)).error_code == "invalid_request"


@pytest.mark.parametrize("modes", [(NONE, NONE), (STREAMED, NONE), ("BUFFERED_PARTIAL", NONE), (DUPLEX, "GRPC")])
async def test_a_mode_that_cannot_work_is_named(engine, caplog, modes):
    async with picking(engine.url) as (_, gateway):
        reply = await gateway.stream(*modes).ask(completion())
    assert (reply.status, reply.error_code) == (500, "gateway_misconfigured")
    assert "_body_mode to FULL_DUPLEX_STREAMED" in caplog.text


@pytest.mark.parametrize("mode", [DUPLEX, BUFFERED])
@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b" " * 2000, {}, 413),
        (b"{}", {"content-length": 2000}, 413),
        (b"{}", {"content-length": "9" * 5000}, 413),
        (gzip.compress(b" " * 100_000), {"content-encoding": "gzip"}, 413),
        (gzip.compress(b"{}")[:-3], {"content-encoding": "gzip"}, 400),
        (b"{}", {"content-encoding": "gzip"}, 400),
        (b"{}", {"content-encoding": "br"}, 415),
    ],
    ids=range(7),
)
async def test_a_body_has_the_proxys_limits(engine, mode, body, headers, status):
    async with picking(engine.url, limits={"body": "1kB"}) as (_, gateway):
        assert (await gateway.stream(mode).ask(body, headers)).status == status


async def test_a_message_far_over_the_limit_is_not_read(engine):
    async with picking(engine.url, limits={"body": "1kB"}) as (_, gateway):
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            await gateway.ask(b" " * 2**21)
        assert (await gateway.ask(completion())).destination


async def test_the_picker_and_the_proxy_share_the_buffers(engine):
    async with picking(engine.url, limits={"body": "1kB", "buffered_bodies": "1kB"}) as (router, gateway):
        slow = gateway.stream()
        await play(slow, [HEAD, {"request_body": {"body": b" " * 900}}])
        await until(lambda: router.router.http_worker.reception.buffers.used_bytes)
        assert (await gateway.ask(completion("x" * 200))).error_code == "buffers_full"
        assert (await router.complete("x" * 200)).error_code == "buffers_full"
        await slow.send(**BODY)
        await until(lambda: not router.router.http_worker.reception.buffers.used_bytes)


async def test_a_request_that_stops_coming_is_ended(engine):
    async with picking(engine.url, timeouts={"client": "200ms"}) as (_, gateway):
        mute, halting = gateway.stream(), gateway.stream()
        await halting.open()
        assert (await halting.picked(None)).status == 408
        with pytest.raises(grpc.RpcError, match="has not come"):
            await mute.read()


async def test_a_gateway_that_takes_no_answers_loses_its_lease(engine):
    async with picking(engine.url, timeouts={"client": "1s"}) as (router, gateway):
        stream = gateway.stream()
        await stream.ask(completion(stream=True))
        await stream.head(200, SSE)
        await play(stream, [{"response_body": {"body": TOKEN_EVENT * 20_000}}] * 64)
        assert (await last_line(router))["ended_by"] == "client_timeout"
        assert await router.is_idle()


async def test_streams_have_a_limit(engine):
    async with picking(engine.url, extproc={"max_streams": 2}) as (router, gateway):
        await asyncio.gather(gateway.ask(completion()), gateway.ask(completion()))
        assert (await gateway.ask(completion())).error_code == "router_overloaded"
        assert await gateway.health("readiness") == "SERVING"
        gateway.streams[0].close()
        await last_line(router, 2)
        assert (await gateway.ask(completion())).destination
