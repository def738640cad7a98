"""The layer index against a plain model, and its calls."""

import json

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from adp_router.cache.keys import Scope
from adp_router.reuse import layer_calls, layers
from adp_router.reuse.bodies import MalformedError
from adp_router.reuse.layers import Checkpoint, LayerIndex, Space
from tests.reuse.common import among, case_of
from tests.support.arrays import b64, u32

SPACE = Space(Scope("m"), "", 0)
OTHER_SCOPES = [Scope("n"), Scope("m", "lora"), Scope("m", None, "red"), Scope("m", None, "")]
SPACES = [SPACE, Space(SPACE.scope, "d", 0), Space(SPACE.scope, "", 1), *(Space(s, "", 0) for s in OTHER_SCOPES)]
spaces = st.just(SPACE) | st.sampled_from(SPACES)
token_bytes = st.lists(st.integers(0, 1), min_size=1, max_size=3).map(lambda tokens: u32(tokens).tobytes())
checkpoints = st.builds(Checkpoint, st.sampled_from("ab"), spaces, st.integers(1, 3), token_bytes)
RANKS = {"a/0", "a/1"}
BODY = {"rank": "a/0", "model": "m", "cache_salt": "red", "layers": 8, "tokens_b64": b64(range(10))}


class LayersMachine(RuleBasedStateMachine):
    @initialize(max_entries=st.sampled_from([1, 3, 30]), max_bytes=st.sampled_from([520, 2100, 10**6]))
    def build(self, max_entries, max_bytes):
        self.index, self.limits, self.held = LayerIndex(max_entries, max_bytes), (max_entries, max_bytes), []

    @rule(checkpoint=checkpoints)
    def publish(self, checkpoint):
        max_entries, max_bytes = self.limits
        assert self.index.publish(checkpoint) == (checkpoint.size_bytes <= max_bytes)
        if checkpoint.size_bytes <= max_bytes:
            self.held = [held for held in self.held if held != checkpoint] + [checkpoint]
        while len(self.held) > max_entries or sum(held.size_bytes for held in self.held) > max_bytes:
            del self.held[0]

    @precondition(lambda self: self.held)
    @rule(pick=st.integers(0, 9), use=st.booleans())
    def use_or_withdraw(self, pick, use):
        checkpoint = self.held.pop(pick % len(self.held))
        if use:
            self.held.append(checkpoint)
        else:
            assert [self.index.withdraw(checkpoint), self.index.withdraw(checkpoint)] == [True, False]
        self.index.use(checkpoint)

    @rule(model=st.sampled_from([None, "n"]), version=st.sampled_from([None, 0, 1]), rank=st.sampled_from([None, "a"]))
    def invalidate(self, model, version, rank):
        def agrees(held):
            pairs = [(model, held.space.scope.model), (version, held.space.arch_version), (rank, held.rank)]
            return all(wanted == value for wanted, value in pairs if wanted is not None)

        assert self.index.invalidate(model=model, arch_version=version, rank=rank) == sum(map(agrees, self.held))
        self.held = [held for held in self.held if not agrees(held)]

    @invariant()
    def finds_the_deepest_of_each_rank(self):
        assert (len(self.index), self.index.used_bytes) == (len(self.held), sum(c.size_bytes for c in self.held))
        for space, prompt, total in [(SPACE, bytes(12), 2), *((c.space, c.token_bytes, 3) for c in self.held)]:
            fitting = [c for c in self.held if c.space == space and prompt.startswith(c.token_bytes)]
            expected = {c.rank: c for c in sorted(fitting, key=lambda c: (c.layers, c.tokens)) if c.layers <= total}
            assert self.index.deepest(space, np.frombuffer(prompt, np.uint32), total) == expected


TestLayersMachine = case_of(LayersMachine, examples=30)


def encoded(body, without=(), **changes):
    return json.dumps({name: value for name, value in (body | changes).items() if name not in without}).encode()


def pool_of(rank, scope):
    return among(RANKS)(rank, scope)[1].model


def looked_up(index, **changes):
    body = encoded(BODY, ("rank", "layers"), total_layers=32, tokens_b64=b64(range(2000)), **changes)
    return layer_calls.lookup(index, body)["checkpoints"]


def test_tokens_and_space_are_compared_even_when_hashes_agree(monkeypatch):
    monkeypatch.setattr(layers, "chain", lambda tokens, root, size: np.zeros(len(tokens) // size, np.uint64))
    index = LayerIndex(8, 2**20)
    index.publish(Checkpoint("a", SPACE, 1, u32([1, 2]).tobytes()))
    found = [index.deepest(space, u32(tokens), 4) for space, tokens in [(SPACE, [1, 3]), (SPACES[1], [1, 2])]]
    assert found == [{}, {}]
    assert index.deepest(SPACE, u32([1, 2]), 4)


def test_the_saving_is_the_share_of_layers_beyond_the_prefix_match():
    checkpoint = Checkpoint("a", SPACE, 8, bytes(4 * 1000))
    assert [checkpoint.saved_tokens(32, matched) for matched in (0, 600, 2000)] == [250, 100, 0]


def test_a_rank_publishes_withdraws_and_invalidates():
    index, longer = LayerIndex(8, 2**20), encoded(BODY, layers=4, tokens_b64=b64(range(1000)))
    for body in (encoded(BODY), longer):
        assert layer_calls.publish(index, pool_of, body) == {"published": 1}
    assert looked_up(index) == [{"rank": "a/0", "layers": 8, "tokens": 10}]
    assert looked_up(index, cache_salt="blue") == looked_up(index, arch_version=1) == []
    assert layer_calls.withdraw(index, pool_of, encoded(BODY)) == {"removed": 1}
    assert looked_up(index) == [{"rank": "a/0", "layers": 4, "tokens": 1000}]
    assert layer_calls.invalidate(index, b'{"model": "m", "arch_version": 1}') == {"removed": 0}
    assert layer_calls.invalidate(index, b'{"arch_version": 0}') == {"removed": 1}


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"model": "\xff"}',
        encoded(BODY, ["rank"]),
        encoded(BODY, rank="b/0"),
        encoded(BODY, layers=0),
        encoded(BODY, arch_version=-1),
        encoded(BODY, salt="red"),
        encoded(BODY, tokens_b64=""),
        encoded(BODY, tokens_b64="AQA="),
        encoded(BODY, tokens_b64="not base64"),
        pytest.param(encoded(BODY, tokens_b64=b64(range(2000))), id="larger than the index"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(body):
    index = LayerIndex(1, 4096)
    layer_calls.publish(index, pool_of, encoded(BODY))
    with pytest.raises(MalformedError):
        layer_calls.publish(index, pool_of, body)
    assert looked_up(index) == [{"rank": "a/0", "layers": 8, "tokens": 10}]


def test_an_invalidation_must_name_something():
    with pytest.raises(MalformedError, match="at least one"):
        layer_calls.invalidate(LayerIndex(1, 4096), b"{}")
