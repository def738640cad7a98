"""Recent decisions. Keeping one copies nothing and formats nothing: that is left to whoever asks for it."""

import time
from collections import OrderedDict
from itertools import compress, islice
from math import isfinite
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct

from adp_policies import BoolArray
from adp_policies.legs import Leg
from adp_policies.verdicts import Verdict
from adp_router.cache.keys import NO_TOKENS
from adp_router.dispatch.jobs import Job
from adp_router.experiments.shadow import Opinion
from adp_router.fleet.feeds import Feeds
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.matching import Trust
from adp_router.messages.placement import PlacementRequest
from adp_router.messages.record import RequestRecord
from adp_router.observe.expired import SHORT_ID, Expired
from adp_router.observe.inputs import RankInputs, read_inputs, realigned
from adp_router.observe.legs import reword, side_of

MAX_DECISIONS = 2048
MAX_BYTES = 32 * 2**20
INPUTS_LAST_S = 0.05  # reading them visits every rank, so the decisions of one moment share a reading

# Upper estimates, which a test holds against what is really allocated.
_DECISION_BYTES = 3072
_ATTEMPT_BYTES = 4096
_ARRAYS_BESIDE_COSTS = 24
_RANK_INPUTS_BYTES = 160

_OUTCOME_FIELDS = (
    *("status", "ended_by", "error", "cached_tokens", "output_tokens"),
    *("ttft_s", "duration_s", "prefill_s", "handover_s", "transfer_s"),
)
_ATTEMPT_FIELDS = (
    *("runner_up", "decided_by", "picked_by", "picker_reason", "cost_unit"),
    *("held_for", "retry", "shadow", "leg", "prices", "prefill"),
)
_NO_ATTEMPT = dict.fromkeys(_ATTEMPT_FIELDS) | {"ranks": ()}


def reason_for(fleet: Fleet, verdict: Verdict, job: Job) -> str | None:
    """Why the job goes to its rank, in a word."""
    if job.front is not None:
        return "front"
    if verdict.rank is None or verdict.decided_by != "cost":
        return verdict.decided_by
    expected = verdict.request.expected_tokens
    side = None if fleet.split is None else side_of(fleet, job, verdict)
    rivals = expected if side is None else expected[side]
    best = rivals.item(rivals.argmax())
    return "no_match" if not best else "best_match" if expected.item(verdict.rank) == best else "outweighed"


class Attempt(Struct, gc=False):
    verdict: Verdict
    why: str | None
    inputs: list[RankInputs]
    made_s: float
    """By the monotonic clock."""
    unanswered: BoolArray | None
    shortlist: BoolArray | None
    probe_age_s: float | None
    trust: Trust
    retry: str | None = None
    shadow: Opinion | None = None
    prices: tuple[float, float] | None = None
    unpaired: str | None = None
    side: BoolArray | None = None
    prefill: "Attempt | None" = None
    """The leg that came before this one."""

    @property
    def chosen(self) -> str | None:
        return None if self.verdict.rank is None else self.verdict.ranks.ids[self.verdict.rank]

    @property
    def prefill_rank(self) -> str | None:
        """Also while the attempt has no decode leg. A sidecar sees one leg, and no pair."""
        first = self.prefill or self
        return first.chosen if first.verdict.request.leg is Leg.PREFILL and first.why != "front" else None

    def note_leg(self, fleet: Fleet, job: Job) -> None:
        self.prices, self.unpaired, self.side = job.prices, job.unpaired, side_of(fleet, job, self.verdict)

    def describe(self) -> dict[str, Any]:
        described = self.verdict.describe()
        ranks = described.pop("ranks")
        reword(ranks, self.verdict, self.side)
        endpoints = [rank["id"].rpartition("/")[0] for rank in ranks]
        listed = set(endpoints if self.shortlist is None else compress(endpoints, self.shortlist))
        for at, (rank, inputs) in enumerate(zip(ranks, self.inputs, strict=True)):
            is_unanswered = self.unanswered is not None and bool(self.unanswered[at])
            is_listed = endpoints[at] in listed
            rank["outage"] = inputs.outage if rank["excluded"] == "down" else None
            rank["inputs"] = inputs.describe(
                self.made_s,
                self.probe_age_s,
                is_unanswered=is_unanswered,
                is_listed=is_listed,
                drifts=self.trust is Trust.LEARNED,
            )
        shadow = self.shadow and self.shadow.describe()
        first = self.prefill or self
        prices = first.prices and [price if isfinite(price) else None for price in first.prices]
        legs = {
            "leg": self.verdict.request.leg,
            "unpaired": self.unpaired,
            "prices": prices and {"paired_s": prices[0], "whole_s": prices[1]},
            "prefill": self.prefill and self.prefill.describe(),
        }
        return described | {"why": self.why, "retry": first.retry, "shadow": shadow, **legs, "ranks": ranks}


