"""How traffic is offered to a fleet, at the load that was asked for and at those that a search tries.

A *load* is a multiple of the traffic's own rate, or a number of users.

A short run ends before its queues have grown, and so overstates capacity. At a rate, a run is *steady* if requests
arrive for ten times the sum of the TTFT objective and the mean latency: 150 s for 5 s and 10 s.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import ceil, inf

import numpy as np

from adp_policies.spec import PolicySpec
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.capacity import ATTAINMENT, find_capacity, find_last
from adp_router.sim.simulator.outcomes import Outcomes, Slo
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.schedule import USERS_A_SECOND
from adp_router.sim.simulator.traffic import Arrival, count_sessions, retime

_MAX_GENERATED = 40_000
_NEAR_STEP = 1.06
_STEADY_SPANS = 10
_SESSIONS_A_USER, _REQUESTS_A_USER = 4, 20
_USERS_PRECISION = 1.03


@dataclass
class Traffic:
    name: str
    arrivals: Sequence[Arrival]
    remedy: str
    """How the user can get a longer run."""
    generate: Callable[[int], Sequence[Arrival]] | None = None
    """Gives that many requests, of which `arrivals` are the first, if a run may be made longer."""
    _longest: Sequence[Arrival] = field(default=(), init=False)

    def lengthened(self, requests: float) -> Sequence[Arrival]:
        wanted = ceil(min(requests, _MAX_GENERATED))
        if self.generate is None or wanted <= len(self.arrivals):
            return self.arrivals
        if wanted > len(self._longest):
            self._longest = self.generate(wanted)
        return self._longest[:wanted]


class Offer(ABC):
    traffic: Traffic
    load: float
    """The one that was asked for."""
    is_closed: bool
    """Whether a turn waits for the reply before it."""

    @abstractmethod
    def arrivals(self, load: float, requests: int = 0) -> Sequence[Arrival]:
        """At least `requests`, if the traffic can be lengthened."""

    @abstractmethod
    def simulation(self, fleet: FleetSpec, policy: PolicySpec, arrivals: Sequence[Arrival], load: float) -> Simulation:
        """Of what `arrivals` gave for this load."""

    @abstractmethod
    def shortfall(self, outcome: Outcomes, load: float, slo: Slo) -> float:
        """About how many times as long the run must be for a steady state. At most 1 if it reached one."""

    @abstractmethod
    def capacity(self, attainment_at: Callable[[float], float], near: float | None) -> float | None:
        """The highest load within the SLO. None if all that were tried are within it, or none is."""

    @abstractmethod
    def show(self, load: float) -> str: ...


@dataclass
class AtRate(Offer):
    traffic: Traffic
    load: float
    seed: int
    jitter_s: float = 0.0
    is_closed: bool = False

    def arrivals(self, load: float, requests: int = 0) -> Sequence[Arrival]:
        return retime(self.traffic.lengthened(requests), load, self.jitter_s, self.seed, by_session=self.is_closed)

    def simulation(self, fleet: FleetSpec, policy: PolicySpec, arrivals: Sequence[Arrival], load: float) -> Simulation:
        return Simulation(fleet, policy, arrivals, self.seed, closed_loop=self.is_closed)

    def shortfall(self, outcome: Outcomes, load: float, slo: Slo) -> float:
        """Batches take some latencies to fill. A rate a tenth too high then breaks the SLO in ten of its TTFTs."""
        starts_s = outcome.arrived_s[outcome.first_turns] if self.is_closed else outcome.arrived_s
        return _ratio(_STEADY_SPANS * (slo.ttft_s + outcome.latency_s.mean()), np.ptp(starts_s))

    def capacity(self, attainment_at: Callable[[float], float], near: float | None) -> float | None:
        return find_capacity(attainment_at, near, _NEAR_STEP) if near else find_capacity(attainment_at, self.load)

    def show(self, load: float) -> str:
        return f"{load:,.0f}x" if load >= 100 else f"{load:.3g}x"


@dataclass
class ByUsers(Offer):
    traffic: Traffic
    load: float
    seed: int
    is_closed = True

    def arrivals(self, load: float, requests: int = 0) -> Sequence[Arrival]:
        turns = len(self.traffic.arrivals) / count_sessions(self.traffic.arrivals)
        return self.traffic.lengthened(max(requests, load * max(_SESSIONS_A_USER * turns, _REQUESTS_A_USER)))

    def simulation(self, fleet: FleetSpec, policy: PolicySpec, arrivals: Sequence[Arrival], load: float) -> Simulation:
        return Simulation(fleet, policy, arrivals, self.seed, users=int(load))

    def shortfall(self, outcome: Outcomes, load: float, slo: Slo) -> float:
        """Before the sessions run out, the users must get through half of what a generated run gives them."""
        return max(
            _ratio(_SESSIONS_A_USER * load / 2, len(outcome.first_turns) - load),
            _ratio(_REQUESTS_A_USER * load / 2, (outcome.finished_s <= outcome.full_until_s).sum()),
            _ratio(2 * load / USERS_A_SECOND, outcome.full_until_s),
        )

    def capacity(self, attainment_at: Callable[[float], float], near: float | None) -> float | None:
        def is_within(users: int) -> bool:
            return attainment_at(users) >= ATTAINMENT

        longest = _MAX_GENERATED if self.traffic.generate else len(self.traffic.arrivals)
        top = max(count_sessions(self.traffic.arrivals) * longest // len(self.traffic.arrivals), int(self.load))
        users = find_last(is_within, ceil(near or self.load), top, _USERS_PRECISION)
        return users if 0 < users < top else None

    def show(self, load: float) -> str:
        return f"{load:,.0f} user{'s' * (load != 1)}"


def _ratio(needed: float, had: float) -> float:
    return float(needed / had) if had > 0 else inf
