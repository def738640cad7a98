"""From a draft to a prompt: with a tokenizer's ids, with ids from elsewhere, or with bytes in their place."""

import numpy as np

from adp_router.cache.keys import NO_TOKENS, Prompt, Scope, Tokens
from adp_router.prompts.bodies import UnreadableError
from adp_router.prompts.bounds import MAX_TOKENS
from adp_router.prompts.drafts import BYTES_PER_TOKEN, Draft
from adp_router.prompts.encoder import Encoder
from adp_router.prompts.surrogates import without_surrogates


class Assembly:
    """A draft whose text has been looked up in the cache. `finish` tokenizes the `new_chars` that were not there."""

    __slots__ = ("_draft", "_encoder", "_encoding", "_scope", "new_chars")

    def __init__(self, draft: Draft, scope: Scope, encoder: Encoder) -> None:
        self._scope = scope
        self._encoder = encoder
        try:
            self._look_up(draft)
        except UnicodeEncodeError:
            self._look_up(without_surrogates(draft))

    def _look_up(self, draft: Draft) -> None:
        texts = [segment for segment in draft.segments if isinstance(segment, str)]
        self._draft = draft
        self._encoding = self._encoder.look_up([*texts, *draft.other_texts], self._scope.salt)
        self.new_chars = self._encoding.new_chars

    def finish(self) -> Prompt:
        draft = self._draft
        if len(draft.segments) == 1 and not (draft.add_special_tokens or draft.other_texts or draft.keep):
            return _prompt(self._scope, self._encoding.finish()[0], draft.other_tokens)
        encoded = iter(self._encoding.finish())
        runs = [next(encoded) if isinstance(segment, str) else segment for segment in draft.segments]
        opening = closing = NO_TOKENS
        if draft.add_special_tokens:
            opening, closing = self._encoder.opening, self._encoder.closing
        special_tokens = len(opening) + len(closing)
        weight = draft.other_tokens + sum(len(self._cut(other)) + special_tokens for other in encoded)
        whole = runs[0] if len(runs) == 1 else np.concatenate(runs)
        tokens = self._cut(whole)
        known = None
        if draft.has_media:
            # How much a cut takes from the left depends on the real size of the media.
            cut_left = draft.keep is not None and draft.keep.start is not None
            known = 0 if cut_left or draft.is_apart else len(opening) + len(runs[0])
        if special_tokens:
            tokens = np.concatenate((opening, tokens, closing))
        return _prompt(self._scope, tokens, weight, known)

    def _cut(self, tokens: Tokens) -> Tokens:
        """Truncate a text's tokens. A tokenizer leaves room for its special tokens."""
        keep = self._draft.keep
        if keep is None:
            return tokens
        room = len(self._encoder.opening) + len(self._encoder.closing) if self._draft.add_special_tokens else 0
        count = min(max((keep.stop or -keep.start) - room, 0), len(tokens))
        return tokens[:count] if keep.stop else tokens[len(tokens) - count :]


def from_ids(draft: Draft, scope: Scope, tokens: Tokens) -> Prompt:
    """A prompt whose tokens came from the client or the engine."""
    return _prompt(scope, tokens if draft.keep is None else tokens[draft.keep], _estimate_others(draft))


def from_bytes(draft: Draft, scope: Scope) -> Prompt:
    """A prompt with four bytes of text for a token, which is about what a token of English holds."""
    parts = [part.encode(errors="surrogatepass") if isinstance(part, str) else part.data for part in draft.segments]
    packed = bytearray().join(parts)
    tokens = np.frombuffer(packed, np.uint32, len(packed) // BYTES_PER_TOKEN)
    # A length of 1 with nothing known would read as exact.
    return Prompt(scope, tokens, max(len(tokens) + 1, 2) + _estimate_others(draft), known=0)


def _estimate_others(draft: Draft) -> int:
    return draft.other_tokens + sum(map(len, draft.other_texts)) // BYTES_PER_TOKEN


def _prompt(scope: Scope, tokens: Tokens, other_tokens: int, known: int | None = None) -> Prompt:
    if not (count := len(tokens)):
        raise UnreadableError("an empty prompt")
    if count > MAX_TOKENS:
        return Prompt(scope, tokens[:MAX_TOKENS].copy(), count + other_tokens, known)  # a view would keep them all
    return Prompt(scope, tokens[:-1], count + other_tokens, known, tokens.item(-1))
