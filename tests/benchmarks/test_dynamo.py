"""Dynamo's frontend is held to the same work as the others. The test plays both it and its worker."""

import asyncio
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import orjson
import psutil
import pytest
from msgspec import msgpack

from scripts.benchmarks import isolation
from scripts.benchmarks.calls import BenchError
from scripts.benchmarks.dynamo.frontend import Frontend, write_model
from scripts.benchmarks.dynamo.ranks import Ranks, TokenCall, Word
from scripts.benchmarks.load import send_all
from scripts.benchmarks.stubs import HOST, Stubs
from scripts.benchmarks.traffic import Chat, Request

WORDS = [Word(10, " one"), Word(11, " two"), Word(12, " three")]
CHAT = Chat(b'{"messages":[', np.arange(16, dtype=np.uint32), np.ones(1, np.uint64))
REQUEST = Request(7, b"/v1/chat/completions", CHAT, b"]}", np.arange(100, 116, dtype=np.uint32), 0)
PROMPT = [*range(16), *range(100, 116)]


async def send_through_frontend(events=0, to_ranks=(0,), prompt=PROMPT, old=b"", new=b""):
    """One request for each of `to_ranks`. The frontend replaces `old` in replies. Gives the ranks and their outputs."""
    outputs, handlers = [], []

    def write(writer, data):
        if data := data.replace(old, new):
            writer.write(b"%x\r\n%b\r\n" % (len(data), data))

    async def generate(rank):
        message = msgpack.encode([len(outputs), rank, np.array(prompt, np.uint32).tobytes()])
        to_worker.write(len(message).to_bytes(4) + message)
        while True:
            size = int.from_bytes(await from_worker.readexactly(4))
            outputs.append(output := msgpack.decode(await from_worker.readexactly(size))[1])
            yield "".join(dict(WORDS)[token] for token in output["token_ids"])
            if "finish_reason" in output:
                return

    async def answer(writer, rank):
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        async for text in generate(rank):
            usage = outputs[-1].get("completion_usage")
            if events:
                write(writer, b"data: %b\n\n" % orjson.dumps({"choices": [{"delta": {"content": text}}]}))
            else:
                write(writer, orjson.dumps({"choices": [{"message": {"content": text}}], "usage": usage}))
        if events:
            write(writer, b"data: %b\n\ndata: [DONE]\n\n" % orjson.dumps({"choices": [], "usage": usage}))
        writer.write(b"0\r\n\r\n")

    async def frontend(reader, writer):
        handlers.append(asyncio.current_task())
        with closing(writer):
            for rank in to_ranks:
                await reader.readuntil(REQUEST.ending)
                await answer(writer, rank)

    async def serve_ranks(reader, writer):
        handlers.append(asyncio.current_task())
        await ranks.serve(reader, writer)

    async with AsyncExitStack() as stack:
        stubs = await Stubs.start(stack, 2)
        ranks = Ranks(stubs)
        servers = [await asyncio.start_server(serve, HOST, 0) for serve in (serve_ranks, frontend)]
        for server in servers:
            stack.callback(server.close)
        ranks_port, port = (server.sockets[0].getsockname()[1] for server in servers)
        from_worker, to_worker = await asyncio.open_connection(HOST, ranks_port)
        try:
            requests = [replace(REQUEST, events=events)] * len(to_ranks)
            await send_all(stubs, port, requests, 1, call_for=partial(TokenCall, WORDS))
            return ranks, outputs
        finally:
            to_worker.close()
            await asyncio.wait(handlers, timeout=10)


async def test_a_stream_has_as_many_events_as_that_of_a_stub():
    _, outputs = await send_through_frontend(events=6)
    assert [output["token_ids"] for output in outputs] == [[10], [11], [12], [10]]  # then the usage, and the end


async def test_a_reply_that_is_not_streamed_leaves_in_one_piece():
    _, (output,) = await send_through_frontend()
    assert len(output["token_ids"]) == output["completion_usage"]["completion_tokens"] == 40


