"""Background tasks whose failure is logged, and which end with their owner."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

_log = logging.getLogger(__name__)

_RESTART_S = 1.0


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(work)
        self._running.add(task)
        task.add_done_callback(self._end)
        return task

    def keep(self, loop: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        """For a loop that the router cannot do without: if it fails, it is started again."""
        return self.start(_again_after_failure(loop))

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running)

    def _end(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and task.exception() is not None:
            _log.error("A background task failed.", exc_info=task.exception())


async def _again_after_failure(loop: Callable[[], Coroutine[Any, Any, None]]) -> None:
    while True:
        try:
            return await loop()
        except Exception:  # noqa: BLE001 - whatever it was, the router is worse off without the loop
            _log.exception("A background task failed, and is started again.")
        await asyncio.sleep(_RESTART_S)
