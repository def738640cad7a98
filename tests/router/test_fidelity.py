"""Requests and replies pass through as they are."""

import asyncio
import gzip
import json
import random

import pytest
from aiohttp import web

from tests.support.routers import CHAT, COMPLETIONS, running
from tests.support.stubs import SSE, RawStub, Stub, usage
from tests.support.waiting import until
from tests.support.wire import CHUNKED_HEAD, chunk, connect, exchange, post_head

ODD_BODY = (
    '{ "messages" : [{"role":"user","content":"caf\\u00e9 \u2615"}],\n "cache_salt":"red", "temperature":1.50,'
    '"chat_template_kwargs":{"z":1,"a":2},"x_new":{"a":[1,null]},"seed":18446744073709551617,'
    '"tools":[{"type":"function","function":{"name":"f","parameters":{"properties":{"why":{},"answer":{}}}}}]}'
).encode()
STREAM = (
    'data: {"choices":[{"delta":{"content":"\U0001f600"}}]}\n\n'
    f"data: {json.dumps({'choices': [], 'usage': usage(512, 384)})}\n\ndata: [DONE]\n\n"
).encode()


@pytest.mark.parametrize("ranks", [1, 4])
async def test_a_body_reaches_the_engine_byte_for_byte(ranks, emulated_tokenizer):
    async with (
        Stub() as engine,
        running({"url": engine.url, "ranks": ranks}, pool={"tokenizer": emulated_tokenizer}) as router,
    ):
        reply = await router.post(ODD_BODY, CHAT + "?beta=true", {"x-custom": "kept", "authorization": "Bearer k"})
    (seen,) = engine.seen
    assert (seen.body, seen.path) == (ODD_BODY, CHAT + "?beta=true")
    assert (seen.headers["x-custom"], seen.headers["authorization"]) == ("kept", "Bearer k")
    assert seen.pin == (reply.rank[2:] if ranks > 1 else None)


@pytest.mark.parametrize("status", [200, 400, 404, 422, 429, 500, 503])
async def test_a_reply_reaches_the_client_byte_for_byte(status):
    async def reply(request):
        headers = {"x-engine": "1", "x-adp-rank": "forged", "keep-alive": "timeout=5"}
        return web.Response(status=status, body=b'{"odd" :\xff}', headers=headers)

    async with Stub(reply) as engine, running(engine.url) as router:
        reply = await router.complete("hello")
    assert (reply.status, reply.body, reply.headers["x-engine"]) == (status, b'{"odd" :\xff}', "1")
    assert reply.headers.getall("x-adp-rank") == ["a/0"]
    assert "keep-alive" not in reply.headers
    assert len(engine.seen) == 1


async def test_the_router_names_the_request_and_passes_on_the_clients_name_and_trace():
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    async with Stub() as engine, running(engine.url) as router:
        reply = await router.complete("hello", {"x-request-id": 'mine"<b>', "traceparent": trace})
    (line,) = router.lines
    assert (line["request_id"], line["client_request_id"]) == (reply.headers["x-request-id"], 'mine"<b>')
    assert line["request_id"] != 'mine"<b>'
    assert (engine.seen[0].headers["x-request-id"], engine.seen[0].headers["traceparent"]) == ('mine"<b>', trace)


@pytest.mark.parametrize("request_usage", [False, True])
async def test_an_event_is_passed_on_before_the_next_is_written(request_usage):
    seen = asyncio.Queue()

    async def reply(request):
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        for number in range(3):
            await response.write(b"data: %d\n\n" % number)
            await seen.get()
        return response

    async with Stub(reply) as engine, running(engine.url, pool={"request_usage": request_usage}) as router:
        async with router.session.post(router.url + COMPLETIONS, json={"prompt": "x", "stream": True}) as response:
            for number in range(3):
                assert await response.content.readuntil(b"\n\n") == b"data: %d\n\n" % number
                seen.put_nowait(None)
            assert await response.read() == b""


@pytest.mark.parametrize("framing", ["chunked", "length", "close"])
async def test_a_stream_cut_into_two_at_any_byte_is_the_same_stream(framing):
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
    wire = {
        "chunked": CHUNKED_HEAD + chunk(STREAM[:60]) + chunk(STREAM[60:]) + chunk(b""),
        "length": head + b"content-length: %d\r\n\r\n" % len(STREAM) + STREAM,
        "close": head + b"\r\n" + STREAM,
    }[framing]
    cuts = iter(range(1, len(wire)))

    async def reply(writer):
        cut = next(cuts)
        writer.write(wire[:cut])
        for _ in range(3):  # turns of the loop in which the router reads the first part
            await asyncio.sleep(0)
        writer.write(wire[cut:])
        return framing != "close"

    async with RawStub(reply) as engine, running(engine.url) as router:
        for _ in range(1, len(wire)):
            assert (await router.complete("x", stream=True)).body == STREAM
        await until(lambda: len(router.lines) == len(wire) - 1)
    assert {(line["cached_tokens"], line["ended_by"]) for line in router.lines} == {(384, "complete")}


async def test_a_slow_client_holds_the_engine_back_and_loses_nothing():
    event, written, count = b"data: " + b"x" * 65528 + b"\n\n", 0, 1500

    async def reply(request):
        nonlocal written
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        for written in range(count):  # noqa: B007 - the test reads it
            await response.write(event)
        return response

    async with Stub(reply) as engine, running(engine.url) as router:
        async with router.session.post(router.url + COMPLETIONS, json={"prompt": "x"}) as response:
            before = None
            while before != written:
                before = written
                await router.ranks()
                await asyncio.sleep(0.05)
            assert written < count / 2
            assert sum([len(piece) async for piece in response.content.iter_any()]) == count * len(event)


