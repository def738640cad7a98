"""Each arm's policy with its memory, and the rule that stands in when a policy fails."""

import logging
from collections.abc import Callable, Sequence
from random import Random
from typing import Protocol

from adp_policies import Ranks, Request
from adp_policies.policy import Policy
from adp_policies.spec import PolicySpec
from adp_policies.verdicts import Verdict
from adp_router.dispatch.jobs import Job
from adp_router.dispatch.patience import Patience

_log = logging.getLogger(__name__)

_BY_LOAD = PolicySpec(preset="least-load")  # reading a preset blocks, and placers are made on the event loop


class Onlooker(Protocol):
    """Sees each batch after its policy has decided, and before any of it is charged. It must change nothing."""

    spec: PolicySpec

    def see(self, jobs: Sequence[Job], verdicts: Sequence[Verdict], ranks: Ranks, now_s: float) -> None:
        """`ranks` has the load from before the batch."""


class Placer:
    def __init__(self, pool: str, spec: PolicySpec, earlier: "Placer | None") -> None:
        self._decode: Placer | None = earlier and earlier._decode
        self._has_own_decode = False
        self.spec = spec
        self.is_capped = spec.decode_max_active is not None
        self.policy = Policy(spec)
        self._pool = pool
        self._by_load = Policy(_BY_LOAD.model_copy(update={"max_active": spec.max_active}))
        self._has_failed = False
        self.patience = None if spec.objectives is None else Patience(spec.objectives)
        if earlier is not None:
            self.policy.inherit(earlier.policy)
            if earlier.spec.objectives == spec.objectives:
                self.patience = earlier.patience

    @property
    def decode(self) -> "Placer":
        """Chooses among decode ranks. Their `max_active` is applied before it is asked."""
        if self._decode is None or not self._has_own_decode:
            spec = self.spec.for_decode().model_copy(update={"max_active": None})
            self._decode, self._has_own_decode = Placer(self._pool, spec, self._decode), True
        return self._decode

    def place(
        self, jobs: Sequence[Job], requests: Sequence[Request], view: Callable[[], Ranks], now_s: float, rng: Random
    ) -> list[Verdict]:
        try:
            return self.policy.place(requests, view(), now_s, rng)
        except Exception:  # noqa: BLE001 - a user's term may raise anything, and must not fail the request
            if not self._has_failed:
                _log.exception("The policy of pool %s failed; such requests are placed by load.", self._pool)
            self._has_failed = True
            for job in jobs:
                job.fallback = "policy_error"
            return self._by_load.place(requests, view(), now_s, rng)

    def preview(self, request: Request, view: Callable[[], Ranks], now_s: float, rng: Random) -> Verdict:
        try:
            return self.policy.preview(request, view(), now_s, rng)
        except Exception:  # noqa: BLE001 - as in `place`
            return self._by_load.preview(request, view(), now_s, rng)
