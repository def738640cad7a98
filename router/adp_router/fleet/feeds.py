"""Starts and stops the event feeds of a fleet's ranks, and keeps their snapshots."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import product, zip_longest
from pathlib import Path

import zmq

from adp_router.cache.kernels import ALIAS, PARENT
from adp_router.cache.keys import Lookahead
from adp_router.config.schema import EndpointConfig
from adp_router.config.values import parse_host_port
from adp_router.engines.addresses import EventSource, tcp_address
from adp_router.engines.client import Client
from adp_router.engines.events import ReuseEvent
from adp_router.engines.feed import Feed, Sink
from adp_router.engines.trtllm import PolledFeed
from adp_router.engines.zmq_feed import Position, ZmqFeed
from adp_router.engines.zmq_inbox import Context
from adp_router.fleet import snapshots
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import GONE, Endpoint, Rank
from adp_router.reuse.hybrid import GroupRemoved
from adp_router.telemetry.metrics import Metrics
from adp_router.telemetry.tasks import Tasks

_log = logging.getLogger(__name__)

_BLOCKS_A_TURN = 5_000  # saved or restored in one turn of the loop


class Feeds:
    def __init__(self, fleet: Fleet, context: Context, metrics: Metrics, folder: Path | None) -> None:
        self.of_rank: dict[Rank, Feed] = {}
        self._fleet = fleet
        self._context = context
        self._metrics = metrics
        self._folder = folder
        self._tasks = Tasks()
        self._task_of: dict[Rank, asyncio.Task[None]] = {}
        self._saved: dict[Rank, Position] = {}
        self._refused: set[Rank] = set()
        self._saving = asyncio.Lock()
        fleet.watchers.append(self._silence_gone)

    async def follow(self, endpoint: Endpoint, client: Client, announced: Sequence[EventSource]) -> None:
        """Bring the endpoint's feeds in line with its ranks, its configuration and the addresses that it announced."""
        for rank in [rank for rank in self.of_rank if rank.index == GONE]:
            await self._stop(rank)
            await self._discard_snapshot(rank)
        self._refused = {rank for rank in self._refused if rank.index != GONE}
        sources = event_sources(endpoint.config, len(endpoint.ranks), announced)
        for rank, source in zip_longest(endpoint.ranks, sources):
            if rank.index == GONE:
                continue
            if endpoint.config.engine == "trtllm":
                if rank.source == "events" or endpoint.config.source != "events" or not endpoint.healthy:
                    continue
                self._start(rank, PolledFeed(self._sink(rank), client, endpoint.block_size))
                continue
            feed = self.of_rank.get(rank)
            if source != (feed.source if isinstance(feed, ZmqFeed) else None):
                await self._stop(rank)
                if source is not None and rank.index != GONE:
                    await self._subscribe(rank, source)
                self._fleet.refresh()

    async def save(self) -> None:
        if self._folder is None:
            return
        async with self._saving:
            for rank, feed in list(self.of_rank.items()):
                if isinstance(feed, ZmqFeed) and rank.index != GONE and rank.mirror is feed.sink.mirror:
                    await self._save(rank, feed, snapshots.path_of(self._folder, self._fleet.name, rank.id))

    async def close(self) -> None:
        await self._tasks.close()
        await self.save()
        for rank in list(self.of_rank):
            await self._stop(rank)

    async def _subscribe(self, rank: Rank, source: EventSource) -> None:
        try:
            feed = ZmqFeed(self._sink(rank), source, self._context)
        except zmq.ZMQError as error:
            if rank not in self._refused:
                _log.warning("The KV events of %s cannot be read, so its cache is learned: %s.", rank.id, error)
            self._refused.add(rank)
            self._fleet.detach_mirror(rank)
            return
        self._refused.discard(rank)
        # An announced address may be out of reach, so the mirror counts for little until it has proved itself.
        feed.sink.mirror.partial = rank.endpoint.config.cache.address is None
        try:
            await self._restore(rank, feed)
        except BaseException:
            feed.close()
            raise
        self._start(rank, feed)

    def _silence_gone(self) -> None:
        """At once, since the lane of a rank that has gone may be another's by the next turn of the loop."""
        for rank, task in self._task_of.items():
            if rank.index == GONE:
                task.cancel()

    def _start(self, rank: Rank, feed: Feed) -> None:
        self.of_rank[rank] = feed
        self._task_of[rank] = self._tasks.keep(feed.follow)
        self._fleet.refresh()

    async def _stop(self, rank: Rank) -> None:
        feed = self.of_rank.pop(rank, None)
        if feed is None:
            return
        task = self._task_of.pop(rank)
        task.cancel()
        self._fleet.detach_mirror(rank)
        self._fleet.refresh()
        self._saved.pop(rank, None)
        try:
            await asyncio.wait([task])
        finally:
            if isinstance(feed, ZmqFeed):
                feed.close()

    def _sink(self, rank: Rank) -> Sink:
        fleet = self._fleet

        def add_adapter(name: str) -> None:
            if name not in rank.endpoint.adapters:
                fleet.add_adapters(rank.endpoint, {name: ""})

        def apply_reuse(event: ReuseEvent) -> bool:
            if fleet.reuse is None and isinstance(event, GroupRemoved):  # of a group that has never mattered
                return True
            reuse = fleet.start_reuse()
            lookaheads, is_placed = reuse.lookaheads, reuse.apply(rank, event)
            if reuse.lookaheads != lookaheads:  # a sidecar has to ask its fronts for other keys
                fleet.refresh()
            return is_placed

        def lose_reuse(has_restarted: bool) -> None:
            if fleet.reuse is not None:
                fleet.reuse.lose_events(rank)
                if has_restarted:
                    fleet.reuse.withdraw(rank)

        mirror = fleet.attach_mirror(rank)
        mirror.has_draft_model = rank.endpoint.config.cache.eagle
        return Sink(
            mirror=mirror,
            on_outcome=lambda outcome, count: self._metrics.kv_events(fleet.name, rank.id, outcome).inc(count),
            on_change=fleet.refresh,
            on_forget=lambda: fleet.forget_learned(rank),
            on_adapter=add_adapter,
            on_reuse=apply_reuse,
            on_break=lose_reuse,
        )

    async def _save(self, rank: Rank, feed: ZmqFeed, path: Path) -> None:
        mirror, position = feed.sink.mirror, feed.position
        if position is None or feed.is_amid_batch or position == self._saved.get(rank):
            return
        if mirror.is_hybrid:  # restored without their states, its blocks would all look usable
            return
        state = snapshots.State(
            mirror.model, mirror.block_size, mirror.partial, *position, feed.decoder.group, *mirror.lookahead
        )
        epoch, parts = mirror.epoch, []
        with feed.paused():
            for part in self._fleet.table.export(mirror.lane, _BLOCKS_A_TURN):
                parts.append(part)
                await asyncio.sleep(0)
        if rank.index == GONE or rank.mirror is not mirror or mirror.epoch != epoch:
            return
        if mirror.note_evictions():
            self._fleet.refresh()
        state.partial |= mirror.partial
        try:
            await asyncio.to_thread(snapshots.write, path, state, parts)
        except OSError as error:
            _log.warning("The snapshot %s cannot be written: %s.", path, error.strerror)
        self._saved[rank] = position

    async def _discard_snapshot(self, rank: Rank) -> None:
        """Of a rank that has gone, unless another has taken its name."""
        async with self._saving:
            if self._folder is not None and rank.id not in self._fleet.ids:
                with suppress(OSError):
                    await asyncio.to_thread(snapshots.path_of(self._folder, self._fleet.name, rank.id).unlink)

    async def _restore(self, rank: Rank, feed: ZmqFeed) -> None:
        """The feed goes on from the snapshot's batch, and drops it all if the engine's events do not follow on."""
        if self._folder is None:
            return
        mirror = feed.sink.mirror
        snapshot = await asyncio.to_thread(snapshots.read, snapshots.path_of(self._folder, self._fleet.name, rank.id))
        if snapshot is None or snapshot.state.model != mirror.model:
            return
        table, (state, blocks) = self._fleet.table, snapshot
        parts = [blocks[max(end - _BLOCKS_A_TURN, 0) : end] for end in range(len(blocks), 0, -_BLOCKS_A_TURN)]
        for are_all_there, part in product((False, True), parts):
            if rank.mirror is not mirror:
                return
            if are_all_there:
                table.link(mirror.lane, part[:, ALIAS], part[:, PARENT])
            else:
                table.restore(mirror.lane, part)
            await asyncio.sleep(0)
        mirror.lookahead = Lookahead(state.lookahead_tokens, state.reads_last)
        mirror.block_size, mirror.partial = state.block_size, state.partial
        feed.position, feed.decoder.group = Position(state.seq, state.digest), state.group


def event_sources(config: EndpointConfig, ranks: int, announced: Sequence[EventSource]) -> Sequence[EventSource]:
    """Where the router reads each rank's ZMQ events. Empty if it reads none."""
    cache = config.cache
    if cache.address is not None:
        return [
            EventSource(_offset(cache.address, rank), cache.replay and _offset(cache.replay, rank), cache.bind)
            for rank in range(ranks)
        ]
    may_subscribe = config.source == "events" or (cache.source is None and config.source == "learned")
    return announced if may_subscribe and len(announced) == ranks else ()


def _offset(address: str, rank: int) -> str:
    host, port = parse_host_port(address.removeprefix("tcp://"))
    return tcp_address(host, port + rank)
