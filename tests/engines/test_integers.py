"""The kernels that read msgpack integers, against msgspec."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adp_router.engines.integers import unpack_hashes, unpack_tokens

EDGES = [sign * 2**bits + step for bits in (0, 5, 7, 8, 15, 16, 31, 32, 62) for sign in (1, -1) for step in (-1, 0, 1)]


def packed(value):
    return np.frombuffer(msgspec.msgpack.encode(value), np.uint8)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from([*EDGES, -(2**63), 2**64 - 1]) | st.integers(-(2**63), 2**64 - 1), max_size=40))
def test_integers_of_every_width_are_read(numbers):
    assert unpack_hashes(packed(numbers)).tolist() == [number % 2**64 for number in numbers]


@pytest.mark.parametrize("length", [1, 15, 16, 2**16 - 1, 2**16])
def test_arrays_of_every_length_are_read(length):
    tokens = list(range(2**32 - length, 2**32))
    assert unpack_tokens(packed(tokens)).tolist() == tokens


@pytest.mark.parametrize("value", [[1, -1], [2**32], [1, None], [1.0], [True], [[1, 2]], ["1"], {1: 2}, 7, b"\x01"])
def test_what_is_not_token_ids_gives_none(value):
    assert len(unpack_tokens(packed(value))) == 0


def test_data_that_is_cut_short_gives_none():
    data = packed([1, 200, 300, 70_000, 2**40, -200] * 3)
    assert [end for end in range(len(data) + 1) if len(unpack_hashes(data[:end]))] == [len(data)]
    assert len(unpack_hashes(np.frombuffer(b"\xdd\xff\xff\xff\xff\x01", np.uint8))) == 0
