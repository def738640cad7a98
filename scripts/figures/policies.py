"""Measures the default policy against the peers' rules in the simulator, and prints the tables of docs/simulator.md."""

import argparse
import json
from functools import lru_cache
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.capacity import ATTAINMENT, find_capacity
from adp_router.sim.simulator.inputs import load_fleet, load_policy
from adp_router.sim.simulator.outcomes import Slo
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.traces import read_trace
from adp_router.sim.simulator.traffic import Arrival, pooled_hit_rate, retime
from adp_router.sim.simulator.workloads import REQUESTS_PER_S, WORKLOADS, generate

PEERS = ("lmetric", "trtllm", "llm-d", "threshold", "dynamo")
FLEETS = Path(__file__).parents[2] / "configs" / "fleets"
SEEDS = (0, 1, 2)
JITTER_S = 3.0
GRID_REQUESTS = 1000
GRID_TOP_RATE = 200 / REQUESTS_PER_S
"""Beyond this a run is one burst, which a large fleet absorbs at any rate."""


class Case(NamedTuple):
    traffic: str
    fleet: str
    lockstep: bool
    ranks: int | None = None

    @property
    def spec(self) -> FleetSpec:
        path = FLEETS / f"{self.fleet}.yaml"
        return load_fleet(str(path) if path.exists() else self.fleet, lockstep=self.lockstep, ranks=self.ranks)

    @property
    def label(self) -> str:
        return f"`{self.fleet}`, {'lockstep' if self.lockstep else 'independent'}"

    def arrivals(self, rate: float, seed: int) -> list[Arrival]:
        if self.traffic in WORKLOADS:
            return retime(_generated(self.traffic, self.spec.block_size, seed), rate, 0, seed)
        return retime(_recorded(self.traffic, self.spec.block_size), rate, JITTER_S, seed)


@lru_cache
def _generated(name: str, block_size: int, seed: int) -> list[Arrival]:
    return generate(name, GRID_REQUESTS, block_size, seed)


@lru_cache
def _recorded(path: str, block_size: int) -> list[Arrival]:
    return read_trace(Path(path), block_size).arrivals


