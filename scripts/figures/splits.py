"""Measures the capacity of split fleets in the simulator, under `default` and under the peers' pairs of rules.

The traffic is the first 4,000 requests of each trace, with one seed. The policy's factors were chosen on later parts
of both, though one term was added after a look at the row for agents on 8 + 8. The search tries each peer's rule for
prefill, and then each for decode with the best of those. About 5% of the agents' requests are late by their own
prefill alone, so a small gain in the share that is on time moves their capacity far.
"""

import argparse
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from random import Random
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from msgspec.structs import replace

from adp_policies import BoolArray, FloatArray, Ranks, Request
from adp_policies.policy import Policy
from adp_policies.spec import PolicySpec
from adp_router.config.transfer import ProtocolName
from adp_router.dispatch import pairs
from adp_router.sim.model import FleetSpec, PrefillSpec
from adp_router.sim.model.spec import TransferSpec
from adp_router.sim.simulator.capacity import ATTAINMENT, find_capacity
from adp_router.sim.simulator.outcomes import Slo
from adp_router.sim.simulator.run import Simulation
from scripts.figures.runs import PEERS, Case, Results, add_cache_option, head, row

SEED = 7
"""No factor was chosen on it, nor on these parts of the traces."""
DECODE_RULES = ("dynamo", "trtllm-balanced", "least-load", "llm-d", "lmetric", "threshold", "trtllm")
SKIPS: dict[str, Callable[[int, int], bool]] = {
    "dynamo": lambda prompt, uncached: uncached < 2048 and uncached < 0.7 * prompt,
    "llm-d": lambda prompt, uncached: uncached < 16,
    "trtllm": lambda prompt, uncached: uncached <= 4096 and uncached < prompt,
}
"""Whether a decode rank prefills by itself. TensorRT-LLM has no default limit."""


class Rules(NamedTuple):
    prefill: str
    decode: str
    skip: str | None = None
    """A peer's threshold, which comes with that peer's way to choose a decode rank by its cache. Or `priced`."""

    @property
    def policy(self) -> PolicySpec:
        policy = PolicySpec.model_validate({"preset": self.prefill, "decode": self.decode})
        return policy.model_copy(update={"decode": PolicySpec(preset=self.decode)}) if self.skip in SKIPS else policy

    def __str__(self) -> str:
        return f"`{self.prefill}`, `{self.decode}`"


class Layout(NamedTuple):
    name: str
    case: Case
    prefill: tuple[int, int]
    """Replicas, and the ranks of each."""
    decode_ranks: int
    rate: float
    """Where the searches start."""
    protocol: ProtocolName = "nixl"
    ttft_s: float = Slo().ttft_s

    def fleet(self, *, conditional: bool) -> FleetSpec:
        prefill = PrefillSpec(replicas=self.prefill[0], ranks=self.prefill[1])
        transfer = TransferSpec(protocol=self.protocol, conditional=conditional)
        return self.case.spec.model_copy(update={"ranks": self.decode_ranks, "prefill": prefill, "transfer": transfer})


class Bench:
    def __init__(self, layout: Layout, cache: Path | None) -> None:
        self._layout = layout
        self._results = Results(cache)

    def run(self, rules: Rules, rate: float) -> dict[str, Any]:
        layout = self._layout

        def simulate() -> dict[str, Any]:
            fleet, arrivals = layout.fleet(conditional=rules.skip is not None), layout.case.arrivals(rate, SEED)
            with patch.object(pairs, "price_ways", _by_threshold(rules)) if rules.skip in SKIPS else nullcontext():
                outcome = Simulation(fleet, rules.policy, arrivals, SEED, names_sessions=False).run()
            return outcome.figures(Slo(layout.ttft_s))

        return self._results.of([layout[1:], rules, round(rate, 6)], simulate, is_kept=rules.prefill != "default")

    def best(self, candidates: Iterable[Rules], so_far: tuple[float, Rules] | None = None) -> tuple[float, Rules]:
        """Rules that fail at the best rate so far need no search."""
        for rules in candidates:
            if so_far is None or self.run(rules, so_far[0])["slo_attainment"] >= ATTAINMENT:
                start, step = (so_far[0], 1.05) if so_far else (self._layout.rate, 1.15)
                found = find_capacity(lambda rate, rules=rules: self.run(rules, rate)["slo_attainment"], start, step)
                so_far = (found, rules) if found and (so_far is None or found > so_far[0]) else so_far
        assert so_far is not None, "no rate is within the objective"
        return so_far

    def best_pair(self) -> tuple[float, Rules]:
        """Every rule for prefill with one for decode, and then every rule for decode with the best for prefill."""
        best = self.best(Rules(prefill, DECODE_RULES[0]) for prefill in PEERS)
        return self.best((Rules(best[1].prefill, decode) for decode in DECODE_RULES[1:]), best)

    def best_with_thresholds(self, best: tuple[float, Rules]) -> tuple[float, Rules]:
        prefills = dict.fromkeys((best[1].prefill, "lmetric", "trtllm"))
        return self.best((Rules(prefill, peer, peer) for peer, prefill in product(SKIPS, prefills)), best)


