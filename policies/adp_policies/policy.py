"""Runs a policy: admits waiting requests, then places them as one batch. No I/O, no clock, no hidden randomness.

Placing has two steps. `decide` changes nothing, and `commit` writes a decision into the policy's memory.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from operator import attrgetter
from random import Random
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from adp_policies.arrays import BoolArray, FloatArray, IntArray
from adp_policies.reasons import unit_of
from adp_policies.spec import PolicySpec
from adp_policies.totals import add_rows, rule_out
from adp_policies.verdicts import Charge, Verdict
from adp_policies.views import Choice, Ranks, Request
from adp_policies.waves import plan_hold

_LEADING_TOKENS = 64
_ORDERS: dict[str, Callable[[Request], Any]] = {
    "longest": lambda request: -request.prompt_tokens,
    "work": lambda request: -request.work_s.min(),
    "prefix": lambda request: (request.tokens[:_LEADING_TOKENS].tolist(), -request.prompt_tokens),
}
_IS_STRICT = attrgetter("request.strict")


@dataclass(slots=True)
class _Home:
    rank_id: str
    prompt_tokens: int


class Decision(Struct, gc=False):
    """The verdicts on a batch, and what the policy will remember of them if it is committed."""

    verdicts: list[Verdict]
    """In the order of the batch."""
    ranks: Ranks
    """Those that were given or, for a batch of several, a copy that has the batch's load."""
    basis: object
    """Names the state of the policy's memory from which this was decided."""
    cursor: int
    last_picked: FloatArray
    """The policy's own, unless it is new or the batch has to write to it."""
    picked: list[int]
    """The ranks that the picker chose, in turn."""
    warmed: set[str]
    """Only the ranks that this batch warms."""
    homes: dict[Hashable, _Home]
    """Only those that this batch sets or renews, the latest last."""


