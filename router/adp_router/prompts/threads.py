"""Threads for the work that is too long for the event loop.

The standard executor does not fit: its queue has no bound and keeps cancelled jobs, and the process joins its threads
at exit, stuck or not.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_GIVE_WAY_EVERY_S = 0.002
_GIVE_WAY_FOR_S = 0.00003


class BusyError(Exception):
    """No more jobs are taken: too many are waiting, or the threads are closed."""


class _Running(threading.local):
    future: asyncio.Future[Any] | None = None
    """Of this thread's job. None on the event loop."""


running = _Running()


def stop_if_abandoned() -> None:
    """For a long job to call between its steps. Raises if its caller has timed out or left."""
    if running.future is not None and running.future.done():
        raise TimeoutError


class Threads:
    """Runs jobs in order of arrival. A job whose caller has left is dropped, or ends at its next `stop_if_abandoned`.

    All callers share one event loop.
    """

    def __init__(
        self, timeout_s: float, *, count: int = 2, max_waiting: int = 256, max_waiting_bytes: int = 128 * 2**20
    ) -> None:
        self.timeout_s = timeout_s
        self._max_waiting = max_waiting
        self._max_waiting_bytes = max_waiting_bytes
        self._waiting: dict[asyncio.Future[Any], tuple[Callable[[], Any], int]] = {}
        self._waiting_bytes = 0
        self._changed = threading.Condition()
        self._closed = False
        self._callers = 0
        self._timer: asyncio.TimerHandle | None = None
        for _ in range(count):
            threading.Thread(target=self._work, name="adp-tokenize", daemon=True).start()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def run(self, job: Callable[[], _Result], size_bytes: int = 0) -> _Result:
        """The job's result. Raises what it raised, `BusyError`, or `TimeoutError` after `timeout_s`.

        `size_bytes` is what the job holds while it waits. A job of any size may wait alone.
        """
        loop = asyncio.get_running_loop()
        future: asyncio.Future[_Result] = loop.create_future()
        with self._changed:
            if self._closed or len(self._waiting) >= self._max_waiting:
                raise BusyError
            if self._waiting and self._waiting_bytes + size_bytes > self._max_waiting_bytes:
                raise BusyError
            self._waiting[future] = job, size_bytes
            self._waiting_bytes += size_bytes
            self._changed.notify()
        self._callers += 1
        self._timer = self._timer or loop.call_later(_GIVE_WAY_EVERY_S, self._give_way, loop)
        try:
            async with asyncio.timeout(self.timeout_s):
                return await future
        finally:
            with self._changed:
                if self._waiting.pop(future, None) is not None:
                    self._waiting_bytes -= size_bytes
            self._callers -= 1
            if not self._callers and self._timer is not None:
                self._timer.cancel()
                self._timer = None

    def close(self) -> None:
        """Refuse the jobs that wait, and let each thread end after its job. Does not block."""
        with self._changed:
            self._closed = True
            for future in self._waiting:
                _report(future, None, BusyError())
            self._waiting.clear()
            self._changed.notify_all()

    def _give_way(self, loop: asyncio.AbstractEventLoop) -> None:
        """Let a thread have the interpreter lock.

        A busy loop frees it at every system call and takes it back before the thread has woken. That also restarts
        the thread's wait for a forced switch, so that it can starve for seconds.
        """
        time.sleep(_GIVE_WAY_FOR_S)
        self._timer = loop.call_later(_GIVE_WAY_EVERY_S, self._give_way, loop)

    def _work(self) -> None:
        while self._run_next():  # a call for each job, so that an idle thread holds no request
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if self._closed:
                return False
            future = next(iter(self._waiting))
            job, size_bytes = self._waiting.pop(future)
            self._waiting_bytes -= size_bytes
        running.future = future
        try:
            _report(future, job(), None)
        except BaseException as error:  # noqa: BLE001 - a panic in native code is no Exception, and must not cost a thread
            ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
            _report(future, None, error if ordinary else RuntimeError(repr(error)))
        running.future = None
        return True


def _report(future: asyncio.Future[Any], result: object, error: BaseException | None) -> None:
    with suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(_settle, future, result, error)


def _settle(future: asyncio.Future[Any], result: object, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
