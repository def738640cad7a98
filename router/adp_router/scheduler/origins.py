"""Which web pages the engines let read their replies, so that the router can do the same with its own."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from random import choice

from adp_router.engines.client import CallError
from adp_router.prompts.apis import Api
from adp_router.scheduler.pool import Pool
from adp_router.telemetry.tasks import Tasks

_ORIGIN = re.compile(r"[!-~]{1,300}")
_GRANTS = ("access-control-allow-origin", "access-control-allow-credentials")
_MAX_ORIGINS = 256
_MAX_AT_ONCE = 8
_FRESH_S = 60.0
_WAIT_S = 2.0


@dataclass(slots=True)
class _Verdict:
    grants: dict[str, str] = field(default_factory=dict)
    given_s: float = -inf
    asking: asyncio.Task[None] | None = None


class Origins:
    """Asks by a preflight, which needs no key. While no engine answers, the last verdict stands."""

    def __init__(self, tasks: Tasks, clock: Callable[[], float]) -> None:
        self._tasks = tasks
        self._clock = clock
        self._verdicts: OrderedDict[str, _Verdict] = OrderedDict()
        self._asking: set[asyncio.Task[None]] = set()

    async def headers(self, origin: str, pools: Sequence[Pool]) -> dict[str, str]:
        if not _ORIGIN.fullmatch(origin):
            return {}
        verdict = self._verdicts.setdefault(origin, _Verdict())
        self._verdicts.move_to_end(origin)
        if len(self._verdicts) > _MAX_ORIGINS:
            self._verdicts.popitem(last=False)
        if self._clock() - verdict.given_s >= _FRESH_S:
            if verdict.asking not in self._asking and len(self._asking) < _MAX_AT_ONCE:
                verdict.asking = task = self._tasks.start(self._ask(origin, pools, verdict))
                self._asking.add(task)
                task.add_done_callback(self._asking.remove)
            if verdict.asking is not None and verdict.given_s == -inf:  # an old verdict serves until the new one comes
                await asyncio.wait([verdict.asking])
        return {"vary": "Origin", **verdict.grants}

    async def _ask(self, origin: str, pools: Sequence[Pool], verdict: _Verdict) -> None:
        answers = await asyncio.gather(*(_grants_of(pool, origin) for pool in pools))
        if any(grants is not None for grants in answers):
            verdict.grants, verdict.given_s = next(filter(None, answers), {}), self._clock()


async def _grants_of(pool: Pool, origin: str) -> dict[str, str] | None:
    """None if the pool does not answer."""
    if not (healthy := [monitor for monitor in pool.monitors if monitor.endpoint.healthy]):
        return None
    client, question = choice(healthy).engine.client, {"origin": origin, "access-control-request-method": "POST"}
    try:
        async with asyncio.timeout(_WAIT_S), client.open("OPTIONS", Api.CHAT.value, None, question) as reply:
            return {name: reply.headers[name] for name in _GRANTS if name in reply.headers}
    except CallError as error:
        return {} if error.status is not None and error.status < 500 else None
    except TimeoutError:
        return None