class Policy:
    """A `PolicySpec` with its memory: the rotation, the warmed ranks and the conversations' homes."""

    def __init__(self, spec: PolicySpec) -> None:
        self.spec = spec
        self.warmed: set[str] = set()
        self._filters = tuple(spec.filters.items())
        self._costs = tuple(spec.costs.items())
        ((self._picker_name, self._picker),) = spec.picker.items()
        self._cost_unit = unit_of(spec.costs.values())
        self._cursor = self._picks = 0
        self._last_picked = np.zeros(0)
        self._homes: OrderedDict[Hashable, _Home] = OrderedDict()
        self._basis = object()

    def inherit(self, earlier: "Policy") -> None:
        """Take over the memory of the policy that this one replaces."""
        self.warmed, self._cursor = earlier.warmed, earlier._cursor
        self._basis = object()
        if self.spec.conversations is not None:
            self._homes = OrderedDict(list(earlier._homes.items())[-self.spec.conversations.max_sessions :])

    def preview(self, request: Request, ranks: Ranks, now_s: float, rng: Random) -> Verdict:
        """What `place` would say of this request alone. Neither the policy's memory nor `rng` changes."""
        return self.decide([request], ranks, now_s, copy(rng)).verdicts[0]

    def admit(self, queue: Iterable[Request], ranks: Ranks, now_s: float) -> list[Request]:
        """The requests that may leave the queue, in order. One that waits for a full rank is passed by later ones."""
        if self.spec.max_active is None:
            return list(queue)
        free = np.maximum(self.spec.max_active - ranks.active_requests, 0) * ranks.available
        room = int(free.sum())
        admitted: list[Request] = []
        for request in queue:
            if len(admitted) == room:
                break
            rank = self._awaited_rank(request, ranks, now_s)
            if rank is not None:
                if not free[rank]:
                    continue
                free[rank] -= 1
            admitted.append(request)
        return admitted

    def place(self, batch: Sequence[Request], ranks: Ranks, now_s: float, rng: Random) -> list[Verdict]:
        """Give each request a rank, or leave it waiting. In a batch of several, each adds to the load in `ranks`."""
        decision = self.decide(batch, ranks, now_s, rng)
        self.commit(decision)
        if decision.ranks is not ranks:
            ranks.latency, ranks.load[:] = decision.ranks.latency, decision.ranks.load
        return decision.verdicts

    def decide(self, batch: Sequence[Request], ranks: Ranks, now_s: float, rng: Random) -> Decision:
        """Say where each request should go. This draws from `rng`, and changes nothing else, even if a term raises."""
        decision = Decision([], ranks, self._basis, self._cursor, self._last_picked, [], set(), {})
        if len(decision.last_picked) != len(ranks.ids):
            decision.last_picked = -np.array([rng.random() for _ in ranks.ids])
        if len(batch) == 1:
            decision.verdicts.append(verdict := Verdict(batch[0], ranks, [], 0))
            if not self._place_by_pin(decision, verdict, now_s):
                self._place_freely(decision, verdict, 1, ranks.load, now_s, rng)
            return decision
        decision.ranks = replace(ranks, load=ranks.load.copy(), latency=ranks.latency.copy())
        decision.last_picked = decision.last_picked.copy()
        charges: list[Charge] = []
        decision.verdicts = [Verdict(request, decision.ranks, charges, 0) for request in batch]
        strict_first = sorted(decision.verdicts, key=_IS_STRICT, reverse=True)
        rest = [verdict for verdict in strict_first if not self._place_by_pin(decision, verdict, now_s)]
        if self.spec.order != "arrival":
            rest.sort(key=lambda verdict: _ORDERS[self.spec.order](verdict.request))
        load_at_start = decision.ranks.load.copy()
        for verdict in rest:
            verdict.turn = len(charges)
            self._place_freely(decision, verdict, len(rest), load_at_start, now_s, rng)
            if decision.picked:
                decision.last_picked[decision.picked[-1]] = self._picks + len(decision.picked)
        return decision

    def commit(self, decision: Decision) -> None:
        """Remember a decision. Only the policy's memory changes: the ranks' load is the caller's to charge."""
        if decision.basis is not self._basis:
            raise ValueError("the decision was not made from this policy's present memory; decide again")
        self._basis = object()
        self._cursor, self._last_picked = decision.cursor, decision.last_picked
        for rank in decision.picked:
            self._last_picked[rank] = self._picks = self._picks + 1
        self.warmed |= decision.warmed
        if decision.homes and self.spec.conversations is not None:
            for conversation, home in decision.homes.items():
                self._homes[conversation] = home
                self._homes.move_to_end(conversation)
            while len(self._homes) > self.spec.conversations.max_sessions:
                self._homes.popitem(last=False)

    def _place_freely(
        self, decision: Decision, verdict: Verdict, batch_size: int, batch_load: IntArray, now_s: float, rng: Random
    ) -> None:
        request, ranks = verdict.request, verdict.ranks
        eligible = self._open_ranks(request, ranks)
        if self.spec.max_active is not None:
            verdict.passed = [("max_active", eligible)]
        home = None if request.conversation is None else self._home(request, ranks, decision.homes)
        if home is not None and eligible[home]:
            verdict.decided_by = "conversation"
            self._settle(decision, verdict, home, None, now_s, count_tokens=True)
        elif any(eligible.data):
            choice = Choice(
                request=request,
                ranks=ranks,
                eligible=eligible,
                held_tokens=request.expected_tokens,
                work_s=request.work_s,
                batch_size=batch_size,
                batch_load=batch_load,
                cursor=decision.cursor,
                last_picked=decision.last_picked,
                now_s=now_s,
                rng=rng,
            )
            decision.picked.append(rank := self._choose(choice, verdict))
            decision.cursor = rank + 1
            self._settle(decision, verdict, rank, choice.eligible, now_s, count_tokens=True)
        else:
            verdict.held_for = "room"

    def _awaited_rank(self, request: Request, ranks: Ranks, now_s: float) -> int | None:
        """The one rank that this request insists on, if any."""
        home = self._home(request, ranks, {})
        if home is None:
            return request.pin if request.strict else None
        assert self.spec.conversations is not None
        threshold = self.spec.conversations.hold_above_tokens
        if threshold is None or now_s - request.arrived_s >= self.spec.max_hold:
            return None
        cached_tokens = min(request.prompt_tokens, self._homes[request.conversation].prompt_tokens)
        return home if cached_tokens >= threshold else None

    def _place_by_pin(self, decision: Decision, verdict: Verdict, now_s: float) -> bool:
        request, ranks = verdict.request, verdict.ranks
        rank = request.pin
        if rank is None and self.spec.warm_up:
            for at, name in enumerate(ranks.ids):
                is_usable = ranks.available[at] and (request.side is None or request.side[at])
                if name not in self.warmed and name not in decision.warmed and is_usable:
                    rank = at
                    break
        if rank is None or not self._open_ranks(request, ranks)[rank]:
            return False
        if request.conversation is not None and self._home(request, ranks, decision.homes) is not None:
            return False
        if self.spec.warm_up:
            decision.warmed.add(ranks.ids[rank])
        verdict.decided_by = "warm_up" if request.pin is None else "pin"
        self._settle(decision, verdict, rank, None, now_s, count_tokens=self.spec.count_pinned_tokens)
        return True

    def _open_ranks(self, request: Request, ranks: Ranks) -> BoolArray:
        usable = ranks.available if request.allowed is None else ranks.available & request.allowed
        return usable if self.spec.max_active is None else usable & (ranks.active_requests < self.spec.max_active)

    def _choose(self, choice: Choice, verdict: Verdict) -> int:
        for name, term in self._filters:
            narrowed = choice.eligible & term.allow(choice)
            if np.count_nonzero(narrowed):
                choice.eligible = narrowed
                verdict.passed = [*verdict.passed, (name, narrowed)]
        if self.spec.match_gate:
            self._gate(choice)
        total = np.zeros(len(choice.eligible))
        costs: list[tuple[str | tuple[str, ...], Any]] = []
        for name, cost in self._costs:
            values = cost.cost(choice) if cost.weight == 1 else cost.weight * cost.cost(choice)
            if parts := cost.parts:
                add_rows(total, np.asarray(values, np.float64))
                costs.append((parts, values))
            else:
                total += values
                costs.append((name, np.array(values)))  # it may be the very array to which the batch is charged
        verdict.costs, verdict.total, verdict.decided_by = costs, total, "cost"
        if not rule_out(total, choice.eligible):
            raise ValueError("the costs are not finite")
        rank = int(self._picker.pick(choice, total))
        if not 0 <= rank < len(total) or not choice.eligible[rank]:
            raise ValueError("the picker chose a rank that is not eligible")
        verdict.picker, verdict.rule, verdict.cost_unit = self._picker_name, choice.rule, self._cost_unit
        return rank

    def _gate(self, choice: Choice) -> None:
        """Ignore every match unless the best eligible one covers more than `match_gate` of the prompt."""
        length = choice.request.prompt_tokens
        best = int(choice.request.expected_tokens[choice.eligible].max())
        if best / max(length, 1) <= self.spec.match_gate:
            choice.held_tokens = np.zeros_like(choice.held_tokens)
            choice.work_s = choice.ranks.latency.work_s(length, choice.held_tokens)

    def _settle(
        self,
        decision: Decision,
        verdict: Verdict,
        rank: int,
        choices: BoolArray | None,
        now_s: float,
        *,
        count_tokens: bool,
    ) -> None:
        request, ranks = verdict.request, verdict.ranks
        verdict.rank, verdict.turn = rank, len(verdict.charges)
        if request.wave_limit_s and self.spec.waves and ranks.latency.groups[rank] in ranks.latency.timed_groups:
            verdict.hold = plan_hold(request, ranks, rank, choices, now_s)
            if verdict.hold is not None:
                verdict.held_for = "wave"
                return
        if len(decision.verdicts) > 1:
            charge(verdict, rank, now_s, count_tokens=count_tokens)
        if request.conversation is None or self.spec.conversations is None:
            return
        if self._home(request, ranks, decision.homes) in (None, rank):  # a turn that overflows keeps its old home
            decision.homes.pop(request.conversation, None)
            decision.homes[request.conversation] = _Home(ranks.ids[rank], request.prompt_tokens)

    def _home(self, request: Request, ranks: Ranks, newer: Mapping[Hashable, _Home]) -> int | None:
        """The rank that the request's conversation is bound to, unless that rank is gone or down."""
        home = newer.get(request.conversation) or self._homes.get(request.conversation)
        if home is None or home.rank_id not in ranks.ids:
            return None
        rank = ranks.ids.index(home.rank_id)
        return rank if ranks.available[rank] else None


def charge(verdict: Verdict, rank: int, now_s: float, *, count_tokens: bool) -> None:
    """Add a placement to the load that the rest of its batch sees."""
    request, ranks = verdict.request, verdict.ranks
    uncached_tokens = max(request.prompt_tokens - request.expected_tokens.item(rank), 0) * count_tokens
    load = 1, uncached_tokens, uncached_tokens, request.prompt_tokens * count_tokens
    ranks.load[rank] += load
    ranks.latency.start_prefill(rank, request.work_s.item(rank) * count_tokens, uncached_tokens, now_s)
    verdict.charges.append(Charge(rank, load))
