"""The chunk directory against a plain model, and the calls by which ranks publish."""

import json
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from adp_router.cache.keys import Scope
from adp_router.reuse.bodies import MalformedError
from adp_router.reuse.chunk_calls import RankChunks
from adp_router.reuse.chunks import BYTES_PER_CHUNK, ChunkDirectory
from tests.reuse.common import among, case_of
from tests.support.arrays import b64, u32

SCOPE = Scope("m")
SIZE = 2
RANKS = ("a", "b", "c")
TOP = 2**32 - 1
PROMPT = [0, 0, 0, 1, 0, TOP, 1, 1, TOP, TOP, 0, 1, 0, 0, 1]  # has every pair of these tokens
SCOPES = [SCOPE, Scope("m", None, "red"), Scope("m", "red")]
scopes = st.just(SCOPE) | st.sampled_from(SCOPES)
names = st.sampled_from([b"p", b"q", b"r", b"s", b"t" * 64])
chunks = st.tuples(*[st.sampled_from([0, 1, TOP])] * SIZE)
picks = st.integers(0, 2)


class Held(NamedTuple):
    scope: Scope
    name: bytes
    tokens: tuple
    position: int


class ChunksMachine(RuleBasedStateMachine):
    """Small capacities mean few buckets, so nearly all chunks collide."""

    @initialize(capacity=st.sampled_from([1, 3, 7, 64]), stride=st.sampled_from([1, 1, 2, 3]))
    def build(self, capacity, stride):
        self.directory = ChunkDirectory(capacity * BYTES_PER_CHUNK, SIZE, stride)
        self.capacity, self.stride, self.evicted = capacity, stride, 0
        self.holders = [self.directory.open(pick % 2) for pick in range(3)]
        self.held, self.ranks = [[], [], []], [[], [], []]  # oldest first
        for pick in range(3):
            self.assign(pick, RANKS[pick : pick + 2])

    def take(self, pick, scope, name):
        taken = [held for held in self.held[pick] if (held.scope, held.name) == (scope, name)]
        self.held[pick] = [held for held in self.held[pick] if held not in taken]
        return taken

    def insert(self, pick, held):
        self.take(pick, held.scope, held.name)
        if sum(map(len, self.held)) == self.capacity:
            del max(self.held, key=len)[0]
            self.evicted += 1
        self.held[pick].append(held)

    @rule(pick=picks, scope=scopes, named=st.lists(st.tuples(names, chunks), max_size=4), only_new=st.booleans())
    def add(self, pick, scope, named, only_new):
        added = 0
        for at, (name, tokens) in enumerate(named):
            if not (only_new and any((held.scope, held.tokens) == (scope, tokens) for held in self.held[pick])):
                self.insert(pick, Held(scope, name, tokens, 10 + at * SIZE))
                added += 1
        tokens, given = u32(token for _, tokens in named for token in tokens), [name for name, _ in named]
        assert self.directory.add(self.holders[pick], scope, tokens, given, 10, only_new=only_new) == added

    @rule(pick=picks, scope=scopes, name=names)
    def copy(self, pick, scope, name):
        alike = self.held[pick % 2 :: 2]
        sources = {held for holder in alike for held in holder if (held.scope, held.name) == (scope, name)}
        if len(sources) <= 1:
            assert self.directory.copy(self.holders[pick], scope, name) == bool(sources)
            for held in sources:
                self.insert(pick, held)

    @rule(pick=picks, scope=scopes, name=names, renew=st.booleans())
    def remove_or_renew(self, pick, scope, name, renew):
        taken = self.take(pick, scope, name)
        if renew:
            self.directory.renew(self.holders[pick], scope, [name])
            self.held[pick] += taken
        else:
            assert self.directory.remove(self.holders[pick], scope, [name]) == len(taken)

    @rule(pick=picks, ranks=st.lists(st.sampled_from([*RANKS, "gone"]), max_size=3))
    def assign(self, pick, ranks):
        self.directory.assign(self.holders[pick], ranks)
        self.ranks[pick] = ranks

    @rule(pick=picks, compact=st.booleans())
    def restart(self, pick, compact):
        self.directory.close(self.holders[pick])
        if compact:
            assert not self.directory.compact()
        assert self.directory.open(pick % 2) == self.holders[pick]
        self.held[pick] = []
        self.assign(pick, self.ranks[pick])

    def windows(self):
        return [(at, tuple(PROMPT[at : at + SIZE])) for at in range(0, len(PROMPT) - SIZE + 1, self.stride)]

    def plainly_covered(self, scope, rank, reach):
        loadable = [held for pick in range(3) if rank in self.ranks[pick] for held in self.held[pick]]
        covered, last_at = 0, {}
        for at, tokens in self.windows():
            if at - last_at.get(tokens, -SIZE) >= SIZE:
                last_at[tokens] = at
                if at >= reach and any((held.scope, held.tokens) == (scope, tokens) for held in loadable):
                    reach, covered = at + SIZE, covered + SIZE
        return covered

    @invariant()
    def finds_what_the_model_holds(self):
        assert (len(self.directory), self.directory.evicted_chunks) == (sum(map(len, self.held)), self.evicted)
        for scope in SCOPES:
            for label, holders in enumerate([self.held[0] + self.held[2], self.held[1]]):
                there = [
                    (held.name, held.position, at)
                    for at, tokens in self.windows()
                    for held in holders
                    if (held.scope, held.tokens) == (scope, tokens)
                ]
                found = self.directory.find(scope, u32(PROMPT), label)
                assert set(found) <= set(there)
                assert {name: at for name, _, at in found} == {name: at for name, _, at in reversed(there)}
                assert [moved.found_at for moved in found] == sorted(moved.found_at for moved in found)
            matched = [0, 1, 6]
            covered = self.directory.covered_tokens(self.directory.search(scope, u32(PROMPT)), RANKS, np.array(matched))
            assert covered.tolist() == [self.plainly_covered(scope, *pair) for pair in zip(RANKS, matched, strict=True)]


