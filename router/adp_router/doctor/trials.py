"""Tries the cache with prompts that are new to it, and sees what the ranks reuse and what the observer reports."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from adp_router.doctor.cache_observers import await_matches
from adp_router.doctor.findings import Finding, Grade, failure, ok, skipped, warning
from adp_router.doctor.replies import Served
from adp_router.doctor.sources import Source
from adp_router.doctor.subject import Subject

_USAGE_FLAGS = {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"}
_NO_REUSE = "the engine reports no reuse"


class Visit(NamedTuple):
    """One prompt, sent twice to one rank."""

    first: Served
    second: Served
    matches: list[int]
    """What the observer then said of every rank."""


async def visit_ranks(subject: Subject, source: Source, wait_s: float) -> list[Visit]:
    """The same prompt goes to each rank in turn, so each should find it cold and then warm. Raises `CallError`."""
    body = subject.new_text() if source.observer is None else subject.new_ids()
    visits = []
    for rank in range(subject.ranks):
        first, second = await subject.send(body, rank), await subject.send(body, rank)
        matches = []
        if source.observer is not None:
            matches = await await_matches(source.observer, subject.prompt_of(body), rank, wait_s)
            if np.count_nonzero(matches) <= rank:
                wait_s = 0  # the verdict is in
        visits.append(Visit(first, second, matches))
    return visits


def judge_usage(subject: Subject, visits: list[Visit]) -> Finding:
    counts = [served.cached_tokens for visit in visits for served in (visit.first, visit.second)]
    if all(count is None for count in counts):
        flag = _USAGE_FLAGS.get(subject.pool.dialect)
        verdict = "replies have no cached_tokens, so no prediction can be audited or corrected"
        if flag is None:
            return warning("usage", verdict, "have the server report usage.prompt_tokens_details.cached_tokens")
        return failure("usage", verdict, f"start the engine with {flag}, and with prefix caching on")
    if not _shows_reuse(visits):
        fix = "switch on the engine's prefix cache; if its blocks are very large, give the endpoint KV events"
        return failure("usage", "a repeated prompt had no cached tokens", fix)
    return ok("usage", "replies report cached_tokens")


def judge_pin(subject: Subject, visits: list[Visit]) -> Finding:
    if subject.config.engine == "trtllm":
        return skipped("pin", "trtllm-serve cannot be pinned over HTTP, so the router chooses only between servers")
    if subject.ranks == 1:
        return skipped("pin", "there is one rank")
    if _holders(visits[-1]) == list(range(subject.ranks)) and _is_in_order(visits):
        return ok("pin", "each completion's blocks turned up on the rank that it named")
    if _shows_reuse(visits) and all(not visit.first.is_hit and visit.second.is_hit for visit in visits):
        return ok("pin", "each rank has a cache of its own")
    if _shows_reuse(visits) or not _is_in_order(visits):
        fix = "upgrade the engine, let X-data-parallel-rank through any proxy before it, or give each rank its own URL"
        if subject.config.engine == "adp-router":
            fix = "set cache.token to a peer token of the sidecar, and run doctor on the sidecar's configuration"
        return failure("pin", "ignored pin: requests ran on other ranks than they named", fix)
    return skipped("pin", _NO_REUSE)


def judge_source(subject: Subject, source: Source, visits: list[Visit], pin: Finding) -> Iterator[Finding]:
    if source.observer is None:
        yield skipped("block size", "neither events nor a probe were read")
        return
    silent = [rank for rank in range(subject.ranks) if rank not in _holders(visits[-1])]
    is_astray = pin.grade is Grade.FAILURE
    if len(silent) == subject.ranks or (silent and not is_astray):
        what = "no events" if source.check == "events" else "no match"
        ranks = ", ".join(map(str, silent))
        yield failure(source.check, f"{what}: {source.place} shows no new blocks of rank {ranks}", source.fix)
    elif not is_astray and not _is_in_order(visits):
        fix = "give the endpoint the address of its own first rank"
        yield failure(source.check, f"{source.place} has the ranks in another order", fix)
    else:
        yield ok(source.check, f"new blocks show in {source.place}")
        yield _judge_block_size(subject, visits)


def _judge_block_size(subject: Subject, visits: list[Visit]) -> Finding:
    visit = next((visit for visit in visits if visit.second.is_hit), None)
    if visit is None:
        return skipped("block size", _NO_REUSE)
    reported, cached = max(visit.matches), visit.second.cached_tokens or 0
    size = subject.block_size
    if reported == cached:
        return ok("block size", f"{f'{size} token(s), and ' if size else ''}the match equals cached_tokens")
    if reported < cached < reported + (size or 0):
        return ok("block size", "the match equals cached_tokens, less the part of a block that is reused too")
    fix = "make the probe or the events count in the blocks that the engine reuses"
    return failure("block size", f"wrong block size: {reported} tokens match, but the engine reused {cached}", fix)


def _shows_reuse(visits: list[Visit]) -> bool:
    return any(visit.first.is_hit or visit.second.is_hit for visit in visits)


def _holders(visit: Visit) -> list[int]:
    return [rank for rank, tokens in enumerate(visit.matches) if tokens]


def _is_in_order(visits: list[Visit]) -> bool:
    """Whether each visit added no holder but the rank that it named."""
    before: set[int] = set()
    for rank, visit in enumerate(visits):
        if set(_holders(visit)) - before - {rank}:
            return False
        before.update(_holders(visit))
    return True
