"""A live replica, as calibration's target."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
import orjson

from adp_router.calibration.target import CalibrationError, Call, Progress, RefusalError, Told
from adp_router.engines.base import Engine
from adp_router.engines.client import JSON, CallError
from adp_router.engines.shapes import ChatUsage
from adp_router.prompts.apis import Api

_MAX_LINE_BYTES = 2**20
_INVALID = (400, 413, 422)


class _Event(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    usage: ChatUsage | None = None
    error: object = None


_EVENTS = msgspec.json.Decoder(_Event)


class LiveRank(NamedTuple):
    engine: Engine
    pin: dict[str, str]
    """The header that names the rank, if it needs one."""


class LiveTarget:
    def __init__(self, ranks: Sequence[LiveRank], model: str, told: Told, *, counts_as_it_goes: bool) -> None:
        """`counts_as_it_goes`: each event can carry the usage so far, which shows when it holds several tokens."""
        self.told = told
        self._ranks = ranks
        options = {"include_usage": True} | ({"continuous_usage_stats": True} if counts_as_it_goes else {})
        self._body = {"model": model, "temperature": 0, "ignore_eos": True, "stream": True, "stream_options": options}

    def now(self) -> float:
        return time.perf_counter()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def generate(self, call: Call) -> AsyncGenerator[Progress, None]:
        engine, pin = self._ranks[call.rank]
        data = orjson.dumps(self._body | {"prompt": call.prompt, "max_tokens": call.output_tokens})
        made = 0
        try:
            async with engine.client.open("POST", Api.COMPLETIONS.value, data, JSON | pin) as response:
                rest = b""
                async for piece in response.content.iter_any():
                    *lines, rest = (rest + piece).split(b"\n")
                    if len(rest) > _MAX_LINE_BYTES:
                        raise CalibrationError(f"{engine.client.url} sent too long an event; check the URL")
                    for event in filter(None, map(_parse, lines)):
                        usage = event.usage or ChatUsage()
                        made = usage.completion_tokens or made + bool(event.choices)
                        yield Progress(made, usage.prompt_tokens, usage.cached_tokens)
        except CallError as error:
            kind = RefusalError if error.status in _INVALID else CalibrationError
            fix = "give the endpoint its api_key, with -c" if error.status in (401, 403) else "run adp-router doctor"
            raise kind(f"{error}; {fix}") from None

    async def active_requests(self) -> int | None:
        with suppress(CallError):
            found = [await engine.loads() for engine in dict.fromkeys(rank.engine for rank in self._ranks)]
            if any(found):
                return sum(load.active_requests for loads in found for load in (loads or {}).values())
        return None


def _parse(line: bytes) -> _Event | None:
    data = line.removeprefix(b"data:").strip()
    if not line.startswith(b"data:") or data == b"[DONE]":
        return None
    try:
        event = _EVENTS.decode(data)
    except msgspec.DecodeError:
        raise CalibrationError(f"a reply is no stream of completions: {data[:200]!r}; check the URL") from None
    if event.error is not None:
        raise RefusalError(f"the engine refused a request: {str(event.error)[:300]!r}; run adp-router doctor")
    return event
