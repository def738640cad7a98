"""How many ranks this router's traffic would keep full: requests a second, times the seconds of a rank that each takes.

A request takes a rank's time, a share of its KV memory, and one of its batch slots. The scarcest of them counts.
"""

from collections import defaultdict, deque
from math import inf

from adp_policies.kernels import CONTEXT_S, OUTPUT_TOKENS, REQUEST_S
from adp_policies.legs import Leg
from adp_policies.loads import REQUESTS
from adp_router.config.transfer import Role
from adp_router.dispatch.batches import FULL_KV_USAGE
from adp_router.dispatch.eligibility import arm_of
from adp_router.dispatch.forecast import Forecast
from adp_router.dispatch.jobs import Job, Lease
from adp_router.dispatch.means import Mean
from adp_router.fleet.fleet import Fleet
from adp_router.messages.results import Usage

WINDOW_S = 60
"""Arrivals are counted over this time, and those who wait should be served within it."""
_MEAN_OVER = 256


class _Needs:
    """Of one role. The times are in seconds of a whole rank, for each job that runs there."""

    def __init__(self) -> None:
        self.jobs = 0.0
        """Recent ones, which fade as `Demand._requests` do."""
        self.prefill_s, self.decode_s, self.memory_s, self.slot_s = (Mean(_MEAN_OVER) for _ in range(4))
        self.slots = inf
        """The last limit that was learned. It outlasts the overload that showed it, or the pool would shrink again."""


class Demand:
    def __init__(self, fleet: Fleet, forecast: Forecast) -> None:
        self._fleet = fleet
        self._forecast = forecast
        self._arrivals: deque[list[int]] = deque(maxlen=WINDOW_S)
        """Each whole second that had any, with their number."""
        self._requests = 0.0
        self._needs: defaultdict[Role, _Needs] = defaultdict(_Needs)
        self._serving_since_s = -inf
        fleet.watchers.append(self._follow_fleet)

    def arrived(self, now_s: float) -> None:
        """Once for each request, also if it is then refused."""
        if self._arrivals and self._arrivals[-1][0] == int(now_s):
            self._arrivals[-1][1] += 1
        else:
            self._arrivals.append([int(now_s), 1])

    def placed(self, job: Job, lease: Lease) -> None:
        if not job.follows_prefill:
            self._requests = self._requests * (1 - 1 / _MEAN_OVER) + 1
            for needs in self._needs.values():
                needs.jobs *= 1 - 1 / _MEAN_OVER
        self._needs[lease.rank.role].jobs += 1

    def ended(self, job: Job, lease: Lease, usage: Usage | None, now_s: float) -> None:
        """For a sample of those that had an answer, before their release. One that sat out an outage tells nothing."""
        fleet, latency, index = self._fleet, self._forecast.latency, lease.rank.index
        if lease.placed_s < self._serving_since_s:
            return
        needs, constants = self._needs[lease.rank.role], latency.constants
        if job.leg is Leg.PREFILL or not job.generates:
            steps = 0.0
        elif usage is None:
            steps = (now_s - lease.prefilled_s) / latency.token_s
        else:
            steps = usage.output_tokens or usage.events or constants.item(OUTPUT_TOKENS)
        needs.prefill_s.add(lease.work_s)
        needs.decode_s.add(steps * (constants.item(REQUEST_S) + constants.item(CONTEXT_S) * job.prompt.length))
        active = max(fleet.own.item(index, REQUESTS) + fleet.foreign.item(index, REQUESTS), 1)
        stay_s, kv_usage = now_s - lease.placed_s, fleet.kv_usage.item(index)
        needs.memory_s.add(stay_s * kv_usage / FULL_KV_USAGE / active)
        if (limit := self._forecast.slots.limit(lease.rank, now_s)) == inf:
            needs.slots = max(needs.slots, active - latency.prefilling_requests.item(index))
        elif kv_usage < FULL_KV_USAGE:  # or else it holds only for prompts of this size
            needs.slots = limit
        policy = arm_of(fleet, job).policy
        most = policy.max_active if fleet.split is None or lease.rank.role == "prefill" else policy.decode_max_active
        needs.slot_s.add(stay_s / max(min(needs.slots, most or inf), active))

    def ranks(self, waiting: int, now_s: float) -> dict[Role, float]:
        """By role. `waiting` requests lack room, which more ranks would not give them while the pool is paused."""
        fleet = self._fleet
        requests = sum(count for second, count in self._arrivals if second > now_s - WINDOW_S)
        per_s = (requests + waiting * fleet.is_ready) / WINDOW_S
        roles = {rank.role for rank in fleet.ranks} or self._needs.keys() or {"both"}
        return {role: self._ranks_of(role, per_s) for role in sorted(roles)}

    def _ranks_of(self, role: Role, per_s: float) -> float:
        needs = self._needs.get(role)
        if needs is None or not needs.prefill_s.value + needs.decode_s.value:
            return float(per_s > 0)  # nothing has been served there yet
        ranks_a_prefill = 1.0 if role == "prefill" else self._forecast.latency.ranks_a_prefill
        busy_s = needs.prefill_s.value * ranks_a_prefill + needs.decode_s.value
        return per_s * needs.jobs / self._requests * max(busy_s, needs.memory_s.value, needs.slot_s.value)

    def _follow_fleet(self) -> None:
        if not self._fleet.is_ready:
            self._serving_since_s = inf
        elif self._serving_since_s == inf:
            self._serving_since_s = self._fleet.clock()
