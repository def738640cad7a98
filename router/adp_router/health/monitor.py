"""Watches one endpoint: its health, what it tells of itself, and its load."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from urllib.parse import quote

import numpy as np

from adp_router.config.sections import HealthConfig
from adp_router.engines.base import Engine, Facts
from adp_router.engines.client import CallError, ShortageError, SilenceError, as_peer
from adp_router.engines.parts import Contradiction
from adp_router.fleet.feeds import Feeds
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.health import STALLED, Outage
from adp_router.fleet.lockstep import Basis
from adp_router.fleet.ranks import Endpoint
from adp_router.health.lockstep import read_signs
from adp_router.health.parts import contradiction_of, take_part
from adp_router.peer import legacy, table

_log = logging.getLogger(__name__)

_FIRST_CHECK_INTERVAL_S = 0.25
_DISCOVERY_WAIT_S = 2.0
_SLEEP_WAIT_S = 1.0
_TABLE_INTERVAL_S = 0.1
_CHECKS_FOR_EACH_LISTING = 5
_LOCKSTEP_TRIES = 3
_PART_TRIES = 12
_NOT_READ = (Basis.SIDECAR, Basis.TRAFFIC)


class Monitor:
    def __init__(
        self,
        fleet: Fleet,
        endpoint: Endpoint,
        engine: Engine,
        feeds: Feeds,
        config: HealthConfig,
        prepare_probe: Callable[[Endpoint], Awaitable[None]],
    ) -> None:
        self.endpoint = endpoint
        self.engine = engine
        self._fleet = fleet
        self._feeds = feeds
        self.config = config
        self.has_checked = asyncio.Event()
        self._prepare_probe = prepare_probe
        self._facts = Facts()
        self._was_ever_up = False
        self._streak = 0
        """Checks in a row that disagree with `endpoint.healthy`."""
        self._silences = 0
        """Checks in a row that had no answer at all."""
        self._part_tries = 0
        """Admissions in a row that were put off because the engine had not told its role."""
        self._contradictions: set[Contradiction] = set()
        self._reports_load = True
        self._table_is_doubted = asyncio.Event()
        self._may_be_new = asyncio.Event()

    @property
    def is_awake(self) -> bool:
        """It is healthy, and some rank of it neither sleeps nor is paused by its sidecar."""
        reports = {rank.report for rank in self.endpoint.ranks}
        return self.endpoint.healthy and bool(reports - {Outage.PAUSED, Outage.ASLEEP})

    def doubt_table(self) -> None:
        """A sidecar has refused a request, so its table may have changed."""
        self._table_is_doubted.set()

    async def read_table(self) -> None:
        with suppress(CallError):
            await self._call_health()

    async def watch_table(self) -> None:
        while True:
            await self._table_is_doubted.wait()
            self._table_is_doubted.clear()
            await self.read_table()
            await asyncio.sleep(_TABLE_INTERVAL_S)

    async def watch_lockstep(self) -> None:
        """Apart from the health checks, as the answer can take long."""
        endpoint = self.endpoint
        while True:
            await self._may_be_new.wait()
            self._may_be_new.clear()
            for _ in range(_LOCKSTEP_TRIES):  # vLLM's first answer takes seconds, as it lists its packages
                signs = await read_signs(self.engine, self._fleet.config)
                kept = {one: holds for one, holds in endpoint.lockstep_signs.items() if one in _NOT_READ}
                if kept | signs != endpoint.lockstep_signs:
                    endpoint.lockstep_signs = kept | signs
                    self._fleet.refresh()
                if Basis.ENGINE in signs or Basis.MODEL in signs:
                    break
                await asyncio.sleep(self.config.interval)

    async def watch_health(self) -> None:
        await self._follow_events()
        for checks in count(1):
            await self.check()
            self.has_checked.set()
            if self.endpoint.healthy and checks % _CHECKS_FOR_EACH_LISTING == 0:
                # An engine can be replaced between two checks, and discovery can have failed.
                await asyncio.gather(self.list_adapters(), self._discover())
                await self._learn_part()
            self._warn_of_contradictions()
            await self._follow_events()
            interval_s = self.config.interval
            await asyncio.sleep(interval_s if self._was_ever_up else min(interval_s, _FIRST_CHECK_INTERVAL_S))

    async def watch_load(self) -> None:
        while True:
            await asyncio.sleep(self.config.load_interval)
            if self.endpoint.healthy and not self.endpoint.probe_reports_load:
                await self.read_load()

    async def watch_leaving(self, is_in_use: Callable[[], bool]) -> None:
        """An endpoint that was removed still has its requests, and may freeze with them."""
        while is_in_use():
            await self.check()
            await asyncio.sleep(self.config.interval)

    async def check_now(self) -> None:
        """The engine has been told to resume, so one good answer is enough."""
        self._streak = 0 if self.endpoint.healthy else self.config.up_after
        await self.check()

    async def list_adapters(self) -> None:
        """A sidecar's table has them too, and is true to its engines once it has been asked for its list."""
        with suppress(CallError):
            listed = await self.engine.adapters(self.endpoint.peer_token)
            self._fleet.add_adapters(self.endpoint, listed, are_all=True)
            if self.endpoint.has_table:
                await self._call_health()

    async def check(self) -> None:
        endpoint, config = self.endpoint, self.config
        try:
            outage, problem = await self._find_outage()
        except ShortageError:
            return
        self._streak = self._streak + 1 if (outage is None) != endpoint.healthy else 0
        self._silences = self._silences + 1 if outage is Outage.FROZEN else 0
        if outage is Outage.FROZEN and self._silences < config.down_after and not endpoint.healthy:
            outage = endpoint.outage if self._was_ever_up else Outage.UNREACHABLE  # one slow answer moves no requests
        if not endpoint.ranks:
            self._set_outage(outage or Outage.REMOVED)
        elif outage is None:
            is_doubted = self._was_ever_up and endpoint.outage is not Outage.ASLEEP
            if not endpoint.healthy and self._streak >= (config.up_after if is_doubted else 1):
                await self._admit()
        elif not endpoint.healthy:
            self._set_outage(outage)
        elif self._streak >= config.down_after or outage is Outage.ASLEEP:
            level = logging.INFO if self._fleet.is_paused and outage in STALLED else logging.WARNING
            _log.log(level, "Endpoint %s is down: %s.", endpoint.name, problem)
            for rank in endpoint.ranks:
                self._fleet.forget_learned(rank)
            self._set_outage(outage)

    async def read_load(self) -> None:
        """What the engine counts beyond our own leases is traffic that bypasses this router."""
        fleet, ranks = self._fleet, self.endpoint.ranks
        layout, rows = fleet.layout, slice(ranks[0].index, ranks[-1].index + 1)
        own = fleet.own[rows].copy()
        try:
            loads = await self.engine.loads() if self._reports_load else None
        except CallError as error:
            loads = None if error.status == 404 else {}
        self._reports_load = loads is not None
        if layout != fleet.layout or self.endpoint.probe_reports_load:
            return
        self.endpoint.load_read_s = time.monotonic() if loads else None
        reported = np.zeros_like(own)
        fleet.kv_usage[rows] = 0
        # A server that holds some of a replica's ranks labels them by their global numbers.
        first = self.endpoint.first_rank if self.endpoint.first_rank in (loads or {}) else min(loads or {}, default=0)
        for rank in ranks:
            if loads and (load := loads.get(first + rank.number)):
                queued = load.queued_prefill_tokens
                reported[rank.number] = load.active_requests, queued, queued, load.context_tokens
                fleet.kv_usage[rank.index] = load.kv_usage
        fleet.foreign[rows] = np.maximum(reported - np.maximum(own, fleet.own[rows]), 0)

    async def _find_outage(self) -> tuple[Outage | None, object]:
        """With the words for the log."""
        try:
            await self._call_health()
        except ShortageError:
            raise
        except CallError as error:
            if isinstance(error, SilenceError) or legacy.FROZEN_HEADER in error.headers:
                return Outage.FROZEN, error
            return Outage.UNREACHABLE if error.status is None else Outage.UNHEALTHY, error
        is_asleep = self.endpoint.outage is Outage.ASLEEP
        with suppress(CallError, TimeoutError):  # a busy engine answers this only between its steps
            async with asyncio.timeout(_SLEEP_WAIT_S):
                is_asleep = await self.engine.is_asleep()
        return Outage.ASLEEP if is_asleep else None, "it is asleep"

    async def _call_health(self) -> None:
        endpoint = self.endpoint
        if not (endpoint.is_sidecar and endpoint.ranks):
            await self.engine.check_health()
            return
        headers = {table.HEADER: quote(self._fleet.config.model or ""), **as_peer(endpoint.peer_token)}
        table.follow(self._fleet, endpoint, table.read(await self.engine.check_health(headers)))

    async def _admit(self) -> None:
        self._reports_load = True
        self._facts = self._facts._replace(version=None)  # it may be another release now
        self.endpoint.server.version = None
        for rank in self.endpoint.ranks:
            rank.server.counting_routes.clear()
        may_serve, _ = await asyncio.gather(self._await_part(), self._meet())
        if not may_serve:
            return
        await self._follow_events()
        self._was_ever_up = True
        self._set_outage(None)
        self._may_be_new.set()
        _log.info("Endpoint %s is up, with %d rank(s).", self.endpoint.name, len(self.endpoint.ranks))

    async def _meet(self) -> None:
        with suppress(TimeoutError):  # only /health has to answer
            async with asyncio.timeout(_DISCOVERY_WAIT_S):
                await asyncio.gather(self._discover(), self._greet())
                if not self.endpoint.probe_reports_load:
                    await self.read_load()

    async def _await_part(self) -> bool:
        """False keeps it out until the next check: a leg of the wrong kind can end an engine."""
        endpoint, engine = self.endpoint, self.engine
        may_have_role = engine.will_tell_part or self._fleet.split is not None or endpoint.server.protocol is not None
        is_needed = may_have_role and endpoint.config.role is None
        engine.forget_part()
        is_known = False
        with suppress(TimeoutError):
            async with asyncio.timeout(None if is_needed else _DISCOVERY_WAIT_S):
                is_known = await self._learn_part()
        if is_needed and not is_known:
            self._part_tries += 1
            if self._part_tries < _PART_TRIES:
                return False
            message = "Endpoint %s does not answer when asked for its role, and counts as %s; give it the key role."
            _log.warning(message, endpoint.name, endpoint.server.role or "both")
        self._part_tries = 0
        return True

    async def _learn_part(self) -> bool:
        try:
            part = await self.engine.part()
        except CallError:
            return False
        if take_part(self.endpoint.server, part):
            self._fleet.refresh()
        return True

    def _warn_of_contradictions(self) -> None:
        if not self.endpoint.healthy:
            return
        one_of_each = {rank.server: rank for rank in self.endpoint.ranks}.values()
        found = set(filter(None, (contradiction_of(rank, self._fleet.split) for rank in one_of_each)))
        for problem, fix, _ in found - self._contradictions:
            _log.warning("Endpoint %s: %s; %s.", self.endpoint.name, problem, fix)
        self._contradictions = found

    async def _greet(self) -> None:
        token = self.endpoint.peer_token
        await asyncio.gather(self._prepare_probe(self.endpoint), self.list_adapters())
        # A sidecar shows its table, and its models if it has tenants, only to a peer.
        if self.endpoint.peer_token != token:
            await self.list_adapters()
            await self.read_table()

    async def _discover(self) -> None:
        try:
            found = await self.engine.discover()
        except CallError:
            return
        # What one failed call leaves out is not thereby withdrawn.
        facts = self._facts._replace(**{name: new for name, new in found._asdict().items() if new not in (None, ())})
        if facts == self._facts:
            return
        self._facts, endpoint = facts, self.endpoint
        self._may_be_new.set()
        endpoint.block_size = facts.block_size or endpoint.block_size
        endpoint.capacity_tokens = facts.capacity_tokens
        server = endpoint.server
        server.version, server.rank_count = facts.version, facts.ranks
        if facts.ranks and endpoint.config.ranks is None:
            self._fleet.resize(endpoint, facts.ranks)
        elif facts.ranks and facts.ranks != endpoint.config.ranks:
            message = "Endpoint %s reports %d rank(s), but is configured with %d."
            _log.warning(message, endpoint.name, facts.ranks, endpoint.config.ranks)
        self._fleet.refresh()

    async def _follow_events(self) -> None:
        await self._feeds.follow(self.endpoint, self.engine.client, self._facts.event_sources)

    def _set_outage(self, outage: Outage | None) -> None:
        if outage is not self.endpoint.outage:
            self.endpoint.outage, self._streak = outage, 0
            self._fleet.refresh()
