"""Text to token ids, without tokenizing again what an earlier turn held.

A tokenizer first cuts its input at the added tokens, and then treats each stretch between them by itself. So text can
be split just before such a token, the *marker*, and the ids of the pieces joined are the ids of the whole. A piece
keeps its marker in front, so a tokenizer that treats the start of its input specially sees the same start.
"""

import string
from array import array
from collections.abc import Collection, Iterator
from functools import lru_cache
from hashlib import blake2b
from itertools import count
from typing import Any

import numpy as np
from tokenizers import AddedToken, CompiledTokenizer
from xxhash import xxh3_128_digest

from adp_router.cache.keys import Tokens
from adp_router.prompts.seams import PART_CHARS, tokenize_in_parts
from adp_router.prompts.threads import stop_if_abandoned
from adp_router.prompts.token_cache import TokenCache

_MAX_PIECES = 4096  # for one request; what follows is one piece
_SHORT_CHARS = 1024
_STRETCH_BYTES = 8192
_MARKER_STARTS = frozenset(string.punctuation) - {"_"}
_encoder_numbers = count()


def choose_marker(added: Collection[AddedToken], sample: str) -> str | None:
    """The safe token that is most frequent in `sample`, a rendered chat. Of equals, the one that opens a turn."""
    present = [token for token in added if token.content and token.content in sample]
    present.sort(key=lambda token: (sample.count(token.content), sample.rfind(token.content)), reverse=True)
    return next((token.content for token in present if _is_safe(token, added)), None)


def _is_safe(marker: AddedToken, added: Collection[AddedToken]) -> bool:
    """Whether the tokenizer cuts before every occurrence of `marker`, with no regard for the other side of the cut."""
    text = marker.content
    # A first character that is neither a space nor part of a word ends a neighbour as the end of the input does.
    if marker.normalized or marker.lstrip or marker.single_word or text[0] not in _MARKER_STARTS:
        return False
    for token in added:
        if token.content != text and token.content.startswith(text):
            return False
        tails = (token.content[at:] for at in range(1, len(token.content)) if token.content[at] == text[0])
        if any(text.startswith(tail) or tail.startswith(text) for tail in tails):
            return False
    return True


@lru_cache(32)
def _space(encoder_number: int, salt: str | None) -> bytes:
    return blake2b(ascii((encoder_number, salt)).encode(), digest_size=16).digest()


class Encoder:
    """One tokenizer with its share of the cache."""

    def __init__(self, tokenizer: CompiledTokenizer, cache: TokenCache, sample: str) -> None:
        self.marker = choose_marker(tokenizer.added_tokens.values(), sample)
        self.cache = cache
        self._tokenizer = tokenizer
        self._number = next(_encoder_numbers)
        self.opening, self.closing = self._find_special_tokens()

    def look_up(self, texts: list[str], salt: str | None) -> "Encoding | LongEncoding":
        """Find what the cache has of `texts`. Tokenizes nothing."""
        space = _space(self._number, salt)
        if len(texts) == 1 and len(texts[0]) > 2 * _STRETCH_BYTES and self.marker:
            return LongEncoding(self, texts[0], space)
        return Encoding(self, texts, space)

    def tokenize(self, texts: list[str]) -> list[bytes]:
        """Each text's ids, packed. Every call that frees the interpreter lock may wait to get it back, so few do."""
        if len(texts) == 1 and len(texts[0]) < _SHORT_CHARS:
            ids = self._tokenizer.encode(texts[0], add_special_tokens=False, padding=None, truncation=None).ids
            return [array("I", ids).tobytes()]
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False, padding=None, truncation=None)
        wide = b"".join([np.from_dlpack(encoding.ids_dlpack).data for encoding in encodings])
        packed = np.frombuffer(wide, np.int64).astype(np.uint32).tobytes()
        pieces, start = [], 0
        for encoding in encodings:
            end = start + 4 * len(encoding)
            pieces.append(packed[start:end])
            start = end
        return pieces

    def _find_special_tokens(self) -> tuple[Tokens, Tokens]:
        """The ids that `add_special_tokens` puts before and after a text."""
        bare, full = (
            self._tokenizer.encode("a", add_special_tokens=special, padding=None, truncation=None).ids
            for special in (False, True)
        )
        start = next((at for at in range(len(full)) if full[at : at + len(bare)] == bare), 0)
        return np.array(full[:start], np.uint32), np.array(full[start + len(bare) :], np.uint32)