TestChunksMachine = case_of(ChunksMachine, examples=30)


def covered(directory, scope, tokens):
    return directory.covered_tokens(directory.search(scope, u32(tokens)), RANKS, np.zeros(3, np.int64)).tolist()


def test_swapped_documents_count_only_for_a_rank_that_can_load_them():
    directory, first, second = ChunkDirectory(2**16, 16), list(range(64)), list(range(100, 164))
    RankChunks(directory).add("b", SCOPE, u32(first + second))
    directory.add(directory.open(), SCOPE, u32(first), [b"1", b"2", b"3", b"4"])
    assert covered(directory, SCOPE, [7, *second, 7, 7, *first]) == [0, 128, 0]
    assert covered(directory, Scope("m", None, "red"), second + first) == [0, 0, 0]


def test_a_full_directory_loses_no_chunk_to_a_collision():
    directory = ChunkDirectory(5000 * BYTES_PER_CHUNK, 4)
    tokens = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32)
    directory.add(directory.open(), SCOPE, tokens, [b"%d" % at for at in range(5000)])
    assert directory.find(SCOPE, tokens) == [(b"%d" % at, 4 * at, 4 * at) for at in range(5000)]


def test_chunks_that_hundreds_hold_are_all_found():
    directory, names = ChunkDirectory(2**23, 4), [b"%d" % at for at in range(100)]
    for _ in range(300):
        directory.add(directory.open(), SCOPE, u32(range(400)), names)
    assert [moved.name for moved in directory.find(SCOPE, u32(range(400)))] == names


