"""The replies that the router makes itself."""

from collections.abc import Mapping

import orjson
from aiohttp import web

from adp_router.messages.errors import RefusedError
from adp_router.prompts.apis import Api

_MESSAGES_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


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


def refusal(
    error: RefusedError, api: Api | None, request_id: str | None = None, *, for_any_api: bool = False
) -> web.Response:
    """An error in the shape of the API that was called, or in one that fits all, where that is not known."""
    status, message = error.status, error.message
    body: dict[str, object]
    if api is Api.MESSAGES:
        kind = _MESSAGES_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        body = {"type": "error", "error": {"type": kind, "message": message}}
    else:
        kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
        body = {"error": {"message": message, "type": kind, "param": None, "code": error.code}}
        body |= {"type": "error"} if for_any_api else {}
    headers = {"retry-after": str(error.retry_after_s)} if status in (429, 503) else {}
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    if request_id:
        headers["x-request-id"] = request_id
    if request_id and api is Api.MESSAGES:
        headers["request-id"] = request_id
    reply = json_reply(body, status, headers)
    if status in (408, 413) or error.code == "router_overloaded":
        reply.force_close()
    return reply
