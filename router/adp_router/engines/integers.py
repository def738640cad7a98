"""Reads msgpack arrays of integers straight into numpy. Making a Python object of each token id costs far more."""

import numpy as np
from numba import types
from numpy.typing import NDArray

from adp_policies.compiled import INTS, kernel
from adp_router.cache.kernels import KEYS, Keys
from adp_router.cache.keys import Tokens

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]

BYTES = types.Array(types.uint8, 1, "C", readonly=True)
_FIXARRAY, _ARRAY16, _ARRAY32 = 0x90, 0xDC, 0xDD
_UINT8, _UINT16, _UINT32, _INT8, _INT64, _NEGATIVE_FIXINT = 0xCC, 0xCD, 0xCE, 0xD0, 0xD3, 0xE0
_PAIR = _FIXARRAY + 2
_MAX_AHEAD = 2**16 - 1


@kernel()
def _big_endian(data: Bytes, start: int, end: int) -> int:
    value = np.int64(0)
    for at in range(start, min(end, len(data))):
        value = value << 8 | np.int64(data[at])
    return int(value)


@kernel()
def _header(data: Bytes, at: int) -> tuple[int, int]:
    """Where an array's items start, and their number. That is negative if there is no array."""
    if at < len(data) and data[at] & 0xF0 == _FIXARRAY:
        return at + 1, data[at] & 0x0F
    if at < len(data) and _ARRAY16 <= data[at] <= _ARRAY32:
        end = at + (3 if data[at] == _ARRAY16 else 5)
        return end, _big_endian(data, at + 1, end)
    return at, -1


@kernel()
def _read(data: Bytes, at: int, values: Ints | Tokens, filled: int) -> tuple[int, int]:
    """Puts an array's integers after the first `filled` values. Gives its end, and their number or else -1."""
    at, count = _header(data, at)
    if filled + count > len(values):
        return at, -1
    for number in range(filled, filled + count):
        if at >= len(data):
            return at, -1
        mark = np.int64(data[at])
        at += 1
        if mark == _UINT16 and at + 2 <= len(data):  # the widths of most token ids, unrolled
            values[number] = np.int64(data[at]) << 8 | data[at + 1]
            at += 2
        elif mark == _UINT32 and at + 4 <= len(data):
            high, low = np.int64(data[at]) << 8 | data[at + 1], np.int64(data[at + 2]) << 8 | data[at + 3]
            values[number] = high << 16 | low
            at += 4
        elif _UINT8 <= mark <= _INT64:
            width = 1 << int(mark & 3)
            value, spare_bits = _big_endian(data, at, at + width), 64 - 8 * width
            value = value << spare_bits >> spare_bits if mark >= _INT8 else value
            values[number] = value
            if values[number] != value:
                return at, -1
            at += width
        elif mark < 0x80 or (mark >= _NEGATIVE_FIXINT and values.itemsize == 8):
            values[number] = np.int8(mark)
        else:
            return at, -1
    return at, count


@kernel()
def _read_pairs(data: Bytes, at: int, values: Tokens, filled: int) -> tuple[int, int]:
    """`_read` for pairs of a token and the next. It keeps the first of each, and both of the last."""
    at, pairs = _header(data, at)
    for pair in range(pairs):
        at, count = _read(data, at, values, filled + pair)
        if count != 2:
            return at, -1
    return at, pairs + 1


@kernel(BYTES, types.int64)
def unpack_hashes(data: Bytes, arrays: int) -> tuple[Keys, Ints]:
    """The integers of so many arrays in a row, and each one's length. Negative numbers wrap round.

    Both are empty if the data is anything else.
    """
    values, lengths = np.empty(len(data), np.int64), np.empty(arrays, np.int64)
    at = filled = 0
    for array in range(arrays):
        at, lengths[array] = _read(data, at, values, filled)
        if lengths[array] < 0:
            at = -1
            break
        filled += lengths[array]
    if at != len(data):
        filled = arrays = 0
    return values[:filled].view(np.uint64), lengths[:arrays]


@kernel(BYTES, INTS, KEYS, types.uint64[:], types.uint64[:])
def unpack_tokens(data: Bytes, blocks: Ints, sizes: Keys, reads_last: Keys, ahead: Keys) -> Tokens:
    """The token ids of events in a row. Raises ValueError unless they fill each one's `blocks` of `sizes` tokens.

    An event of size 0 has no array. One that `reads_last` has a second, of the tokens that it looks ahead to.
    With a draft model, SGLang's keys are pairs, which look ahead by one. `ahead` is set to either number.
    """
    values = np.empty(len(data), np.uint32)
    at = filled = 0
    for event in range(len(blocks)):
        if not sizes[event]:
            continue
        items, _ = _header(data, at)
        if items < len(data) and data[items] == _PAIR:
            at, count = _read_pairs(data, at, values, filled)
            count, beyond = count - 1, 1
        else:
            at, count = _read(data, at, values, filled)
            beyond = 0
        if count <= 0 or count != blocks[event] * np.int64(sizes[event]):
            raise ValueError("the tokens do not fill the blocks")
        if reads_last[event]:
            at, further = _read(data, at, values, filled + count + beyond)
            if not 0 < further <= _MAX_AHEAD:
                raise ValueError("the look-ahead tokens cannot be read")
            reads_last[event], beyond = not beyond, beyond or further
        ahead[event] = beyond
        filled += count + beyond
    if at != len(data):
        raise ValueError("the tokens are cut short, or more follow")
    return values[:filled]
