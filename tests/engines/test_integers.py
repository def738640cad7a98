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


def hashes_in(data, arrays=1):
    return unpack_hashes(data, arrays)[0]


def tokens_in(data, count):
    """As one event, of one block."""
    return unpack_tokens(data, np.array([1]), *np.array([[count], [0], [0]], np.uint64))


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from([*EDGES, -(2**63), 2**64 - 1]) | st.integers(-(2**63), 2**64 - 1), max_size=40))
def test_integers_of_every_width_are_read(numbers):
    assert hashes_in(packed(numbers)).tolist() == [number % 2**64 for number in numbers]


def test_arrays_in_a_row_are_told_apart():
    data = np.concatenate([packed([1, 2]), packed([]), packed([3])])
    assert [part.tolist() for part in unpack_hashes(data, 3)] == [[1, 2, 3], [2, 0, 1]]
    assert [len(part) for arrays in (2, 4) for part in unpack_hashes(data, arrays)] == [0] * 4


@pytest.mark.parametrize("length", [1, 15, 16, 2**16 - 1, 2**16])
def test_arrays_of_every_length_are_read(length):
    tokens = list(range(2**32 - length, 2**32))
    assert tokens_in(packed(tokens), length).tolist() == tokens


@pytest.mark.parametrize(
    "value", [[1, -1], [-200], [2**32], [2**64 - 1], [1, None], [1.0], [True], [[1, 2, 3]], ["1"], {1: 2}, 7, b"\x01"]
)
@pytest.mark.parametrize("count", [1, 2])
def test_what_is_not_token_ids_is_refused(value, count):
    with pytest.raises(ValueError, match="tokens"):
        tokens_in(packed(value), count)


def test_pairs_give_their_tokens_and_the_one_after():
    assert tokens_in(packed([[1, 300], [300, 70_000]]), 2).tolist() == [1, 300, 70_000]


def test_data_that_is_cut_short_gives_none():
    data = packed([1, 200, 300, 70_000, 2**40, -200] * 3)
    assert [end for end in range(len(data) + 1) if len(hashes_in(data[:end]))] == [len(data)]
    assert len(hashes_in(np.frombuffer(b"\xdd\xff\xff\xff\xff\x01", np.uint8))) == 0
