"""What a rank is asked to do of a request."""

from enum import StrEnum, auto


class Leg(StrEnum):
    WHOLE = auto()
    PREFILL = auto()
    """It ends with the prompt in the rank's cache, from which a decode rank fetches it."""
    DECODE = auto()
