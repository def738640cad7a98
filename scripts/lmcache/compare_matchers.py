"""One process holds the same chunks in our directory and in LMCache's matcher. Both are asked in turns.

They match 300 new prompts of 32,768 tokens, with stored chunks planted at random offsets. The figure is the median
CPU time.
"""

import argparse
import gc
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from statistics import median
from typing import NamedTuple

import numpy as np
import stock
from numpy.typing import NDArray

from adp_router.cache.keys import Scope, Tokens
from adp_router.reuse.chunks import BYTES_PER_CHUNK, ChunkDirectory

CHUNK_TOKENS = 256
PROMPT_TOKENS = 32768
VOCABULARY = 128_000
BATCH_CHUNKS = 1000
SCOPE = Scope("model")

Planted = set[tuple[str, int]]


class Matcher(NamedTuple):
    add: Callable[[Tokens, list[str]], object]
    match: Callable[[NDArray], list]
    read: Callable[[list], Planted]
    dtype: type
    """The type in which its own server hands it a prompt."""


def ours(chunks: int) -> Matcher:
    directory = ChunkDirectory(chunks * BYTES_PER_CHUNK, CHUNK_TOKENS)
    holder = directory.open()
    return Matcher(
        lambda tokens, names: directory.add(holder, SCOPE, tokens, [name.encode() for name in names]),
        lambda tokens: directory.find(SCOPE, tokens),
        lambda found: {(moved.name.decode(), moved.found_at) for moved in found},
        np.uint32,
    )


def older() -> Matcher:
    module = stock.load("mp_coordinator.blend_directory")
    matcher = module.GlobalBlendMatcher(CHUNK_TOKENS)
    return Matcher(
        lambda tokens, names: matcher.register([module.StoreRange(SCOPE.model, tokens, names, 0)]),
        lambda tokens: matcher.match(SCOPE.model, tokens),
        lambda found: {(match.object_key, match.cur_st) for match in found},
        np.uint64,
    )


def newer() -> Matcher:
    index = stock.load("mp_coordinator.blend_index").BlendIndex(CHUNK_TOKENS)
    namespace = stock.load("mp_coordinator.api").BlendNamespace(SCOPE.model)

    def add(tokens: Tokens, names: list[str]) -> None:
        for at, (chunk, name) in enumerate(zip(tokens.reshape(-1, CHUNK_TOKENS), names, strict=True)):
            index.add(chunk, bytes.fromhex(name), at * CHUNK_TOKENS, namespace)

    return Matcher(
        add,
        lambda tokens: index.match(tokens, namespace),
        lambda found: {(match.chunk_hash.hex(), match.cur_st) for match in found},
        np.uint64,
    )


def name_of(chunk: int) -> str:
    return f"{chunk:064x}"


def prompts(stored: Tokens, count: int, planted: int, rng: np.random.Generator) -> Iterator[tuple[Tokens, Planted]]:
    """New random tokens, with stored chunks at random offsets."""
    for _ in range(count):
        tokens = rng.integers(0, VOCABULARY, PROMPT_TOKENS, np.uint32)
        gaps = np.sort(rng.integers(0, PROMPT_TOKENS - planted * CHUNK_TOKENS + 1, planted))
        offsets = (gaps + CHUNK_TOKENS * np.arange(planted)).tolist()
        chosen = rng.choice(len(stored), planted, replace=False).tolist()
        for chunk, offset in zip(chosen, offsets, strict=True):
            tokens[offset : offset + CHUNK_TOKENS] = stored[chunk]
        yield tokens, set(zip(map(name_of, chosen), offsets, strict=True))


def measure(matchers: list[Matcher], cases: Iterator[tuple[Tokens, Planted]]) -> tuple[list[float], list[int]]:
    """Each one's median CPU time in microseconds, and how many matches it missed or made up."""
    times: list[list[float]] = [[] for _ in matchers]
    wrong = [0] * len(matchers)
    for turn, (tokens, planted) in enumerate(cases):
        for at, matcher in list(enumerate(matchers))[:: 1 if turn % 2 else -1]:
            query = tokens.astype(matcher.dtype)
            started = time.thread_time()
            found = matcher.match(query)
            times[at].append((time.thread_time() - started) * 1e6)
            wrong[at] += len(matcher.read(found) ^ planted)
    return [median(taken) for taken in times], wrong


def main() -> int:
    parser = argparse.ArgumentParser("scripts/lmcache/bench", description=__doc__)
    parser.add_argument("release", choices=["older", "newer"])
    parser.add_argument("--chunks", type=int, default=1_000_000)
    parser.add_argument("--prompts", type=int, default=300)
    arguments = parser.parse_args()
    if arguments.chunks < PROMPT_TOKENS // CHUNK_TOKENS or arguments.prompts < 1:
        parser.error("there must be a prompt, and chunks enough to fill it")
    gc.disable()  # collections would walk LMCache's millions of objects, on either side's time
    matchers = [ours(arguments.chunks), older() if arguments.release == "older" else newer()]
    rng = np.random.default_rng(0)
    stored = rng.integers(0, VOCABULARY, (arguments.chunks, CHUNK_TOKENS), np.uint32)
    for first in range(0, len(stored), BATCH_CHUNKS):
        batch = stored[first : first + BATCH_CHUNKS]
        for matcher in matchers:
            matcher.add(batch.ravel(), [name_of(first + at) for at in range(len(batch))])
    print(f"\nlmcache-cli {version('lmcache-cli')}, {len(stored):,} chunks, {arguments.prompts} prompts a row\n")
    print("| Chunks in a prompt | Ours, µs | LMCache, µs | Ratio | Wrong, ours | Wrong, LMCache |\n" + "|---" * 6 + "|")
    mistakes = 0
    for planted in (0, 64, 128):
        (own_us, their_us), wrong = measure(matchers, prompts(stored, arguments.prompts, planted, rng))
        print(f"| {planted} | {own_us:,.0f} | {their_us:,.0f} | {own_us / their_us:.2f} | {wrong[0]} | {wrong[1]:,} |")
        mistakes += wrong[0]
    return 1 if mistakes else 0


if __name__ == "__main__":
    sys.exit(main())
