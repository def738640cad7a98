"""The tokens that a request is billed for. Estimates end here: nothing that the router learns from reads a bill."""

from msgspec import Struct

KINDS = ("prompt", "cached", "output")


class Delivered(Struct, gc=False):
    """Of the reply that the client got, whole or in part. None stands for what the engine did not say."""

    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    output_events: int = 0
    """What stands in for `output_tokens`."""


class Bill(Struct, gc=False):
    prompt: int
    cached: int
    """A part of the prompt's."""
    output: int
    estimated: tuple[str, ...]
    """The kinds that are the router's count, and not the engine's."""

    @property
    def tokens(self) -> dict[str, int]:
        return dict(zip(KINDS, (self.prompt, self.cached, self.output), strict=True))


def bill_for(delivered: Delivered, cached: int | None, prompt_tokens: int, matched_tokens: int) -> Bill:
    """`cached` is what the rank that prefilled has said.

    The last two are the router's own count and prediction, which need not be in the engine's tokens.
    """
    prompt, output = delivered.prompt_tokens, delivered.output_tokens
    estimated: tuple[str, ...] = ()
    if prompt is None:
        prompt, estimated = max(prompt_tokens, cached or 0), ("prompt",)
    if cached is None:
        cached, estimated = matched_tokens * prompt // max(prompt_tokens, 1), (*estimated, "cached")
    if output is None:
        output, estimated = delivered.output_events, (*estimated, "output")
    return Bill(prompt, min(cached, prompt), output, estimated)
