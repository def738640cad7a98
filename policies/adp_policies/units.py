"""Quantities that are written with a unit."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import BeforeValidator

_QUANTITY = re.compile(r"\s*(\d{1,18}(?:\.\d*)?|\.\d+)\s*([A-Za-z]+)\s*")
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}


def parse_quantity(value: object, units: Mapping[str, float], example: str) -> float:
    """Read a number and one of `units`. Only zero may go without a unit."""
    if value in (0, "0") and value is not False:
        return 0.0
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    if match is None or match[2] not in units:
        raise ValueError(f"expected a number with a unit; write it like {example} (units: {', '.join(units)})")
    return float(match[1]) * units[match[2]]


def parse_duration(value: object) -> float:
    """Read a duration such as `25ms`, in seconds."""
    return parse_quantity(value, _SECONDS, "25ms or 2s")


Duration = Annotated[float, BeforeValidator(parse_duration)]
