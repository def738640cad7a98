"""The built-in filters."""

from math import ceil

import numpy as np
from pydantic import Field

from adp_policies.arrays import BoolArray, IntArray
from adp_policies.loads import REQUESTS
from adp_policies.terms import Filter
from adp_policies.views import Choice


class FairShare(Filter):
    """TensorRT-LLM's cap: a multiple of the even share of requests, but never below the busiest rank's count."""

    multiplier: float = Field(2.0, ge=1)

    def cap(self, active_requests: IntArray, arriving: int) -> int:
        """The number of requests at which a rank stops being eligible."""
        even_share = ceil((int(active_requests.sum()) + arriving) / len(active_requests))
        return max(ceil(self.multiplier * even_share), int(active_requests.max()))

    def allow(self, choice: Choice) -> BoolArray:
        available, side = choice.ranks.available, choice.request.side
        sharing = available if side is None else available & side
        cap = self.cap(choice.batch_load[sharing, REQUESTS], choice.batch_size)
        return choice.ranks.active_requests < cap


class LoadBound(Filter):
    """Keeps a rank's requests, this one included, within `max(factor * mean, mean + slack)`.

    The slack keeps affinity at low load, where one request is a large part of the mean.
    """

    factor: float = Field(1.25, ge=1)
    slack: int = Field(4, ge=1)

    def allow(self, choice: Choice) -> BoolArray:
        active = choice.ranks.active_requests
        mean = (int(active.dot(choice.eligible)) + 1) / int(np.count_nonzero(choice.eligible))
        return active < int(max(self.factor * mean, mean + self.slack))


class KvHeadroom(Filter):
    """Passes over ranks whose running requests hold more than `max_usage` of the cache."""

    max_usage: float = Field(0.9, gt=0, le=1)

    def allow(self, choice: Choice) -> BoolArray:
        return choice.ranks.kv_usage <= self.max_usage
