"""Measures `default` and `throughput` on agents' traffic in the simulator.

`coding` replays the trace's first 4,000 requests on 2 replicas of 8 ranks, with one seed. They served to choose the
rule of the queue, and later sessions the prices of giant prefills. Its closed loop is the truer one, as no agent
sends a turn before its last reply. The other tables use a seed that chose no factor, and no session headers. The
trace's few giant prompts make its ratios in `thrashing` vary by several percent with the order of the sessions.

The trace comes from the conversations in `traces/` of https://github.com/callanjfox/kv-cache-tester (commit 94f6046,
Apache-2.0), which Callan Fox recorded at WEKA. Ours has 355 of them, with 11,183 requests. To make your own, write
each request as a line of docs/reference/files.md, with an id for each 512 tokens, its `session_id` and its `delay`.
Leave out subagents, and cut each delay to five minutes. The source has no start times, so start each conversation at
random within an hour. Nor does it show the prefixes that conversations shared, so give each its own ids.
"""

import argparse
from itertools import product
from typing import Any

from scripts.figures.runs import PEERS, Bench, Case, add_cache_option, head, row

SEED = 7
"""No factor was chosen on it."""
TOKENS = "output_tokens_per_s"


def best_peer(bench: Bench, case: Case, rate: float = 1) -> tuple[str, dict[str, Any]]:
    results = ((peer, bench.run(case, peer, rate, SEED)) for peer in PEERS)
    return min(results, key=lambda result: -result[1][TOKENS] if case.users else result[1]["latency_mean_s"])


def coding(bench: Bench, trace: str) -> None:
    head("Ranks", "Loop", "Rate", "Mean latency (TTFT), s", "Best peer", "Ratio")
    for lockstep, closed_loop in product((False, True), (False, True)):
        case, rate = Case(trace, "agents", lockstep, requests=4000, closed_loop=closed_loop), 0.5 if lockstep else 1
        ours, (peer, theirs) = bench.run(case, "default", rate, SEED), best_peer(bench, case, rate)
        times = [f"{one['latency_mean_s']:.1f} ({one['ttft_mean_s']:.1f})" for one in (ours, theirs)]
        kinds = "Lockstep" if lockstep else "Independent", "Closed" if closed_loop else "Open"
        ratio = ours["latency_mean_s"] / theirs["latency_mean_s"]
        row(*kinds, f"{rate:g}", times[0], f"{times[1]}, `{peer}`", f"{ratio:.2f}x")


def waves(bench: Bench) -> None:
    head("Fleet", "Users", "Tokens a second", "Best peer", "Ratio", "Mean TTFT, s", "The peer's")
    for fleet, users in (*product(("reference", "shared-experts", "no-overlap"), (32, 96)), ("h100", 96)):
        case = Case("agents", fleet, True, requests=60 * users, users=users)
        ours, (peer, theirs) = bench.run(case, "default", 1, SEED), best_peer(bench, case)
        tokens = f"{ours[TOKENS]:,.0f}", f"{theirs[TOKENS]:,.0f}, `{peer}`", f"{ours[TOKENS] / theirs[TOKENS]:.2f}x"
        row(f"`{fleet}`", users, *tokens, f"{ours['ttft_mean_s']:.2f}", f"{theirs['ttft_mean_s']:.2f}")


def throughput(bench: Bench, cases: list[Case]) -> None:
    """Tokens a second as a multiple of the best peer's."""
    head("Traffic", "Fleet", "Users", "`default`", "`throughput`", "Hit rate: peer, ours", "Wait, s: mean, most")
    for case in cases:
        theirs = best_peer(bench, case)[1]
        default, ours = (bench.run(case, policy, 1, SEED) for policy in ("default", "throughput"))
        row(
            f"`{case.traffic}`" if "/" not in case.traffic else "The trace",
            case.label,
            case.users,
            *(f"{one[TOKENS] / theirs[TOKENS]:.2f}x" for one in (default, ours)),
            f"{theirs['hit_rate']:.2f}, {ours['hit_rate']:.2f}",
            f"{ours['session_wait_mean_s']:.0f}, {ours['session_wait_max_s']:.0f}",
        )


def fixed_users(bench: Bench, case: Case) -> None:
    """What admission could give if the best number of sessions were known from the start."""
    head("`default` with users", "Over the best peer with all users")
    for users in (96, 112, 128):
        ours = bench.run(case._replace(users=users), "default", 1, SEED)
        row(users, f"{ours[TOKENS] / best_peer(bench, case)[1][TOKENS]:.2f}x")


def thrashing_cases(trace: str | None) -> list[Case]:
    """256 agents have 4.4 million tokens of their own, which is twice the caches."""
    fleets = product(("reference", "realistic"), (False, True))
    cases = [Case("agents", *fleet, requests=16_000, users=256, cache_blocks=540) for fleet in fleets]
    return cases + [Case(trace, "reference", lockstep, users=128) for lockstep in (False, True) if trace]


def other_cases() -> list[Case]:
    """On 4 ranks, whose caches hold all the agents, and few of the others' prefixes."""
    loads = (
        ("agents", 48, 2000),
        ("chat", 200, 600),
        ("chat", 600, 600),
        ("tenants", 64, 600),
        ("llm-d", 64, 600),
        ("rag", 32, 600),
    )
    return [
        Case(workload, "realistic", lockstep, 4, max(3000, 20 * users), users, cache_blocks)
        for (workload, users, cache_blocks), lockstep in product(loads, (False, True))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=("coding", "waves", "thrashing", "others"))
    parser.add_argument("trace", nargs="?", help="a trace of coding agents, for coding and thrashing")
    add_cache_option(parser)
    options = parser.parse_args()
    if options.table == "coding" and options.trace is None:
        parser.error("this table needs a trace")
    bench = Bench("default", options.cache)
    if options.table == "coding":
        coding(bench, options.trace)
    elif options.table == "waves":
        waves(bench)
    elif options.table == "thrashing":
        throughput(bench, cases := thrashing_cases(options.trace))
        fixed_users(bench, cases[0])
    else:
        throughput(bench, other_cases())


if __name__ == "__main__":
    main()
