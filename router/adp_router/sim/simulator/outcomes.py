"""What became of each request of a run, and the figures made of that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from adp_policies import FloatArray, IntArray
from adp_router.sim import model
from adp_router.sim.simulator.traffic import Arrival


class Slo(NamedTuple):
    """What a request must get to count as served well."""

    ttft_s: float = 5.0
    token_s: float = 0.1
    """The mean time for each token after the first."""


@dataclass(frozen=True)
class Outcomes:
    """Each array has an entry for each request, in order of arrival."""

    ranks: int
    arrived_s: FloatArray
    prompt_tokens: IntArray
    output_tokens: IntArray
    rank: IntArray
    cached_tokens: IntArray
    preemptions: IntArray
    placed_s: FloatArray
    first_token_s: FloatArray
    finished_s: FloatArray

    @classmethod
    def empty(cls, arrivals: Sequence[Arrival], ranks: int) -> "Outcomes":
        given = (np.array([arrival[field] for arrival in arrivals]) for field in range(3))
        return cls(ranks, *given, *np.zeros((3, len(arrivals)), np.int64), *np.zeros((3, len(arrivals))))

    def note(self, at: int, rank: int, placed_s: float, work: model.Job) -> None:
        self.rank[at], self.cached_tokens[at], self.preemptions[at] = rank, work.cached_tokens or 0, work.preemptions
        self.placed_s[at], self.first_token_s[at], self.finished_s[at] = placed_s, work.first_token_at, work.finished_at

    @property
    def ttft_s(self) -> FloatArray:
        return self.first_token_s - self.arrived_s

    @property
    def token_s(self) -> FloatArray:
        return (self.finished_s - self.first_token_s) / np.maximum(self.output_tokens - 1, 1)

    def attainment(self, slo: Slo) -> float:
        return float(np.mean((self.ttft_s <= slo.ttft_s) & (self.token_s <= slo.token_s)))

    def figures(self, slo: Slo) -> dict[str, Any]:
        latency_s, held_s = self.finished_s - self.arrived_s, self.placed_s - self.arrived_s
        prefilled = np.bincount(self.rank, self.prompt_tokens - self.cached_tokens, self.ranks)
        return {
            "requests": len(self.rank),
            "hit_rate": float(self.cached_tokens.sum() / self.prompt_tokens.sum()),
            "ttft_mean_s": float(self.ttft_s.mean()),
            "ttft_p50_s": float(np.median(self.ttft_s)),
            "ttft_p99_s": float(np.quantile(self.ttft_s, 0.99)),
            "token_mean_s": float(self.token_s.mean()),
            "latency_mean_s": float(latency_s.mean()),
            "latency_p99_s": float(np.quantile(latency_s, 0.99)),
            "slo_attainment": self.attainment(slo),
            "held_mean_s": float(held_s.mean()),
            "held_max_s": float(held_s.max()),
            "preemptions": int(self.preemptions.sum()),
            "requests_by_rank": np.bincount(self.rank, minlength=self.ranks).tolist(),
            "prefilled_tokens_by_rank": prefilled.astype(np.int64).tolist(),
        }
