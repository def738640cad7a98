"""Checks an endpoint's JSON before anything relies on it."""

from typing import Annotated, TypeVar

import msgspec

from adp_router.config.schema import MAX_RANKS
from adp_router.engines.client import CallError

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Positive = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
RankCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
Shape = TypeVar("Shape")


class TokenDetails(msgspec.Struct):
    cached_tokens: Count | None = None


class ChatUsage(msgspec.Struct):
    """Of a chat or a completion."""

    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: TokenDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return (self.prompt_tokens_details or TokenDetails()).cached_tokens


def shaped(value: object, shape: type[Shape]) -> Shape:
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise CallError(f"the reply has an unexpected shape: {error}", 200) from None
