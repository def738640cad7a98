"""Makes one call to every engine of a pool, and keeps the router's picture true to what the call has done."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakKeyDictionary

from adp_router.control import flushing
from adp_router.control.calls import CallResult, Order, call_engine, call_sidecar
from adp_router.control.keeper import Keeper
from adp_router.engines.operations import Action, replaces_weights
from adp_router.health.monitor import Monitor
from adp_router.messages.errors import RefusedError
from adp_router.scheduler.pool import Pool
from adp_router.telemetry.logs import clip

_log = logging.getLogger(__name__)

_MAX_AT_ONCE = 32
_IDLE_POLL_S = 0.02
_SHARE_FOR_REQUESTS = 0.75  # of a pause's timeout

_Results = dict[Monitor, list[CallResult]]


class Broadcaster:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._running: set[asyncio.Task[_Results]] = set()
        self._pausing: WeakKeyDictionary[Pool, asyncio.Lock] = WeakKeyDictionary()

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def send(self, pool: Pool, order: Order) -> list[CallResult]:
        """It goes on to its end if the caller hangs up, since the engines do."""
        if len(self._running) >= _MAX_AT_ONCE:
            raise RefusedError(503, "too_many_broadcasts", "Too many broadcasts are under way. Try again soon.")
        self._running.add(task := asyncio.create_task(self._carry_out(pool, order)))
        task.add_done_callback(self._running.remove)
        of_url = {monitor.endpoint.config.url: its for monitor, its in (await asyncio.shield(task)).items()}
        return [result for results in of_url.values() for result in results]

    async def _carry_out(self, pool: Pool, order: Order) -> _Results:
        if order.effect is Action.FLUSH:
            results = await _flush(pool, order)
        elif order.effect in (Action.PAUSE, Action.RESUME):
            async with self._pausing.setdefault(pool, asyncio.Lock()):
                results = await (self._pause if order.effect is Action.PAUSE else self._resume)(pool, order)
        else:
            results = await _call_all(pool, order)
            if order.effect is not None:
                await pool.list_adapters()
            elif replaces_weights(order.path or ""):
                flushing.forget(pool, {monitor.endpoint for monitor in _reached(results)}, {})
        failed = [monitor.endpoint.name for monitor, its in results.items() if not all(one.ok for one in its)]
        what = order.action or clip((order.path or "").partition("?")[0])
        if failed:
            _log.warning("The broadcast %s to pool %s failed at %s.", what, pool.fleet.name, clip(", ".join(failed)))
        else:
            _log.info("The broadcast %s to pool %s succeeded.", what, pool.fleet.name)
        return results

    async def _pause(self, pool: Pool, order: Order) -> _Results:
        """The action lets the requests that run end first. With a path, the caller has chosen what becomes of them."""
        was_paused, loop = pool.fleet.is_paused, asyncio.get_running_loop()
        until_s = loop.time() + order.timeout
        pool.fleet.is_settling = order.action is not None and not was_paused
        try:
            await self._keeper.pause(pool, is_paused=True)
            with suppress(TimeoutError):
                async with asyncio.timeout(order.timeout * _SHARE_FOR_REQUESTS):
                    while pool.fleet.is_settling and pool.dispatcher.leased:  # noqa: ASYNC110 - no request pays for this
                        await asyncio.sleep(_IDLE_POLL_S)
        finally:
            pool.fleet.is_settling = False
            pool.fleet.refresh_health()
        order = order.model_copy(update={"timeout": max(until_s - loop.time(), _IDLE_POLL_S)})
        results = await _call_all(pool, order)
        every = [result for its in results.values() for result in its]
        if every and not was_paused and all(result.status is not None and not result.ok for result in every):
            await self._keeper.pause(pool, is_paused=False)  # one that has not answered may yet pause
        return results

    async def _resume(self, pool: Pool, order: Order) -> _Results:
        """The pause lasts until some engine is awake: vLLM can be woken in steps."""
        results = await _call_all(pool, order)
        await asyncio.gather(*(monitor.check_now() for monitor in pool.monitors))
        awake = [monitor for monitor in _reached(results) if monitor.is_awake]
        if pool.fleet.is_paused:  # vLLM's pause empties its caches, as do SGLang's new weights
            flushing.forget(pool, {monitor.endpoint for monitor in awake}, {})
        await asyncio.gather(*(flushing.make_publish(pool, monitor) for monitor in awake))
        if awake or not results or order.action is not None:
            await self._keeper.pause(pool, is_paused=False)
        return results


async def _flush(pool: Pool, order: Order) -> _Results:
    epochs = flushing.epochs_of(pool.fleet.ranks)
    results = await _call_all(pool, order)
    flushing.forget(pool, {monitor.endpoint for monitor in _reached(results)}, epochs)
    if not pool.fleet.is_paused:  # an engine that has failed may still have flushed some of its ranks
        await asyncio.gather(*(flushing.make_publish(pool, monitor) for monitor in results if monitor.is_awake))
    await pool.feeds.save()
    return results


async def _call_all(pool: Pool, order: Order) -> _Results:
    """All at once, as engines may wait for each other. Endpoints with one URL share the list of its results."""
    monitors = pool.monitors
    first_of_url = {monitor.endpoint.config.url: monitor for monitor in reversed(monitors)}
    answers = await asyncio.gather(*(_call(pool, monitor, order) for monitor in first_of_url.values()))
    of_url = dict(zip(first_of_url, answers, strict=True))
    return {monitor: of_url[monitor.endpoint.config.url] for monitor in monitors}


async def _call(pool: Pool, monitor: Monitor, order: Order) -> list[CallResult]:
    endpoint, client = monitor.endpoint, monitor.engine.client
    if not endpoint.is_sidecar:
        return [await call_engine(endpoint, client, order)]
    if not endpoint.config.has_probe_url:
        return [CallResult(endpoint=endpoint.name, error="its admin listener is unknown; give it cache.url")]
    admin = client.at(endpoint.config.probe_url, endpoint.config.cache.token)
    return await call_sidecar(endpoint, admin, pool.fleet.config.model, order)


def _reached(results: _Results) -> Iterable[Monitor]:
    return (monitor for monitor, its in results.items() if any(result.ok for result in its))
