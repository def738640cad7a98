"""Asks the endpoints for their adapters when a request names an unknown model, as it may have just been loaded."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from adp_router.scheduler.pool import Pool
from adp_router.telemetry.tasks import Tasks

_WAIT_S = 1.0
_BETWEEN_SEARCHES_S = 0.2


class AdapterSearch:
    """However many requests ask, the engines get one call at a time."""

    def __init__(self, tasks: Tasks, pools: Callable[[], Sequence[Pool]]) -> None:
        self._tasks = tasks
        self._pools = pools
        self._turn = asyncio.Lock()
        self._next: asyncio.Event | None = None
        """Set at the end of the search that has yet to begin. One that has begun may be too early."""

    async def run(self) -> None:
        if self._next is None:
            self._next = asyncio.Event()
            self._tasks.start(self._search(self._next))
        await self._next.wait()

    async def _search(self, done: asyncio.Event) -> None:
        async with self._turn:
            self._next = None
            monitors = [monitor for pool in self._pools() for monitor in pool.answering]
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.gather(*(one.list_adapters() for one in monitors)), _WAIT_S)
            finally:
                done.set()
            await asyncio.sleep(_BETWEEN_SEARCHES_S)
