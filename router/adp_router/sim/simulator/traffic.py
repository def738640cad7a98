"""The requests of one run, and the best hit rate that a cache of the fleet's size could give them."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from adp_router.cache.kernels import Keys
from adp_router.config.transfer import PROTOCOLS
from adp_router.sim.model import FleetSpec
from adp_router.sim.model.blocks import PrefixCache


class Arrival(NamedTuple):
    time_s: float
    prompt_tokens: int
    output_tokens: int
    keys: Keys
    """Of the fleet's whole blocks: the prompt's, and then the reply's where those are known."""
    streams: bool = True
    contents: Sequence[int] = ()
    """A name for the tokens of each block, wherever it stands, if the traffic has such names."""
    session: int | None = None
    """A request with none is a session by itself."""
    pause_s: float = 0.0
    """In a closed loop, it comes this long after the reply before it."""
    names_session: bool = True
    """False if its session was recognised afterwards, so that a live router was not told of it."""


def count_sessions(arrivals: Sequence[Arrival]) -> int:
    named = [arrival.session for arrival in arrivals if arrival.session is not None]
    return len(arrivals) - len(named) + len(set(named))


def retime(
    arrivals: Sequence[Arrival], rate: float, jitter_s: float, seed: int, *, by_session: bool = False
) -> list[Arrival]:
    """Delay each arrival by a random part of `jitter_s`, and then multiply the rate.

    `by_session` delays all the turns of a session alike, so that they keep the order that a closed loop needs.
    """
    rng, moved = Random(seed), []
    delay_of: dict[int, float] = {}
    for arrival in arrivals:
        delay_s = rng.random() * jitter_s
        if by_session and arrival.session is not None:
            delay_s = delay_of.setdefault(arrival.session, delay_s)
        moved.append(Arrival((arrival.time_s + delay_s) / rate, *arrival[1:]))
    return sorted(moved, key=lambda arrival: arrival.time_s)


def pooled_hit_rate(arrivals: Sequence[Arrival], fleet: FleetSpec) -> float:
    """The hit rate of one LRU cache as large as all the ranks' together, which serves each request as it arrives.

    Where every request is paired, only the prefill ranks' caches save any work, and they never hold a reply.
    """
    may_run_whole = fleet.prefill is None or (
        fleet.transfer.conditional and PROTOCOLS[fleet.transfer.protocol].serves_whole
    )
    ranks = fleet.all_ranks if may_run_whole else fleet.prefill_ranks
    cache, cached_blocks = PrefixCache(), 0
    for arrival in arrivals:
        keys = arrival.keys[: None if may_run_whole else arrival.prompt_tokens // fleet.block_size].tolist()
        cached_blocks += cache.match(keys, 0, min(len(keys), (arrival.prompt_tokens - 1) // fleet.block_size))
        cache.hold(keys, 0, len(keys))
        cache.release(keys)
        cache.shrink(ranks * fleet.cache_blocks)
    return cached_blocks * fleet.block_size / sum(arrival.prompt_tokens for arrival in arrivals)
