"""Reads msgpack arrays of integers straight into numpy. Making a Python object of each token id costs far more."""

import numpy as np
from numba import types
from numpy.typing import NDArray

from adp_policies.compiled import kernel
from adp_router.cache.kernels import Keys
from adp_router.cache.keys import Tokens

Bytes = NDArray[np.uint8]

_BYTES = types.Array(types.uint8, 1, "C", readonly=True)
_FIXARRAY, _ARRAY16, _ARRAY32 = 0x90, 0xDC, 0xDD
_UINT8, _UINT16, _UINT32, _INT8, _INT64, _NEGATIVE_FIXINT = 0xCC, 0xCD, 0xCE, 0xD0, 0xD3, 0xE0


@kernel()
def _big_endian(data: Bytes, start: int, end: int) -> int:
    value = np.int64(0)
    for at in range(start, min(end, len(data))):
        value = value << 8 | np.int64(data[at])
    return int(value)


@kernel(_BYTES)
def unpack_hashes(data: Bytes) -> Keys:
    """Negative numbers wrap round. Empty unless the data is one array of integers alone."""
    nothing = np.empty(0, np.uint64)
    if len(data) and data[0] & 0xF0 == _FIXARRAY:
        at, count = 1, data[0] & 0x0F
    elif len(data) and _ARRAY16 <= data[0] <= _ARRAY32:
        at = 3 if data[0] == _ARRAY16 else 5
        count = _big_endian(data, 1, at)
    else:
        return nothing
    if count > len(data):
        return nothing
    values = np.empty(count, np.int64)
    for number in range(count):
        if at >= len(data):
            return nothing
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
            values[number] = value << spare_bits >> spare_bits if mark >= _INT8 else value
            at += width
        elif mark < 0x80 or mark >= _NEGATIVE_FIXINT:
            values[number] = np.int8(mark)
        else:
            return nothing
    return values.view(np.uint64) if at == len(data) else nothing


@kernel(_BYTES)
def unpack_tokens(data: Bytes) -> Tokens:
    """Empty unless the data is one array of token ids alone."""
    values = unpack_hashes(data)
    return (values if len(values) and values.max() < np.uint64(2**32) else values[:0]).astype(np.uint32)
