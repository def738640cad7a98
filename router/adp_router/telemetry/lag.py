"""How long an event loop keeps ready work waiting."""

import asyncio
import time
from collections.abc import Callable

_INTERVAL_S = 0.25


async def watch_lag(observe: Callable[[float], None]) -> None:
    """Tell `observe` by how many seconds each of a row of sleeps overran, until cancelled."""
    while True:
        due_s = time.perf_counter() + _INTERVAL_S  # uvloop's own clock has whole milliseconds
        await asyncio.sleep(_INTERVAL_S)
        observe(max(time.perf_counter() - due_s, 0.0))
