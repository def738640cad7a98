"""What a reply of any API tells of its prompt."""

from typing import NamedTuple

import msgspec

from adp_router.engines.shapes import ChatUsage, Count, TokenDetails, shaped


class _Usage(ChatUsage):
    """Of every API, since old releases of SGLang answer a Responses request with a chat's usage."""

    input_tokens: Count | None = None
    input_tokens_details: TokenDetails | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None


class _Choice(msgspec.Struct):
    prompt_token_ids: list[Count] | None = None


class _Reply(msgspec.Struct):
    usage: _Usage | None = None
    prompt_token_ids: list[Count] | None = None
    choices: list[_Choice] = []


class Served(NamedTuple):
    prompt_tokens: int | None
    cached_tokens: int | None
    ids: list[int] | None

    @property
    def is_hit(self) -> bool:
        """A chat's template makes the start of every prompt a hit."""
        return 2 * (self.cached_tokens or 0) > (self.prompt_tokens or 0)


def served_of(answer: object) -> Served:
    """Raises `CallError`."""
    reply = shaped(answer, _Reply)
    usage = reply.usage or _Usage()
    ids = reply.prompt_token_ids or next((choice.prompt_token_ids for choice in reply.choices), None)
    if usage.prompt_tokens is not None:
        return Served(usage.prompt_tokens, usage.cached_tokens, ids)
    if (read := usage.cache_read_input_tokens) is not None:  # Messages counts three parts that do not overlap
        return Served((usage.input_tokens or 0) + read + (usage.cache_creation_input_tokens or 0), read, ids)
    details = usage.prompt_tokens_details or usage.input_tokens_details or TokenDetails()
    return Served(usage.input_tokens, details.cached_tokens, ids)
