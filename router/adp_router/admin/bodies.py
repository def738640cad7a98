"""What the routes that change the fleet share: reading a body, finding its pool, and telling why a change failed."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import orjson
from aiohttp import web
from pydantic import ValidationError

from adp_policies.settings import Settings, explain
from adp_router.control.roster import ConflictError
from adp_router.control.state import StateError
from adp_router.messages.errors import RefusedError
from adp_router.proxy.http import read_body
from adp_router.proxy.worker import SetupError
from adp_router.scheduler.pool import Pool
from adp_router.scheduler.scheduler import Scheduler
from adp_router.telemetry.logs import clip

_Section = TypeVar("_Section", bound=Settings)

_SHOWN_PROBLEMS = 5


async def read_object(request: web.BaseRequest, max_bytes: int, timeout_s: float) -> dict[str, Any]:
    body = await read_body(request, max_bytes, timeout_s)
    try:
        fields = await asyncio.to_thread(orjson.loads, body)
        await asyncio.to_thread(orjson.dumps, fields)  # it reads deeper nesting than it writes
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        fields = None
    if not isinstance(fields, dict):
        raise RefusedError(400, "invalid_json", "The body is not a JSON object, or nests too deeply.")
    return fields


def checked(section: type[_Section], fields: dict[str, Any]) -> _Section:
    try:
        return section.model_validate(fields)
    except ValidationError as error:
        problems = [(".".join(map(str, key)), advice) for key, advice in explain(error, section)][:_SHOWN_PROBLEMS]
        raise bad_body(". ".join(f"{clip(key)}: {advice}" if key else advice for key, advice in problems)) from None


def bad_body(problem: str) -> RefusedError:
    return RefusedError(422, "invalid_body", f"The body is refused. {problem.rstrip('.')}{'.' * (problem[-1] != '?')}")


def pool_for(scheduler: Scheduler, model: object) -> Pool:
    """The one that a request for this model would go to."""
    if model is not None and not isinstance(model, str):
        raise bad_body("pool: expected the name of a model")
    if model is None and len(scheduler.pools) > 1:
        raise bad_body(f"pool: this key is missing; use one of: {', '.join(scheduler.pool_named)}")
    found = scheduler.catalog.resolve(model)
    if found is None or found.adapter is not None:
        raise RefusedError(
            404, "unknown_pool", f"There is no such pool. Use one of: {', '.join(scheduler.pool_named)}."
        )
    return scheduler.pool_named[found.pool]


@contextmanager
def changing() -> Iterator[None]:
    try:
        yield
    except ConflictError as error:
        raise RefusedError(409, "conflict", f"Nothing is changed: {error}.") from None
    except StateError as error:
        raise RefusedError(500, "state_not_saved", f"The change is not made: {error}.") from None
    except SetupError as error:
        problem = error.message.rstrip(".")
        raise RefusedError(500, "setup_failed", f"Nothing is changed, as a file cannot be used: {problem}.") from None
