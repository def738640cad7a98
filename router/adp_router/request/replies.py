"""The replies that the router makes itself, whatever carries them."""

import orjson
from msgspec import Struct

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


class OwnReply(Struct):
    status: int
    headers: dict[str, str]
    json: bytes | None = None
    closes: bool = False
    """The client's connection should not be used again."""


def refusal(
    error: RefusedError, api: Api | None, request_id: str | None = None, *, for_any_api: bool = False
) -> OwnReply:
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
    return OwnReply(status, headers, orjson.dumps(body), status in (408, 413) or error.code == "router_overloaded")
