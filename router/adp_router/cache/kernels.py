"""The block table's kernels. They share one module because numba's disk cache does not notice edits in other files.

Those that Python calls have a signature, so they are compiled at import and no request ever waits for the compiler.

The block table holds entries for many *lanes* (one rank's mirror, say) in one array. An entry is found through two
chained hash indexes, by our key and by the engine's alias for it, and is on its lane's list from oldest to newest.
Entry 0 means "none", so that zeroed memory is an empty table. A lane is emptied in constant time by giving it a new
tag and moving its list to lane 0, the garbage, from which later insertions take their entries.

A mirror's lane is also a tree. A hit causes no event, so age alone would give up a shared system prompt first. When
the table is full, a tree therefore gives up its oldest leaf, and then that leaf's ancestors up to the nearest fork.
"""

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from adp_policies.compiled import INTS, kernel

ENTRY = np.dtype(
    [
        ("key", "u8"),
        ("alias", "u8"),
        ("tag", "u4"),
        ("stamp", "i4"),  # in a tree: the parent's entry, negated
        ("children", "i4"),  # it outlasts the block, as a child that the engine leaves behind still counts itself here
        ("copies", "i4"),
        ("older", "i4"),
        ("newer", "i4"),
        ("next_by_key", "i4"),
        ("next_by_alias", "i4"),
    ]
)
_LANE_FIELDS = ("tag", "oldest", "newest", "size", "capacity", "clock", "evicted", "is_tree", "victim", "turns")
LANE = np.dtype([(name, "i8") for name in _LANE_FIELDS])
GARBAGE = 0  # its `clock` is the last tag given out, and its `capacity` the last entry that was ever used
BY_KEY, BY_ALIAS = 0, 1
KEY, ALIAS, COPIES, PARENT = range(4)
"""The columns of an exported block. PARENT is an alias, and the block's own if it has no parent."""
KIND, AFTER, BLOCK_SIZE, READS_LAST, AHEAD = EVENT_COLUMNS = range(5)
"""The columns of an event. AFTER is an alias for a CHILD, and a key for a ROOT. The last two are its look-ahead."""
REMOVAL, CHILD, ROOT = range(3)

Keys = NDArray[np.uint64]
Rows = NDArray[np.uint64]
Records = NDArray[np.void]
Heads = NDArray[np.int32]

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_LAST_STAMP = 2**31 - 1

TOKENS = types.Array(types.uint32, 1, "A", readonly=True)
KEYS = types.Array(types.uint64, 1, "A", readonly=True)
_ROWS = types.Array(types.uint64, 2, "A", readonly=True)
_TABLE = (numba.from_dtype(ENTRY)[::1], types.int32[:, ::1], numba.from_dtype(LANE)[::1])


@kernel()
def _mix(state: np.uint64, tokens: NDArray[np.uint32], start: int, end: int) -> np.uint64:
    for at in range(start, end):
        state = (state + np.uint64(tokens[at]) + np.uint64(1)) * _MULTIPLIER
        state ^= state >> _HALF
    return state