async def test_chunked_compressed_and_expecting_requests_work():
    body = b'{"prompt": "hello"}'
    async with Stub() as engine, running(engine.url) as router:
        chunked = post_head(None, "transfer-encoding: chunked") + chunk(body[:5]) + chunk(body[5:]) + chunk(b"")
        packed = gzip.compress(body)
        for request in (chunked, post_head(len(packed), "content-encoding: gzip") + packed):
            assert (await exchange(router.url, request)).startswith(b"HTTP/1.1 200")
        async with connect(router.url) as (reader, writer):
            writer.write(post_head(len(body), "expect: 100-continue"))
            assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
            writer.write(body)
            assert (await reader.read()).startswith(b"HTTP/1.1 200")
    assert [seen.body for seen in engine.seen] == [body] * 3
    assert not any(name in seen.headers for seen in engine.seen for name in ("content-encoding", "expect"))


async def test_headers_for_one_hop_and_for_peers_go_no_further():
    lines = ["connection: x-private", "x-private: 1", "te: trailers", "proxy-authorization: x", "x-adp-rank: 1"]
    async with Stub() as engine, running(engine.url) as router:
        await exchange(router.url, post_head(2, *lines, "x-data-parallel-rank: 3") + b"{}")
    assert {name.lower() for name in engine.seen[0].headers} == {"host", "content-length", "x-request-id"}


async def test_an_http_1_0_client_gets_no_chunks():
    async def reply(writer):
        writer.write(CHUNKED_HEAD + chunk(STREAM) + chunk(b""))

    async with RawStub(reply) as engine, running(engine.url) as router:
        answer = await exchange(router.url, b"POST /v1/completions HTTP/1.0\r\ncontent-length: 2\r\n\r\n{}")
    assert answer.partition(b"\r\n\r\n")[2] == STREAM


async def test_pipelined_requests_are_answered_in_order():
    async def echo(request):
        return web.Response(body=request["body"])

    kept_open = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 7\r\n\r\n"
    async with Stub(echo) as engine, running(engine.url) as router:
        answer = await exchange(router.url, kept_open + b'{"n":1}' + post_head(7) + b'{"n":2}')
    assert [part[-7:] for part in answer.split(b"HTTP/1.1 200")[1:]] == [b'{"n":1}', b'{"n":2}']


@pytest.mark.parametrize(("sent", "ended_by", "cached"), [(STREAM, "complete", 384), (STREAM[:-14], "client", None)])
async def test_a_client_that_hangs_up_at_the_last_event_has_had_a_whole_reply(sent, ended_by, cached):
    async def reply(writer):
        writer.write(CHUNKED_HEAD + chunk(sent))
        await asyncio.Event().wait()

    async with RawStub(reply) as engine, running(engine.url) as router:
        async with connect(router.url) as (reader, writer):
            writer.write(post_head(2) + b"{}")
            await reader.readuntil(sent)
        await until(lambda: router.lines)
    assert (router.lines[0]["ended_by"], router.lines[0]["cached_tokens"]) == (ended_by, cached)


@pytest.mark.parametrize("seed", range(3))
async def test_a_long_stream_is_the_same_whether_its_chunks_come_whole_split_or_together(seed):
    """A model's text may itself look like a chunk."""
    rng = random.Random(seed)
    events = [
        rng.choice([b"data: %d\n\n" % at, chunk(b"x" * at), b"data: %b\n\n" % (b"y" * 2000)]) for at in range(300)
    ]
    events += [b"\n\n", STREAM[:90], STREAM[90:]]

    async def reply(writer):
        writer.write(CHUNKED_HEAD)
        for event in events:
            framed, head = chunk(event), len(chunk(event)) - len(event) - 2
            at = rng.choice([0] * 20 + [head, head - 1, len(framed) - 1, len(framed) - 2])
            for piece in [framed[:head], event, b"\r\n"] if rng.random() < 0.1 else [framed[:at], framed[at:]]:
                writer.write(piece)
                for _ in range(3 * (rng.random() < 0.95)):
                    await asyncio.sleep(0)
        writer.write(chunk(b""))
        return True

    async with RawStub(reply) as engine, running(engine.url) as router:
        for _ in range(2):
            assert (await router.complete("x", stream=True)).body == b"".join(events)
        await until(lambda: len(router.lines) == 2)
    assert [(line["cached_tokens"], line["ended_by"]) for line in router.lines] == [(384, "complete")] * 2
    assert engine.connections == 1


async def test_small_events_too_are_held_back_for_a_client_that_does_not_read():
    async def reply(writer):
        writer.write(CHUNKED_HEAD)
        while not writer.is_closing():
            writer.write(chunk(b"x" * 1000))
            await writer.drain()
            for _ in range(3):
                await asyncio.sleep(0)

    async with RawStub(reply) as engine, running(engine.url, timeouts={"client": "300ms"}) as router:
        async with connect(router.url) as (_, writer):
            writer.write(post_head(2) + b"{}")
            await until(lambda: router.lines)
    assert router.lines[0]["ended_by"] == "client_timeout"
