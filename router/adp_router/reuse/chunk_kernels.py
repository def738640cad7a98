"""The chunk directory's numba kernels. They are compiled at import, so only routers that blend import them.

A *content* is a run of tokens in one scope. Its rolling hash, the *print*, leads to it through a chained index, and a
second hash of another kind confirms it. Each bucket has a word of *marks*, three bits for each content in it, which
turns nearly every window of a prompt away after one read. A *claim* says that a holder has a content under some name.

Holders are lists of claims, like the block table's lanes, with whose list kernels they are kept (after editing those,
delete numba's cache). Closing a holder moves its list to `TOMBSTONES`. Entry 0 means "none".
"""

from typing import NamedTuple

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from adp_policies.compiled import INTS, kernel
from adp_router.cache.kernels import KEYS, TOKENS, Heads, Keys, Records, append, chain, detach
from adp_router.cache.keys import Tokens

_LINKS = ("holder", "content", "older", "newer", "next_by_name", "next_alike", "previous_alike")
CLAIM = np.dtype([("name", "u8"), ("position", "i8"), ("tag", "u4"), *((link, "i4") for link in _LINKS)])
CONTENT = np.dtype([("print", "u8"), ("check", "u8"), ("seen", "i8"), ("next", "i4"), ("claim", "i4")])
HOLDER = np.dtype([(name, "i8") for name in ("tag", "label", "oldest", "newest", "size")])
COUNTS = np.dtype([(name, "i8") for name in ("claims", "contents", "free_content", "tokens_seen", "evicted")])
TOMBSTONES, FREE, FIRST_HOLDER = 0, 1, 2
_BY_PRINT, _BY_NAME = 0, 1

Ints = NDArray[np.int64]

_BASE = np.uint64(0xD6E8FEB86659FD93)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF, _ONE, _FIVE_BITS = np.uint64(32), np.uint64(1), np.uint64(31)


class Arrays(NamedTuple):
    claims: Records
    contents: Records
    heads: Heads
    marks: NDArray[np.uint32]
    holders: Records
    counts: Records

    @classmethod
    def empty(cls, capacity: int) -> "Arrays":
        claims, contents = np.zeros(capacity + 1, CLAIM), np.zeros(capacity + 1, CONTENT)
        heads, marks = np.zeros((2, capacity), np.int32), np.zeros(capacity, np.uint32)
        return cls(claims, contents, heads, marks, np.zeros(FIRST_HOLDER, HOLDER), np.zeros(1, COUNTS))


_ARRAYS = numba.typeof(Arrays.empty(1))
_U64, _I64 = types.uint64, types.int64


@kernel()
def _bucket(value: int, buckets: int) -> int:
    return (np.uint64(value) >> _HALF) * np.uint64(buckets) >> _HALF  # type: ignore[return-value]


@kernel()
def _marks_of(value: int) -> np.uint32:
    first, second, third = value >> np.uint64(27), value >> np.uint64(22), value >> np.uint64(17)
    return np.uint32(_ONE << (first & _FIVE_BITS) | _ONE << (second & _FIVE_BITS) | _ONE << (third & _FIVE_BITS))


@kernel()
def _window_prints(tokens: Tokens, root: int, size: int) -> Keys:
    prints = np.empty(max(len(tokens) - size + 1, 0), np.uint64)
    rolling, weight = np.uint64(0), _ONE
    for token in tokens[: size - 1]:
        rolling, weight = rolling * _BASE + np.uint64(token), weight * _BASE
    entering, leaving = tokens[size - 1 :], np.uint64(0)
    weight *= _BASE
    for at in range(len(prints)):
        rolling = rolling * _BASE + (np.uint64(entering[at]) - leaving * weight)
        leaving = np.uint64(tokens[at])
        prints[at] = (rolling ^ np.uint64(root)) * _MULTIPLIER
    return prints


@kernel()
def _is_live(a: Arrays, at: int) -> bool:
    return bool(a.claims[at]["tag"] == a.holders[a.claims[at]["holder"]]["tag"])


@kernel()
def _find_claim(a: Arrays, holder: int, name: int) -> int:
    at: int = a.heads[_BY_NAME, _bucket(name, len(a.marks))]
    while at:
        claim = a.claims[at]
        if claim["name"] == name and claim["holder"] == holder and _is_live(a, at):
            break
        at = claim["next_by_name"]
    return at


@kernel()
def _find_content(a: Arrays, rolling: int, check: int) -> int:
    at: int = a.heads[_BY_PRINT, _bucket(rolling, len(a.marks))]
    while at and (a.contents[at]["print"] != rolling or a.contents[at]["check"] != check):
        at = a.contents[at]["next"]
    return at