class Encoding:
    """Texts that have been looked up. `new_chars` is the size of the work that `finish` has left."""

    __slots__ = ("_encoder", "_ends", "_found", "_keys", "_new", "new_chars")

    def __init__(self, encoder: Encoder, texts: list[str], space: bytes) -> None:
        self._encoder = encoder
        self._keys: list[bytes] = []
        self._ends: list[int] = []
        marker = encoder.marker or ""
        pieces: list[str] = []
        for text in texts:
            split = text.split(marker, max(_MAX_PIECES - len(pieces), 0)) if marker else [text]
            # All but the first piece stand for themselves with the marker in front. The seed tells the two apart.
            self._keys.append(space + xxh3_128_digest(split[0].encode(), 1))
            self._keys += map(space.__add__, map(xxh3_128_digest, map(str.encode, split[1:])))
            pieces += split
            self._ends.append(len(pieces))
        self._found = found = encoder.cache.get_all(self._keys)
        self._new: dict[bytes, str] = {}
        self.new_chars, at, firsts = 0, -1, {0, *self._ends}
        for _ in range(found.count(None)):  # a search skips what was found without running Python for it
            at = found.index(None, at + 1)
            self._new[self._keys[at]] = pieces[at] if at in firsts else marker + pieces[at]
            self.new_chars += len(pieces[at])

    @property
    def keys_before_last_text(self) -> list[bytes]:
        return self._keys[: self._ends[-2]]

    def finish(self) -> list[Tokens]:
        """The ids of each text, with no special tokens added."""
        found: list[Any] = self._found
        if self.new_chars > PART_CHARS:
            found = list(map(self._tokenize_in_steps().get, self._keys, found))
        elif self._new:
            fresh = dict(zip(self._new, self._encoder.tokenize([*self._new.values()]), strict=True))
            self._encoder.cache.put_all(fresh.items())
            found = list(map(fresh.get, self._keys, found))
        runs, start = [], 0
        for end in self._ends:
            runs.append(np.frombuffer(bytearray().join(found[start:end]), np.uint32))
            start = end
        return runs

    def _tokenize_in_steps(self) -> dict[bytes, bytes]:
        """Each step is cached at once, so a request that runs out of time leaves less for the next."""
        tokenize, fresh = self._encoder.tokenize, dict[bytes, bytes]()
        for batch in _batches(self._new):
            stop_if_abandoned()
            texts = [*batch.values()]
            packed = tokenize(texts) if len(texts) > 1 else [tokenize_in_parts(texts[0], tokenize)]
            fresh.update(zip(batch, packed, strict=True))
            self._encoder.cache.put_all(zip(batch, packed, strict=True))
        return fresh


def _batches(texts: dict[bytes, str]) -> Iterator[dict[bytes, str]]:
    """Each has at most `PART_CHARS`, or is one text."""
    batch: dict[bytes, str] = {}
    chars = 0
    for key, text in texts.items():
        if batch and chars + len(text) > PART_CHARS:
            yield batch
            batch, chars = {}, 0
        batch[key] = text
        chars += len(text)
    yield batch


class LongEncoding:
    """One long text, looked up in stretches of several pieces, so that its old turns are neither split nor copied.

    A stretch ends at the first marker past a fixed length. That place stays the same as the chat grows.
    """

    __slots__ = ("_cache", "_found", "_keys", "_rest", "new_chars")

    def __init__(self, encoder: Encoder, text: str, space: bytes) -> None:
        data, marker = memoryview(encoded := text.encode()), (encoder.marker or "").encode()
        stretches, start = [], 0
        while (end := encoded.find(marker, start + _STRETCH_BYTES)) >= 0:
            stretches.append(data[start:end])
            start = end
        self._cache = encoder.cache
        self._keys = [space + xxh3_128_digest(stretch, 2) for stretch in stretches]
        self._found = encoder.cache.get_all(self._keys)
        missing = [stretch for stretch, packed in zip(stretches, self._found, strict=True) if packed is None]
        self._rest = Encoding(encoder, [str(part, "utf-8") for part in (*missing, data[start:])], space)
        self.new_chars = self._rest.new_chars

    def finish(self) -> list[Tokens]:
        *runs, last = self._rest.finish()
        found: list[Any] = self._found
        if runs:
            places = [at for at, packed in enumerate(found) if packed is None]
            for at, run in zip(places, runs, strict=True):
                found[at] = run.tobytes()
            self._cache.demote(self._rest.keys_before_last_text)  # or a long chat would take its room twice
            self._cache.put_all((self._keys[at], found[at]) for at in places)
        return [np.frombuffer(bytearray().join([*found, last.data]), np.uint32)]
