"""Engines that do what a test tells them."""

import asyncio
import json
from contextlib import suppress
from typing import NamedTuple

from aiohttp import web

SSE = {"content-type": "text/event-stream"}


class Seen(NamedTuple):
    path: str
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def pin(self):
        return self.headers.get("x-data-parallel-rank")


def usage(prompt_tokens=1, cached_tokens=0):
    return {"prompt_tokens": prompt_tokens, "prompt_tokens_details": {"cached_tokens": cached_tokens}}


async def never(request):
    await asyncio.Event().wait()


class Stub:
    """Answers `/health`, the `routes` that it is given, and every other POST by `reply`, after `gate` has opened.

    A route is a coroutine function of the request, or a value: text is sent as it is, and the rest as JSON.
    """

    def __init__(self, reply=None, routes=None, ssl=None, address="127.0.0.1", port=0):
        self.reply = reply or {"choices": [{"text": "ok"}]}
        self.routes = {"/health": "", **(routes or {})}
        self.seen = []
        self.active = 0
        self.cancelled = 0
        self.gate = asyncio.Event()
        self.gate.set()
        self.address, self.port = address, port
        self._ssl = ssl
        self._runner = None

    @property
    def url(self):
        return f"{'https' if self._ssl else 'http'}://{self.address}:{self.port}"

    async def start(self):
        """After `close`, on the same port."""
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.address, self.port, backlog=2048, ssl_context=self._ssl).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def close(self):
        if self._runner is not None:
            runner, self._runner = self._runner, None
            await runner.cleanup()

    __aenter__ = start

    async def __aexit__(self, *error):
        await self.close()

    async def _handle(self, request):
        request["body"] = await request.content.read()
        if request.path in self.routes:
            return await _answer(self.routes[request.path], request)
        if request.method != "POST":
            return web.Response(status=404)
        self.seen.append(Seen(request.raw_path, request.headers, request["body"]))
        self.active += 1
        try:
            await self.gate.wait()
            return await _answer(self.reply, request)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.active -= 1


async def _answer(reply, request):
    if callable(reply):
        return await reply(request)
    return web.Response(text=reply) if isinstance(reply, str) else web.json_response(reply)


class RawStub:
    """An engine at the level of bytes. `reply(writer)` answers one POST, and gives True to keep the connection."""

    def __init__(self, reply):
        self.reply = reply
        self.requests = []
        self.connections = 0
        """Those that carried a POST."""
        self._tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *error):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        is_new = True
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
                while True:
                    head = await reader.readuntil(b"\r\n\r\n")
                    if head.startswith(b"GET"):
                        status = 200 if head.startswith(b"GET /health ") else 404
                        writer.write(b"HTTP/1.1 %d -\r\ncontent-length: 0\r\n\r\n" % status)
                        continue
                    length = int(head.lower().partition(b"content-length:")[2].split()[0])
                    self.requests.append(head + await reader.readexactly(length))
                    self.connections += is_new
                    is_new = False
                    if not await self.reply(writer):
                        return
        finally:
            writer.close()
            self._tasks.discard(asyncio.current_task())
