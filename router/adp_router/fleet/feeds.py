"""Starts and stops the event feeds of a fleet's ranks, and keeps their snapshots."""

import asyncio
import errno
import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import product, zip_longest
from pathlib import Path
from weakref import WeakKeyDictionary

import zmq

from adp_router.cache.kernels import ALIAS, PARENT
from adp_router.cache.keys import Lookahead
from adp_router.engines.addresses import EventSource
from adp_router.engines.client import Client
from adp_router.engines.events import ReuseEvent
from adp_router.engines.feed import Feed, Sink
from adp_router.engines.nodes import Nodes
from adp_router.engines.trtllm import PolledFeed
from adp_router.engines.zmq_feed import Position, ZmqFeed
from adp_router.engines.zmq_replay import FILES_FIX, Context
from adp_router.fleet import snapshots
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import GONE, Endpoint, Rank
from adp_router.fleet.sources import NODES_FIX, event_sources, missing_nodes
from adp_router.reuse.hybrid import GroupRemoved
from adp_router.telemetry.metrics import Metrics
from adp_router.telemetry.shortage import keep_files_in_reserve
from adp_router.telemetry.tasks import Tasks

_log = logging.getLogger(__name__)

_BLOCKS_A_TURN = 5_000  # saved or restored in one turn of the loop
_RANKS_A_TURN = 32
_LOOKS_TO_WARN = 5
_SHARE_OF_FILES = 0.25  # replays may take twice as many, and the rest are for requests


