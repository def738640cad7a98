"""Several policies on the same traffic and the same fleet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from adp_policies.spec import PolicySpec
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.capacity import find_capacity
from adp_router.sim.simulator.outcomes import Outcomes, Slo
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.traffic import Arrival, pooled_hit_rate, retime

Follow = Callable[[str, int, int], None]
"""Hears what is running, how many requests it has, and how many of them have arrived."""


class Result(NamedTuple):
    policy: str
    outcome: Outcomes
    figures: dict[str, Any]
    attainment_by_rate: dict[float, float]


@dataclass(frozen=True)
class Study:
    traffic: str
    arrivals: Sequence[Arrival]
    fleet: FleetSpec
    rate: float
    jitter_s: float
    seed: int
    slo: Slo

    @cached_property
    def pooled_hit_rate(self) -> float:
        return pooled_hit_rate(retime(self.arrivals, self.rate, self.jitter_s, self.seed), self.fleet)

    @property
    def summary(self) -> str:
        fleet = self.fleet
        ranks = f"{fleet.replicas} x {fleet.ranks}" if fleet.replicas > 1 else fleet.ranks
        kind = "lockstep" if fleet.lockstep else "independent"
        return f"Simulated: {len(self.arrivals):,} requests of {self.traffic} at {self.rate:g}x, {ranks} {kind} ranks."

    def measure(self, name: str, policy: PolicySpec, follow: Follow, *, with_capacity: bool) -> Result:
        def run(rate: float) -> Outcomes:
            arrivals = retime(self.arrivals, rate, self.jitter_s, self.seed)
            on_progress = partial(follow, f"{name} at {rate:.3g}x", len(arrivals))
            return Simulation(self.fleet, policy, arrivals, self.seed).run(on_progress)

        def attainment_at(rate: float) -> float:
            if rate not in known:
                known[rate] = run(rate).attainment(self.slo)
            return known[rate]

        outcome = run(self.rate)
        known = {self.rate: outcome.attainment(self.slo)}
        figures = {"policy": name} | outcome.figures(self.slo)
        if with_capacity:
            figures["capacity"] = find_capacity(attainment_at, self.rate)
        return Result(name, outcome, figures, dict(sorted(known.items())))
