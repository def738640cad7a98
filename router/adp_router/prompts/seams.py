"""Tokenizes a long text in parts, since a tokenizer cannot be stopped and takes many times its input in memory.

A *seam* is the end of a word where the tokenizer is seen to cut: the text just before it has the same ids with and
without the text just after it. A part is tokenized with that text in front, whose ids are then dropped, so a tokenizer
that treats the start of its input specially does so only once.
"""

import re
from collections.abc import Callable
from itertools import islice

from adp_router.prompts.threads import stop_if_abandoned

PART_CHARS = 2**16
_CONTEXT_CHARS = 256
_TRIES = 16
_WORD_END = re.compile(r"\w(?=\W)")

Tokenize = Callable[[list[str]], list[bytes]]


def tokenize_in_parts(text: str, tokenize: Tokenize) -> bytes:
    """The packed ids of `text`. No part is longer than twice `PART_CHARS`."""
    parts, start, context_bytes = [], 0, 0
    while len(text) - start > 2 * PART_CHARS:
        end, next_context_bytes = _cut(text, start + PART_CHARS, tokenize)
        parts.append(tokenize([text[start:end]])[0][context_bytes:])
        start, context_bytes = end - _CONTEXT_CHARS, next_context_bytes
        stop_if_abandoned()
    parts.append(tokenize([text[start:]])[0][context_bytes:])
    return b"".join(parts)


def _cut(text: str, first: int, tokenize: Tokenize) -> tuple[int, int]:
    """A seam, and the size of its context's packed ids. With none, the ids around the cut may not be the engine's."""
    words = islice(_WORD_END.finditer(text, first, first + PART_CHARS), _TRIES)
    for at in (*map(re.Match.end, words), first):
        start = at - _CONTEXT_CHARS
        before, across = tokenize([text[start:at], text[start : at + _CONTEXT_CHARS]])
        if before and across.startswith(before):
            break
    return at, len(before)
