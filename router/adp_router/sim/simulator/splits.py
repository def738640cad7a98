"""One fleet's ranks with no roles, and dealt in several ways between prefill and decode: which serves best."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from adp_policies.spec import PolicySpec
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator import layouts
from adp_router.sim.simulator.capacity import ATTAINMENT, PRECISION
from adp_router.sim.simulator.findings import Grid, describe_setting, formats, labels, show_capacity
from adp_router.sim.simulator.study import Follow, Result, Study
from adp_router.sim.simulator.verdict import FIGURE_NAMES, LATENCY, MIN_REQUESTS, THROUGHPUT, compare

_CAPACITY = "capacity"
_NAMES = FIGURE_NAMES | {_CAPACITY: "capacity"}
_SHOWN = "ttft_mean_s", "ttft_p99_s", "token_mean_s", LATENCY


class Row(NamedTuple):
    fleet: FleetSpec
    result: Result


class Best(NamedTuple):
    """One policy's best split, against its best fleet with no roles."""

    split: Row
    unsplit: Row
    ratio: float | None
    """None if the search found no capacity for one of the two."""
    interval: tuple[float, float] | None


def measure_splits(
    study: Study, policies: Mapping[str, PolicySpec], follow: Follow, *, with_capacity: bool
) -> "SplitFindings":
    def measure(fleet: FleetSpec, name: str) -> Row:
        there = replace(study, fleet=fleet)
        return Row(fleet, there.measure(name, policies[name], follow, with_capacity=with_capacity, with_ranks=False))

    fleets = [*layouts.unsplit(study.fleet), *layouts.splits(study.fleet)]
    return SplitFindings(study, {name: [measure(fleet, name) for fleet in fleets] for name in policies})


class SplitFindings:
    def __init__(self, study: Study, rows: Mapping[str, Sequence[Row]]) -> None:
        """`rows` are by policy."""
        self._study = study
        self._rows = rows
        self._all = [row for some in rows.values() for row in some]
        self._at_this_load = THROUGHPUT if study.has_users else LATENCY
        self._figure = _CAPACITY if _CAPACITY in self._all[0].result.figures else self._at_this_load
        self._label = labels(list(rows))
        self._best = {name: self._judge(some) for name, some in rows.items()}

    def as_json(self) -> dict[str, Any]:
        return {
            "results": [row.result.figures | {"fleet": _keys(row.fleet)} for row in self._all],
            "simulated": True,
            "best_splits": [
                {
                    "policy": name,
                    "fleet": _keys(best.split.fleet),
                    "figure": self._figure,
                    "ratio": best.ratio,
                    "interval": best.interval,
                }
                for name, best in self._best.items()
            ],
        }

    @property
    def setting(self) -> str:
        return describe_setting(self._study, self._all[0].result, str(self._study.fleet.all_ranks))

    @property
    def headline(self) -> str:
        return "\n".join(self._sentence(self._label[name], best) for name, best in self._best.items())

    @property
    def details(self) -> str:
        if self._figure == _CAPACITY:
            return f"Capacity is the highest load at which {ATTAINMENT:.0%} of requests are within the SLO."
        return "That holds at this load. Add --capacity for the split that takes the most."

    @property
    def warning(self) -> str | None:
        warnings = []
        if requests := max(row.result.too_few_requests for row in self._all):
            remedy = self._study.offer.traffic.remedy
            warnings.append(f"{requests:,} requests reach no steady state, so another split may be best. {remedy}")
        if len({tuple(sorted(_speeds(row.fleet))) for row in self._all}) > 1:
            warnings.append("the speeds start again in each replica, so the splits differ in their slow ranks.")
        return "\n".join(f"Warning: {text}" for text in warnings) or None

    def grids(self) -> Iterator[Grid]:
        offer, slo = self._study.offer, self._study.slo
        columns = formats((*_SHOWN, THROUGHPUT) if offer.is_closed else _SHOWN)
        if self._figure == _CAPACITY:
            columns["Capacity"] = lambda figures: show_capacity(offer, figures)
        else:
            columns |= formats(["slo_attainment"])
        for name, rows in self._rows.items():
            cells = [[_name(row.fleet), *(show(row.result.figures) for show in columns.values())] for row in rows]
            yield Grid([f"Ranks, under {self._label[name]}", *columns], cells, f"SLO: {slo.describe()}.")

    def _judge(self, rows: Sequence[Row]) -> Best:
        split = max((row for row in rows if row.fleet.prefill is not None), key=self._merit)
        unsplit = max((row for row in rows if row.fleet.prefill is None), key=self._merit)
        if self._figure != _CAPACITY:
            return Best(split, unsplit, *compare(split.result, unsplit.result, self._figure))
        ours, theirs = (row.result.figures[_CAPACITY] for row in (split, unsplit))
        return Best(split, unsplit, ours / theirs if ours and theirs else None, None)

    def _merit(self, row: Row) -> tuple[float, float]:
        """Where the search found no capacity, the highest load that passed stands for it."""
        figures = row.result.figures
        capacity = figures[_CAPACITY] or figures["capacity_bounds"][0] or 0 if self._figure == _CAPACITY else 0
        return capacity, figures[THROUGHPUT] if self._at_this_load == THROUGHPUT else -figures[LATENCY]

    def _sentence(self, policy: str, best: Best) -> str:
        opening, other = f"The best split for {policy} is {_name(best.split.fleet)}", _name(best.unsplit.fleet)
        if best.ratio is None:
            ours, theirs = (show_capacity(self._study.offer, row.result.figures) for row in (best.split, best.unsplit))
            return f"{opening}, with a capacity of {ours}, against {theirs} for {other}."
        text = f"{opening}, with {best.ratio:.2f}x the {_NAMES[self._figure]} of {other}"
        if best.interval is not None:
            text += " (95% interval: {:.2f}x to {:.2f}x)".format(*best.interval)
        elif self._figure != _CAPACITY:
            return f"{text}. It takes {MIN_REQUESTS} requests or more to tell."
        low, high = best.interval or (best.ratio / PRECISION, best.ratio * PRECISION)
        if low <= 1 <= high:
            return f"{text}: too close to tell."
        return (
            f"{text}: {'splitting' if self._merit(best.split) > self._merit(best.unsplit) else 'not splitting'} wins."
        )


def _name(fleet: FleetSpec) -> str:
    return f"{layouts.describe(fleet)}{' unsplit' * (fleet.prefill is None)}"


def _keys(fleet: FleetSpec) -> dict[str, Any]:
    return fleet.model_dump(include={"replicas", "ranks", "prefill"})


def _speeds(fleet: FleetSpec) -> list[float]:
    return [spec.speeds[at % len(spec.speeds)] for _, spec in fleet.members() for at in range(spec.ranks)]
