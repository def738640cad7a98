"""What became of each request of a run, and the figures made of that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from adp_policies import BoolArray, FloatArray, IntArray
from adp_router.sim import model
from adp_router.sim.simulator.traffic import Arrival

_RAMP = 0.1


class Slo(NamedTuple):
    """What a request must get to count as served well."""

    ttft_s: float = 5.0
    token_s: float = 0.1
    """The mean time for each token after the first."""

    def describe(self) -> str:
        return f"the first token within {self.ttft_s:g} s, and then {self.token_s * 1000:g} ms a token"


@dataclass(frozen=True)
class Outcomes:
    """Each array has an entry for each request, in the order of the traffic."""

    ranks: int
    arrived_s: FloatArray
    prompt_tokens: IntArray
    output_tokens: IntArray
    session: IntArray
    """Counts from 0."""
    rank: IntArray
    cached_tokens: IntArray
    preemptions: IntArray
    placed_s: FloatArray
    first_token_s: FloatArray
    finished_s: FloatArray
    prefill_rank: IntArray
    """Its `rank`, unless it had two legs. The cached tokens and the time of placing are then the prefill leg's."""
    prefilled_s: FloatArray
    """When its prefill leg ended. NaN if it had none."""
    full_until_s: float = math.inf
    """From then on, some users had no session left."""

    @classmethod
    def empty(cls, arrivals: Sequence[Arrival], ranks: int) -> "Outcomes":
        times_s = np.array([arrival.time_s for arrival in arrivals], np.float64)
        prompts = np.array([arrival.prompt_tokens for arrival in arrivals])
        outputs = np.array([arrival.output_tokens for arrival in arrivals])
        names = [-1 - at if arrival.session is None else arrival.session for at, arrival in enumerate(arrivals)]
        sessions = np.unique(names, return_inverse=True)[1]
        rank, cached, preemptions = np.zeros((3, len(arrivals)), np.int64)
        placed_s, first_s, last_s = np.zeros((3, len(arrivals)))
        legs = np.zeros_like(rank), np.full(len(arrivals), np.nan)
        times = placed_s, first_s, last_s
        return cls(ranks, times_s, prompts, outputs, sessions, rank, cached, preemptions, *times, *legs)

    def note_prefill(self, at: int, rank: int, placed_s: float, work: model.Job) -> None:
        self.prefill_rank[at], self.cached_tokens[at], self.placed_s[at] = rank, work.cached_tokens or 0, placed_s
        self.prefilled_s[at], self.preemptions[at] = work.finished_at, work.preemptions

    def note(self, at: int, rank: int, placed_s: float, work: model.Job) -> None:
        if not work.is_transferred:
            self.prefill_rank[at], self.cached_tokens[at], self.placed_s[at] = rank, work.cached_tokens or 0, placed_s
        self.rank[at] = rank
        self.preemptions[at] += work.preemptions
        self.first_token_s[at], self.finished_s[at] = work.first_token_at, work.finished_at

    @property
    def is_paired(self) -> BoolArray:
        return ~np.isnan(self.prefilled_s)

    @property
    def ttft_s(self) -> FloatArray:
        return self.first_token_s - self.arrived_s

    @property
    def latency_s(self) -> FloatArray:
        return self.finished_s - self.arrived_s

    @property
    def token_s(self) -> FloatArray:
        return (self.finished_s - self.first_token_s) / np.maximum(self.output_tokens - 1, 1)

    @property
    def output_tokens_per_s(self) -> float:
        return float(self.output_rates(1)[0])

    def output_rates(self, parts: int) -> FloatArray:
        """Output tokens a second in equal parts of the run's middle. A reply counts when it ends.

        The middle leaves out the first and the last tenth of the replies, and any time with users idle.
        """
        start_s, end_s = np.quantile(self.finished_s, (_RAMP, 1 - _RAMP))
        end_s = min(end_s, self.full_until_s)
        inside = (self.finished_s > start_s) & (self.finished_s <= end_s)
        if not inside.any():  # the run is too short to have a middle
            start_s, end_s, inside = self.arrived_s.min(), self.finished_s.max(), ~inside
        tokens, _ = np.histogram(self.finished_s[inside], parts, (start_s, end_s), weights=self.output_tokens[inside])
        rates: FloatArray = tokens * parts / (end_s - start_s)
        return rates

    @property
    def first_turns(self) -> IntArray:
        return np.unique(self.session, return_index=True)[1]

    @property
    def session_s(self) -> FloatArray:
        """From each session's first arrival to its last reply."""
        ends = np.zeros(self.session.max() + 1)
        np.maximum.at(ends, self.session, self.finished_s)
        return ends - self.arrived_s[self.first_turns]

    def attainment(self, slo: Slo) -> float:
        """Requests that came once users were idle met a lighter load, and do not count."""
        is_within = (self.ttft_s <= slo.ttft_s) & (self.token_s <= slo.token_s)
        return float(np.mean(is_within[self.arrived_s <= self.full_until_s]))

    def figures(self, slo: Slo) -> dict[str, Any]:
        latency_s, held_s = self.latency_s, self.placed_s - self.arrived_s
        prefilled = np.bincount(self.prefill_rank, self.prompt_tokens - self.cached_tokens, self.ranks)
        is_paired = self.is_paired
        legs = np.bincount(np.concatenate([self.rank, self.prefill_rank[is_paired]]), minlength=self.ranks)
        transfer_s = (self.first_token_s - self.prefilled_s)[is_paired]
        return {
            "requests": len(self.rank),
            "hit_rate": float(self.cached_tokens.sum() / self.prompt_tokens.sum()),
            "ttft_mean_s": float(self.ttft_s.mean()),
            "ttft_p50_s": float(np.median(self.ttft_s)),
            "ttft_p99_s": float(np.quantile(self.ttft_s, 0.99)),
            "token_mean_s": float(self.token_s.mean()),
            "latency_mean_s": float(latency_s.mean()),
            "latency_p99_s": float(np.quantile(latency_s, 0.99)),
            "output_tokens_per_s": self.output_tokens_per_s,
            "session_mean_s": float(self.session_s.mean()),
            "session_wait_mean_s": float(held_s[self.first_turns].mean()),
            "session_wait_max_s": float(held_s[self.first_turns].max()),
            "slo_attainment": self.attainment(slo),
            "held_mean_s": float(held_s.mean()),
            "held_max_s": float(held_s.max()),
            "preemptions": int(self.preemptions.sum()),
            "paired_share": float(is_paired.mean()),
            "transfer_mean_s": float(transfer_s.mean()) if len(transfer_s) else None,
            "requests_by_rank": legs.tolist(),
            "prefilled_tokens_by_rank": prefilled.astype(np.int64).tolist(),
        }