class Feeds:
    def __init__(self, fleet: Fleet, context: Context, metrics: Metrics, folder: Path | None) -> None:
        self.of_rank: dict[Rank, Feed] = {}
        self._fleet = fleet
        self._context = context
        self._metrics = metrics
        self._folder = folder
        self._tasks = Tasks()
        self._task_of: dict[Rank, asyncio.Task[None]] = {}
        self._saved: dict[Rank, tuple[Position, int]] = {}
        """With the mirror's epoch, since a flush empties it between two batches."""
        self._refused: set[Rank] = set()
        self._saving = asyncio.Lock()
        self._nodes: WeakKeyDictionary[Endpoint, Nodes] = WeakKeyDictionary()
        self._looks_apart: WeakKeyDictionary[Endpoint, int] = WeakKeyDictionary()
        self._is_refresh_due = False
        fleet.watchers.append(self._silence_gone)

    async def follow(self, endpoint: Endpoint, client: Client, announced: Sequence[EventSource]) -> None:
        """Bring the endpoint's feeds in line with its ranks, its configuration and the addresses that it announced."""
        gone = [rank for rank in self.of_rank if rank.index == GONE]
        await self._stop(gone)
        for rank in gone:
            await self._discard_snapshot(rank)
        self._refused = {rank for rank in self._refused if rank.index != GONE}
        if endpoint.config.engine == "trtllm":
            for rank in endpoint.ranks:
                if rank.source != "events" and endpoint.config.source == "events" and endpoint.healthy:
                    self._start(rank, PolledFeed(self._sink(rank), client, endpoint.block_size))
            return
        wanted = await self._sources(endpoint, announced)
        changed = [rank for rank, source in wanted.items() if source != self._source_of(rank)]
        await self._stop(changed)
        for count, rank in enumerate(changed, 1):
            if (source := wanted[rank]) is not None and rank.index != GONE:
                await self._subscribe(rank, source)
            if not count % _RANKS_A_TURN:
                await asyncio.sleep(0)
        self._warn_of_nodes(endpoint, announced)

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
        await self._stop(list(self.of_rank))

    async def _sources(self, endpoint: Endpoint, announced: Sequence[EventSource]) -> dict[Rank, EventSource | None]:
        """A rank on a node whose name has never been resolved has none."""
        if not endpoint.config.cache.nodes or not endpoint.ranks:
            return dict(zip_longest(endpoint.ranks, event_sources(endpoint.config, len(endpoint.ranks), announced)))
        if (nodes := self._nodes.get(endpoint)) is None:
            nodes = self._nodes[endpoint] = Nodes(endpoint.config.cache.nodes, self._tasks)
        await nodes.look_again()
        sources = event_sources(endpoint.config, len(endpoint.ranks), announced)
        return dict(zip_longest(endpoint.ranks, map(nodes.locate, sources)))

    def _source_of(self, rank: Rank) -> EventSource | None:
        feed = self.of_rank.get(rank)
        return feed.source if isinstance(feed, ZmqFeed) else None

    def _warn_of_nodes(self, endpoint: Endpoint, announced: Sequence[EventSource]) -> None:
        """vLLM does not say that it has several nodes. It shows only in ranks that stay apart while others connect."""
        feeds = {rank: feed for rank in endpoint.ranks if isinstance(feed := self.of_rank.get(rank), ZmqFeed)}
        apart = [(rank, feed) for rank, feed in feeds.items() if not feed.is_connected and not feed.source.bind]
        advice = missing_nodes(endpoint.config, len(endpoint.ranks), announced) if feeds else None
        is_split = endpoint.healthy and 0 < len(apart) < len(feeds)
        if advice is None and not is_split:
            self._looks_apart.pop(endpoint, None)
            return
        looks = self._looks_apart[endpoint] = self._looks_apart.get(endpoint, 0) + 1
        if advice is not None and looks == 1:
            _log.warning("Endpoint %s is mirrored only in part: %s; %s.", endpoint.name, *advice)
        elif advice is None and looks == _LOOKS_TO_WARN:
            message = "No KV events of %s and %d more rank(s) are at %s. If the replica has several nodes, %s."
            _log.warning(message, apart[0][0].id, len(apart) - 1, apart[0][1].source.address, NODES_FIX)

    async def _subscribe(self, rank: Rank, source: EventSource) -> None:
        try:
            keep_files_in_reserve(_SHARE_OF_FILES)
            feed = ZmqFeed(self._sink(rank), source, self._context)
        except (zmq.ZMQError, OSError) as error:
            if rank not in self._refused:
                fix = f"; {FILES_FIX}" if error.errno == errno.EMFILE else ""
                _log.warning("The KV events of %s cannot be read, so its cache is learned: %s%s.", rank.id, error, fix)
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
        self._refresh_soon()

    async def _stop(self, ranks: Sequence[Rank]) -> None:
        feeds = {rank: self.of_rank.pop(rank) for rank in ranks if rank in self.of_rank}
        if not feeds:
            return
        tasks = [self._task_of.pop(rank) for rank in feeds]
        for rank, task in zip(feeds, tasks, strict=True):
            task.cancel()
            self._fleet.detach_mirror(rank)
            self._saved.pop(rank, None)
        self._fleet.refresh()
        try:
            await asyncio.wait(tasks)
        finally:
            for feed in feeds.values():
                if isinstance(feed, ZmqFeed):
                    feed.close()

    def _refresh_soon(self) -> None:
        """A refresh goes over all ranks, and all may ask for one in the same turn of the loop."""

        def refresh() -> None:
            self._is_refresh_due = False
            self._fleet.refresh()

        if not self._is_refresh_due:
            self._is_refresh_due = True
            asyncio.get_running_loop().call_soon(refresh)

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
                self._refresh_soon()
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
            on_change=self._refresh_soon,
            on_forget=lambda: fleet.forget_learned(rank),
            on_adapter=add_adapter,
            on_reuse=apply_reuse,
            on_break=lose_reuse,
        )

    async def _save(self, rank: Rank, feed: ZmqFeed, path: Path) -> None:
        mirror, position = feed.sink.mirror, feed.position
        if position is None or feed.is_amid_batch or (position, mirror.epoch) == self._saved.get(rank):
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
        self._saved[rank] = position, epoch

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
