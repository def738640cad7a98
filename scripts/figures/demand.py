"""What `adp_demand_ranks` reads on simulated ranks as the load grows, and what latency does meanwhile.

Each load runs for three minutes on the fleet `realistic`, with one seed.
"""

from collections import defaultdict
from math import ceil
from statistics import fmean
from typing import NamedTuple

from adp_router.dispatch.demand import WINDOW_S
from adp_router.sim.model import FleetSpec, PrefillSpec, StepReport
from adp_router.sim.model.fleets import FLEETS
from adp_router.sim.simulator.inputs import load_policy
from adp_router.sim.simulator.outcomes import Slo
from adp_router.sim.simulator.run import Progress, Simulation
from adp_router.sim.simulator.traffic import retime
from adp_router.sim.simulator.workloads import REQUESTS_PER_S, generate
from scripts.figures.runs import head, row

SEED, RANKS = 11, 4
TARGET = 0.6
"""How full the example for KEDA keeps the ranks."""
_SCRAPE_S = 15
_REPLICAS = (2, 3, 4, 6)


class Setup(NamedTuple):
    workload: str
    keys: dict[str, object]
    """Those in which its replicas differ from `realistic`."""
    rates: tuple[float, ...]

    def fleet(self, replicas: int = 1) -> FleetSpec:
        return FLEETS["realistic"].model_copy(update={"ranks": RANKS, "replicas": replicas, **self.keys})


SETUPS = {
    "Chat": Setup("chat", {}, (4, 8, 12, 16, 24)),
    "Chat, lockstep": Setup("chat", {"lockstep": True}, (4, 8, 16, 24)),
    "Agents, lockstep": Setup("agents", {"lockstep": True}, (3, 6, 12, 16)),
    "Chat, little memory": Setup("chat", {"cache_blocks": 100}, (2, 3, 4, 6)),
    "Chat, 8 batch slots": Setup("chat", {"max_running": 8}, (3, 4, 5, 8)),
    "Chat, split 2 + 4": Setup("chat", {"lockstep": True, "prefill": PrefillSpec(ranks=2)}, (8, 16, 24, 32)),
}


class Reading(NamedTuple):
    ranks: dict[str, float]
    """The gauge's mean by role, from when its window is full."""
    ttft_p99_s: float
    token_mean_s: float


class _Scraped(Simulation):
    def read(self, seconds: int) -> Reading:
        scrapes = defaultdict(list)
        for now_s in range(WINDOW_S + _SCRAPE_S, seconds, _SCRAPE_S):
            self.run_until(now_s)
            for role, ranks in self._dispatcher.demanded_ranks(now_s).items():
                scrapes[role].append(ranks)
        figures = self.run().figures(Slo())
        means = {role: fmean(values) for role, values in scrapes.items()}
        return Reading(means, figures["ttft_p99_s"], figures["token_mean_s"])

    def _arrive(self, at: int, now_s: float, on_progress: Progress) -> None:
        self._dispatcher.demand.arrived(now_s)
        super()._arrive(at, now_s, on_progress)

    def _hear(self, report: StepReport) -> bool:
        if report.finished:
            self._read_kv_usage()  # as a live router does every few seconds
        return super()._hear(report)


def measure(setup: Setup, per_s: float, replicas: int = 1, seconds: int = 180) -> Reading:
    fleet = setup.fleet(replicas)
    arrivals = generate(setup.workload, int(per_s * seconds), fleet.block_size, SEED)
    return _Scraped(fleet, load_policy("default"), retime(arrivals, per_s / REQUESTS_PER_S, 0, SEED), SEED).read(
        seconds
    )


def replicas_for(reading: Reading) -> int:
    """As a HorizontalPodAutoscaler reckons."""
    return ceil(reading.ranks["both"] / (TARGET * RANKS))


def main() -> None:
    head("Traffic and ranks", "Requests a second", "Demand", "p99 TTFT, s", "Time a token, ms")
    for name, setup in SETUPS.items():
        readings = [measure(setup, per_s) for per_s in setup.rates]
        demands = (" + ".join(f"{ranks:.1f}" for ranks in reversed(one.ranks.values())) for one in readings)
        times = [(f"{one.ttft_p99_s:.1f}", f"{one.token_mean_s * 1000:.0f}") for one in readings]
        row(name, *(", ".join(cells) for cells in (map(str, setup.rates), demands, *zip(*times, strict=True))))
    head("Traffic and ranks", "Requests a second", *(f"With {count} replicas" for count in _REPLICAS))
    for name, setup in SETUPS.items():
        if "prefill" not in setup.keys:
            readings = [measure(setup, per_s := 2 * setup.rates[-2], count) for count in _REPLICAS]
            row(name, per_s, *(f"{one.ranks['both']:.1f}, asks for {replicas_for(one)}" for one in readings))


if __name__ == "__main__":
    main()