def test_a_token_waits_until_the_client_has_the_whole_event_before():
    call, outputs = TokenCall(WORDS, replace(REQUEST, events=9)), []
    call.generate(outputs.append, 0)
    call.receive(b"data: {")
    assert len(outputs) == 1
    call.receive(b"}\n\n")
    assert len(outputs) == 2


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"old": b" two", "new": b" too"}, "a reply is not the one"),
        ({"old": b" two", "new": b" too", "events": 9}, "a reply is not the one"),
        ({"old": b"data: [DONE]\n\n", "new": b"", "events": 9}, "a reply is not the one"),
        ({"old": b'"prompt_tokens":32', "new": b'"prompt_tokens":31'}, "a reply is not the one"),
        ({"old": b'"usage"', "new": b'"other"', "events": 9}, "a reply is not the one"),
        ({"prompt": PROMPT[1:]}, "tokens did not reach a rank"),
        ({"prompt": [*PROMPT[:5], 99, *PROMPT[6:]]}, "tokens did not reach a rank"),
        ({"prompt": [*PROMPT[:-1], 99]}, "tokens did not reach a rank"),
    ],
)
async def test_a_faulty_frontend_is_caught(fault, complaint):
    with pytest.raises(BenchError, match=complaint):
        await send_through_frontend(**fault)


async def test_later_turns_must_hit_and_the_router_must_know_it():
    ranks, outputs = await send_through_frontend(to_ranks=(1, 1, 1))
    assert [one["completion_usage"]["prompt_tokens_details"]["cached_tokens"] for one in outputs] == [0, 16, 16]
    assert ranks.audit(foreseen_share=1.0).startswith("2 of 2 later turns hit")
    with pytest.raises(BenchError, match="foresaw 0%"):
        ranks.audit(foreseen_share=0.0)


async def test_a_router_that_scatters_a_chat_is_caught():
    ranks, _ = await send_through_frontend(to_ranks=(0, 1, 0))
    with pytest.raises(BenchError, match="1 of 2 later turns hit"):
        ranks.audit(foreseen_share=0.5)


@pytest.fixture
def networked(monkeypatch):
    up = SimpleNamespace(isup=True)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {"lo": up, "eth0": up})


async def test_dynamo_does_not_start_beside_a_network(networked, monkeypatch):
    monkeypatch.setattr("scripts.benchmarks.dynamo.frontend.install", partial(pytest.fail, "it went on"))
    async with AsyncExitStack() as stack:
        with pytest.raises(BenchError, match="only inside scripts/engines/isolated"):
            await Frontend.start_with_worker(stack)


def test_a_system_with_no_namespaces_is_told_why(networked, monkeypatch, tmp_path):
    refusal = tmp_path / "isolated"
    refusal.write_text("#!/bin/sh\necho 'unshare: not permitted' >&2\nexit 1\n")
    refusal.chmod(0o700)
    monkeypatch.setattr(isolation, "_ISOLATED", refusal)
    with pytest.raises(BenchError, match=r"cannot be made \(unshare: not permitted\)"):
        isolation.isolate()


def test_its_model_takes_long_chats_and_splits_text_as_ours_does(tmp_path):
    steps = [{"type": "Digits"}, {"type": "ByteLevel"}]
    tokenizer = {"pre_tokenizer": {"pretokenizers": steps}, "model": {"vocab": {"Ġ": 3, "ing": 4, "Ġthe": 5}}}
    documents = {"config.json": {}, "tokenizer_config.json": {}, "tokenizer.json": tokenizer}
    for name, document in documents.items():
        (tmp_path / name).write_bytes(orjson.dumps(document))
    assert write_model({name: tmp_path / name for name in documents}, tmp_path / "model") == [Word(5, " the")]
    written = {name: orjson.loads((tmp_path / "model" / name).read_bytes()) for name in documents}
    assert written["tokenizer.json"]["pre_tokenizer"] == {"type": "ByteLevel"}
    assert written["config.json"]["max_position_embeddings"] > 140_000
