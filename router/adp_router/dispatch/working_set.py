"""Admits sessions for as long as their prompts fit in the caches.

An admitted session has a *seat* as large as its last prompt, and the seats together may not exceed a budget. No cache
size is needed: the budget falls while seated sessions lose more of their prefixes than they can afford, and else rises.

There is no budget until the first such loss, and it goes once a third of it is unused. A session whose history is
still cached goes on whatever the budget, and so do embeddings, retries, strict pins and follow-ups to stored
responses. Nobody waits while fewer requests run than there are ranks. A seat is lost after a silence of three usual
pauses.
"""

from collections import OrderedDict
from math import inf

from adp_policies import BoolArray, Request
from adp_policies.kernels import usual_reply_s
from adp_policies.latency import LatencyModel
from adp_router.dispatch.jobs import Job, Lease
from adp_router.dispatch.means import Mean
from adp_router.dispatch.sessions import Session, Sessions
from adp_router.dispatch.waiting import Waiting
from adp_router.fleet.fleet import Fleet
from adp_router.messages.results import Usage

_MEAN_OVER = 64
_EVICTED_SHARE = 0.25
_SHARED_FROM = 0.1
_FLUSH_AFTER = 8
_LEAST_LOSS = 0.01
_LEAST_KEPT = 0.25
_SPARE = 1.5
_PAUSES_TO_END = 3.0
_LEAST_SILENCE_S = 1.0