class Bench:
    def __init__(self, policy: str, cache: Path | None) -> None:
        self.policy = policy
        self._cache = cache
        self._known = dict(map(json.loads, cache.read_text().splitlines())) if cache and cache.exists() else {}

    def run(self, case: Case, policy: str, rate: float, seed: int) -> dict[str, Any]:
        key = json.dumps([*case, policy, round(rate, 6), seed])
        if key not in self._known:
            outcome = Simulation(case.spec, load_policy(policy), case.arrivals(rate, seed), seed).run()
            self._known[key] = outcome.figures(Slo())
            if self._cache and policy in PEERS:
                with self._cache.open("a") as file:
                    print(json.dumps([key, self._known[key]]), file=file)
        return self._known[key]

    def mean(self, case: Case, policy: str, rate: float, seeds: tuple[int, ...], figure: str) -> float:
        return fmean(self.run(case, policy, rate, seed)[figure] for seed in seeds)

    def capacity(self, case: Case, policy: str, seeds: tuple[int, ...], start: float, step: float) -> float:
        return find_capacity(lambda rate: self.mean(case, policy, rate, seeds, "slo_attainment"), start, step) or 0.0

    def best_capacity(
        self, case: Case, seeds: tuple[int, ...], start: float, top: float | None = None
    ) -> tuple[float, str]:
        """A peer that fails at the best rate so far needs no search."""
        best, leader = 0.0, PEERS[0]
        for peer in PEERS:
            if best and self.mean(case, peer, best, seeds, "slo_attainment") < ATTAINMENT:
                continue
            if top and self.mean(case, peer, top, seeds, "slo_attainment") >= ATTAINMENT:
                return top, peer
            found = self.capacity(case, peer, seeds, best or start, 1.05 if best else 1.2)
            best, leader = max((best, leader), (found, peer))
        return best, leader

    def grid_capacity(self, case: Case) -> float:
        return self.best_capacity(case, SEEDS[:1], case.spec.ranks * 0.8, GRID_TOP_RATE)[0]


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def head(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def trace_start(case: Case) -> float:
    return {"halved": 1.6, "doubled": 0.08}.get(case.fleet, 0.6) if case.lockstep else 2.4


def headline(bench: Bench, trace: str) -> None:
    for case in (Case(trace, "reference", True), Case(trace, "reference", False)):
        head(case.label, "Hit rate", "Mean TTFT, s", "Mean latency, s")
        for policy in (bench.policy, *PEERS):
            figures = ("hit_rate", "ttft_mean_s", "latency_mean_s")
            row(f"`{policy}`", *(bench.mean(case, policy, 1, SEEDS, figure) for figure in figures))
        row("pooled cache", fmean(pooled_hit_rate(case.arrivals(1, seed), case.spec) for seed in SEEDS), "", "")
    compare(bench, [Case(trace, "reference", True), Case(trace, "reference", False)], SEEDS)


def variant_cases(trace: str) -> list[Case]:
    return [Case(trace, fleet, True) for fleet in ("realistic", "aligning", "halved", "doubled")]


def compare(bench: Bench, cases: list[Case], seeds: tuple[int, ...]) -> None:
    """Each figure as a multiple of the best peer's for that figure."""
    head("Fleet", "Mean latency", "Mean TTFT", "Capacity", "Rates at capacity")
    for case in cases:
        ratios = [
            bench.mean(case, bench.policy, 1, seeds, figure)
            / min(bench.mean(case, peer, 1, seeds, figure) for peer in PEERS)
            for figure in ("latency_mean_s", "ttft_mean_s")
        ]
        theirs, leader = bench.best_capacity(case, seeds, trace_start(case))
        ours = bench.capacity(case, bench.policy, seeds, theirs * (1.25 if case.lockstep else 1.1), 1.05)
        rates = f"{ours:.2f} against {theirs:.2f} (`{leader}`)"
        row(case.label, *(f"{ratio:.2f}x" for ratio in (*ratios, ours / theirs)), rates)


def grid_cases() -> list[Case]:
    return [Case(*case) for case in product(WORKLOADS, ("reference", "realistic"), (True, False), (2, 8, 32))]


def grid(bench: Bench, cases: list[Case]) -> None:
    """Mean latency as a multiple of the best peer's. A star marks more than 3% plus the spread between seeds."""
    head("Workload", "Fleet", "Ranks", "Peers' capacity, requests/s", "At 0.3", "At 0.6", "At 0.9")
    for case in cases:
        capacity, cells = bench.grid_capacity(case), []
        for rate in (0.3 * capacity, 0.6 * capacity, 0.9 * capacity):
            ours, *peers = (
                [bench.run(case, policy, rate, seed)["latency_mean_s"] for seed in SEEDS]
                for policy in (bench.policy, *PEERS)
            )
            best = min(peers, key=fmean)
            is_worse = fmean(ours) > 1.03 * fmean(best) + max(best) - min(best)
            cells.append(f"{fmean(ours) / fmean(best):.2f}{'*' * is_worse}")
        row(case.traffic, case.label, case.ranks, f"{capacity * REQUESTS_PER_S:.1f}", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("headline", "variants", "grid"))
    parser.add_argument("trace", nargs="?", help="Mooncake's conversation trace, or another; the grid needs none")
    parser.add_argument("--policy", default="default", help="a preset or a file")
    parser.add_argument(
        "--cache", type=Path, help="keeps the peers' results; delete it when the model or a peer changes"
    )
    options = parser.parse_args()
    if options.table != "grid" and options.trace is None:
        parser.error("this table needs a trace")
    bench = Bench(options.policy, options.cache)
    if options.table == "headline":
        headline(bench, options.trace)
    elif options.table == "variants":
        compare(bench, variant_cases(options.trace), SEEDS[:1])
    else:
        grid(bench, grid_cases())


if __name__ == "__main__":
    main()
