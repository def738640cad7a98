"""A request as the emulated engine holds it: its tokens, its reply and the hashes of its blocks."""

import asyncio
import random
import struct
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import NamedTuple

import orjson
from xxhash import xxh64_intdigest

from adp_router.sim.model import FleetSpec, Job
from adp_router.sim.tokenizer import word_tokens

_REPLY_PERIOD = 251


class Namespace(NamedTuple):
    model: str
    adapter: str | None
    salt: str | None


def block_hashes(namespace: Namespace, packed: bytes, spec: FleetSpec) -> list[int]:
    """Chained hashes of the whole blocks of little-endian uint32 tokens, as far as a cache could hold them."""
    width = 4 * spec.block_size
    parent = xxh64_intdigest(orjson.dumps(list(namespace)))
    hashes = []
    for block in range(min(len(packed) // width, spec.cache_blocks)):
        parent = xxh64_intdigest(packed[block * width : (block + 1) * width], parent)
        hashes.append(parent)
    return hashes


def windows(namespace: Namespace, packed: bytes, spec: FleetSpec) -> list[tuple[int, int]]:
    """For ranks that blend: a hash of the block's worth of tokens at each offset."""
    if spec.reuse is None or not spec.reuse.blend_blocks:
        return []
    seed, width = xxh64_intdigest(orjson.dumps(list(namespace))), 4 * spec.block_size
    return [(at // 4, xxh64_intdigest(packed[at : at + width], seed)) for at in range(0, len(packed) - width + 1, 4)]


def _pack(tokens: list[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


@dataclass(eq=False, slots=True, kw_only=True)
class Generation(Job):
    namespace: Namespace
    tokens: list[int]
    """The prompt, then as much of the reply as a cache could hold."""
    words: list[tuple[int, str]]
    """The reply repeats these ids and texts."""
    digest: int
    """Of the prompt, or of what a transfer brought in its place."""
    made: int = 0
    progress: asyncio.Event = field(default_factory=asyncio.Event)

    @classmethod
    def of(
        cls, namespace: Namespace, prompt: list[int], output_tokens: int, spec: FleetSpec, digest: int | None = None
    ) -> "Generation":
        """The reply depends on the prompt alone, as under greedy sampling."""
        digest = xxh64_intdigest(_pack(prompt)) if digest is None else digest
        words = random.Random(digest).choices(word_tokens(), k=min(output_tokens, _REPLY_PERIOD))
        kept = min(output_tokens, spec.cache_blocks * spec.block_size)
        tokens = [*prompt, *islice(cycle(token for token, _ in words), kept)]
        keys = block_hashes(namespace, _pack(tokens), spec)
        moving = windows(namespace, _pack(prompt), spec) if spec.reuse else ()
        return cls(
            keys, len(prompt), output_tokens, moving, namespace=namespace, tokens=tokens, words=words, digest=digest
        )

    def word(self, at: int) -> tuple[int, str]:
        return self.words[at % len(self.words)]

    async def made_more_than(self, tokens: int) -> int:
        while self.made <= tokens:
            self.progress.clear()
            await self.progress.wait()
        return self.made
