"""Measures the default policy against the peers' rules in the simulator.

The trace is FAST25-release/traces/conversation_trace.jsonl of https://github.com/kvcache-ai/Mooncake (commit 3b5a59413,
Apache-2.0). It gets 3 s of jitter, because its timestamps come in clumps, which would gather prefills for free.

`headline` and `fitted` are means of three seeds, and `variants` has one. `grid` runs five generated workloads on 2, 8
and 32 ranks, at 0.3 and 0.9 of the best peer's capacity, with 1,000 requests and three seeds.
"""

import argparse
from itertools import product
from statistics import fmean

from adp_router.sim.simulator.traffic import pooled_hit_rate
from adp_router.sim.simulator.workloads import REQUESTS_PER_S
from scripts.figures.runs import PEERS, Bench, Case, add_cache_option, head, row

SEEDS = (0, 1, 2)
JITTER_S = 3.0
FITTED_RATES = {"h100": (0.05, 0.1), "h20": (0.015, 0.03)}
_TIMES = ("latency_mean_s", "ttft_mean_s")
GRID_WORKLOADS = ("chat", "agents", "tenants", "llm-d", "rag")
GRID_TOP_RATE = 200 / REQUESTS_PER_S
"""Beyond this a run is one burst, which a large fleet absorbs at any rate."""


def trace_start(case: Case) -> float:
    return {"halved": 1.6, "doubled": 0.08}.get(case.fleet, 0.6) if case.lockstep else 2.4


def headline(bench: Bench, trace: str) -> None:
    cases = [Case(trace, "reference", lockstep, jitter_s=JITTER_S) for lockstep in (True, False)]
    for case in cases:
        head(case.label, "Hit rate", "Mean TTFT, s", "Mean latency, s")
        for policy in (bench.policy, *PEERS):
            figures = ("hit_rate", "ttft_mean_s", "latency_mean_s")
            row(f"`{policy}`", *(bench.mean(case, policy, 1, SEEDS, figure) for figure in figures))
        row("pooled cache", fmean(pooled_hit_rate(case.arrivals(1, seed), case.spec) for seed in SEEDS), "", "")
    compare(bench, cases, SEEDS)


def variant_cases(trace: str) -> list[Case]:
    return [Case(trace, fleet, True, jitter_s=JITTER_S) for fleet in ("realistic", "aligning", "halved", "doubled")]


def fitted(bench: Bench, trace: str) -> None:
    """These fleets are far slower than the reference, and take only a part of the recorded rate."""
    head("Fleet", "Rate", "Hit rate", "Mean latency", "Mean TTFT")
    for fleet, rates in FITTED_RATES.items():
        case = Case(trace, fleet, True, jitter_s=JITTER_S)
        for rate in rates:
            ours, *peers = (
                {name: bench.mean(case, policy, rate, SEEDS, name) for name in ("hit_rate", *_TIMES)}
                for policy in (bench.policy, *PEERS)
            )
            hit_rates = f"{ours['hit_rate']:.3f} against {max(peer['hit_rate'] for peer in peers):.3f}"
            times = (f"{ours[name]:.1f} s, {ours[name] / min(peer[name] for peer in peers):.2f}x" for name in _TIMES)
            row(f"`{fleet}`", f"{rate:g}", hit_rates, *times)


def compare(bench: Bench, cases: list[Case], seeds: tuple[int, ...]) -> None:
    """Each figure as a multiple of the best peer's for that figure."""
    head("Fleet", "Mean latency", "Mean TTFT", "Capacity", "Rates at capacity")
    for case in cases:
        ratios = [
            bench.mean(case, bench.policy, 1, seeds, figure)
            / min(bench.mean(case, peer, 1, seeds, figure) for peer in PEERS)
            for figure in _TIMES
        ]
        theirs, leader = bench.best_capacity(case, seeds, trace_start(case))
        ours = bench.capacity(case, bench.policy, seeds, theirs * (1.25 if case.lockstep else 1.1), 1.05)
        rates = f"{ours:.2f} against {theirs:.2f} (`{leader}`)"
        row(case.label, *(f"{ratio:.2f}x" for ratio in (*ratios, ours / theirs)), rates)


def grid_cases() -> list[Case]:
    return [Case(*case) for case in product(GRID_WORKLOADS, ("reference", "realistic"), (True, False), (2, 8, 32))]


def grid(bench: Bench, cases: list[Case]) -> None:
    """Mean latency as a multiple of the best peer's. A star marks more than 3% plus the spread between seeds."""
    head("Workload", "Fleet", "Ranks", "Peers' capacity, requests/s", "At 0.3", "At 0.9")
    for case in cases:
        capacity, cells = bench.best_capacity(case, SEEDS[:1], case.spec.ranks * 0.8, GRID_TOP_RATE)[0], []
        for rate in (0.3 * capacity, 0.9 * capacity):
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
    parser.add_argument("table", choices=("headline", "variants", "fitted", "grid"))
    parser.add_argument("trace", nargs="?", help="Mooncake's conversation trace, or another; the grid needs none")
    parser.add_argument("--policy", default="default", help="a preset or a file")
    add_cache_option(parser)
    options = parser.parse_args()
    if options.table != "grid" and options.trace is None:
        parser.error("this table needs a trace")
    bench = Bench(options.policy, options.cache)
    if options.table == "headline":
        headline(bench, options.trace)
    elif options.table == "variants":
        compare(bench, variant_cases(options.trace), SEEDS[:1])
    elif options.table == "fitted":
        fitted(bench, options.trace)
    else:
        grid(bench, grid_cases())


if __name__ == "__main__":
    main()
