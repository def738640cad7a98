"""A request as dispatch sees it, from its arrival to the end of its lease."""

from collections.abc import Hashable
from typing import Literal

from msgspec import Struct

from adp_policies import BoolArray
from adp_policies.legs import Leg
from adp_policies.verdicts import Verdict
from adp_router.cache.kernels import Keys
from adp_router.cache.keys import Prompt
from adp_router.config.arms import CONTROL
from adp_router.fleet.learning import Stamps
from adp_router.fleet.matching import ProbeReport, Trust
from adp_router.fleet.ranks import Rank
from adp_router.prompts.apis import Api
from adp_router.reuse.hybrid import Resume

_EMBEDDINGS = Api.EMBEDDINGS.value

Unpaired = Literal["cheaper", "arm", "unsplittable", "no_prefill", "no_decode", "no_transfer", "transfer_failed"]
"""Why a request of a split pool runs on one rank."""


class Lease(Struct, eq=False, kw_only=True, gc=False):
    """The charge on a rank for one request. It is released exactly once."""

    rank: Rank
    verdict: Verdict
    reported_tokens: int
    matched_tokens: int
    expected_tokens: int
    uncached_tokens: int
    work_s: float
    """How long its prefill is expected to take."""
    unanswered: bool
    """The rank's probe did not answer."""
    placed_s: float
    prefilling: bool = True
    is_queued: bool = True
    """It counts as queued prefill: until its first token, or the estimate of it."""
    runs_alone: bool = False
    """No prefill was ahead of it, so its time tells the rank's speed."""
    ahead_s: float = 0.0
    """How long it is expected to wait for the prefills ahead of it."""
    place: int = 1
    """How many requests its rank had with it."""
    saw_first_token: bool = False
    was_paused: bool = False
    """Its reply waited for a slow client, so its time tells nothing of decoding."""
    prefilled_s: float = 0.0
    stalls_s: float = 0.0
    """The reading of the clock of its rank's stalls at that time, or until then at its placement."""
    pending_keys: Keys
    stamps: Stamps | None = None
    """Set once the rank has learned the prompt."""
    pinned_keys: Keys | None = None
    """What it keeps from eviction among the rank's learned blocks."""
    may_load: bool = False
    """The engine's count of cached tokens may include more than the prefix that the rank held."""
    resume: Resume | None = None
    """Set where the rank's states are predicted."""
    outlived_cache: bool = False
    """The rank was flushed while it ran, so it tells nothing of what the rank holds."""
    awaits_prefill: bool = False
    """It is a decode leg that was sent with its prefill leg, which has not answered yet."""


class Job(Struct, eq=False, kw_only=True, gc=False):
    prompt: Prompt
    arrived_s: float
    number: int = 0
    """Counts up in order of arrival."""
    streams: bool = True
    """If not, its first token is never seen, and the end of its prefill is estimated."""
    is_seen: bool = True
    """If not, nothing need come of it before its end, so its silence tells nothing."""
    max_output_tokens: int | None = None
    route: str = ""
    arm: str = CONTROL
    """One that the fleet no longer has stands for the control."""
    trust: Trust = Trust.REPORTS
    is_forwarded: bool = False
    """Its route may be answered without the model, so its reply tells nothing of the rank's health."""
    priority: int = 0
    """Higher goes first."""
    tenant: Hashable | None = None
    share: float = 1.0
    """The tenant's weight, above 0, against others of the same priority."""
    pin: Rank | None = None
    strict: bool = False
    conversation: Hashable | None = None
    ranks: frozenset[Rank] | None = None
    """Where it may go, if not everywhere."""
    shortlist: BoolArray | None = None
    """The ranks that its last probe was for, if not all."""
    front: str | None = None
    """The router that chose the rank, when this one is its sidecar."""
    max_hold_s: float | None = None
    """What that router left of its `max_hold`."""
    is_pinned: bool = True
    """False where the engine may run it on another rank of the server, so that it tells nothing of the rank."""
    report: ProbeReport | None = None
    probed_s: float = 0.0
    ticket: int = 0
    """Names its last probe, by which a sidecar finds the prompt's keys again."""
    retry: str | None = None
    """Why an earlier attempt failed."""
    fallback: str | None = None
    """Why it was placed by load alone."""
    popularity: float | None = None
    """Of its prefix, when it was first assessed."""
    held_for: Literal["room", "wave", "cache"] | None = None
    unseated_s: float = 0.0
    """How long its session waited for a seat."""
    lease: Lease | None = None
    leg: Leg = Leg.WHOLE
    """Where it may be paired, this is chosen with its rank."""
    may_pair: bool = False
    unpaired: Unpaired | None = None
    prices: tuple[float, float] | None = None
    """In seconds, of a pair and of the best rank alone, where they were compared."""
    follows_prefill: bool = False
    """Another job has been its prefill leg."""

    @property
    def generates(self) -> bool:
        return not self.is_forwarded and self.route != _EMBEDDINGS