class Decision(Struct, gc=False):
    request_id: str | None
    pool: str
    tenant: str | None
    unix_s: float
    attempts: list[Attempt]
    rank: str | None = None
    prompt_tokens: int | None = None
    matched_tokens: int | None = None
    fallback: str | None = None
    arm: str | None = None
    record: RequestRecord | None = None
    """Set once the request is over."""
    size_bytes: int = 0

    def summary(self) -> dict[str, Any]:
        last, record = self.attempts[-1] if self.attempts else None, self.record
        first = last and (last.prefill or last)
        reason = first and first.verdict.reason
        return {
            "request_id": self.request_id,
            "client_request_id": None if record is None else record.client_request_id,
            "time": round(self.unix_s, 3),
            "pool": self.pool,
            "arm": self.arm,
            "tenant": self.tenant,
            "chosen": self.rank,
            "prefill_rank": last and last.prefill_rank,
            "unpaired": last and last.unpaired,
            "why": None if first is None else first.why,
            "picked_by": reason and reason.word,
            "held_s": None if first is None else round(first.verdict.held_s, 6),
            "prompt_tokens": self.prompt_tokens,
            "matched_tokens": self.matched_tokens,
            "fallback": self.fallback,
            "outcome": None if record is None else {name: getattr(record, name) for name in _OUTCOME_FIELDS},
        }

    def describe(self) -> dict[str, Any]:
        """The last attempt stands at the top, where `explain` has its only one."""
        attempts = [attempt.describe() for attempt in self.attempts]
        return self.summary() | (attempts.pop() if attempts else _NO_ATTEMPT) | {"earlier_attempts": attempts}


class Decisions:
    """The oldest make way when there are too many, or when they take too much memory."""

    def __init__(self) -> None:
        self.used_bytes = 0
        self.expired = Expired()
        self._kept: OrderedDict[str, Decision] = OrderedDict()
        self._inputs: WeakKeyDictionary[Fleet, tuple[float, BoolArray, list[RankInputs]]] = WeakKeyDictionary()

    def find(self, wanted: str) -> Decision | None:
        """By its id, or else the newest with that as the client's id or as the start of its own."""
        if wanted in self._kept:
            return self._kept[wanted]
        may_be_short = len(wanted) >= SHORT_ID
        for request_id, decision in reversed(self._kept.items()):
            is_named = decision.record is not None and decision.record.client_request_id == wanted
            if is_named or (may_be_short and request_id.startswith(wanted)):
                return decision
        return None

    def recent(self, count: int) -> list[Decision]:
        """The newest first."""
        return list(islice(reversed(self._kept.values()), count))

    def placed(
        self,
        fleet: Fleet,
        feeds: Feeds,
        job: Job,
        request: PlacementRequest,
        matched_tokens: int,
        why: str | None,
        shadow: Opinion | None,
    ) -> None:
        lease, now_s = job.lease, time.monotonic()
        assert lease is not None
        verdict, ranks = lease.verdict, len(lease.verdict.ranks.ids)
        verdict.request.tokens = NO_TOKENS
        decision = self._kept.get(request.request_id)
        if decision is None and job.follows_prefill:  # it has made way, and half of it would mislead
            return
        size = _ATTEMPT_BYTES + 8 * ranks * (_ARRAYS_BESIDE_COSTS + len(verdict.costs))
        if verdict.request.reuse is not None:
            size += _ATTEMPT_BYTES + 8 * ranks * len(verdict.request.reuse)
        read_s, available, inputs = self._inputs.get(fleet) or (0.0, None, [])
        # The fleet makes that array anew whenever ranks come, go or change their state.
        if available is not fleet.available or now_s - read_s > INPUTS_LAST_S:
            inputs, size = read_inputs(fleet, feeds), size + ranks * _RANK_INPUTS_BYTES
            self._inputs[fleet] = now_s, fleet.available, inputs
        if verdict.ranks.ids is not fleet.ids:  # ranks came or went while the job's task waited for its turn
            inputs = realigned(inputs, fleet.ids, verdict.ranks.ids)
        report = job.report
        probe_age_s = None if report is None or job.front is not None else lease.placed_s - job.probed_s
        unanswered, shortlist = (None, None) if report is None else (report.unanswered, job.shortlist)
        attempt = Attempt(verdict, why, inputs, now_s, unanswered, shortlist, probe_age_s, job.trust, job.retry, shadow)
        if decision is None:
            decision = self._kept[request.request_id] = Decision(
                request.request_id, fleet.name, request.tenant, time.time(), []
            )
            decision.arm = job.arm if fleet.config.arms else None
            size += _DECISION_BYTES
        if job.may_pair or job.unpaired or fleet.split is not None:
            attempt.note_leg(fleet, job)
        if job.follows_prefill:
            attempt.prefill = decision.attempts.pop()
        if attempt.prefill is None or job.leg is Leg.WHOLE:  # the hit that counts is that of the rank which prefills
            decision.prompt_tokens, decision.matched_tokens = job.prompt.length, matched_tokens
        decision.attempts.append(attempt)
        decision.rank, decision.fallback, decision.record = lease.rank.id, job.fallback, None
        self._charge(decision, size)

    def finished(self, record: RequestRecord) -> None:
        """A request that was refused is kept too, unless it never got as far as a pool: anyone can send those."""
        decision = self._kept.get(record.id)
        if decision is None and record.pool and not record.rank:
            arrived = time.time() - record.duration_s
            decision = self._kept[record.id] = Decision(record.id, record.pool, record.tenant, arrived, [])
            decision.prompt_tokens = record.prompt_tokens
            self._charge(decision, _DECISION_BYTES)
        if decision is not None:
            decision.record, decision.fallback, decision.arm = record, record.fallback, record.arm
            if decision.attempts and record.unpaired:  # only the reply shows that it ended in its prefill
                decision.attempts[-1].unpaired = record.unpaired
        elif record.rank and not record.is_errand:  # it has outlived its decision
            self.expired.add(record.id, time.time() - record.duration_s, record.rank, record)

    def _charge(self, decision: Decision, size: int) -> None:
        decision.size_bytes += size
        self.used_bytes += size
        while len(self._kept) > MAX_DECISIONS or self.used_bytes > MAX_BYTES:
            request_id, oldest = self._kept.popitem(last=False)
            self.used_bytes -= oldest.size_bytes
            self.expired.add(request_id, oldest.unix_s, oldest.rank, oldest.record)
