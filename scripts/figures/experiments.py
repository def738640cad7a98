"""How often an experiment on simulated ranks finds a difference between equal policies, and that of round robin.

python -m scripts.figures.experiments [--runs 20] [--minutes 10] [--seed 100]

Each lockstep replica has 4 ranks and 24 agents, who wait for their replies. The report is read every ten seconds, and
a difference at any reading counts.
"""

import argparse
from collections import Counter
from itertools import product
from random import Random
from typing import Any, NamedTuple

from adp_router.config.schema import PoolConfig
from adp_router.dispatch.jobs import Job
from adp_router.experiments.experiment import Experiment
from adp_router.experiments.ledger import Observation
from adp_router.experiments.report import FIGURES, report
from adp_router.messages.results import Usage
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.workloads import generate

RANKS, USERS_A_REPLICA = 4, 24
LOOK_EVERY_S = 10
_REQUESTS_A_USER_A_MINUTE = 20  # more than they get through


class Setup(NamedTuple):
    replicas: int
    """With one, the arms take turns on it. With more, the last is the rival's."""
    slice_s: float = 20


SETUPS = {"arms of 2 and 1 replicas": Setup(3), "time slices": Setup(1)}


class SimulatedExperiment(Simulation):
    """Agents that wait for each reply, on lockstep replicas. It tells the experiment what the dispatcher is told."""

    def __init__(self, setup: Setup, rival: str, minutes: int, seed: int) -> None:
        spec = FleetSpec(replicas=setup.replicas, ranks=RANKS, lockstep=True)
        users = USERS_A_REPLICA * setup.replicas
        requests = users * minutes * _REQUESTS_A_USER_A_MINUTE
        arrivals = generate("agents", requests, spec.block_size, seed, for_users=True)
        default = PoolConfig.model_validate({"endpoints": ["http://any.invalid"]}).policy
        super().__init__(spec, default, arrivals, seed, users=users)
        dispatcher = self._dispatcher
        fleet = dispatcher.fleet
        arm, keys = {"name": "rival", "policy": rival}, {"time_slices": {"length": f"{setup.slice_s}s"}}
        if setup.replicas > 1:
            arm, keys = {**arm, "share": 1 / setup.replicas, "endpoints": [fleet.endpoints[-1].name]}, {}
        pool = {"model": fleet.config.model, "endpoints": fleet.config.endpoints, "arms": [arm], **keys}
        fleet.config = PoolConfig.model_validate(pool)
        fleet.refresh()
        self._minutes = minutes
        self._ranks_of = {
            name: RANKS if one.ranks is None else int(one.ranks.sum()) for name, one in fleet.arms.items()
        }
        # Each run has other conversations and another time of day, and so other draws.
        self._epoch_s, self._first_session = Random(seed).uniform(0, 1e9), seed << 32
        self._experiment = Experiment(fleet.config, self._epoch_s)
        self._ttft_s: dict[Job, float] = {}
        for name in ("enqueue", "first_token", "release"):
            setattr(dispatcher, name, _after(getattr(self, f"_on_{name}"), getattr(dispatcher, name)))

    def looks(self) -> list[dict[str, Any]]:
        """The rival's figures, as one who keeps looking would see them."""
        seen = []
        for time_s in range(LOOK_EVERY_S, 60 * self._minutes + 1, LOOK_EVERY_S):
            self.run_until(time_s)
            seen.append(report(self._experiment, self._ranks_of, self._epoch_s + time_s)["arms"][1]["figures"])
        return seen

    def _on_enqueue(self, job: Job) -> None:
        arrived_s = self._epoch_s + job.arrived_s
        self._experiment.begin(arrived_s)
        job.arm = self._experiment.design.arm_for(self._first_session + job.conversation, arrived_s)

    def _on_first_token(self, job: Job, now_s: float) -> None:
        self._ttft_s[job] = now_s - job.arrived_s

    def _on_release(self, job: Job, usage: Usage, now_s: float) -> None:
        seen = Observation(True, job.streams, now_s - job.arrived_s, self._ttft_s.pop(job, None), *usage[:3])
        self._experiment.end(job.arm, job.conversation, self._epoch_s + job.arrived_s, seen, self._epoch_s + now_s)


def _after(first, then):
    return lambda *arguments: (first(*arguments), then(*arguments))[1]


def differences(figures: dict[str, Any]) -> set[str]:
    return {
        f"{name} {one['verdict']}" for name, one in figures.items() if one["verdict"] in ("better", "worse", "unfair")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--minutes", type=int, default=10, help="of simulated time in each run")
    parser.add_argument("--seed", type=int, default=100, help="of the first run; the method was shaped on 0 to 19")
    options = parser.parse_args()
    for (name, setup), rival in product(SETUPS.items(), ("default", "round-robin")):
        first_s, at_end, with_intervals = [], Counter(), 0
        for seed in range(options.seed, options.seed + options.runs):
            looks = SimulatedExperiment(setup, rival, options.minutes, seed).looks()
            first_s += [LOOK_EVERY_S * (at + 1) for at, figures in enumerate(looks) if differences(figures)][:1]
            at_end.update(differences(looks[-1]))
            with_intervals += all(looks[-1][figure]["difference_interval"] for figure in FIGURES)
        print(f"{name}, default against {rival}: a difference at some look in {len(first_s)} of {options.runs} runs")
        print(f"  {with_intervals} ended with an interval for every figure", flush=True)
        if first_s:
            print(f"  first seen after {min(first_s)} to {max(first_s)} s; at the end: {dict(at_end)}", flush=True)


if __name__ == "__main__":
    main()
