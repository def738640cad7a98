"""What a study found, as the sentences and tables that the terminal and the report share."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import takewhile
from pathlib import PurePath
from typing import Any, NamedTuple

from adp_router.sim.simulator import layouts
from adp_router.sim.simulator.capacity import ATTAINMENT
from adp_router.sim.simulator.offers import Offer
from adp_router.sim.simulator.study import Result, Study
from adp_router.sim.simulator.traffic import count_sessions
from adp_router.sim.simulator.verdict import FIGURE_NAMES, LATENCY, MIN_REQUESTS, THROUGHPUT, best_first, judge

_COLUMNS = {
    "hit_rate": ("Hit rate", "{:.1%}"),
    "ttft_mean_s": ("TTFT mean", "{:.2f} s"),
    "ttft_p99_s": ("TTFT p99", "{:.2f} s"),
    "latency_mean_s": ("Latency mean", "{:.1f} s"),
    "slo_attainment": ("Within SLO", "{:.1%}"),
    THROUGHPUT: ("Output tokens/s", "{:,.0f}"),
    "paired_share": ("Paired", "{:.1%}"),
    "transfer_mean_s": ("Transfer mean", "{:.0f} ms"),
    "token_mean_s": ("Between tokens", "{:.1f} ms"),
    "session_mean_s": ("Session time, mean", "{:.1f} s"),
    "session_wait_mean_s": ("New session's wait, mean", "{:.2f} s"),
    "session_wait_max_s": ("Longest wait", "{:.2f} s"),
}
_OPEN = "hit_rate", "ttft_mean_s", "ttft_p99_s", LATENCY, "slo_attainment"
_CLOSED = *_OPEN, THROUGHPUT
"""In an open loop it is the traffic that sets the tokens a second."""
_PAIRS = "paired_share", "transfer_mean_s", "token_mean_s"
_SESSIONS = "session_mean_s", "session_wait_mean_s", "session_wait_max_s"


class Grid(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    note: str


class Findings:
    def __init__(self, study: Study, results: Sequence[Result]) -> None:
        self.study = study
        self.results = results
        figure = THROUGHPUT if study.has_users else LATENCY
        self.ranked = best_first(results, figure)
        self.verdict = judge(results, figure)
        self.label = labels([result.policy for result in results])

    @cached_property
    def pooled_hit_rate(self) -> float:
        return self.study.pooled_hit_rate(self.results[0].outcome)

    def as_json(self) -> dict[str, Any]:
        return {
            "results": [result.figures for result in self.results],
            "simulated": True,
            "pooled_hit_rate": self.pooled_hit_rate,
            "verdict": self.verdict and self.verdict._asdict() | {"clear": self.verdict.is_clear},
        }

    @property
    def setting(self) -> str:
        return describe_setting(self.study, self.results[0], layouts.describe(self.study.fleet))

    @property
    def headline(self) -> str | None:
        if (verdict := self.verdict) is None:
            return None
        best, second = self.label[verdict.best], self.label[verdict.runner_up]
        figure = FIGURE_NAMES[verdict.figure]
        if verdict.is_tie:
            return f"A tie: {best} has the same {figure} as {second}, all through the run."
        digits = 3 if abs(verdict.ratio - 1) < 0.05 else 2
        margin = f"{verdict.ratio:.{digits}f}x the {figure} of {second}, the next best"
        if verdict.interval is None:
            return f"Too few requests to tell: {best} has {margin}. It takes {MIN_REQUESTS} or more."
        margin += " (95% interval: {:.{digits}f}x to {:.{digits}f}x)".format(*verdict.interval, digits=digits)
        if verdict.is_clear:
            return f"{best} wins, with {margin}."
        return f"Too close to tell: {best} has {margin}. More requests narrow that."

    @property
    def details(self) -> str:
        """What the leader pays for its lead, and what it saves."""
        if self.verdict is None:
            return ""
        best, second = (result.figures for result in self.ranked[:2])
        other = self.label[self.verdict.runner_up]
        text = f"Its mean TTFT is {best['ttft_mean_s']:.2f} s, against {second['ttft_mean_s']:.2f} s for {other}."
        if "ranks_needed" not in best:
            return f"{text} Add --capacity for the ranks that each policy needs."
        return f"{text} Ranks needed for the SLO: {self._ranks(best)}, against {self._ranks(second)}."

    @property
    def warning(self) -> str | None:
        if not (short := [result for result in self.results if result.too_few_requests]):
            return None
        whose = (
            "" if len(short) == len(self.results) else f" under {', '.join(self.label[one.policy] for one in short)}"
        )
        runs = f"{max(result.too_few_requests for result in short):,} requests reach no steady state{whose}"
        harm = "the figures are partly those of users who start and stop"
        if "capacity" in self.results[0].figures:
            harm = "capacity may be far too high, and the ranks needed too few"
        return f"Warning: {runs}, so {harm}. {self.study.offer.traffic.remedy}"

    def grids(self) -> Iterator[Grid]:
        study, slo = self.study, self.study.slo
        if "capacity" in self.results[0].figures:
            load = "most users" if study.has_users else "highest rate"
            note = (
                f"The fewest ranks that keep {ATTAINMENT:.0%} of requests within the SLO at this load, "
                f"and the {load} at which this fleet does."
            )
            if study.fleet.prefill is not None:
                note += " The ranks are those of both roles, in the fleet's proportion."
            yield self._grid({"Ranks needed": self._ranks, "Capacity": partial(show_capacity, study.offer)}, note)
        note = f"SLO: {slo.describe()}. One pooled cache of the same size would hit {self.pooled_hit_rate:.1%}."
        yield self._grid(formats(_CLOSED if study.offer.is_closed else _OPEN), note)
        if study.fleet.prefill is not None:
            note = "A paired request ran as two legs. Its transfer lasts from the prefill's end to the first token."
            yield self._grid(formats(_PAIRS), note)
        arrivals = study.offer.traffic.arrivals
        if study.offer.is_closed and count_sessions(arrivals) < len(arrivals):
            note = "A session's time includes its pauses. Its wait is the time that its first turn spent in the router."
            yield self._grid(formats(_SESSIONS), note)

    def _grid(self, columns: dict[str, Callable[[dict[str, Any]], str]], note: str) -> Grid:
        rows = [[self.label[one.policy], *(show(one.figures) for show in columns.values())] for one in self.ranked]
        return Grid(["Policy", *columns], rows, note)

    def _ranks(self, figures: dict[str, Any]) -> str:
        return str(figures["ranks_needed"] or f"over {self.study.largest_fleet.all_ranks}")


def describe_setting(study: Study, result: Result, ranks: str) -> str:
    offer, requests = study.offer, result.figures["requests"]
    kind = "lockstep" if study.fleet.lockstep else "independent"
    load = f"{'from' if study.has_users else 'at'} {offer.show(offer.load)}"
    loop = " in a closed loop" if offer.is_closed else ""
    return f"Simulated: {requests:,} requests of {offer.traffic.name} {load}{loop}, {ranks} {kind} ranks."


def show_capacity(offer: Offer, figures: dict[str, Any]) -> str:
    passed, failed = figures["capacity_bounds"]
    if figures["capacity"] is not None:
        return offer.show(figures["capacity"])
    return f"under {offer.show(failed)}" if passed is None else f"over {offer.show(passed)}"


def formats(keys: Sequence[str]) -> dict[str, Callable[[dict[str, Any]], str]]:
    """The heading of each figure's column, and what writes its cells."""

    def cell(key: str, figures: dict[str, Any]) -> str:
        form, value = _COLUMNS[key][1], figures[key]
        return "-" if value is None else form.format(value * 1000 if form.endswith(" ms") else value)

    return {_COLUMNS[key][0]: partial(cell, key) for key in keys}


def labels(names: Sequence[str]) -> dict[str, str]:
    """Files lose the folders that they all have in common, unless two would then read alike."""
    paths = {name: parts for name in names if len(parts := PurePath(name).parts) > 1}
    levels = zip(*(parts[:-1] for parts in paths.values()), strict=False)
    common = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    short = {name: str(PurePath(*paths[name][common:])) if name in paths else name for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in names}
