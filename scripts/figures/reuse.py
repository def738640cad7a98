"""Simulates the default policy with and without sight of each kind of reuse.

The ranks reuse what they can in both runs. The blind router sees only the attention blocks on the GPU. Each figure is
the mean of three seeds with 1,500 requests. The two factors for hybrid ranks were chosen on these workloads, with
another seed.
"""

from statistics import fmean

from adp_router.sim.simulator.inputs import load_fleet, load_policy
from adp_router.sim.simulator.outcomes import Slo
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.traffic import retime
from adp_router.sim.simulator.workloads import generate
from scripts.figures.runs import FLEETS, head, row

CASES = (
    ("hybrid", "edits", 2),
    ("hybrid", "llm-d", 2),
    ("hybrid", "agents", 2),
    ("tiers", "llm-d", 2),
    ("tiers", "chat", 2),
    ("layers", "llm-d", 2),
    ("layers", "chat", 2),
    ("chunks", "rag", 2),
)
REQUESTS = 1500
SEEDS = (1, 2, 3)
"""The factors for hybrid ranks were chosen with seed 0."""


def measure(kind: str, workload: str, rate: float, *, sees_reuse: bool) -> tuple[float, float]:
    """The share of prompt tokens reused, and the mean TTFT."""
    fleet, runs = load_fleet(str(FLEETS / f"{kind}.yaml")), []
    for seed in SEEDS:
        arrivals = retime(generate(workload, REQUESTS, fleet.block_size, seed), rate, 0, seed)
        runs.append(
            Simulation(fleet, load_policy("default"), arrivals, seed, sees_reuse=sees_reuse).run().figures(Slo())
        )
    return fmean(run["hit_rate"] for run in runs), fmean(run["ttft_mean_s"] for run in runs)


def main() -> None:
    head("Fleet", "Workload", "Rate", "Reused, blind", "Reused, seeing", "Mean TTFT, blind", "Mean TTFT, seeing")
    for kind, workload, rate in CASES:
        blind, seeing = (measure(kind, workload, rate, sees_reuse=sees) for sees in (False, True))
        times = (f"{1000 * ttft_s:.0f} ms" for _, ttft_s in (blind, seeing))
        row(f"`{kind}`", f"`{workload}`", f"{rate}x", blind[0], seeing[0], *times)


if __name__ == "__main__":
    main()
