"""Who can say what an endpoint's ranks hold, without taking anything from a router that is already running."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Protocol

import numpy as np
import orjson
import zmq

from adp_router.cache.keys import Prompt
from adp_router.cache.mirror import Mirror
from adp_router.cache.table import BlockTable
from adp_router.engines.addresses import EventSource
from adp_router.engines.client import CallError, Client
from adp_router.engines.feed import Sink
from adp_router.engines.zmq_feed import ZmqFeed
from adp_router.engines.zmq_replay import open_context, replay
from adp_router.probe import frames, json_form
from adp_router.telemetry.tasks import Tasks

_MIRROR_BYTES = 64 * 2**20
_POLL_S = 0.02
_JOIN_S = 0.2  # for a subscription to reach its publisher
_BEYOND_ANY_BATCH = 2**62
_REPLAYS_AT_ONCE = 256  # or a low limit on open files would pass for silence


class CacheObserver(Protocol):
    async def matches(self, prompt: Prompt) -> list[int]:
        """The tokens that each rank holds. Raises `CallError`."""


class Probe:
    """A probe endpoint, or the one on a running router's admin listener."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.rows = slice(None)
        """The part of its answer that is about our endpoint."""

    async def matches(self, prompt: Prompt) -> list[int]:
        answer = await self.client.post_json(json_form.ROUTE, orjson.Fragment(json_form.write_query(prompt)))
        try:
            rows = np.frombuffer(json_form.read_answer(answer), np.int32).reshape(-1, frames.FIELDS)
        except json_form.MalformedError as error:
            raise CallError(f"{self.client.url} gave no probe's answer ({error})", 200) from None
        return list(rows[self.rows, frames.MATCHED].tolist())


class Subscription:
    """Mirrors of our own, of the events from now on."""

    def __init__(self, model: str, sources: Sequence[EventSource], stack: AsyncExitStack, *, eagle: bool) -> None:
        """Raises `zmq.ZMQError` if an address cannot be used."""
        self._table = BlockTable(_MIRROR_BYTES)
        self._context = open_context()
        self._feeds = []
        stack.callback(self._context.destroy, linger=0)
        for source in sources:
            sink = Sink(Mirror(self._table, model), *[lambda *_: None] * 4)
            sink.mirror.has_draft_model = eagle
            self._feeds.append(feed := ZmqFeed(sink, source._replace(replay=None), self._context))
            stack.callback(feed.close)
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        for feed in self._feeds:
            tasks.start(feed.run())

    @property
    def block_size(self) -> int | None:
        return self._feeds[0].sink.mirror.block_size

    @property
    def unconnected(self) -> list[EventSource]:
        return [feed.source for feed in self._feeds if not feed.is_connected]

    async def join(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self.unconnected:  # noqa: ASYNC110 - feeds have no event
                    await asyncio.sleep(_POLL_S)
        await asyncio.sleep(_JOIN_S)

    async def matches(self, prompt: Prompt) -> list[int]:
        tokens = np.zeros(len(self._feeds), np.int64)
        for rank, mirror in enumerate(feed.sink.mirror for feed in self._feeds):
            if rule := mirror.rule:
                rule.match(self._table, np.array([mirror.lane]), prompt, mirror.model, tokens[rank : rank + 1])
        return list(tokens.tolist())


async def silent_replays(sources: Sequence[EventSource]) -> list[str]:
    """The replay addresses that do not answer. Each is asked for nothing but its end marker."""

    async def answers(address: str) -> bool:
        with suppress(zmq.ZMQError):
            async with at_once, aclosing(replay(context, address, _BEYOND_ANY_BATCH)) as batches:
                return await anext(batches, None) is not None
        return False

    at_once = asyncio.Semaphore(_REPLAYS_AT_ONCE)
    addresses = [source.replay for source in sources if source.replay is not None]
    with open_context() as context:
        answered = await asyncio.gather(*map(answers, addresses))
    return [address for address, has_answered in zip(addresses, answered, strict=True) if not has_answered]


async def await_matches(observer: CacheObserver, prompt: Prompt, beyond: int, timeout_s: float) -> list[int]:
    """Events trail the reply, so wait for more than `beyond` ranks to hold the prompt.

    A short match counts as none: with blocks of one token, any two prompts may begin alike.
    """
    deadline_s = asyncio.get_running_loop().time() + timeout_s
    while True:
        matches = [tokens * (tokens > prompt.length // 4) for tokens in await observer.matches(prompt)]
        if np.count_nonzero(matches) > beyond or asyncio.get_running_loop().time() >= deadline_s:
            return matches
        await asyncio.sleep(_POLL_S)
