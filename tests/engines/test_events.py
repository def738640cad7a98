"""From the bytes of a batch to what a mirror matches."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.mirrors import Mirrored, recorded_steps
from tests.support.publishers import batch, hashes, removed, stored
from tests.support.routers import ids

PROMPT, OTHER = ids(49), ids(49, start=2)
COMMON = ("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium")
GROUPS = ("lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window")
RELEASES = {
    "vllm 0.10.2": (list, ()),
    "vllm 0.14.0": (list, GROUPS[:1]),
    "vllm 0.17.0": (list, GROUPS[:2]),
    "vllm 0.22.0": (list, GROUPS),
    "vllm 0.24.0": (dict, GROUPS),
    "vllm 0.26.0": (dict, (*GROUPS, "locality")),
    "vllm 0.32.0": (dict, (*GROUPS, "locality", "ownership", "session_id")),
    "vllm 0.35.0": (dict, (*GROUPS, "locality", "ownership", "session_id", "lookahead_token_ids")),
    "sglang 0.5.10": (list, ()),
    "sglang 0.5.18": (list, ("metadata",)),
    "sglang 0.5.20": (dict, ("cache_salt", "session_id")),
    "sglang 0.5.23": (dict, ("cache_salt", "session_id", "lora_name")),
    "sglang 1.0.1": (dict, ("cache_salt", "session_id", "lora_name", "mm_routing_spans", "ownership")),
}


def mirrored(*events):
    mirror = Mirrored()
    mirror.take(batch(*events))
    return mirror


def test_every_recorded_request_is_predicted_from_the_events_before_it():
    mirror, wrong = Mirrored(), []
    for step in recorded_steps():
        adapter = None if step["model"] == "smol" else step["model"]
        if mirror.match(step["prompt"], adapter, step["cache_salt"]) != step["cached_tokens"]:
            wrong.append(step["step"])
        for payload in step["batches"]:
            mirror.take(payload)
        assert mirror.match(step["prompt"], adapter, step["cache_salt"]) == (len(step["prompt"]) - 1) // 32 * 32
        assert mirror.table.size(mirror.mirror.lane) <= 31
    assert wrong == ["plain-after-reset"]  # the engine announces a reset only with this request's batch
    assert (mirror.unreadable, mirror.mirror.partial) == (0, False)


@pytest.mark.parametrize(
    ("name", "scope"),
    [
        ("salt-a", (None, "salt-A")),
        ("lora", ("adapter-a", None)),
        ("lora-and-salt", ("adapter-a", "salt-A")),
        ("salt-equal-to-lora-name", (None, "adapter-a")),
    ],
)
def test_recorded_blocks_match_in_their_own_scope_alone(name, scope):
    step, mirror = next(step for step in recorded_steps() if step["step"] == name), Mirrored()
    mirror.take(*step["batches"])
    scopes = [(adapter, salt) for adapter in (None, "adapter-a", "salt-A") for salt in (None, "salt-A", "adapter-a")]
    assert {other: match for other in scopes if (match := mirror.match(step["prompt"], *other))} == {scope: 128}


def as_release(release, kind, tokens, skip=0, adapter=None, salt=None):
    form, further = RELEASES[release]
    signed = 2**63 * release.startswith("sglang")
    own = [block_hash - signed for block_hash in hashes(tokens, (adapter, salt))]
    values = stored(tokens, skip) | {
        "block_hashes": own[skip:],
        "parent_block_hash": own[skip - 1] if skip else None,
        "lora_id": 1 if adapter and not signed else None,
        "lora_name": adapter,
        "extra_keys": [list(filter(None, (adapter, not at and salt))) or None for at in range(skip, len(own))],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
        "cache_salt": salt,
        "metadata": {"cache_salt": salt},
    }
    names = {
        "BlockStored": [name for name in COMMON + further if name != "metadata" or salt],
        "BlockRemoved": ["block_hashes", "medium", *(name for name in further if name in ("group_idx", "ownership"))],
        "AllBlocksCleared": [],
    }[kind]
    return [kind, *map(values.get, names)] if form is list else {"type": kind} | {n: values.get(n) for n in names}


@pytest.mark.parametrize("release", RELEASES)
def test_each_release_stores_extends_removes_and_clears(release):
    further, mirror = set(RELEASES[release][1]), Mirrored()
    adapter = "tuned" if "lora_name" in further else None
    salt = "red" if further & {"extra_keys", "metadata", "cache_salt"} else None
    steps = [("BlockStored", PROMPT[:16], 0), ("BlockStored", PROMPT, 1), ("BlockRemoved", PROMPT, 2)]
    for step, expected in zip(steps, (16, 48, 32), strict=True):
        mirror.take(batch(as_release(release, *step, adapter, salt)))
        assert mirror.match(PROMPT, adapter, salt) == expected
    assert mirror.match(PROMPT) == (0 if adapter or salt else 32)
    mirror.take(batch(as_release(release, "AllBlocksCleared", PROMPT)))
    assert (mirror.match(PROMPT, adapter, salt), mirror.unreadable) == (0, 0)


def test_an_adapter_with_no_name_is_not_the_base_model():
    assert mirrored(as_release("vllm 0.10.2", "BlockStored", PROMPT, adapter="tuned")).match(PROMPT) == 0


def test_forms_mix_in_one_batch_and_a_bad_event_is_skipped():
    as_bytes = [block_hash.to_bytes(8, "big") * 4 for block_hash in hashes(OTHER)]
    mirror = mirrored(
        as_release("sglang 0.5.10", "BlockStored", PROMPT),
        stored(ids(49, start=3), token_ids=[1, 2, 3]),
        {"type": "BlockMoved"},
        stored(OTHER, block_hashes=as_bytes, from_the_future={"a": [1]}),
        removed(OTHER, block_hashes=as_bytes[2:]),
    )
    assert (mirror.match(PROMPT), mirror.match(OTHER), mirror.unreadable) == (48, 32, 2)


def test_a_run_of_removals_keeps_its_place_and_loses_only_its_unreadable_event():
    mirror = mirrored(
        stored(PROMPT),
        removed(PROMPT, skip=2),
        removed(PROMPT, block_hashes=[None]),
        removed(PROMPT[:32], skip=1),
        stored(PROMPT[:32], skip=1),
    )
    assert (mirror.match(PROMPT), mirror.unreadable) == (32, 1)


def test_a_signed_hash_and_its_unsigned_twin_are_one_block():
    mirror = mirrored(stored(PROMPT[:16], block_hashes=[-5]), removed(PROMPT, block_hashes=[2**64 - 5]))
    assert mirror.table.size(mirror.mirror.lane) == 0


def test_a_block_stays_until_its_last_copy_goes():
    mirror = mirrored(stored(PROMPT), stored(PROMPT, skip=2), removed(PROMPT, skip=2))
    assert mirror.match(PROMPT) == 48
    mirror.take(batch(removed(PROMPT, skip=2)))
    assert mirror.match(PROMPT) == 32


def test_blocks_that_are_announced_again_go_with_one_removal():
    assert mirrored(stored(PROMPT), stored(PROMPT), removed(PROMPT, skip=1)).match(PROMPT) == 16


def test_blocks_with_an_unknown_parent_match_in_no_scope():
    mirror = mirrored(stored(PROMPT, skip=1))
    assert (mirror.match(PROMPT), mirror.match(PROMPT[16:]), mirror.mirror.partial) == (0, 0, True)


def test_an_image_ends_the_match_of_the_same_placeholder_tokens():
    mirror = mirrored(stored(PROMPT, extra_keys=[["red"], [["image-x", 3]], None]))
    assert mirror.match(PROMPT, salt="red") == 16


def test_sglang_blocks_in_a_namespace_of_their_media_do_not_match_plain_text():
    mirror = mirrored(stored(PROMPT, cache_salt="red+image", request_cache_salt="red"))
    assert mirror.match(PROMPT, salt="red") == 0


@pytest.mark.parametrize("elsewhere", [{"medium": "CPU"}, {"ownership": "a-store"}, {"group_idx": 1}])
def test_a_removal_elsewhere_leaves_the_block(elsewhere):
    mirror = mirrored(stored(PROMPT, group_idx=0), removed(PROMPT, **{"group_idx": 0} | elsewhere))
    assert (mirror.match(PROMPT), mirror.unreadable) == (48, 0)


@pytest.mark.parametrize("elsewhere", [{"medium": "CPU"}, {"ownership": ["a-store"]}, {"group_idx": 1}])
def test_a_long_run_of_removals_takes_only_its_own_blocks(elsewhere):
    prompt = ids(16 * 600 + 1)
    first, second, *rest = [removed([], block_hashes=[one], group_idx=0) for one in hashes(prompt)]
    mirror = mirrored(stored(prompt, group_idx=0), first | elsewhere, *rest[::-1], second | elsewhere)
    assert (mirror.match(prompt), mirror.table.size(mirror.mirror.lane), mirror.unreadable) == (32, 2, 0)


SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=100)
ATOMS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=3) | st.binary()
VALUES = (
    ATOMS | st.lists(ATOMS | st.lists(ATOMS, max_size=2), max_size=4) | st.dictionaries(st.just("cache_salt"), ATOMS)
)


def assert_survives(payload):
    mirror = Mirrored()
    mirror.take(payload)
    mirror.take(batch({"type": "AllBlocksCleared"}, stored(OTHER)))
    assert mirror.match(OTHER) == 48


@SEEDED
@given(st.sampled_from(list(RELEASES)), st.sampled_from(["BlockStored", "BlockRemoved"]), st.integers(0, 20), VALUES)
def test_any_value_in_any_field_is_survived(release, kind, field, value):
    event = as_release(release, kind, PROMPT, adapter="tuned", salt="red")
    keys = list(event) if isinstance(event, dict) else range(len(event))
    event[keys[field % len(keys)]] = value
    assert_survives(batch(event))


@SEEDED
@given(VALUES)
def test_any_value_as_a_batch_or_an_event_is_survived(value):
    assert_survives(msgspec.msgpack.encode(value))
    assert_survives(batch(value))


RECORDED = [payload for step in recorded_steps() for payload in step["batches"]]


@SEEDED
@given(st.sampled_from(RECORDED), st.integers(0, 2000), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_recording_is_survived(payload, at, cut, patch):
    at %= len(payload)
    assert_survives(payload[:at] + patch + payload[at + cut :])