class WorkingSet:
    def __init__(self, fleet: Fleet, max_wait_s: float) -> None:
        self.max_wait_s = max_wait_s
        self.rank_count = 1
        self.waiting = Waiting()
        """The turns of sessions that have no seat."""
        self.budget_tokens = inf
        self.seated_tokens = 0
        self._fleet = fleet
        self._sessions = Sessions()
        self._session_of: dict[Job, Session] = {}
        self._since_s: dict[Job, float] = {}
        """Of those that wait."""
        self._turns_of: dict[Session, dict[Job, None]] = {}
        """Those that wait, by session."""
        self._followers: dict[Job, None] = {}
        """Those that still wait, though another request has got their session a seat."""
        self._seats: dict[Session, int] = {}
        self._silent: OrderedDict[Session, float] = OrderedDict()
        """The seated sessions with no request under way, each with the time of its last reply."""
        self._evictions_in_a_row = 0
        self._tokens, self._reply_s, self._pause_s, self._miss_s, self._lost = (Mean(_MEAN_OVER) for _ in range(5))
        self._excess = 0.0
        """By how much the recent losses have been over what is affordable."""

    def __contains__(self, job: Job) -> bool:
        return job in self._session_of

    @property
    def due_s(self) -> float:
        """When a session that waits may next be admitted, unless a request comes or ends."""
        if not self.waiting:
            return inf
        expiry_s = next(iter(self._silent.values()), inf) + self._silence_s
        return min(self._since_s[next(iter(self.waiting))] + self.max_wait_s, expiry_s)

    def admits(self, job: Job, request: Request, ranks: BoolArray, latency: LatencyModel, now_s: float) -> bool:
        """Call this once for a job, with the ranks that it may use. If not, the job waits here."""
        fleet, prompt = self._fleet, job.prompt
        keys = fleet.keys_of(prompt)
        session, repeated = self._sessions.take_turn(job.conversation, keys, fleet.match_block_size, prompt.length)
        self._free_silent_seats(now_s)
        if session.replied_s is not None and not session.running:
            self._pause_s.add(min(max(job.arrived_s - session.replied_s, 0.0), 10 * self._silence_s))
        session.running += 1
        self._session_of[job] = session
        self._silent.pop(session, None)
        self._tokens.add(prompt.length)
        cached, is_seated = int(request.expected_tokens.max(where=ranks, initial=0)), session in self._seats
        cached = round(cached * (1 - session.unforeseen_loss))
        lost = max(1 - cached / repeated, 0.0) if repeated else 0.0
        if is_seated and repeated:
            self._lost.add(lost := self._for_want_of_room(session, lost))
        self._miss_s.add(latency.prefill_cost_s(repeated * is_seated))
        self._adjust(lost * is_seated, latency)
        # One whose own history is cached has been running, if only through another router or arm.
        is_warm = cached > (1 - _EVICTED_SHARE) * prompt.length and request.popularity < _SHARED_FROM
        if is_warm or ((is_seated or repeated) and lost < _EVICTED_SHARE):
            self._seat(session)
            return True
        # With its prefix gone, a session has no more to lose by waiting than a new one.
        self.seated_tokens -= self._seats.pop(session, 0)
        if (is_seated or not self.waiting) and self._has_room(session):
            self._seat(session)
            return True
        self.waiting.add(job)
        self._since_s[job] = now_s
        self._turns_of.setdefault(session, {})[job] = None
        return False

    def due(self, now_s: float) -> list[Job]:
        """Seats those that have waited their limit, and then others in turn while there is room."""
        self._free_silent_seats(now_s)
        jobs = []
        while self.waiting:
            job = next(iter(self._followers or self.waiting))
            if job not in self._followers and self._since_s[job] + self.max_wait_s > now_s:
                job = next(self.waiting.in_turn(now_s))
                if not self._has_room(self._session_of[job]):
                    break
            self.let_in(job, now_s)
            jobs.append(job)
        return jobs

    def let_in(self, job: Job, now_s: float) -> None:
        job.unseated_s = now_s - self._since_s[job]
        self._end_wait(job, served=True)
        self._seat(self._session_of[job])

    def hand_over(self, prefill: Job, decode: Job) -> None:
        self._session_of[decode] = self._session_of.pop(prefill)

    def release(self, job: Job, usage: Usage | None, now_s: float) -> None:
        if job in self.waiting:
            self._end_wait(job, served=False)
        session = self._session_of.pop(job)
        session.running -= 1
        session.replied_s = now_s
        if job.lease is not None:
            self._reply_s.add(now_s - job.lease.placed_s)
            session.unforeseen_loss = _unforeseen_loss(job, job.lease, usage)
        if not session.running and session in self._seats:
            self._silent[session] = now_s

    @property
    def _silence_s(self) -> float:
        """After which a session is taken to have ended."""
        return max(_PAUSES_TO_END * self._pause_s.value, _LEAST_SILENCE_S)

    @property
    def _running(self) -> int:
        return len(self._session_of) - len(self.waiting)

    def _for_want_of_room(self, session: Session, lost: float) -> float:
        """A flush or a restart takes each session's history once, and thrashing does so again and again."""
        had_lost, session.has_lost = session.has_lost, lost >= _EVICTED_SHARE
        self._evictions_in_a_row = self._evictions_in_a_row + 1 if session.has_lost else 0
        is_known_short = self.budget_tokens < inf and self._evictions_in_a_row < _FLUSH_AFTER
        return lost if had_lost or is_known_short else 0.0

    def _has_room(self, session: Session) -> bool:
        return self.seated_tokens + session.tokens <= self.budget_tokens or self._running < self.rank_count

    def _seat(self, session: Session) -> None:
        self.seated_tokens += session.tokens - self._seats.get(session, 0)
        self._seats[session] = session.tokens
        self._followers |= self._turns_of.pop(session, {})

    def _end_wait(self, job: Job, *, served: bool) -> None:
        self.waiting.remove(job, served=served)
        del self._since_s[job]
        if job in self._followers:
            del self._followers[job]
            return
        session = self._session_of[job]
        del self._turns_of[session][job]
        if not self._turns_of[session]:
            del self._turns_of[session]

    def _free_silent_seats(self, now_s: float) -> None:
        while self._silent and next(iter(self._silent.values())) + self._silence_s <= now_s:
            self.seated_tokens -= self._seats.pop(self._silent.popitem(last=False)[0])

    def _adjust(self, lost: float, latency: LatencyModel) -> None:
        excess = lost - self._affordable_loss(latency)
        self._excess += (excess - self._excess) / _MEAN_OVER
        if self.budget_tokens < inf:
            self.budget_tokens = max(self.budget_tokens - excess * self._tokens.value, 0.0)
            if self.budget_tokens > _SPARE * self.seated_tokens and self._excess < 0 and not self.waiting:
                self.budget_tokens = inf
        elif self._excess > 0:
            self.budget_tokens = self.seated_tokens

    def _affordable_loss(self, latency: LatencyModel) -> float:
        """The share of their prefixes that sessions may lose before fewer of them would get more done.

        The pressure is the time that a miss on every turn would add to a rank's work, in replies on an idle rank. It
        counts for the part of their time that sessions are being served, and the part of their prefixes that fits.
        """
        reply_s = self._reply_s.value
        if not reply_s:
            return 1.0
        pressure = self._running / self.rank_count * self._miss_s.value / usual_reply_s(latency.constants)
        pressure *= reply_s / (reply_s + self._pause_s.value) * max(1 - self._lost.value, _LEAST_KEPT)
        return max(1 / max(pressure * pressure, 1.0), _LEAST_LOSS)


def _unforeseen_loss(job: Job, lease: Lease, usage: Usage | None) -> float:
    """Where a rank's cache is only guessed at, the engine's count is all that shows an eviction."""
    if usage is None or (cached := usage.cached_of(job.prompt.length)) is None or not lease.expected_tokens:
        return 0.0
    lost = 1 - cached / lease.expected_tokens
    return lost if lost >= _EVICTED_SHARE and job.is_pinned and lease.rank.is_guessed else 0.0
