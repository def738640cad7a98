"""The router's own replies, as aiohttp takes them."""

from collections.abc import Mapping

import orjson
from aiohttp import web

from adp_router.request.replies import OwnReply


class Relayed(web.StreamResponse):
    """Stands for a reply that has already been written to the client's transport."""

    def __init__(self, *, keep_alive: bool) -> None:
        self._keeps_alive = keep_alive  # nothing else of a response is ever looked at

    @property
    def keep_alive(self) -> bool:
        return self._keeps_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


def json_reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=orjson.dumps(value), status=status, headers=headers, content_type="application/json")


def response_of(own: OwnReply) -> web.Response:
    kind = None if own.json is None else "application/json"
    reply = web.Response(body=own.json, status=own.status, headers=own.headers, content_type=kind)
    if own.closes:
        reply.force_close()
    return reply
