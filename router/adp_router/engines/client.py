"""The router's own calls to an endpoint: health, discovery, load and tokenizing. Clients' requests go by the relay."""

import errno
import json
from asyncio import IncompleteReadError
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from ssl import SSLContext
from typing import Any

import aiohttp
import orjson

from adp_router.telemetry.shortage import is_shortage

PEER_TOKEN_HEADER = "x-adp-peer-token"
JSON = {"content-type": "application/json"}

_MAX_REPLY_BYTES = 64 * 2**20
_MAX_ERROR_BYTES = 64 * 1024
_NO_ANSWER = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ETIMEDOUT)


class CallError(Exception):
    """A call had no usable reply. `status` is None unless the endpoint answered with an error."""

    def __init__(self, message: str, status: int | None = None, headers: Collection[str] = ()) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        """The names of those that came with the error."""


class SilenceError(CallError):
    """A call had no answer in time, or its host has gone. Nothing then ends the connections that are open."""


class ShortageError(CallError):
    """The router itself lacked the means for the call."""


def as_peer(token: str | None) -> dict[str, str]:
    return {} if token is None else {PEER_TOKEN_HEADER: token}


def pinned_to(number: int, ranks: int) -> dict[str, str]:
    """`number` is the engine's own. A server with no rank but its first may refuse a pin."""
    return {"x-data-parallel-rank": str(number)} if number or ranks > 1 else {}


def open_session(idle_s: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=idle_s),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class Client:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        token: str | None,
        timeout_s: float,
        ssl: SSLContext | None = None,
    ) -> None:
        self.url = url
        self._session = session
        self.set_access(token, timeout_s, ssl)

    def set_access(self, token: str | None, timeout_s: float, ssl: SSLContext | None) -> None:
        self.ssl = ssl
        self._headers = {"authorization": f"Bearer {token}"} if token else {}
        self._timeout = aiohttp.ClientTimeout(total=timeout_s)

    def at(self, url: str, token: str | None) -> "Client":
        """One like it, for another listener of the same endpoint."""
        return Client(self._session, url, token, self._timeout.total or 0, self.ssl)

    async def get(self, route: str, headers: dict[str, str] | None = None) -> bytes:
        return await self._call("GET", route, None, headers or {})

    async def get_json(self, route: str, headers: dict[str, str] | None = None) -> Any:
        return self._parse(route, await self.get(route, headers))

    async def post(self, route: str, data: bytes | None = None, headers: dict[str, str] | None = None) -> bytes:
        return await self._call("POST", route, data, JSON | (headers or {}))

    async def post_json(self, route: str, body: object = None, headers: dict[str, str] | None = None) -> Any:
        data = None if body is None else orjson.dumps(body)
        return self._parse(route, await self.post(route, data, headers))

    async def pass_on(self, route: str, body: dict[str, Any]) -> Any:
        """As `post_json`, for what a client wrote. orjson would refuse half a surrogate pair, and make NaN null."""
        return self._parse(route, await self.post(route, json.dumps(body, separators=(",", ":")).encode()))

    async def attempt(self, route: str, data: bytes | None, timeout_s: float, max_bytes: int) -> tuple[int, bytes]:
        """A POST whose status may be any. Gives that, and the reply's beginning."""
        async with self._request("POST", route, data, JSON, aiohttp.ClientTimeout(total=timeout_s)) as response:
            try:
                return response.status, await response.content.readexactly(max_bytes)
            except IncompleteReadError as end:
                return response.status, end.partial

    def _parse(self, route: str, reply: bytes) -> Any:
        try:
            return orjson.loads(reply)
        except orjson.JSONDecodeError:
            raise CallError(f"{self.url}{route} did not answer with JSON", 200) from None

    async def _call(self, method: str, route: str, data: bytes | None, headers: dict[str, str]) -> bytes:
        reply = bytearray()
        async with self.open(method, route, data, headers) as response:
            async for piece in response.content.iter_any():
                reply += piece
                if len(reply) > _MAX_REPLY_BYTES:
                    raise CallError(f"{self.url}{route} sent too long a reply", response.status)
        return bytes(reply)

    @asynccontextmanager
    async def open(
        self, method: str, route: str, data: bytes | None, headers: dict[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A reply of status 200, to be read as it comes."""
        async with self._request(method, route, data, headers, self._timeout) as response:
            if response.status != 200:
                await response.content.read(_MAX_ERROR_BYTES)  # a connection is kept only after a whole reply
                names = frozenset(map(str.lower, response.headers))
                raise CallError(f"{self.url}{route} answered {response.status}", response.status, names)
            yield response

    @asynccontextmanager
    async def _request(
        self, method: str, route: str, data: bytes | None, headers: dict[str, str], limits: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.url + route
        try:
            async with self._session.request(
                method,
                url,
                data=data,
                headers=headers | self._headers,
                timeout=limits,
                allow_redirects=False,
                ssl=self.ssl or True,
            ) as response:
                yield response
        except TimeoutError:
            raise SilenceError(f"{url} did not answer in time") from None
        except aiohttp.ClientError as error:
            if is_shortage(error):
                raise ShortageError(f"{url} cannot be called ({error})") from None
            kind = SilenceError if isinstance(error, OSError) and error.errno in _NO_ANSWER else CallError
            raise kind(f"{url} cannot be reached ({error})") from None
