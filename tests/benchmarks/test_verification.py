"""No router can win a benchmark by failing."""

import asyncio
from contextlib import AsyncExitStack, closing

import numpy as np
import pytest

from scripts.benchmarks.calls import BenchError
from scripts.benchmarks.load import send_all
from scripts.benchmarks.stubs import HOST, Stubs
from scripts.benchmarks.traffic import Chat, Request

TOKENS = np.arange(16, dtype=np.uint32)
CHAT = Chat(b'{"messages":[', TOKENS, np.ones(1, np.uint64))
ENDING = b'{"role":"user","content":"Hello"}],"user":"bench-7"}'


async def send_through_proxy(events, old=b"", new=b"", closes_at=None):
    """The proxy replaces `old` in both directions. Gives the times, and what it read from the stub."""
    reads, pipes = [], []

    async def pipe(reader, writer, seen):
        with closing(writer):
            while (data := await reader.read(2**16)) and not (closes_at and closes_at in data):
                seen.append(data)
                writer.write(data.replace(old, new))

    async def proxy(reader, writer):
        pipes.append(asyncio.current_task())
        stub_reader, stub_writer = await asyncio.open_connection(HOST, stubs.ports[0])
        await asyncio.gather(pipe(reader, stub_writer, []), pipe(stub_reader, writer, reads))

    async with AsyncExitStack() as stack:
        stubs = await Stubs.start(stack, 1)
        server = await asyncio.start_server(proxy, HOST, 0)
        stack.callback(server.close)
        request = Request(7, b"/v1/chat/completions", CHAT, ENDING, TOKENS, events)
        try:
            return await send_all(stubs, server.sockets[0].getsockname()[1], [request], 1), reads
        finally:
            await asyncio.wait(pipes, timeout=10)


async def test_each_event_arrives_in_a_read_of_its_own():
    times_s, reads = await send_through_proxy(events=50)
    assert len(times_s) == 1
    assert [data.count(b"data: ") for data in reads] == [1] * 50


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"events": 0, "old": b"answer", "new": b"ANSWER"}, "a reply is not the one"),
        ({"events": 9, "old": b" w3", "new": b" w4"}, "a reply is not the one"),
        ({"events": 0, "old": b"Hello", "new": b"Howdy"}, "a prompt is not the one"),
        ({"events": 0, "old": b"200 OK", "new": b"502 No"}, "status 502"),
        ({"events": 9, "closes_at": b"[DONE]"}, "cut short"),
    ],
)
async def test_a_faulty_router_is_caught(fault, complaint):
    with pytest.raises(BenchError, match=complaint):
        await send_through_proxy(**fault)
