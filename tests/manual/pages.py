"""Reads the manual's pages, and the lists in which the reference names things."""

import re

from tests.support.paths import ROOT

DOCS = ROOT / "docs"
_ENTRY = re.compile(r"^- ((?:`[^`]+`(?:, )?)+)(?: \((.+?)\))?: (.*)", re.MULTILINE)


def page(name):
    return (DOCS / name).read_text(encoding="utf-8")


def section(text, heading):
    """With its subsections."""
    _, found, rest = text.partition(f"\n## {heading}\n")
    assert found, heading
    return rest.partition("\n## ")[0]


def quoted(text):
    return re.findall("`([^`]+)`", text)


def entries(text):
    """The names, the note and the meaning of each item that reads "- `name`, `name` (note): meaning"."""
    return [(quoted(names), note, meaning) for names, note, meaning in _ENTRY.findall(re.sub(r"\n  +", " ", text))]


def notes(text):
    """By name. No name may have two entries."""
    pairs = [(name, note) for names, note, _ in entries(text) for name in names]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)
