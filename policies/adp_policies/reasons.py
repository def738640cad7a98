"""What settled a picker's choice, in a word and in a sentence. Both are worked out only when someone asks."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from adp_policies.arrays import FloatArray
from adp_policies.terms import POINTS, Cost

_OF_TIES = {
    "rotation": "it was next in turn",
    "least_recent": "it had been picked longest ago",
    "random": "it was drawn at random",
    "shuffle": "it came first in this request's shuffle",
    "active_requests": "it had the fewest requests",
    "active_tokens": "it had the fewest active tokens",
    "context_tokens": "it had the fewest context tokens",
    "first": "it is listed first",
}
_OF_PICKERS = {
    "only_rank": "No other rank could take it.",
    "lowest_cost": "It had the lowest cost.",
    "softmax": "It was drawn at random, with better odds for a lower cost.",
    "longest_match": "It had the longest match, which covered more than min_match, and the ranks were in balance.",
    "short_match": "No match covered more than min_match of the prompt, so the lowest cost was taken.",
    "imbalance": "The ranks were out of balance, so matches were ignored and the lowest cost was taken.",
}


class Reason(NamedTuple):
    word: str
    sentence: str


def reason_for_pick(picker: str, rule: str | None, total: FloatArray, *, has_costs: bool) -> Reason:
    """`total` is each rank's cost, and infinite for those that were not eligible."""
    if np.count_nonzero(np.isfinite(total)) == 1:
        word = "only_rank"
    elif rule not in _OF_TIES:
        word = rule or picker
    elif not has_costs:
        return Reason(rule, f"The policy has no costs, and {_OF_TIES[rule]}.")
    elif (tied := np.count_nonzero(total == total.min())) > 1:
        return Reason("tie", f"{tied} ranks had the lowest cost, and {_OF_TIES[rule]}.")
    else:
        word = "lowest_cost"
    return Reason(word, _OF_PICKERS.get(word, f"The picker {word} chose it."))


def unit_of(costs: Collection[Cost]) -> str | None:
    """Of their sum. A weight is a rate of exchange into the unit of the costs that have none, if those agree."""
    units = {cost.unit for cost in costs if cost.weight == 1}
    return units.pop() if len(units) == 1 else POINTS if costs else None
