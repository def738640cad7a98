"""Seeded property tests of the parsers on the request's path."""

import json
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adp_router.cache.keys import Scope
from adp_router.config.tenants import Allowance
from adp_router.messages.errors import RefusedError
from adp_router.probe import frames, json_form
from adp_router.request import bodies
from adp_router.request.hidden_usage import UsageRemover, ask_for_usage
from adp_router.request.isolation import STEERING_FIELDS, confine_body
from adp_router.request.responses import Sealer
from adp_router.request.tenants import Tenant
from adp_router.request.usage import UsageScanner
from tests.support.routers import running
from tests.support.stubs import RawStub, usage
from tests.support.waiting import until
from tests.support.wire import CHUNKED_HEAD, chunk, exchange, post_head

TENANT = Tenant("acme", Allowance(), frozenset(), (b"secret",))
SPECIAL = [
    "cache_salt",
    "extra_key",
    "priority",
    "bootstrap_room",
    "session_id",
    "stream",
    "stream_options",
    "messages",
    "uuid",
    "content",
    "include_usage",
]

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
keys = st.sampled_from(SPECIAL) | st.text(max_size=4)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**62), 2**62)
    | st.text(st.characters(), max_size=6)
    | st.just('"cache_salt":"x"}'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)
cuts = st.lists(st.integers(0, 2**20), max_size=8)


@st.composite
def objects(draw):
    """As a client may write them: with repeated and escaped keys, and any spacing."""
    space = draw(st.sampled_from(["", " ", "\r\n\t"]))
    members = []
    for key, value in draw(st.lists(st.tuples(keys, values), max_size=5)):
        name = json.dumps(key).replace("_", "\\u005f") if draw(st.booleans()) else json.dumps(key)
        members.append(f"{space}{name}{space}:{json.dumps(value)}")
    return f"{space}{{{','.join(members)}{space}}}".encode()


@st.composite
def damaged(draw, data):
    data = bytearray(data)
    for at, piece, length in draw(
        st.lists(st.tuples(st.integers(0, len(data)), st.binary(max_size=4), st.integers(0, 4)), max_size=3)
    ):
        data[at : at + length] = piece
    return bytes(data)


def pieces(data, at):
    return [data[start:end] for start, end in pairwise([0, *sorted(cut % (len(data) + 1) for cut in at), len(data)])]


@seeded
@given(objects() | objects().flatmap(damaged))
def test_a_confined_body_has_one_salt_that_is_the_probes_and_loses_nothing_else(body):
    with suppress(RefusedError):
        fields = bodies.parse(body)
        if not isinstance(fields, dict):
            return
        confined = confine_body(body, fields, TENANT, salted=True)
        members = json.loads(confined, object_pairs_hook=list)
        assert [value for key, value in members if key == "cache_salt"] == [fields["cache_salt"]]
        assert len(fields["cache_salt"]) == 64
        assert not STEERING_FIELDS & {key for key, _ in members}
        before, after = json.loads(body), json.loads(confined)
        assert all(after[key] == value for key, value in before.items() if key not in SPECIAL)


@seeded
@given(objects())
def test_asking_for_usage_changes_only_the_stream_options(body):
    if (spliced := ask_for_usage(body)) is not None:
        before, after = json.loads(body), json.loads(spliced)
        assert after.pop("stream_options")["include_usage"] is before["stream"] is True
        assert after == {key: value for key, value in before.items() if key != "stream_options"}


@seeded
@given(st.lists(st.sampled_from(['"usage":{"prompt_tokens":1}', "\U0001f600", "x" * 20_000, "[]"]), max_size=6), cuts)
def test_usage_is_found_and_removed_wherever_a_stream_is_cut_and_whatever_the_model_says(texts, at):
    events = b"".join(
        b"data: %b\n\n" % json.dumps({"choices": [{"text": text}], "usage": None}).encode() for text in texts
    )
    last = b"data: %b\n\n" % json.dumps({"choices": [], "usage": usage(512, 384) | {"completion_tokens": 7}}).encode()
    scanner, remover, passed = UsageScanner(), UsageRemover(), b""
    for piece in pieces(events + last + b"data: [DONE]\n\n", at):
        scanner.add(piece)
        passed += remover.feed(piece)
    assert scanner.result()[:3] == (512, 384, 7)
    assert passed + remover.rest() == events + b"data: [DONE]\n\n"


