"""What a conversion depends on besides the request. A local template tells most of it, and so does the engine."""

import enum
from typing import TypeVar

from msgspec import Struct

from adp_router.config.releases import Release
from adp_router.prompts.bodies import UnknownIdsError

_Value = TypeVar("_Value")


class Thoughts(enum.Enum):
    """What SGLang does with the thinking blocks of earlier turns. A value is the text that it puts around them."""

    DROPPED = "dropped"
    FIELD = "reasoning_content"
    THINK_TAGS = "<think>{}\n</think>"
    CHANNEL = "<|channel|>analysis<|message|>{}\n<|end|>"


class Traits(Struct, frozen=True):
    """None is for what is not known. That matters only to a request whose conversion needs it."""

    release: Release
    keeps_inline_system: bool | None = None
    # vLLM: whether the reasoning effort `none` is accepted, and renders unlike every other.
    honours_no_effort: bool | None = None
    # SGLang: whether it runs with a reasoning parser, and one that turns thinking on and off by the usual variables.
    switches_thinking: bool | None = None
    thoughts: Thoughts | None = None
    # SGLang: whether the model's encoder reads requests with deferred tools itself, and no chat is made of them.
    loads_tools: bool = False


def known(trait: _Value | None) -> _Value:
    if trait is None:
        raise UnknownIdsError("the conversion depends on something that the engine does not tell")
    return trait
