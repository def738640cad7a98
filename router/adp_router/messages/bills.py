"""The tokens that a request is billed for. Estimates end here: nothing that the router learns from reads a bill."""

from typing import NamedTuple

KINDS = ("prompt", "cached", "output")


class Delivered(NamedTuple):
    """Of the reply that the client got, whole or in part. None stands for what the engine did not say."""

    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    output_events: int = 0
    """What stands in for `output_tokens`."""


class Bill(NamedTuple):
    tokens: dict[str, int]
    """Of each of `KINDS`. The cached tokens are a part of the prompt's."""
    estimated: list[str]
    """The kinds that are the router's count, and not the engine's."""


def bill_for(delivered: Delivered, prompt_tokens: int, matched_tokens: int) -> Bill:
    """The other arguments are the router's own count and prediction, which need not be in the engine's tokens."""
    prompt, cached, output, events = delivered
    estimated = [kind for kind, count in zip(KINDS, (prompt, cached, output), strict=True) if count is None]
    if prompt is None:
        prompt = max(prompt_tokens, cached or 0)
    if cached is None:
        cached = matched_tokens * prompt // max(prompt_tokens, 1)
    counts = prompt, min(cached, prompt), events if output is None else output
    return Bill(dict(zip(KINDS, counts, strict=True)), estimated)
