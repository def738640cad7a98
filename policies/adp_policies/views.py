"""What a policy may know. Every array has one entry for each rank of the pool, and terms must not write to any.

docs/reference/policies.md lists the fields that later releases keep.
"""

from collections.abc import Hashable, Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from adp_policies.arrays import BoolArray, FloatArray, IntArray
from adp_policies.legs import Leg
from adp_policies.loads import CONTEXT, QUEUED, REQUESTS, TOKENS

if TYPE_CHECKING:  # reading a configuration must not load numba
    from adp_policies.latency import LatencyModel

_NO_TOKENS: NDArray[np.uint32] = np.zeros(0, np.uint32)


class Request(Struct, kw_only=True, gc=False):
    """One request that needs a rank."""

    id: int
    """Counts up in order of arrival."""
    prompt_tokens: int
    matched_tokens: IntArray
    """The prefix that each rank could resume from now."""
    expected_tokens: IntArray
    """The prefix that each rank should hold by the time it runs this request. Never less than the match.

    It includes the prefill that other kinds of reuse would save there."""
    work_s: FloatArray
    """How long each rank would take over what it does not hold, at its learned speed."""
    popularity: float = 0.0
    """About how many of the last hundred requests had a best match that ended where this one's does."""
    repeated_tokens: IntArray | int = 0
    """The tokens that a rank's active prompts and this one would repeat. Kept only for `resident_tokens`."""
    tokens: NDArray[np.uint32] = _NO_TOKENS
    arrived_s: float = 0.0
    wave_limit_s: float = 0.0
    """How long after its arrival it may still wait for a wave."""
    pin: int | None = None
    strict: bool = False
    """A strict pin waits for its rank; a relaxed one goes elsewhere when the rank is full."""
    conversation: Hashable | None = None
    allowed: BoolArray | None = None
    """The ranks that this request may use, if not all."""
    reuse: Mapping[str, IntArray] | None = None
    """What each rank has beyond its match, by the probe's names, and the `credited_tokens` that this is worth."""
    leg: Leg = Leg.WHOLE
    """For a decode leg, `work_s` is the time to fetch what a rank does not hold."""
    side: BoolArray | None = None
    """In a split pool, the ranks of its leg's role."""
    max_output_tokens: int | None = None


class Ranks(Struct, kw_only=True, gc=False):
    """The ranks' load. It includes the requests placed earlier in the same batch."""

    ids: Sequence[str]
    available: BoolArray
    load: IntArray
    """A row of `LOAD_NAMES` for each."""
    kv_usage: FloatArray
    """The share of the cache that running requests hold; 0 where nothing reports it."""
    latency: "LatencyModel"
    """For the built-in terms."""

    @property
    def active_requests(self) -> IntArray:
        return self.load[:, REQUESTS]

    @property
    def active_tokens(self) -> IntArray:
        """The uncached prompt tokens of the active requests."""
        return self.load[:, TOKENS]

    @property
    def queued_prefill_tokens(self) -> IntArray:
        """The uncached prompt tokens of the active requests that have no first token yet."""
        return self.load[:, QUEUED]

    @property
    def context_tokens(self) -> IntArray:
        """The whole prompts of the active requests."""
        return self.load[:, CONTEXT]


class Choice(Struct, kw_only=True, gc=False):
    """One request set against the ranks: the single argument of every term."""

    request: Request
    ranks: Ranks
    eligible: BoolArray
    """The ranks still in the running: available, below the hard cap, and passed by the filters so far."""
    held_tokens: IntArray
    """The request's expected tokens. For costs and the picker, the match gate has been applied."""
    work_s: FloatArray
    """How long each rank would take over the rest."""
    batch_size: int
    """How many requests of this batch were left once the pins had been placed."""
    batch_load: IntArray
    """The ranks' load at that same moment."""
    cursor: int
    """The rank after the one that the picker chose last."""
    last_picked: FloatArray
    """Higher for a rank that the picker chose more recently. It starts in a random order."""
    now_s: float
    rng: Random
    rule: str | None = None
    """A built-in picker notes here what has settled its choice."""

    @property
    def uncached_tokens(self) -> IntArray:
        """What each rank would have to prefill."""
        return np.maximum(self.request.prompt_tokens - self.held_tokens, 0)
