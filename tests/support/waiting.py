import asyncio
import inspect

PATIENCE_S = 30  # only a failing test waits this long


async def until(condition, patience_s=PATIENCE_S):
    """Wait for a function, or a coroutine function, to give something true, and return that."""
    async with asyncio.timeout(patience_s):
        while True:
            value = condition()
            if inspect.isawaitable(value):
                value = await value
            if value:
                return value
            await asyncio.sleep(0.005)


class Clock:
    """A clock that moves only when a test moves it."""

    def __init__(self):
        self.now_s = 1000.0

    def __call__(self):
        return self.now_s
