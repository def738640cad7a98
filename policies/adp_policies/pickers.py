"""The built-in pickers."""

from collections.abc import Callable
from functools import cache
from random import Random
from typing import Literal

import numpy as np
from pydantic import Field

from adp_policies.arrays import FloatArray
from adp_policies.terms import Picker
from adp_policies.views import Choice

_TieRule = Literal[
    "active_requests", "active_tokens", "context_tokens", "rotation", "least_recent", "random", "shuffle"
]


class Lowest(Picker):
    """The cheapest rank. The rules in `ties` narrow a tie in turn, and the lowest index settles what is left."""

    ties: tuple[_TieRule, ...] = ("rotation",)

    def pick(self, choice: Choice, costs: FloatArray) -> int:
        if self.ties == ("least_recent",):  # the default's rule runs no Python for each tie
            choice.rule = "least_recent"
            return _least_recent_of_cheapest()(costs, choice.last_picked)
        tied, choice.rule = _cheapest(costs), "first"
        for rule in self.ties:
            if len(tied) == 1:
                break
            tied = _narrow(tied, rule, choice)
            choice.rule = rule if len(tied) == 1 else "first"
        return tied[0]


@cache
def _least_recent_of_cheapest() -> Callable[[FloatArray, FloatArray], int]:
    from adp_policies.totals import least_recent_of_cheapest  # reading a configuration must not load numba

    return least_recent_of_cheapest


def _cheapest(costs: FloatArray) -> list[int]:
    tied: list[int] = (costs == costs[costs.argmin()]).nonzero()[0].tolist()
    return tied


def _narrow(tied: list[int], rule: _TieRule, choice: Choice) -> list[int]:
    if rule == "rotation":
        return [next((rank for rank in tied if rank >= choice.cursor), tied[0])]
    if rule == "least_recent":
        return [min(tied, key=choice.last_picked.item)]
    if rule == "random":
        return [choice.rng.choice(tied)]
    if rule == "shuffle":  # TensorRT-LLM's rule, which every rank can compute alone
        order: list[int] = choice.eligible.nonzero()[0].tolist()
        Random(choice.request.id).shuffle(order)
        return [min(tied, key=order.index)]
    load = getattr(choice.ranks, rule).tolist()
    least = min(load[rank] for rank in tied)
    return [rank for rank in tied if load[rank] == least]


class Softmax(Picker):
    """A random rank, with odds of `exp(-cost / temperature)`. The temperature is in the unit of the costs."""

    temperature: float = Field(1.0, gt=0)

    def pick(self, choice: Choice, costs: FloatArray) -> int:
        ranks: list[int] = choice.eligible.nonzero()[0].tolist()
        odds = np.exp((costs.min() - costs[ranks]) / self.temperature)
        return choice.rng.choices(ranks, odds.tolist())[0]


class Threshold(Picker):
    """The longest match if it covers more than `min_match` of the prompt and the ranks are in balance.

    They are out of balance when the busiest has both `max_spread` more requests than the idlest and `max_ratio` times
    as many. The costs choose among the ranks that are left.
    """

    min_match: float = Field(0.3, ge=0, le=1)
    max_spread: int = Field(64, ge=0)
    max_ratio: float = Field(1.5, ge=1)

    def pick(self, choice: Choice, costs: FloatArray) -> int:
        active = choice.ranks.active_requests[choice.eligible].tolist()
        is_tilted = max(active) - min(active) > self.max_spread and max(active) > self.max_ratio * min(active)
        length, least = choice.request.prompt_tokens, min(choice.uncached_tokens[choice.eligible].tolist())
        is_long = length - least > self.min_match * length
        choice.rule = "short_match" if not is_long else "imbalance" if is_tilted else "longest_match"
        if is_long and not is_tilted:
            costs = np.where(choice.uncached_tokens == least, costs, np.inf)
        return _narrow(_cheapest(costs), "rotation", choice)[0]
