"""A prompt's identity in a cache: its scope, and the chained keys of its blocks."""

import struct
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from adp_router.cache.kernels import Keys, chain

Tokens = NDArray[np.uint32]

HASH_NAME = "adp-chain-1"
LOOKAHEAD_HASH_NAME = f"{HASH_NAME}+lookahead"
"""The same hash, where plain keys would match nothing. A router that does not know the name sends tokens."""
NO_TOKENS: Tokens = np.zeros(0, np.uint32)
NO_KEYS: Keys = np.zeros(0, np.uint64)
_ABSENT = b"\xff\xff\xff\xff"
_LENGTH = struct.Struct("<I")


class Scope(NamedTuple):
    """Whose cache a prompt is in. Blocks of one scope are never a hit for another."""

    model: str
    adapter: str | None = None
    salt: str | None = None

    def root_key(self) -> int:
        """The parent of a prompt's first block. Fields carry their length, so no two scopes read the same."""
        written = b""
        for field in self:
            text = None if field is None else field.encode(errors="surrogatepass")
            written += _ABSENT if text is None else _LENGTH.pack(len(text)) + text
        return xxh3_64_intdigest(written)


class Lookahead(NamedTuple):
    """What an engine reads beyond a block to name it. A draft model's state at a token depends on those after it."""

    tokens: int = 0
    reads_last: bool = False
    """Whether the prompt's last token takes part in a lookup."""


NO_LOOKAHEAD = Lookahead()


def _block_keys(tokens: Tokens, parent: int, block_size: int, lookahead_tokens: int) -> Keys:
    """A key covers its block and the tokens that are read beyond it."""
    if not lookahead_tokens:
        return chain(tokens, parent, block_size)
    if len(tokens) >= lookahead_tokens:
        parent = int(chain(tokens[:lookahead_tokens], parent, lookahead_tokens)[0])
    return chain(tokens[lookahead_tokens:], parent, block_size)


class Prompt:
    """What a cache could hold of a request: all but the last token, which an engine always computes.

    Only the first `known` tokens are the engine's own. The rest are stand-ins, for an image or for text without a
    tokenizer: they can match what this router sent before, but no engine's report.
    `length` is the request's weight in tokens, which may be more than it holds.
    `last_token` is there only if all before it are known. Some lookups need it, though no cache spares its computing.
    """

    __slots__ = ("_keys", "has_stand_ins", "known", "last_token", "length", "scope", "tokens")

    def __init__(
        self, scope: Scope, tokens: Tokens, length: int, known: int | None = None, last_token: int | None = None
    ) -> None:
        self.scope = scope
        self.tokens = tokens
        self.length = length
        self.known = len(tokens) if known is None else min(known, len(tokens))
        self.has_stand_ins = self.known < len(tokens)
        self.last_token = None if self.has_stand_ins else last_token
        self._keys: dict[tuple[str, int, Lookahead], Keys] = {}

    @classmethod
    def of(cls, scope: Scope, tokens: Tokens, known: int | None = None) -> "Prompt":
        return cls(scope, tokens[:-1], len(tokens), known, int(tokens[-1]) if len(tokens) else None)

    @classmethod
    def unread(cls, scope: Scope, length: int) -> "Prompt":
        """A prompt that matches nothing, and weighs `length` tokens."""
        return cls(scope, NO_TOKENS, length)

    @classmethod
    def from_keys(cls, model: str, keys: Keys, block_size: int) -> "Prompt":
        """A prompt that another router hashed."""
        prompt = cls(Scope(model), NO_TOKENS, len(keys) * block_size + 1)
        prompt._keys[model, block_size, NO_LOOKAHEAD] = keys
        return prompt

    def add_keys(self, model: str, keys: Keys, block_size: int, lookahead: Lookahead) -> None:
        """More that the other router hashed."""
        self._keys[model, block_size, lookahead] = keys

    @property
    def exact(self) -> bool:
        """Whether this is the whole prompt as the engine sees it, so that the engine's counts compare with ours."""
        return self.known == self.length - 1

    def keys(self, block_size: int, model: str, lookahead: Lookahead = NO_LOOKAHEAD) -> Keys:
        """The keys of the whole blocks, for a cache that calls the base model `model`."""
        keys = self._keys.get((model, block_size, lookahead))
        if keys is None:
            keys = self._keys[model, block_size, lookahead] = self._compute_keys(block_size, model, lookahead)
        return keys

    def __reduce__(self) -> tuple[Any, ...]:
        """Several times faster than pickling the array."""
        return _unpickled, (tuple(self.scope), self.tokens.tobytes(), self.length, self.known, self.last_token)

    def shed_tokens(self) -> None:
        """Keep only the keys that were computed, which take an eighth of the memory at 16 tokens a block."""
        self.tokens = NO_TOKENS

    def _compute_keys(self, block_size: int, model: str, lookahead: Lookahead) -> Keys:
        for (known_model, known_size, known_lookahead), known in self._keys.items():
            stride, remainder = divmod(block_size, known_size)
            if known_model == model and known_lookahead == lookahead and not remainder:
                return known[stride - 1 :: stride]
        tokens = self.tokens
        if lookahead.reads_last:
            if self.last_token is None or not len(tokens) or (len(tokens) + 1 - lookahead.tokens) % block_size:
                return self.keys(block_size, model, Lookahead(lookahead.tokens))
            tokens = np.append(tokens, np.uint32(self.last_token))
        if len(tokens) < block_size:
            return NO_KEYS
        root = _root_key(model, self.scope.adapter, self.scope.salt)
        return _block_keys(tokens, root, block_size, lookahead.tokens)


@lru_cache(32)
def _root_key(model: str, adapter: str | None, salt: str | None) -> int:
    return Scope(model, adapter, salt).root_key()


def _unpickled(
    scope: tuple[str, str | None, str | None], tokens: bytes, length: int, known: int, last_token: int | None
) -> Prompt:
    return Prompt(Scope(*scope), np.frombuffer(tokens, np.uint32), length, known, last_token)