@kernel()
def _free_content(a: Arrays, content: int) -> None:
    bucket = _bucket(a.contents[content]["print"], len(a.marks))
    if a.heads[_BY_PRINT, bucket] == content:
        a.heads[_BY_PRINT, bucket] = a.contents[content]["next"]
    a.marks[bucket] = 0
    at = a.heads[_BY_PRINT, bucket]
    while at:
        if a.contents[at]["next"] == content:
            a.contents[at]["next"] = a.contents[content]["next"]
        a.marks[bucket] |= _marks_of(a.contents[at]["print"])
        at = a.contents[at]["next"]
    a.contents[content]["next"], a.counts[0]["free_content"] = a.counts[0]["free_content"], content


@kernel()
def _free_claim(a: Arrays, holder: int, at: int) -> None:
    claims, claim = a.claims, a.claims[at]
    bucket = _bucket(claim["name"], len(a.marks))
    before = a.heads[_BY_NAME, bucket]
    if before == at:
        a.heads[_BY_NAME, bucket] = claim["next_by_name"]
    else:
        while claims[before]["next_by_name"] != at:
            before = claims[before]["next_by_name"]
        claims[before]["next_by_name"] = claim["next_by_name"]
    claims[claim["next_alike"]]["previous_alike"] = claim["previous_alike"]
    if claim["previous_alike"]:
        claims[claim["previous_alike"]]["next_alike"] = claim["next_alike"]
    else:
        a.contents[claim["content"]]["claim"] = claim["next_alike"]
        if not claim["next_alike"]:
            _free_content(a, claim["content"])
    detach(claims, a.holders, holder, at)
    append(claims, a.holders, FREE, at, at, 1)


@kernel()
def _allocate_claim(a: Arrays) -> int:
    """When all are taken, a tombstone goes, or else the largest holder's oldest claim."""
    holders, counts = a.holders, a.counts[0]
    if not holders[FREE]["size"]:
        if not holders[TOMBSTONES]["size"] and counts["claims"] < len(a.marks):
            counts["claims"] += 1
            return int(counts["claims"])
        loser = TOMBSTONES
        if not holders[TOMBSTONES]["size"]:
            counts["evicted"] += 1
            for holder in range(FIRST_HOLDER, len(holders)):
                if holders[holder]["size"] > holders[loser]["size"]:
                    loser = holder
        _free_claim(a, loser, holders[loser]["oldest"])
    at: int = holders[FREE]["newest"]
    detach(a.claims, holders, FREE, at)
    return at


@kernel()
def _add_content(a: Arrays, rolling: int, check: int) -> int:
    counts, bucket = a.counts[0], _bucket(rolling, len(a.marks))
    at: int = counts["free_content"]
    if at:
        counts["free_content"] = a.contents[at]["next"]
    else:
        at = counts["contents"] = counts["contents"] + 1
    content = a.contents[at]
    content["print"], content["check"], content["claim"] = rolling, check, 0
    content["next"], a.heads[_BY_PRINT, bucket] = a.heads[_BY_PRINT, bucket], at
    a.marks[bucket] |= _marks_of(rolling)
    return at


@kernel(_ARRAYS, _I64, _U64, _I64, _U64, _U64)
def _add_claim(a: Arrays, holder: int, name: int, position: int, rolling: int, check: int) -> None:
    replaced = _find_claim(a, holder, name)
    if replaced:
        _free_claim(a, holder, replaced)
    at = _allocate_claim(a)
    content = _find_content(a, rolling, check) or _add_content(a, rolling, check)
    claim, bucket = a.claims[at], _bucket(name, len(a.marks))
    claim["name"], claim["position"], claim["content"] = name, position, content
    claim["holder"], claim["tag"] = holder, a.holders[holder]["tag"]
    claim["next_by_name"], a.heads[_BY_NAME, bucket] = a.heads[_BY_NAME, bucket], at
    claim["previous_alike"], claim["next_alike"] = 0, a.contents[content]["claim"]
    a.claims[claim["next_alike"]]["previous_alike"] = a.contents[content]["claim"] = at
    append(a.claims, a.holders, holder, at, at, 1)


