"""Scopes and block keys. The hash crosses the wire, so a change to it needs a new `HASH_NAME`."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adp_router.cache.kernels import chain
from adp_router.cache.keys import HASH_NAME, Prompt, Scope
from tests.support.arrays import u32

TOKENS = [1, 2, 65536, 0, 2**32 - 1, 6, 7, 8, 9]
VECTORS = [  # scope, root key, keys of TOKENS in blocks of 4
    (Scope("smol", None, None), 0x74B58824C92A2A43, [0xD3CD0BDA4EE7269A, 0x926D84489AB24B2C]),
    (Scope("smol", None, ""), 0x5507306A09A4FCA1, [0x98E086316FC7EC51, 0x62EA21425C16A9E6]),
    (Scope("smol", None, "red"), 0xC18711C818A51133, [0x03D47469DBD19B02, 0x5E2B9AFD46816FF6]),
    (Scope("smol", "adapter-a", None), 0x228AB51F35E8A774, [0xCF47BFDE2D9E54B2, 0x78C38AD1A47AA41C]),
    (Scope("smol", "adapter-a", "rød"), 0x5BB2E906D6BFCE2C, [0xAE0B00AB86BDD593, 0x09C7DD732F4FDF12]),
]
token_lists = st.lists(st.integers(0, 2**32 - 1), max_size=70)
parents = st.sampled_from([0, 2**63 - 1, 2**63, 2**64 - 1]) | st.integers(0, 2**64 - 1)
block_sizes = st.integers(1, 16)


def plain_chain(tokens, state, block_size):
    states = []
    for token in tokens:
        state = (state + token + 1) * 0x9E3779B97F4A7C15 % 2**64
        state ^= state >> 32
        states.append(state)
    return states[block_size - 1 :: block_size]


@pytest.mark.parametrize(("scope", "root", "keys"), VECTORS)
def test_pinned_vectors(scope, root, keys):
    assert HASH_NAME == "adp-chain-1"
    assert scope.root_key() == root
    assert Prompt.of(scope, u32(TOKENS)).keys(4, "smol").tolist() == keys


def test_scopes_that_read_alike_do_not_collide():
    texts = ["", "a", "b", "ab", "None", "\0", "\1\0\0\0a", "\xff\xff\xff\xff", "\ud800", "\ud801", "?"]
    scopes = [Scope(*fields) for fields in product(texts, [None, *texts], [None, *texts])]
    assert len({scope.root_key() for scope in scopes}) == len(scopes)
    assert len({int(Prompt.of(scope, u32([1, 2])).keys(1, scope.model)[0]) for scope in scopes}) == len(scopes)


def test_no_two_short_prompts_share_a_key():
    prompts = [tokens for length in range(1, 7) for tokens in product([0, 1, 2, 2**32 - 1], repeat=length)]
    assert len({int(chain(u32(tokens), 0, len(tokens))[0]) for tokens in prompts}) == len(prompts)


@settings(deadline=None)
@given(token_lists, parents, block_sizes)
def test_the_kernel_agrees_with_plain_arithmetic(tokens, parent, block_size):
    keys = chain(u32(tokens), parent, block_size)
    assert keys.dtype == np.uint64
    assert keys.tolist() == plain_chain(tokens, parent, block_size)


def test_a_chain_continues_from_any_of_its_keys():
    tokens = u32(range(64))
    keys = chain(tokens, 7, 4)
    for block, parent in enumerate(keys.tolist(), start=1):
        assert chain(tokens[block * 4 :], parent, 4).tolist() == keys[block:].tolist()


@settings(deadline=None)
@given(token_lists, st.lists(block_sizes, min_size=1, max_size=5))
def test_a_key_depends_neither_on_the_block_size_nor_on_the_sizes_asked_before(tokens, sizes):
    scope = Scope("smol", "adapter-a", "red")
    prompt = Prompt.of(scope, u32(tokens))
    for size in sizes:
        assert prompt.keys(size, "smol").tolist() == plain_chain(tokens[:-1], scope.root_key(), size)


def test_keys_follow_the_name_that_the_cache_gives_the_model():
    prompt = Prompt.of(Scope("alias", salt="red"), u32(TOKENS))
    assert prompt.keys(2, "alias").tolist() != prompt.keys(2, "smol").tolist()
    assert prompt.keys(4, "smol").tolist() == Prompt.of(Scope("smol", salt="red"), u32(TOKENS)).keys(4, "smol").tolist()


def test_the_last_token_is_in_no_block():
    assert [len(Prompt.of(Scope("smol"), u32(range(n))).keys(4, "smol")) for n in (0, 1, 4, 5, 8, 9)] == [
        0,
        0,
        0,
        1,
        1,
        2,
    ]


def test_keys_from_another_router_serve_multiples_of_their_block_size_only():
    original = Prompt.of(Scope("smol", salt="red"), u32(range(50)))
    received = Prompt.from_keys("smol", original.keys(4, "smol"), 4)
    assert [len(received.keys(size, "smol")) for size in (2, 6)] == [0, 0]
    assert received.keys(12, "smol").tolist() == original.keys(12, "smol").tolist()
    assert not len(received.keys(4, "other"))


def test_only_a_whole_known_prompt_is_exact():
    scope = Scope("smol")
    assert Prompt.of(scope, u32(TOKENS)).exact
    assert not Prompt.of(scope, u32(TOKENS), known=3).exact
    assert not Prompt.unread(scope, 500).exact
