"""What a check concludes."""

import enum
from typing import NamedTuple


class Grade(enum.Enum):
    OK = "ok"
    SKIPPED = "skip"
    WARNING = "warn"
    FAILURE = "FAIL"


class Finding(NamedTuple):
    grade: Grade
    check: str
    verdict: str
    fix: str | None = None


def ok(check: str, verdict: str) -> Finding:
    return Finding(Grade.OK, check, verdict)


def skipped(check: str, reason: str, fix: str | None = None) -> Finding:
    return Finding(Grade.SKIPPED, check, reason, fix)


def warning(check: str, verdict: str, fix: str) -> Finding:
    return Finding(Grade.WARNING, check, verdict, fix)


def failure(check: str, verdict: str, fix: str) -> Finding:
    return Finding(Grade.FAILURE, check, verdict, fix)


def quoted(name: str) -> str:
    """A name that an endpoint gave, made safe for a terminal."""
    return repr(name[:200])
