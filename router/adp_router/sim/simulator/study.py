"""Several policies on the same traffic and the same fleet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from adp_policies.spec import PolicySpec
from adp_router.config.schema import MAX_RANKS
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator import layouts
from adp_router.sim.simulator.capacity import ATTAINMENT, find_last
from adp_router.sim.simulator.offers import ByUsers, Offer
from adp_router.sim.simulator.outcomes import Outcomes, Slo
from adp_router.sim.simulator.traffic import pooled_hit_rate

Follow = Callable[[str, int, int], None]
"""Hears what is running, how many requests it has, and how many of them have arrived."""

_MAX_GROWTH = 8
_MAX_SEARCH_REQUESTS = 16_000
_MIN_LENGTHENING, _MAX_LENGTHENING = 1.5, 4
_OVERSTATEMENT_POWER = 0.2
"""A run n times too short overstates capacity by about n to this power. That only says where to search next."""


class Result(NamedTuple):
    policy: str
    outcome: Outcomes
    figures: dict[str, Any]
    attainment_by_load: dict[float, float]
    too_few_requests: int
    """The length of a run that the figures rest on and that reached no steady state, or 0."""


class _Trial(NamedTuple):
    load: float
    requests: int
    attainment: float
    shortfall: float


class _Found(NamedTuple):
    value: float | None
    passed: _Trial | None
    """The hardest run that was within the SLO."""
    trials: Sequence[_Trial] = ()


_NOT_FOUND = _Found(None, None)


@dataclass(frozen=True)
class Study:
    offer: Offer
    fleet: FleetSpec
    slo: Slo

    @property
    def has_users(self) -> bool:
        return isinstance(self.offer, ByUsers)

    @property
    def largest_fleet(self) -> FleetSpec:
        """The last that the search for the ranks needed tries."""
        resized, width = partial(layouts.with_width, self.fleet), layouts.width(self.fleet)
        return resized(find_last(lambda ranks: resized(ranks).all_ranks <= MAX_RANKS, width, _MAX_GROWTH * width))

    def pooled_hit_rate(self, outcome: Outcomes) -> float:
        """With the requests in the order in which they came in that run."""
        arrivals = self.offer.arrivals(self.offer.load)
        return pooled_hit_rate([arrivals[at] for at in np.argsort(outcome.arrived_s, kind="stable")], self.fleet)

    def measure(
        self, name: str, policy: PolicySpec, follow: Follow, *, with_capacity: bool, with_ranks: bool = True
    ) -> Result:
        """The ranks needed are searched for only together with the capacity."""
        runs = _Runs(self, name, policy, follow)
        outcome, first = runs.run(self.offer.load, layouts.width(self.fleet), 0)
        figures = {"policy": name} | outcome.figures(self.slo)
        relied_on = [first] if self.has_users else []
        by_load: dict[float, float] = {}
        if with_capacity:
            capacity = runs.steadily(runs.capacity)
            ranks = runs.steadily(runs.ranks_needed) if with_ranks else _NOT_FOUND
            by_load = {trial.load: trial.attainment for trial in sorted(capacity.trials)}
            failed = min((load for load, share in by_load.items() if share < ATTAINMENT), default=None)
            figures["capacity"] = capacity.value
            figures["capacity_bounds"] = [capacity.passed and capacity.passed.load, failed]
            if with_ranks:
                figures["ranks_needed"] = ranks.value and layouts.with_width(self.fleet, int(ranks.value)).all_ranks
            relied_on += [found.passed for found in (capacity, ranks) if found.passed]
        short = [trial.requests for trial in relied_on if trial.shortfall > 1]
        if with_capacity or self.has_users:
            figures["steady"] = not short
        return Result(name, outcome, figures, by_load, max(short, default=0))


class _Runs:
    """One policy's runs, of which none is made twice. Their `ranks` are those of the fleet's largest replica."""

    def __init__(self, study: Study, name: str, policy: PolicySpec, follow: Follow) -> None:
        self._study, self._name, self._policy, self._follow = study, name, policy, follow
        self._trials: dict[tuple[float, int, int], _Trial] = {}

    def run(self, load: float, ranks: int, requests: int) -> tuple[Outcomes, _Trial]:
        offer, slo = self._study.offer, self._study.slo
        arrivals, fleet = offer.arrivals(load, requests), layouts.with_width(self._study.fleet, ranks)
        label = f"{self._name} at {offer.show(load)}, {layouts.describe(fleet)} ranks"
        outcome = offer.simulation(fleet, self._policy, arrivals, load).run(partial(self._follow, label, len(arrivals)))
        trial = _Trial(load, len(arrivals), outcome.attainment(slo), offer.shortfall(outcome, load, slo))
        self._trials[load, ranks, requests] = trial
        return outcome, trial

    def steadily(self, search: Callable[[int, _Found], _Found]) -> _Found:
        """A short run can meet the SLO before its queues have grown, so search again with longer ones."""
        found = search(0, _NOT_FOUND)
        while self._study.offer.traffic.generate and (passed := found.passed):
            if passed.shortfall <= 1 or passed.requests >= _MAX_SEARCH_REQUESTS:
                break
            longer = passed.requests * min(max(passed.shortfall, _MIN_LENGTHENING), _MAX_LENGTHENING)
            found = search(min(int(longer), _MAX_SEARCH_REQUESTS), found)
        return found

    def capacity(self, requests: int, shorter: _Found) -> _Found:
        trials: list[_Trial] = []

        def attainment_at(load: float) -> float:
            trials.append(self._trial(load, layouts.width(self._study.fleet), requests))
            return trials[-1].attainment

        near = None
        if shorter.value and shorter.passed:
            near = shorter.value / min(shorter.passed.shortfall**_OVERSTATEMENT_POWER, _MAX_LENGTHENING)
        value = self._study.offer.capacity(attainment_at, near)
        return _Found(value, max((trial for trial in trials if trial.attainment >= ATTAINMENT), default=None), trials)

    def ranks_needed(self, requests: int, shorter: _Found) -> _Found:
        study = self._study
        top, with_ranks = layouts.width(study.largest_fleet), partial(self._trial, study.offer.load)

        def are_too_few(ranks: int) -> bool:
            return with_ranks(ranks, requests).attainment < ATTAINMENT

        start = int(shorter.value or layouts.width(study.fleet))
        if study.fleet.lockstep and not shorter.value and are_too_few(start):
            start = 1  # it may be that there are too many, as each waits for the slowest
        ranks = find_last(are_too_few, start, top) + 1
        return _Found(ranks, with_ranks(ranks, requests)) if ranks <= top else _NOT_FOUND

    def _trial(self, load: float, ranks: int, requests: int) -> _Trial:
        return self._trials.get((load, ranks, requests)) or self.run(load, ranks, requests)[1]
