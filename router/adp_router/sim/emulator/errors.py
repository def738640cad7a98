"""Refusals, in vLLM's shape."""

from typing import Any, TypeVar

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError

Body = TypeVar("Body", bound=BaseModel)


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, kind: str = "BadRequestError"
    ) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


def json_reply(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def parse(shape: type[Body], raw: bytes, status: int = 400) -> Body:
    try:
        return shape.model_validate_json(raw)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, ("body", *first["loc"])))
        detail = {"type": first["type"], "loc": where, "msg": first["msg"]}
        raise ApiError(f"1 validation error:\n  {detail}", where, status, "Bad Request") from None


@web.middleware
async def answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return json_reply(error.body, error.status)
    except web.HTTPClientError as error:
        return json_reply({"detail": error.reason}, error.status)
