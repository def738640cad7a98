"""How an attempt ended."""

from typing import NamedTuple


class Usage(NamedTuple):
    """What the engine said of a request."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    events: int | None = None
    """Of a stream that told no counts: about one for each token."""