@kernel(_ARRAYS, _I64, _U64, TOKENS, _I64, KEYS, _I64, types.boolean)
def add(a: Arrays, holder: int, root: int, tokens: Tokens, size: int, names: Keys, first: int, only_new: bool) -> Ints:
    """Gives each chunk's claim, or 0 where it was skipped."""
    added = np.zeros(min(len(names), len(tokens) // size), np.int64)
    for chunk in range(len(added)):
        window = tokens[chunk * size : (chunk + 1) * size]
        rolling, check = _window_prints(window, root, size)[0], chain(window, root, size)[0]
        alike = a.contents[_find_content(a, rolling, check)]["claim"] if only_new else 0
        while alike and not (a.claims[alike]["holder"] == holder and _is_live(a, alike)):
            alike = a.claims[alike]["next_alike"]
        if not alike:
            _add_claim(a, holder, names[chunk], first + chunk * size, rolling, check)
            added[chunk] = a.holders[holder]["newest"]
    return added


@kernel(_ARRAYS, _I64, _U64)
def copy(a: Arrays, holder: int, name: int) -> int:
    source: int = a.heads[_BY_NAME, _bucket(name, len(a.marks))]
    while source:
        claim = a.claims[source]
        is_alike = a.holders[claim["holder"]]["label"] == a.holders[holder]["label"]
        if claim["name"] == name and is_alike and _is_live(a, source):
            break
        source = claim["next_by_name"]
    if not source:
        return 0
    content = a.contents[a.claims[source]["content"]]
    _add_claim(a, holder, name, a.claims[source]["position"], content["print"], content["check"])
    return int(a.holders[holder]["newest"])


@kernel(_ARRAYS, _I64, KEYS, types.boolean)
def remove_or_renew(a: Arrays, holder: int, names: Keys, renew: bool) -> int:
    found = 0
    for name in names:
        at = _find_claim(a, holder, name)
        if at:
            found += 1
            if renew:
                detach(a.claims, a.holders, holder, at)
                append(a.claims, a.holders, holder, at, at, 1)
            else:
                _free_claim(a, holder, at)
    return found


@kernel(_ARRAYS, _I64)
def bury(a: Arrays, holder: int) -> None:
    record = a.holders[holder]
    if record["size"]:
        append(a.claims, a.holders, TOMBSTONES, record["oldest"], record["newest"], record["size"])
    record["oldest"] = record["newest"] = record["size"] = 0
    record["tag"] = (record["tag"] + 1) % 2**32


@kernel(_ARRAYS, _I64)
def compact(a: Arrays, most: int) -> None:
    for _ in range(min(most, a.holders[TOMBSTONES]["size"])):
        _free_claim(a, TOMBSTONES, a.holders[TOMBSTONES]["oldest"])


@kernel(_ARRAYS, _U64, TOKENS, _I64, _I64, _I64)
def search(a: Arrays, root: int, tokens: Tokens, size: int, stride: int, apart: int) -> Ints:
    """A row (offset, content) for each window that is known, unless it was also found less than `apart` before."""
    contents, heads, marks = a.contents, a.heads, a.marks
    prints = _window_prints(tokens, root, size)[::stride]
    words = np.empty(len(prints), np.uint32)
    for window in range(len(prints)):  # a loop that does nothing else has many reads from memory under way at once
        words[window] = marks[_bucket(prints[window], len(marks))]
    # `seen` is on a scale that runs through all searches, so that nothing has to be reset between them.
    start = a.counts[0]["tokens_seen"] + apart
    a.counts[0]["tokens_seen"] = start + len(tokens)
    hits, count = np.empty((len(prints), 2), np.int64), 0
    for window in range(len(prints)):
        rolling, offset = prints[window], window * stride
        if _marks_of(rolling) & ~words[window]:
            continue
        at = heads[_BY_PRINT, _bucket(rolling, len(marks))]
        while at:
            content = contents[at]
            is_due = content["print"] == rolling and start + offset - content["seen"] >= apart
            if is_due and content["check"] == chain(tokens[offset : offset + size], root, size)[0]:
                content["seen"] = start + offset
                hits[count, 0], hits[count, 1] = offset, at
                count += 1
                break
            at = content["next"]
    return hits[:count]


@kernel(_ARRAYS, _I64[:, :], _I64, _I64)
def list_claims(a: Arrays, hits: Ints, label: int, most: int) -> Ints:
    """A row (claim, its position, offset) for each claim on the hits by a holder with this label, less repeats."""
    rows, count = np.empty((most, 3), np.int64), 0
    for hit in range(len(hits)):
        at = a.contents[hits[hit, 1]]["claim"]
        while at and count < most:
            repeats = count > 0 and a.claims[rows[count - 1, 0]]["name"] == a.claims[at]["name"]
            if not repeats and _is_live(a, at) and a.holders[a.claims[at]["holder"]]["label"] == label:
                rows[count, 0], rows[count, 1], rows[count, 2] = at, a.claims[at]["position"], hits[hit, 0]
                count += 1
            at = a.claims[at]["next_alike"]
    return rows[:count]


@kernel(_ARRAYS, _I64[:, :], _I64, INTS, INTS, INTS, _I64)
def cover(a: Arrays, hits: Ints, size: int, starts: Ints, ranks: Ints, matched: Ints, most: int) -> Ints:
    """The ranks that can load from holder h are `ranks[starts[h] : starts[h + 1]]`. Reads `most` claims at most."""
    reach, covered = matched.copy(), np.zeros(len(matched), np.int64)
    for hit in range(len(hits)):
        offset, at = hits[hit, 0], a.contents[hits[hit, 1]]["claim"]
        while at and most:
            claim, most = a.claims[at], most - 1
            if claim["tag"] == a.holders[claim["holder"]]["tag"]:
                for entry in range(starts[claim["holder"]], starts[claim["holder"] + 1]):
                    if offset >= reach[ranks[entry]]:
                        reach[ranks[entry]] = offset + size
                        covered[ranks[entry]] += size
            at = claim["next_alike"]
    return covered