def _by_threshold(rules: Rules) -> Callable[..., tuple[float, FloatArray]]:
    """In place of `price_ways`: the peer's decode rank is free if its threshold says so, and every other dear."""
    policy, skips, rng = Policy(rules.policy.for_decode()), SKIPS[str(rules.skip)], Random(SEED)

    def price_ways(
        request: Request, ranks: Ranks, prefills: BoolArray, wholes: BoolArray, waiting_s: object, now_s: float
    ) -> tuple[float, FloatArray]:
        rank = policy.place([replace(request, allowed=wholes, side=wholes)], ranks, now_s, rng)[0].rank
        assert rank is not None
        is_skipped = skips(request.prompt_tokens, request.prompt_tokens - int(request.expected_tokens[rank]))
        return float(is_skipped), np.where(np.arange(len(wholes)) == rank, 0.0, np.inf)

    return price_ways


def layouts(chat_trace: str, agent_trace: str) -> list[Layout]:
    chat = Case(chat_trace, "realistic", True, requests=4000, jitter_s=3)
    agents = Case(agent_trace, "realistic", True, requests=4000, cache_blocks=4000)
    return [
        Layout("Chat", chat, (1, 8), 8, 2.0),
        Layout("Chat", chat, (1, 12), 4, 3.0),
        Layout("Chat", chat, (3, 4), 4, 3.0),
        Layout("Agents", agents, (1, 8), 8, 0.1),
        Layout("Agents", agents, (1, 12), 4, 0.1),
        Layout("Agents", agents, (3, 4), 4, 0.2),
        Layout("Chat, short of decode ranks", chat, (1, 14), 2, 2.4),
        Layout("Chat, SGLang's protocol", chat, (1, 12), 4, 3.0, "sglang"),
        Layout("Chat, independent ranks", chat._replace(lockstep=False), (1, 12), 4, 4.0),
        Layout("Chat, `reference`", chat._replace(fleet="reference"), (1, 12), 4, 3.0),
        Layout("Chat, `h100`, 60 s to a first token", chat._replace(fleet="h100"), (1, 12), 4, 0.4, ttft_s=60),
        Layout("The workload `chat`", Case("chat", "realistic", True, requests=6000), (1, 4), 4, 4.0),
    ]


def measure(layout: Layout, bench: Bench, *, only_peers: bool) -> None:
    can_skip = layout.protocol != "sglang"
    best = bench.best_pair()
    strongest = bench.best_with_thresholds(best) if can_skip else best
    ranks = f"{' x '.join(map(str, layout.prefill)).removeprefix('1 x ')} + {layout.decode_ranks}"
    cells = [layout.name, ranks, f"{best[0]:.3g}, {best[1]}", f"{strongest[0] / best[0]:.2f}x"]
    if not only_peers:
        both_legs, priced = Rules("default", "default"), Rules("default", "default", "priced" if can_skip else None)
        cells += [f"{bench.best([rules])[0] / best[0]:.2f}x" for rules in (both_legs, priced)]
        ours, theirs = bench.run(priced, best[0]), bench.run(best[1], best[0])
        cells += [f"{ours[figure] / theirs[figure]:.2f}x" for figure in ("ttft_mean_s", "ttft_p99_s", "token_mean_s")]
    row(*cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chat_trace", help="Mooncake's conversation trace")
    parser.add_argument("agent_trace", help="a trace of coding agents")
    parser.add_argument("--rows", type=int, nargs="+", help="only these, counted from 0")
    parser.add_argument("--only-peers", action="store_true", help="only fill the cache")
    add_cache_option(parser)
    options = parser.parse_args()
    peers, ours = ("Best pair of peers' rules", "With a threshold"), ("`default`, both legs", "`default`")
    head("Traffic", "Ranks", *peers, *ours, "Mean TTFT", "p99 TTFT", "Time a token")
    for at, layout in enumerate(layouts(options.chat_trace, options.agent_trace)):
        if options.rows is None or at in options.rows:
            measure(layout, Bench(layout, options.cache), only_peers=options.only_peers)


if __name__ == "__main__":
    main()
