"""More open streams, and more distinct prompts, than a router should be able to hold for free."""

import asyncio
import socket
import time
from collections import Counter
from collections.abc import Iterator
from random import Random
from typing import Any, cast

import httptools
import orjson

from ..calls import json_reply
from ..ports import HOST
from .stage import Findings, Router, Stage, listed

_STREAMS = 5_000
_DEAF_ONE_IN = 10
_HOLD_S = 20
_MAX_MB = 500
_PROMPTS = 100_000
_MAX_GROWTH = 0.02
_WORDS = [f"w{number}" for number in range(5000)]
_EVENT = b'data: {"choices":[{"delta":{"content":"word"}}]}\n\n'
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


class _Engine(asyncio.Protocol):
    """Streams an event every second, or as fast as they are taken to a client that says it will not read."""

    def __init__(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self._body = b""
        self._is_paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        body, self._body = self._body, b""
        if b'"stream":true' in body:
            self._transport.write(_STREAM_HEAD)
            self._emit(_EVENT * (20_000 if b'"user":"deaf"' in body else 1))
        else:
            self._transport.write(json_reply(b"{}"))

    def _emit(self, events: bytes) -> None:
        if not self._transport.is_closing():
            if not self._is_paused:
                self._transport.write(b"%x\r\n%b\r\n" % (len(events), events))
            asyncio.get_running_loop().call_later(1, self._emit, events)


async def _start(stage: Stage, endpoints: int, **settings: Any) -> Router:
    urls = []
    for _ in range(endpoints):
        server = await asyncio.get_running_loop().create_server(_Engine, HOST, 0, backlog=4096)
        stage.stack.callback(server.close)
        urls.append(f"http://{HOST}:{server.sockets[0].getsockname()[1]}")
    pool = {"tokenizer": str(stage.folder / "tokenizer"), "endpoints": [{"url": url, "ranks": 8} for url in urls]}
    router = Router(stage, "router", {"pools": [pool], **settings})
    await router.start()
    return router


def _chat(number: int, words: int, **fields: Any) -> bytes:
    text = " ".join(Random(number).choices(_WORDS, k=words))
    return orjson.dumps({"messages": [{"role": "user", "content": text}], "cache_salt": f"salt-{number}", **fields})


async def streams(stage: Stage) -> Findings:
    router, count = await _start(stage, 8, timeouts={"client": "10m"}), int(_STREAMS * stage.scale)
    loop, events = asyncio.get_running_loop(), Counter[int]()
    checks_s: list[float] = []
    memory_mb: list[float] = []

    async def watch() -> None:
        while True:
            for url in (f"{router.url}/health", f"{router.admin_url}/healthz"):
                began_s = time.perf_counter()
                async with stage.session.get(url, raise_for_status=True):
                    checks_s.append(time.perf_counter() - began_s)
            memory_mb.append(router.memory_mb())
            await asyncio.sleep(0.1)

    async def read(number: int, connection: socket.socket) -> None:
        while data := await loop.sock_recv(connection, 2**16):
            events[number] += data.count(b"data: ")

    stage.stack.callback((watching := asyncio.create_task(watch())).cancel)
    readers = []
    for number in range(count):
        is_deaf = not number % _DEAF_ONE_IN
        body = _chat(number, 200, stream=True, user="deaf" if is_deaf else "")
        connection = stage.stack.enter_context(socket.socket())
        connection.setblocking(False)
        await loop.sock_connect(connection, (HOST, router.port))
        head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % len(body)
        await loop.sock_sendall(connection, head + body)
        if not is_deaf:
            await loop.sock_recv(connection, 2**16)
            readers.append(asyncio.create_task(read(number, connection)))
    events.clear()
    await asyncio.sleep(_HOLD_S)
    active = sum(rank["active_requests"] for rank in await router.ranks())
    for reader in readers:
        reader.cancel()
    await asyncio.wait(readers)
    fewest = min(events.values()) if len(events) == len(readers) else 0
    return [
        (f"{active:,} streams open, of which {count - len(readers):,} are flooded and never read", active == count),
        (f"Peak memory: {max(memory_mb):.0f} MB", max(memory_mb) < _MAX_MB),
        (
            f"{len(checks_s):,} health checks answered, the slowest in {max(checks_s) * 1000:.0f} ms",
            not watching.done(),
        ),
        (f"Each reader got at least {fewest} of the {_HOLD_S} events of the last {_HOLD_S} s", fewest >= _HOLD_S - 2),
    ]


async def memory(stage: Stage) -> Findings:
    router = await _start(stage, 8, limits={"mirror_memory": "32MiB", "token_cache": "16MiB"})
    step, statuses, memory_mb = max(int(_PROMPTS * stage.scale) // 10, 1), Counter[int](), []

    async def client(numbers: Iterator[int]) -> None:
        for number in numbers:
            async with stage.session.post(f"{router.url}/v1/chat/completions", data=_chat(number, 200)) as reply:
                await reply.read()
                statuses[reply.status] += 1

    for tenth in range(10):
        numbers = iter(range(tenth * step, (tenth + 1) * step))
        await asyncio.gather(*(client(numbers) for _ in range(16)))
        memory_mb.append(router.memory_mb())
    growth = memory_mb[-1] / memory_mb[4] - 1
    return [
        (f"Replies by status, to unique prompts and salts on 64 ranks: {listed(statuses)}", list(statuses) == [200]),
        (f"Memory in MB after each {step:,}: {', '.join(f'{value:.0f}' for value in memory_mb)}", True),
        (f"Growth in the second half: {growth:.1%}", growth < _MAX_GROWTH),
    ]