@seeded
@given(st.integers(1, 600), cuts)
def test_a_stream_with_no_usage_has_its_events_counted(count, at):
    scanner = UsageScanner()
    for piece in pieces(b'data: {"text": "\\ndata: x"}\n\n' * count + b"data: [DONE]\n\n", at):
        scanner.add(piece)
    assert scanner.result() == (None, None, None, count)


@seeded
@given(st.integers(0, 2000), cuts)
def test_a_response_id_is_sealed_wherever_the_reply_is_cut(length, at):
    reply = json.dumps({"created": "x" * length, "id": "resp_1", "output": [{"id": "msg_1"}], "again": "resp_1"})
    sealer = Sealer(TENANT, None, None)
    sealed = b"".join(map(sealer.feed, pieces(reply.encode(), at))) + sealer.rest()
    assert sealed.decode() == reply.replace("resp_1", TENANT.seal("resp_1"))


FRAMES = [
    frames.write_hello(frames.Hello(version=1, ranks=2)),
    frames.write_keys(1, 16, np.arange(3, dtype=np.uint64)),
    frames.write_tokens(2, Scope("m", None, "red"), np.arange(5, dtype=np.uint32)),
    frames.write_reply(3, [bytes(2 * frames.ROW_BYTES)] * 2),
]


@seeded
@given(cuts)
def test_frames_come_out_whole_wherever_the_stream_is_cut(at):
    splitter = frames.Splitter()
    found = [frame for piece in pieces(b"".join(FRAMES), at) for frame in splitter.feed(piece)]
    assert found == [(frame[4], frame[5:]) for frame in FRAMES]


@seeded
@given(damaged(FRAMES[-1]))
def test_a_read_that_is_taken_for_one_whole_reply_is_one(data):
    assert frames.Splitter().whole_reply(FRAMES[-1]) == frames.read_reply(FRAMES[-1][5:])
    if (reply := frames.Splitter().whole_reply(data)) is not None:
        ((kind, payload),) = frames.Splitter().feed(data)
        assert (kind, frames.read_reply(payload)) == (frames.REPLY, reply)


@seeded
@given(damaged(b"".join(FRAMES)))
def test_a_damaged_frame_is_read_or_refused(data):
    with suppress(frames.FrameError):
        for kind, payload in frames.Splitter().feed(data):
            if kind == frames.HELLO:
                assert frames.read_hello(payload).ranks >= 1
            elif kind == frames.REPLY:
                assert len(frames.read_reply(payload)[2]) % frames.ROW_BYTES == 0
            elif kind in (frames.KEYS, frames.TOKENS):
                assert frames.read_query(kind, payload, "m")[1].length >= 1


@seeded
@given(
    st.lists(
        st.dictionaries(
            st.sampled_from(["rank", "matched_tokens", "kv_usage", "active_tokens"]),
            values | st.integers(0, 9) | st.floats(),
        )
    )
)
def test_any_answer_to_a_probe_gives_whole_rows_or_is_refused(ranks):
    with suppress(json_form.MalformedError):
        rows = np.frombuffer(json_form.read_answer({"ranks": ranks}), np.int32).reshape(-1, frames.FIELDS)
        assert (rows >= 0).all()


@pytest.mark.parametrize(
    "whole",
    [
        CHUNKED_HEAD + chunk(b"data: 1\n\n") + chunk(b""),
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}",
    ],
    ids=["chunked", "length"],
)
async def test_a_damaged_reply_gets_the_client_one_answer_and_leaves_no_lease(whole):
    rng, replies = np.random.default_rng(0), []
    for _ in range(300):
        at, size = rng.integers(len(whole)), rng.integers(4)
        piece = rng.choice([rng.bytes(size), b"\r\n", b"0", whole[rng.integers(len(whole)) :][:30]])
        replies.append(whole[:at] + bytes(piece) + whole[at + size :])

    async def reply(writer):
        writer.write(replies[len(engine.requests) - 1])

    async with (
        RawStub(reply) as engine,
        running(engine.url, retry={"attempts": 1}, timeouts={"idle_connection": "1us"}) as router,
    ):
        for _ in replies:
            answer = await exchange(router.url, post_head(2) + b"{}")
            assert answer.startswith(b"HTTP/1.1 ")
            assert answer.lower().count(b"x-request-id") == 1
        await until(router.is_idle)
