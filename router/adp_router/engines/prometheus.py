"""Reads a few series out of an engine's metrics page, which can be a megabyte of histograms."""

import re
from collections.abc import Iterator

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from adp_router.engines.client import CallError

_MAX_VALUE = 2**31


def samples(page: bytes, name: str, below: float = _MAX_VALUE) -> Iterator[Sample]:
    """The samples of one gauge. Values that no count could have are left out."""
    lines = re.findall(rb"\n(%b[{ ][^\n]*)" % re.escape(name.encode()), b"\n" + page)
    try:
        families = list(text_string_to_metric_families(b"\n".join(lines).decode()))
    except (ValueError, IndexError) as error:  # the parser raises the second on some broken labels
        raise CallError(f"the metrics cannot be read: {error}", 200) from None
    return (sample for family in families for sample in family.samples if 0 <= sample.value < below)


def by_rank(page: bytes, name: str, label: str) -> dict[int, float]:
    """A gauge for each value of the label that names the rank. Where several workers report one rank, the largest."""
    values: dict[int, float] = {}
    for sample in samples(page, name):
        rank = sample.labels.get(label) or "0"
        if rank.isdecimal() and len(rank) < 10:
            values[int(rank)] = max(sample.value, values.get(int(rank), 0))
    return values