@kernel(TOKENS, types.uint64, types.int64)
def chain(tokens: NDArray[np.uint32], parent: int, block_size: int) -> Keys:
    """The key of each whole block. The state runs token by token, so a key does not depend on the block size."""
    keys = np.empty(len(tokens) // block_size, np.uint64)
    state = np.uint64(parent)
    for block in range(len(keys)):
        keys[block] = state = _mix(state, tokens, block * block_size, (block + 1) * block_size)
    return keys


@kernel()
def _bucket(heads: Heads, tag: int, value: int) -> int:
    mixed = (np.uint64(value) ^ np.uint64(tag) * _MULTIPLIER) * _MULTIPLIER
    return int((mixed >> _HALF) * np.uint64(heads.shape[1]) >> _HALF)


@kernel()
def _find_key(entries: Records, heads: Heads, tag: int, key: int) -> int:
    at: int = heads[BY_KEY, _bucket(heads, tag, key)]
    while at and (entries[at]["key"] != key or entries[at]["tag"] != tag):
        at = entries[at]["next_by_key"]
    return at


@kernel()
def _find_alias(entries: Records, heads: Heads, tag: int, alias: int) -> int:
    at: int = heads[BY_ALIAS, _bucket(heads, tag, alias)]
    while at and (entries[at]["alias"] != alias or entries[at]["tag"] != tag):
        at = entries[at]["next_by_alias"]
    return at


@kernel()
def _unindex(entries: Records, heads: Heads, at: int) -> None:
    entry = entries[at]
    bucket = _bucket(heads, entry["tag"], entry["key"])
    before = heads[BY_KEY, bucket]
    if before == at:
        heads[BY_KEY, bucket] = entry["next_by_key"]
    else:
        while entries[before]["next_by_key"] != at:
            before = entries[before]["next_by_key"]
        entries[before]["next_by_key"] = entry["next_by_key"]
    bucket = _bucket(heads, entry["tag"], entry["alias"])
    before = heads[BY_ALIAS, bucket]
    if before == at:
        heads[BY_ALIAS, bucket] = entry["next_by_alias"]
    else:
        while entries[before]["next_by_alias"] != at:
            before = entries[before]["next_by_alias"]
        entries[before]["next_by_alias"] = entry["next_by_alias"]
    entry["tag"] = 0
    if entry["stamp"] < 0:
        entries[-entry["stamp"]]["children"] -= 1


@kernel()
def _parent(entries: Records, at: int) -> int:
    parent: int = max(-entries[at]["stamp"], 0)
    return parent if entries[parent]["tag"] == entries[at]["tag"] else 0


@kernel()
def detach(entries: Records, lanes: Records, lane: int, at: int) -> None:
    older, newer = entries[at]["older"], entries[at]["newer"]
    if older:
        entries[older]["newer"] = newer
    else:
        lanes[lane]["oldest"] = newer
    if newer:
        entries[newer]["older"] = older
    else:
        lanes[lane]["newest"] = older
    lanes[lane]["size"] -= 1


@kernel()
def append(entries: Records, lanes: Records, lane: int, first: int, last: int, count: int) -> None:
    newest = lanes[lane]["newest"]
    entries[first]["older"], entries[last]["newer"] = newest, 0
    if newest:
        entries[newest]["newer"] = first
    else:
        lanes[lane]["oldest"] = first
    lanes[lane]["newest"] = last
    lanes[lane]["size"] += count


@kernel()
def _discard(entries: Records, heads: Heads, lanes: Records, lane: int, at: int) -> None:
    _unindex(entries, heads, at)
    detach(entries, lanes, lane, at)
    append(entries, lanes, GARBAGE, at, at, 1)


@kernel()
def _discard_unless_pinned(entries: Records, heads: Heads, lanes: Records, lane: int, at: int) -> int:
    """Gives the next newer entry. In a lane that `touch` fills, each copy after the first is a pin."""
    newer: int = entries[at]["newer"]
    if entries[at]["copies"] == 1:
        _discard(entries, heads, lanes, lane, at)
    return newer


@kernel()
def _largest(lanes: Records) -> int:
    """There may be thousands of lanes, so the answer stands until that lane has lost a thousandth."""
    garbage = lanes[GARBAGE]
    if not garbage["turns"] or lanes[garbage["victim"]]["size"] <= 1024:
        largest = 1
        for lane in range(2, len(lanes)):
            if lanes[lane]["size"] > lanes[largest]["size"]:
                largest = lane
        garbage["victim"], garbage["turns"] = largest, lanes[largest]["size"] // 1024 + 1
    garbage["turns"] -= 1
    return int(garbage["victim"])


@kernel()
def _age_to_leaf(entries: Records, lanes: Records, lane: int) -> bool:
    """Blocks that others follow become the newest, until the oldest is a leaf. False if there is none."""
    for _ in range(lanes[lane]["size"]):
        at = lanes[lane]["oldest"]
        if not entries[at]["children"]:
            return True
        detach(entries, lanes, lane, at)
        append(entries, lanes, lane, at, at, 1)
    return False


@kernel()
def _evict(entries: Records, heads: Heads, lanes: Records, growing: int) -> bool:
    """Take a block from the largest lane. False if all that it has leads to the block that the lane `growing` adds."""
    lane = _largest(lanes)
    if lanes[lane]["is_tree"] and not _age_to_leaf(entries, lanes, lane) and lane == growing:
        return False
    at = lanes[lane]["oldest"]
    parent = _parent(entries, at)
    lanes[lane]["evicted"] += 1
    _discard(entries, heads, lanes, lane, at)
    if parent and entries[parent]["tag"] and not entries[parent]["children"] and entries[parent]["older"]:
        detach(entries, lanes, lane, parent)
        oldest = lanes[lane]["oldest"]
        entries[parent]["older"], entries[parent]["newer"], entries[oldest]["older"] = 0, oldest, parent
        lanes[lane]["oldest"] = parent
        lanes[lane]["size"] += 1
    return True


@kernel()
def _allocate(entries: Records, heads: Heads, lanes: Records, growing: int) -> int:
    """A free entry, or none if `_evict` finds none."""
    if not lanes[GARBAGE]["size"]:
        if lanes[GARBAGE]["capacity"] < len(entries) - 1:
            lanes[GARBAGE]["capacity"] += 1
            return int(lanes[GARBAGE]["capacity"])
        if not _evict(entries, heads, lanes, growing):
            return 0
    at: int = lanes[GARBAGE]["newest"]
    detach(entries, lanes, GARBAGE, at)
    if entries[at]["tag"]:
        _unindex(entries, heads, at)
    return at


@kernel()
def _insert(entries: Records, heads: Heads, lanes: Records, lane: int, key: int, alias: int, parent: int) -> int:
    """Gives the new entry. Only a block with a parent can find no room."""
    entries[parent]["children"] += parent > 0  # first, so that the parent is not evicted for its child
    at = _allocate(entries, heads, lanes, lane if parent else GARBAGE)
    if not at:
        entries[parent]["children"] -= 1
        return 0
    entry, tag = entries[at], lanes[lane]["tag"]
    entry["key"], entry["alias"], entry["tag"] = key, alias, tag
    entry["copies"], entry["stamp"] = 1, -parent if parent else lanes[lane]["clock"]
    bucket = _bucket(heads, tag, key)
    entry["next_by_key"], heads[BY_KEY, bucket] = heads[BY_KEY, bucket], at
    bucket = _bucket(heads, tag, alias)
    entry["next_by_alias"], heads[BY_ALIAS, bucket] = heads[BY_ALIAS, bucket], at
    append(entries, lanes, lane, at, at, 1)
    return at


@kernel(*_TABLE, types.int64, KEYS, KEYS)
def store(entries: Records, heads: Heads, lanes: Records, lane: int, keys: Keys, aliases: Keys) -> None:
    # The head is newest, so a prefix erodes from its tail.
    for block in range(min(len(keys), len(aliases)) - 1, -1, -1):
        at = _find_alias(entries, heads, lanes[lane]["tag"], aliases[block])
        if at:
            entries[at]["copies"] += 1
        else:
            _insert(entries, heads, lanes, lane, keys[block], aliases[block], 0)


@kernel(*_TABLE, types.int64, types.uint64, KEYS, KEYS, types.int64)
def grow(
    entries: Records, heads: Heads, lanes: Records, lane: int, parent: int, keys: Keys, aliases: Keys, copies: int
) -> None:
    lanes[lane]["is_tree"] = 1
    last, count = _find_alias(entries, heads, lanes[lane]["tag"], parent), min(len(keys), len(aliases))
    for block in range(count):
        at = _find_alias(entries, heads, lanes[lane]["tag"], aliases[block])
        if at:
            entries[at]["copies"] += copies
        else:
            at = _insert(entries, heads, lanes, lane, keys[block], aliases[block], last)
        if not at:
            lanes[lane]["evicted"] += count - block
            return
        last = at


@kernel(*_TABLE, types.int64, _ROWS)
def restore(entries: Records, heads: Heads, lanes: Records, lane: int, rows: NDArray[np.uint64]) -> None:
    for row in rows[::-1]:
        if row[COPIES] and not _find_alias(entries, heads, lanes[lane]["tag"], row[ALIAS]):
            entries[_insert(entries, heads, lanes, lane, row[KEY], row[ALIAS], 0)]["copies"] = row[COPIES]


@kernel(*_TABLE, types.int64, KEYS, KEYS)
def link(entries: Records, heads: Heads, lanes: Records, lane: int, aliases: Keys, parents: Keys) -> None:
    lanes[lane]["is_tree"] = 1
    for block in range(min(len(aliases), len(parents))):
        at = _find_alias(entries, heads, lanes[lane]["tag"], aliases[block])
        parent = _find_alias(entries, heads, lanes[lane]["tag"], parents[block])
        if at and parent and parent != at and entries[at]["stamp"] >= 0:
            entries[at]["stamp"] = -parent
            entries[parent]["children"] += 1


@kernel(*_TABLE, types.int64, KEYS)
def remove(entries: Records, heads: Heads, lanes: Records, lane: int, aliases: Keys) -> None:
    for alias in aliases:
        at = _find_alias(entries, heads, lanes[lane]["tag"], alias)
        if at:
            entries[at]["copies"] -= 1
            if not entries[at]["copies"]:
                _discard(entries, heads, lanes, lane, at)


@kernel()
def _event_keys(events: Rows, number: int, parent: int, blocks: int, tokens: NDArray[np.uint32], extras: Rows) -> Keys:
    """As `Prompt.keys`, but a block's extra goes in before its tokens."""
    size, ahead = int(np.int64(events[number, BLOCK_SIZE])), int(np.int64(events[number, AHEAD]))
    keys, state = np.zeros(blocks, np.uint64), np.uint64(parent)
    for extra in range(np.searchsorted(extras[:, 0], np.uint64(number)), len(extras)):
        if np.int64(extras[extra, 0]) != number or np.int64(extras[extra, 1]) >= blocks:
            break
        keys[extras[extra, 1]] = extras[extra, 2]
    for block in range(blocks):
        start = ahead + block * size if block or events[number, KIND] != ROOT else 0
        keys[block] = state = _mix(state ^ keys[block], tokens, start, ahead + (block + 1) * size)
    return keys


@kernel(*_TABLE, types.int64, _ROWS, INTS, KEYS, TOKENS, _ROWS, types.int64, types.int64, types.boolean, types.boolean)
def follow(
    entries: Records,
    heads: Heads,
    lanes: Records,
    lane: int,
    events: Rows,
    blocks: NDArray[np.int64],
    aliases: Keys,
    tokens: NDArray[np.uint32],
    extras: Rows,
    first: int,
    ahead: int,
    reads_last: bool,
    recomputes: bool,
) -> tuple[int, int, int]:
    orphans = largest = alias_end = token_end = 0
    for number in range(len(events)):
        kind, after, size = events[number, KIND], events[number, AFTER], np.int64(events[number, BLOCK_SIZE])
        alias_start, alias_end = alias_end, alias_end + blocks[number]
        token_start, token_end = token_end, token_end + blocks[number] * size + np.int64(events[number, AHEAD])
        if alias_end > len(aliases) or token_end > len(tokens) or (kind != REMOVAL and not blocks[number]):
            raise ValueError("the events do not fit their blocks")
        if number < first:
            continue
        own = aliases[alias_start:alias_end]
        if kind == REMOVAL:
            remove(entries, heads, lanes, lane, own)
            continue
        if np.int64(events[number, AHEAD]) != ahead or bool(events[number, READS_LAST]) != reads_last:
            return number, orphans, largest
        largest = max(largest, int(size))
        parent = own[0] if kind == ROOT else after
        at = _find_alias(entries, heads, lanes[lane]["tag"], parent)
        if kind == CHILD and not at:
            orphans += 1
            continue
        key = after if kind == ROOT else entries[at]["key"]
        keys = _event_keys(events, number, key, len(own), tokens[token_start:token_end], extras)
        # An engine would have reused a first block that it holds, so this is a report of a hit, not a new copy.
        is_hit = kind == ROOT and at != 0 and not recomputes
        grow(entries, heads, lanes, lane, parent, keys, own, 0 if is_hit else 1)
    return len(events), orphans, largest


@kernel(*_TABLE, types.int64, KEYS)
def touch(entries: Records, heads: Heads, lanes: Records, lane: int, keys: Keys) -> NDArray[np.uint32]:
    stamps = np.zeros(len(keys), np.uint32)
    for block in range(len(keys)):  # held blocks move out of harm's way before any insertion evicts
        at = _find_key(entries, heads, lanes[lane]["tag"], keys[block])
        if at:
            stamps[block] = entries[at]["stamp"]
            detach(entries, lanes, lane, at)
            append(entries, lanes, lane, at, at, 1)
    lanes[lane]["clock"] = lanes[lane]["clock"] % _LAST_STAMP + 1
    for block in range(len(keys) - 1, -1, -1):
        at = _find_key(entries, heads, lanes[lane]["tag"], keys[block])
        if at:
            entries[at]["stamp"] = lanes[lane]["clock"]
            detach(entries, lanes, lane, at)
            append(entries, lanes, lane, at, at, 1)
        else:
            _insert(entries, heads, lanes, lane, keys[block], keys[block], 0)
    at = lanes[lane]["oldest"]
    while at and lanes[lane]["size"] > lanes[lane]["capacity"]:
        at = _discard_unless_pinned(entries, heads, lanes, lane, at)
    return stamps


@kernel(*_TABLE, types.int64, KEYS, types.int64)
def pin(entries: Records, heads: Heads, lanes: Records, lane: int, keys: Keys, change: int) -> None:
    for key in keys:
        at = _find_key(entries, heads, lanes[lane]["tag"], key)
        if at:
            entries[at]["copies"] = max(entries[at]["copies"] + change, 1)


@kernel(*_TABLE, types.int64, types.int64)
def forget_before(entries: Records, heads: Heads, lanes: Records, lane: int, stamp: int) -> None:
    at = lanes[lane]["oldest"]
    while at and entries[at]["stamp"] < stamp:
        at = _discard_unless_pinned(entries, heads, lanes, lane, at)


@kernel(*_TABLE, types.int64)
def clear(entries: Records, heads: Heads, lanes: Records, lane: int) -> None:
    if lanes[lane]["size"]:
        append(entries, lanes, GARBAGE, lanes[lane]["oldest"], lanes[lane]["newest"], lanes[lane]["size"])
    lanes[GARBAGE]["clock"] += 1
    lanes[lane]["tag"] = lanes[GARBAGE]["clock"]
    lanes[lane]["oldest"] = lanes[lane]["newest"] = lanes[lane]["size"] = lanes[lane]["is_tree"] = 0


@kernel(*_TABLE, INTS, KEYS, types.int64, types.int64[::1])
def extend_matches(
    entries: Records,
    heads: Heads,
    lanes: Records,
    lane_of_rank: NDArray[np.int64],
    keys: Keys,
    block_size: int,
    tokens: NDArray[np.int64],
) -> None:
    for rank in range(min(len(lane_of_rank), len(tokens))):
        lane = lanes[lane_of_rank[rank]]
        if lane_of_rank[rank] == GARBAGE or not lane["size"]:
            continue
        block = max(tokens[rank], 0) // block_size
        while block < len(keys) and _find_key(entries, heads, lane["tag"], keys[block]):
            block += 1
        tokens[rank] = max(tokens[rank], block * block_size)


@kernel(*_TABLE, INTS, KEYS, types.int64[::1])
def bisect_matches(
    entries: Records, heads: Heads, lanes: Records, lane_of_rank: NDArray[np.int64], keys: Keys, held: NDArray[np.int64]
) -> None:
    for rank in range(min(len(lane_of_rank), len(held))):
        if lane_of_rank[rank] != GARBAGE:
            low, high = max(held[rank], 0), len(keys)
            while low < high:
                middle = (low + high) // 2
                if _find_key(entries, heads, lanes[lane_of_rank[rank]]["tag"], keys[middle]):
                    low = middle + 1
                else:
                    high = middle
            held[rank] = low


@kernel(*_TABLE, INTS, KEYS, types.uint64[::1], types.uint64[::1], types.boolean[::1])
def keys_of(
    entries: Records,
    heads: Heads,
    lanes: Records,
    sources: NDArray[np.int64],
    aliases: Keys,
    keys: Keys,
    parents: Keys,
    known: NDArray[np.bool_],
) -> None:
    for block in range(len(aliases)):
        for lane in sources:
            at = _find_alias(entries, heads, lanes[lane]["tag"], aliases[block])
            if at:
                keys[block], known[block] = entries[at]["key"], True
                parents[block] = entries[_parent(entries, at) or at]["alias"]
                break


@kernel(*_TABLE, types.int64[:, ::1], types.int64, KEYS)
def resume_block(
    entries: Records, heads: Heads, lanes: Records, needs: NDArray[np.int64], naming_lane: int, keys: Keys
) -> int:
    end, satisfied, row = len(keys), 0, 0
    while end and satisfied < len(needs):
        lane, step, count = needs[row]
        block = longest = end - end % step
        while block > max(longest - count * step, 0):
            name = keys[block - 1]
            at = 1
            if naming_lane != GARBAGE:
                at = _find_key(entries, heads, lanes[naming_lane]["tag"], name)
                name = entries[at]["alias"]
            block -= step
            if not at or not _find_key(entries, heads, lanes[lane]["tag"], name):
                longest = block
        satisfied = satisfied + 1 if longest == end else 1
        end, row = longest, (row + 1) % len(needs)
    return end


@kernel(_TABLE[0], types.int64, types.int64, types.uint64[:, ::1])
def export(entries: Records, tag: int, at: int, rows: NDArray[np.uint64]) -> tuple[int, int]:
    """Fill rows from entry `at` to older ones. Gives their number, and the entry to go on from."""
    count = 0
    while count < len(rows) and at and entries[at]["tag"] == tag:  # another tag: it was evicted
        row = rows[count]
        row[KEY], row[ALIAS], row[COPIES] = entries[at]["key"], entries[at]["alias"], entries[at]["copies"]
        row[PARENT] = entries[_parent(entries, at) or at]["alias"]
        at, count = entries[at]["older"], count + 1
    return count, at
