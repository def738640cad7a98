"""Asks all the probe endpoints of a fleet at once, under one deadline."""

import asyncio
from collections.abc import Callable, Hashable
from math import inf
from operator import attrgetter
from ssl import SSLContext

import aiohttp
import numpy as np

from adp_policies import BoolArray, FloatArray, IntArray
from adp_router.cache.keys import Prompt, Scope
from adp_router.engines.client import Client
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.health import Outage
from adp_router.fleet.matching import ProbeReport
from adp_router.fleet.ranks import GONE, Endpoint, Rank
from adp_router.probe import frames
from adp_router.probe.rounds import Round, RowLayout
from adp_router.probe.target import Target
from adp_router.telemetry.metrics import Metrics
from adp_router.telemetry.tasks import Tasks

_CALL_TIMEOUT_S = 2.0  # a JSON call outlives the deadline: cutting it off would cost its connection
_STALL_S = 0.005
_AFTER_STALL_S = 0.002
_MAX_ROUND = 64
_DOWN_FOR_S = 5.0
_FRESH_S = 1.0
_WATCHED_FOR_S = 5.0
_LATE = ("timeout", "silent", "backed_up")
_HELLO = attrgetter("hello")


class Prober:
    def __init__(
        self,
        fleet: Fleet,
        session: aiohttp.ClientSession,
        router_id: str,
        metrics: Metrics,
        clock: Callable[[], float],
    ) -> None:
        self._fleet = fleet
        self._metrics = metrics
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._last_ticket = 0
        self._next_round: Round | None = None
        self._open: dict[int, Round] = {}
        """By each of its tickets."""
        self._tasks = Tasks()
        self._heard_down_s: dict[Rank, float] = {}
        """When each rank that counts as down was last reported so."""
        self._last_was_plain = False
        self._last_model: str | None = None
        self._watched_until_s = -inf
        self._load_layout = 0
        self._session = session
        self._router_id = router_id
        self.targets: list[Target] = []
        self._leaving: set[Target] = set()
        self._target_of: dict[Hashable, Target] = {}
        self._keepers: dict[Target, asyncio.Task[None]] | None = None
        """The tasks that keep the streams open, once started."""
        self._follow_fleet()
        fleet.watchers.append(self._follow_fleet)

    @property
    def some_are_down(self) -> bool:
        return bool(self._heard_down_s)

    def start(self) -> None:
        self._keepers = {}
        self._follow_endpoints()
        self._tasks.keep(self._keep_loads_fresh)

    def watch(self) -> None:
        """Somebody is looking at the ranks' load, so for a while it is kept fresh even where that takes JSON calls."""
        self._watched_until_s = self._clock() + _WATCHED_FOR_S

    def problem_of(self, target: Target) -> str | None:
        """`unreachable`, `refused` or `bad_reply`, or `late` if requests often go without its answer."""
        return target.problem or ("late" if target.misses.are_frequent(self._clock(), self._last_ticket) else None)

    async def close(self) -> None:
        self._keepers = None
        await self._tasks.close()
        self._send_next()
        for round_ in set(self._open.values()):
            self._finish(round_)
        for target in {*self.targets, *self._leaving}:
            await target.close()

    async def prepare(self, endpoint: Endpoint) -> None:
        """Open the stream of an endpoint that is about to be used, and get its peer token, if it offers them."""
        for target in self.targets:
            if endpoint in target.endpoints:
                await target.prepare(endpoint)

    async def probe(self, prompt: Prompt, ranks: BoolArray | None = None) -> tuple[int, ProbeReport | None]:
        """Gives the query's ticket and the matches, and brings the fleet's foreign load up to date.

        With `ranks`, only their endpoints are asked.
        """
        self._last_model = prompt.scope.model
        ticket, future = self._join(prompt, ranks)
        report = await future
        if report is None and ranks is None:  # ranks came or went meanwhile
            ticket, future = self._join(prompt, None)
            report = await future
        return ticket, report

    async def refresh(self, *, of_all: bool) -> None:
        """Ask for load and health alone: all endpoints, or those that have called a rank down."""
        if self.targets and self._last_model is not None:
            await self._ask_for_load(self._last_model, np.full(len(self._fleet.ranks), of_all))

    async def _keep_loads_fresh(self) -> None:
        """Load comes with the probes of requests, so without these the last of it would stand for ever."""
        while True:
            await asyncio.sleep(_FRESH_S)
            now_s, model = self._clock(), self._last_model or self._fleet.config.model
            may_call = model is not None and now_s < self._watched_until_s
            ranks = np.zeros(len(self._fleet.ranks), np.bool_)
            for target in self._healthy:
                if may_call or target.hello is not None:
                    ranks[[rank.index for endpoint in target.endpoints for rank in endpoint.ranks]] = True
            ranks &= now_s - self.load_read_s >= _FRESH_S / 2
            if ranks.any():
                await self._ask_for_load(model or "", ranks)

    async def _ask_for_load(self, model: str, ranks: BoolArray) -> None:
        await self._join(Prompt.unread(Scope(model), 0), ranks, is_refresh=True)[1]

    def _join(
        self, prompt: Prompt, ranks: BoolArray | None, *, is_refresh: bool = False
    ) -> tuple[int, asyncio.Future[ProbeReport | None]]:
        """Where one slow JSON call would hold up the others, or the targets differ, a query is a round by itself."""
        round_ = self._next_round
        is_alone = ranks is not None or (round_ is None and not all(map(_HELLO, self._healthy)))
        if round_ is not None and (is_alone or len(round_.prompts) == _MAX_ROUND):
            self._send_next()
        self._last_ticket = ticket = self._last_ticket + 1
        round_ = self._next_round or Round(ticket)
        round_.prompts.append(prompt)
        round_.futures.append(future := self._loop.create_future())
        if is_alone:
            round_.is_refresh = is_refresh
            self._send(round_, ranks)
        elif self._next_round is None:
            self._next_round = round_
            self._loop.call_soon(self._send_next)
        return ticket, future

    def _send_next(self) -> None:
        round_, self._next_round = self._next_round, None
        if round_ is not None:
            self._send(round_, None)

    def _send(self, round_: Round, ranks: BoolArray | None) -> None:
        fleet, now_s, queries = self._fleet, self._clock(), len(round_.prompts)
        round_.begin(self._row_layout, fleet.own.copy())
        round_.asked = ranks
        for target in self._healthy if ranks is None else self._targets_of(ranks):
            reason = target.ask(round_, now_s)
            if reason is None:
                round_.due[target] = queries
            else:
                self._count_failure(round_, target, reason, queries)
        if not round_.due:
            self._finish(round_)
            return
        self._open.update(dict.fromkeys(range(round_.first_ticket, round_.first_ticket + queries), round_))
        timeout_s = fleet.config.probe_timeout
        round_.timer = self._loop.call_later(timeout_s, self._expire, round_, now_s + timeout_s)
        if fleet.reuse is not None:
            self._loop.call_soon(self._search_chunks, round_)

    def _search_chunks(self, round_: Round) -> None:
        """While the probes are out."""
        if (reuse := self._fleet.reuse) is not None and round_.timer is not None:
            for at, prompt in enumerate(round_.prompts):
                round_.take_search(at, reuse.search_chunks(prompt))

    def _targets_of(self, ranks: BoolArray) -> list[Target]:
        chosen = {self._fleet.ranks[at].endpoint for at in ranks.nonzero()[0].tolist()}
        chosen |= {rank.endpoint for rank in self._heard_down_s}  # or nothing would show that they are up again
        return [target for target in self._healthy if not chosen.isdisjoint(target.endpoints)]

    def _expire(self, round_: Round, deadline_s: float | None) -> None:
        if deadline_s is not None and self._clock() - deadline_s > _STALL_S:
            # The loop was busy, and timers run before sockets are read: the answers may well be waiting.
            round_.timer = self._loop.call_later(_AFTER_STALL_S, self._expire, round_, None)
            return
        for target, queries in round_.due.items():
            self._count_failure(round_, target, "timeout", queries)
        self._finish(round_)

    def _deliver(self, target: Target, ticket: int, queries: int, rows: bytes | str) -> None:
        """One reply may span several rounds, of which the first may be over."""
        size = len(rows) // queries
        while True:
            round_, taken = self._open.get(ticket), 1
            if round_ is not None and target in round_.due:
                at = ticket - round_.first_ticket
                taken = queries if at + queries <= round_.queries else round_.queries - at
                if isinstance(rows, str):
                    self._count_failure(round_, target, rows, taken)
                else:
                    round_.take(target, at, taken, rows if taken == queries else rows[: taken * size])
                if (owed := round_.due.pop(target) - taken) > 0:
                    round_.due[target] = owed
                elif not round_.due:
                    self._finish(round_)
            if taken == queries:
                return
            ticket, queries, rows = ticket + taken, queries - taken, rows[taken * size :]

    def _deliver_reuse(self, target: Target, ticket: int, reuse: IntArray) -> None:
        round_ = self._open.get(ticket)
        if round_ is not None and target in round_.due:
            round_.take_reuse(target, ticket - round_.first_ticket, reuse)

    def _finish(self, round_: Round) -> None:
        if round_.timer is not None:
            round_.timer.cancel()
            round_.timer = None
            for at in range(round_.queries):
                del self._open[round_.first_ticket + at]
        is_current = round_.row_layout.layout == self._fleet.layout
        reports = round_.complete(self._reports(round_)) if is_current else [None] * len(round_.futures)
        for future, report in zip(round_.futures, reports, strict=True):
            if not future.done():
                future.set_result(report)

    def _reports(self, round_: Round) -> list[ProbeReport]:
        fleet = self._fleet
        table, is_plain = round_.answers()
        was_plain, self._last_was_plain = self._last_was_plain, is_plain
        if not (is_plain and was_plain) or self._some_are_direct or self._heard_down_s:
            return [
                ProbeReport(fleet.layout, rows[frames.MATCHED], rows[frames.PENDING], self._take_load(rows, round_))
                for rows in table
            ]
        fleet.foreign[:] = table[-1, frames.LOAD].T
        np.divide(table[-1, frames.KV_USAGE], frames.KV_USAGE_SCALE, fleet.kv_usage)
        self.load_read_s.fill(self._clock())
        matches = table[:, : frames.FLAGS].copy()  # jobs hold these for long
        return [
            ProbeReport(fleet.layout, matches[at, frames.MATCHED], matches[at, frames.PENDING], None)
            for at in range(len(matches))
        ]

    def _take_load(self, rows: IntArray, round_: Round) -> BoolArray | None:
        """Gives the ranks that were asked and did not answer, if any."""
        fleet, flags = self._fleet, rows[frames.FLAGS]
        # A sidecar knows our requests only if they pass through it.
        counts_ours = (flags & frames.COUNTS_ASKER != 0) | self._direct
        has_load = flags & frames.HAS_LOAD != 0
        foreign = np.maximum(rows[frames.LOAD].T - round_.own * counts_ours[:, None], 0)
        np.copyto(fleet.foreign, foreign, where=has_load[:, None])
        np.copyto(fleet.kv_usage, rows[frames.KV_USAGE] / frames.KV_USAGE_SCALE, where=has_load)
        self.load_read_s[has_load] = self._clock()
        asked = self._probed if round_.asked is None else self._probed & round_.asked
        for target in self._healthy if round_.asked is None else self._targets_of(round_.asked):
            for endpoint in target.endpoints:
                endpoint.probe_reports_load = bool(has_load[endpoint.ranks[0].index])
        if self._heard_down_s or (flags & frames.DOWN).any():
            self._mark_down(flags.tolist())
        unanswered = asked & fleet.available & (flags & frames.ANSWERED == 0)
        return unanswered if unanswered.any() else None

    def _mark_down(self, flags: list[int]) -> None:
        """A late answer is no sign of recovery. But a probe that stays dead must not keep its rank out."""
        now_s, earlier, self._heard_down_s = self._clock(), self._heard_down_s, {}
        for rank, flag in zip(self._fleet.ranks, flags, strict=True):
            if rank.endpoint.has_table:
                continue
            if flag & frames.DOWN:
                self._heard_down_s[rank] = now_s
            elif not flag & frames.ANSWERED and rank in earlier and now_s - earlier[rank] < _DOWN_FOR_S:
                self._heard_down_s[rank] = earlier[rank]
        if changed := earlier.keys() ^ self._heard_down_s.keys():
            for rank in changed:
                rank.report = Outage.REPORTED_DOWN if rank in self._heard_down_s else None
            self._fleet.refresh_health()

    def _count_failure(self, round_: Round, target: Target, reason: str, queries: int) -> None:
        if not round_.is_refresh:
            self._metrics.probe_failures(self._fleet.name, target.name, reason).inc(queries)
            if reason in _LATE:
                target.misses.add(self._clock(), round_.first_ticket, queries)

    def _follow_endpoints(self) -> None:
        """A target stays, with its stream, for as long as nothing that it was made from changes."""
        fleet = self._fleet
        timeout_s = max(_CALL_TIMEOUT_S, 2 * fleet.config.probe_timeout)
        groups: dict[tuple[str, str | None, SSLContext | None], list[Endpoint]] = {}
        for endpoint in fleet.endpoints:
            if (config := endpoint.config).source == "probe":
                groups.setdefault((config.probe_url, config.probe_token, endpoint.ssl), []).append(endpoint)
        earlier, self._target_of = self._target_of, {}
        for (url, token, ssl), endpoints in groups.items():
            key = url, token, ssl, timeout_s, *endpoints
            if key in earlier:
                self._target_of[key] = earlier.pop(key)
            else:
                client = Client(self._session, url, token, timeout_s, ssl)
                self._target_of[key] = Target(
                    fleet, endpoints, client, self._router_id, self._deliver, self._deliver_reuse
                )
        self.targets = list(self._target_of.values())
        if self._keepers is None:
            return
        for target in earlier.values():
            self._keepers.pop(target).cancel()
            self._leaving.add(target)
            self._tasks.start(self._retire(target))
        for target in self.targets:
            if target not in self._keepers:
                self._keepers[target] = self._tasks.keep(target.keep_stream)

    async def _retire(self, target: Target) -> None:
        for ticket in list(self._open):
            self._deliver(target, ticket, 1, b"")
        await target.close()
        self._leaving.remove(target)

    def _follow_fleet(self) -> None:
        self._follow_endpoints()
        ranks = self._fleet.ranks
        if self._load_layout != self._fleet.layout:  # the fleet has forgotten what was reported
            self._load_layout = self._fleet.layout
            self.load_read_s: FloatArray = np.full(len(ranks), -inf)
            """When a probe last gave each rank's load."""
        heard = ((rank, at_s) for rank, at_s in self._heard_down_s.items() if rank.index != GONE)
        self._heard_down_s = {rank: at_s for rank, at_s in heard if rank.report and not rank.endpoint.has_table}
        self._healthy = [target for target in self.targets if any(one.healthy for one in target.endpoints)]
        self._probed = np.array([rank.endpoint.is_probed for rank in ranks], np.bool_)
        self._direct = np.array([not rank.endpoint.is_sidecar for rank in ranks], np.bool_)
        self._some_are_direct = bool(self._direct.any())
        spans: dict[object, tuple[int, int]] = {}
        seats, before = np.zeros((len(ranks), 3), np.int64), 0
        for target in self.targets:
            own = [rank for endpoint in target.endpoints for rank in endpoint.ranks]
            spans[target] = before, len(own)
            for place, rank in enumerate(own):
                seats[rank.index] = before, len(own), place
            before += len(own)
        self._row_layout = RowLayout(self._fleet.layout, spans, seats)
