"""Simulated runs of our policies and the peers' rules, for the scripts that print tables of them."""

import argparse
import json
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.capacity import ATTAINMENT, find_capacity
from adp_router.sim.simulator.inputs import load_fleet, load_policy
from adp_router.sim.simulator.outcomes import Slo
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.traces import read_trace
from adp_router.sim.simulator.traffic import Arrival, retime
from adp_router.sim.simulator.workloads import WORKLOADS, generate

PEERS = ("lmetric", "trtllm", "llm-d", "threshold", "dynamo")
FLEETS = Path(__file__).parents[2] / "configs" / "fleets"


class Case(NamedTuple):
    traffic: str
    fleet: str
    lockstep: bool
    ranks: int | None = None
    requests: int | None = None
    """All of a trace, or 1,000 of a workload."""
    users: int | None = None
    cache_blocks: int | None = None
    closed_loop: bool = False
    jitter_s: float = 0.0

    @property
    def spec(self) -> FleetSpec:
        path = FLEETS / f"{self.fleet}.yaml"
        spec = load_fleet(str(path) if path.exists() else self.fleet, lockstep=self.lockstep, ranks=self.ranks)
        return spec.model_copy(update={"cache_blocks": self.cache_blocks or spec.cache_blocks})

    @property
    def label(self) -> str:
        return f"`{self.fleet}`, {'lockstep' if self.lockstep else 'independent'}"

    def arrivals(self, rate: float, seed: int) -> list[Arrival]:
        if self.traffic in WORKLOADS:
            arrivals = _generated(self.traffic, self.requests or 1000, self.spec.block_size, seed, bool(self.users))
        else:
            arrivals = _recorded(self.traffic, self.spec.block_size)[: self.requests]
        return retime(arrivals, rate, self.jitter_s, seed)


@lru_cache(8)
def _generated(name: str, requests: int, block_size: int, seed: int, for_users: bool) -> list[Arrival]:
    return generate(name, requests, block_size, seed, for_users=for_users)


@lru_cache
def _recorded(path: str, block_size: int) -> list[Arrival]:
    return read_trace(Path(path), block_size).arrivals


class Results:
    """No run is made twice. Those that are kept go into a file, for the next time."""

    def __init__(self, cache: Path | None) -> None:
        self._cache = cache
        self._known = dict(map(json.loads, cache.read_text().splitlines())) if cache and cache.exists() else {}

    def of(self, run: list[object], simulate: Callable[[], dict[str, Any]], *, is_kept: bool) -> dict[str, Any]:
        if (key := json.dumps(run)) not in self._known:
            self._known[key] = simulate()
            if self._cache and is_kept:
                with self._cache.open("a") as file:
                    print(json.dumps([key, self._known[key]]), file=file)
        return self._known[key]


class Bench:
    def __init__(self, policy: str, cache: Path | None) -> None:
        self.policy = policy
        self._results = Results(cache)

    def run(self, case: Case, policy: str, rate: float, seed: int) -> dict[str, Any]:
        def simulate() -> dict[str, Any]:
            # With no session headers, which is the harder case for `throughput`.
            loop = {"closed_loop": case.closed_loop, "users": case.users, "names_sessions": False}
            return (
                Simulation(case.spec, load_policy(policy), case.arrivals(rate, seed), seed, **loop).run().figures(Slo())
            )

        return self._results.of([*case, policy, round(rate, 6), seed], simulate, is_kept=policy in PEERS)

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


def add_cache_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache", type=Path, help="keeps the peers' results; delete it when the model or a peer changes"
    )


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def head(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