def test_tokens_with_the_same_rolling_hash_are_told_apart():
    """A Thue-Morse sequence and its opposite collide under every polynomial hash modulo 2**64."""
    signs = u32(at.bit_count() % 2 for at in range(2048))
    directory = ChunkDirectory(2**12, 2048)
    holder = directory.open()
    directory.add(holder, SCOPE, signs, [b"one"])
    assert directory.find(SCOPE, 1 - signs) == []
    directory.add(holder, SCOPE, 1 - signs, [b"other"])
    assert [directory.find(SCOPE, tokens)[0].name for tokens in (signs, 1 - signs)] == [b"one", b"other"]


def test_a_lookup_of_repeated_text_stops_before_it_has_read_every_copy_at_every_hit():
    directory, zeros = ChunkDirectory(2**20, 1), u32([0] * 1024)
    holder = directory.open()
    directory.assign(holder, ["a"])
    directory.add(holder, SCOPE, zeros, [b"%d" % at for at in range(1024)])
    search = directory.search(SCOPE, zeros)
    assert directory.covered_tokens(search, ("a",), np.zeros(1, np.int64)).tolist() == [2**19 // 1024]


def test_tombstones_are_cleared_in_steps_and_leave_nothing_behind():
    directory = ChunkDirectory(2**21, 4)
    kept, lost = directory.open(), directory.open()
    directory.add(kept, SCOPE, u32(range(4)), [b"kept"])
    baseline = directory._arrays.marks.copy()
    directory.add(lost, SCOPE, u32(range(40_000)), [b"%d" % at for at in range(10_000)])
    directory.close(lost)
    assert (len(directory), directory.find(SCOPE, u32(range(40_000)))) == (1, [(b"kept", 0, 0)])
    assert sum(iter(directory.compact, False)) > 1
    assert np.array_equal(directory._arrays.marks, baseline)


@pytest.mark.parametrize("length", [0, 1, 15])
def test_a_prompt_shorter_than_a_chunk_matches_nothing(length):
    directory = ChunkDirectory(2**12, 16)
    RankChunks(directory).add("a", SCOPE, u32([0] * 16))
    assert (directory.find(SCOPE, u32([0] * length)), covered(directory, SCOPE, [0] * length)) == ([], [0, 0, 0])


@pytest.mark.parametrize("arguments", [(BYTES_PER_CHUNK - 1,), (2**12, 0), (2**12, 16, 0)])
def test_sizes_that_cannot_work_are_refused(arguments):
    with pytest.raises(ValueError, match="one"):
        ChunkDirectory(*arguments)


def test_a_search_is_not_credited_with_what_took_the_place_of_its_hits():
    directory, red, blue = ChunkDirectory(2**16, 4), Scope("m", None, "red"), Scope("m", None, "blue")
    published = RankChunks(directory)
    published.add("a", red, u32(range(8)))
    search = directory.search(red, u32(range(8)))
    published.remove("a", red, u32(range(8)))
    published.add("b", blue, u32(range(8)))
    assert directory.covered_tokens(search, RANKS, np.zeros(3, np.int64)).tolist() == [0, 0, 0]


def test_a_rank_publishes_withdraws_and_is_forgotten():
    directory, scope = ChunkDirectory(2**16, 4), Scope("m", "lora", "red")
    published = RankChunks(directory)

    def body(tokens, rank="a"):
        return json.dumps({"rank": rank, "model": "m", "adapter": "lora", "cache_salt": "red", "tokens_b64": tokens})

    assert published.publish(among(RANKS), body(b64(range(14)))) == {"published": 3}
    for bad in (body(b64(range(20)), "z"), body("AQA="), body(b64(range(40_000)))):
        with pytest.raises(MalformedError):
            published.publish(among(RANKS), bad)
    assert published.withdraw(among(RANKS), body(b64(range(4, 8)), "b")) == {"removed": 0}
    assert published.withdraw(among(RANKS), body(b64(range(4, 8)))) == {"removed": 1}
    assert covered(directory, scope, range(20)) == [8, 0, 0]
    published.forget("a")
    assert covered(directory, scope, range(20)) == [0, 0, 0]
