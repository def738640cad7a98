"""Why a request went where it did. A verdict keeps the arrays that the choice used, and is formatted only on demand."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from adp_policies.arrays import BoolArray, FloatArray, IntArray
from adp_policies.loads import LOAD_NAMES
from adp_policies.reasons import Reason, reason_for_pick
from adp_policies.views import Ranks, Request
from adp_policies.waves import Hold

_BY_COST_ALONE = ("lowest_cost", "short_match", "imbalance")


class Charge(NamedTuple):
    """What one placement added to a rank's load, in the order of `LOAD_NAMES`."""

    rank: int
    load: tuple[int, int, int, int]


class Verdict(Struct, gc=False):
    request: Request
    ranks: Ranks
    charges: list[Charge]
    """Those of the batch that have been added to `ranks`."""
    turn: int
    """How many of them came before this choice."""
    rank: int | None = None
    """None while no rank has room."""
    decided_by: Literal["pin", "warm_up", "conversation", "cost"] | None = None
    passed: Sequence[tuple[str, BoolArray]] = ()
    """The ranks that were left after the cap, if there is one, and after each filter."""
    costs: Sequence[tuple[str | tuple[str, ...], NDArray[Any]]] = ()
    """Weighted. A term with several parts has a name and a row for each."""
    total: FloatArray | None = None
    held_s: float = 0.0
    held_for: Literal["room", "wave", "cache"] | None = None
    hold: Hold | None = None
    """Set if the request should wait for a wave before it goes to `rank`."""
    picker: str | None = None
    rule: str | None = None
    """What the picker has noted of its choice."""
    cost_unit: str | None = None

    @property
    def reason(self) -> Reason | None:
        """None unless a picker chose."""
        if self.picker is None or self.total is None:
            return None
        return reason_for_pick(self.picker, self.rule, self.total, has_costs=bool(self.costs))

    def describe(self) -> dict[str, Any]:
        """As JSON. The load is what the choice saw, without this request."""
        ids, request = self.ranks.ids, self.request
        load = self._load().tolist()
        costs = self._costs()
        total = np.full(len(ids), np.inf) if self.total is None else self.total
        others = [at for at in total.argsort(kind="stable").tolist() if at != self.rank and np.isfinite(total[at])]
        reason = self.reason
        # Where something else than the cost settled it, the cheapest other rank need not have come second.
        is_by_cost = reason is None or reason.word in _BY_COST_ALONE
        return {
            "chosen": None if self.rank is None else ids[self.rank],
            "runner_up": ids[others[0]] if others and is_by_cost else None,
            "decided_by": self.decided_by,
            "picked_by": reason and reason.word,
            "picker_reason": reason and reason.sentence,
            "cost_unit": self.cost_unit,
            "held_s": round(self.held_s, 6),
            "held_for": self.held_for,
            "prompt_tokens": request.prompt_tokens,
            "ranks": [
                {
                    "id": name,
                    "matched_tokens": int(request.matched_tokens[at]),
                    "expected_tokens": int(request.expected_tokens[at]),
                    **{kind: int(tokens[at]) for kind, tokens in (request.reuse or {}).items()},
                    **dict(zip(LOAD_NAMES, load[at], strict=True)),
                    "kv_usage": float(self.ranks.kv_usage[at]),
                    "costs": {term: values[at] for term, values in costs.items()},
                    "total": float(total[at]) if np.isfinite(total[at]) else None,
                    "excluded": self._exclusion(at),
                }
                for at, name in enumerate(ids)
            ],
        }

    def _load(self) -> IntArray:
        load = self.ranks.load.copy()
        for charge in self.charges[self.turn :]:
            load[charge.rank] -= charge.load
        return load

    def _costs(self) -> dict[str, list[float]]:
        costs: dict[str, list[float]] = {}
        for names, values in self.costs:
            parts = (names,) if isinstance(names, str) else names
            rows = np.broadcast_to(values, (len(parts), len(self.ranks.ids)))
            costs.update(zip(parts, np.nan_to_num(rows).tolist(), strict=True))
        return costs

    def _exclusion(self, at: int) -> str | None:
        if not self.ranks.available[at]:
            return "down"
        if self.request.allowed is not None and not self.request.allowed[at]:
            return "not_allowed"
        return next((name for name, left in self.passed if not left[at]), None)
