"""A reader that falls behind costs a bounded number of bytes, and no work while it stands still."""

import asyncio
import json
import os
import socket
import threading
from contextlib import closing, suppress
from io import FileIO

import pytest

from adp_router.dispatch.jobs import Job
from adp_router.messages.results import Usage
from adp_router.observe import recording
from adp_router.telemetry import logs
from adp_router.workers import channel
from tests.support.dispatching import prompt
from tests.support.waiting import until


class Counting(FileIO):
    writes = 0

    def write(self, data):
        self.writes += 1
        return super().write(data)


@pytest.fixture
def full_pipe():
    """Its two ends. It is full of empty lines, and writing does not block."""
    ends = os.pipe()
    os.set_blocking(ends[1], False)
    with suppress(BlockingIOError):
        while True:
            os.write(ends[1], b"\n" * 4096)
    with FileIO(ends[0]) as reader, Counting(ends[1], "w") as stream:
        yield reader, stream


async def test_the_log_waits_for_a_full_pipe_and_drops_what_is_past_its_bytes(full_pipe, monkeypatch):
    monkeypatch.setattr(logs, "_MAX_WAITING_BYTES", 100_000)
    monkeypatch.setattr(logs, "_FLUSH_INTERVAL_S", 0.001)
    reader, stream = full_pipe
    with closing(logs.LineWriter(stream)) as writer:
        for number in range(100):
            writer.write({"number": number, "text": "x" * 10_000})
            await asyncio.sleep(0.001)
        assert stream.writes == 0
        assert 80 <= writer.dropped <= 90
        reading = asyncio.create_task(asyncio.to_thread(reader.read))
        await until(lambda: stream.writes)
    stream.close()
    numbers = [json.loads(line)["number"] for line in (await reading).split()]
    assert (numbers, len(numbers)) == (sorted(numbers), 100 - writer.dropped)


async def test_lines_for_a_reader_that_has_gone_are_counted(full_pipe):
    reader, stream = full_pipe
    reader.close()
    with closing(logs.LineWriter(stream)) as writer:
        for _ in range(2):
            dropped = writer.dropped
            writer.write({})
            await until(lambda dropped=dropped: writer.dropped == dropped + 1)


def test_the_recorder_drops_what_is_past_its_bytes(tmp_path, monkeypatch):
    gate = threading.Event()
    monkeypatch.setattr(recording, "_MAX_UNWRITTEN_BYTES", 10 * 800)
    monkeypatch.setattr(recording.Recorder, "_line", lambda *_: gate.wait() and b"{}\n")
    with closing(recording.Recorder(tmp_path / "trace", 2**20)) as recorder:
        for _ in range(100):
            recorder.record(Job(prompt=prompt((1, 100 * recording.BLOCK_SIZE + 1)), arrived_s=0.0), Usage())
        gate.set()
    assert recorder.dropped in (89, 90)  # the thread may have taken one


async def test_a_channel_that_is_not_read_is_closed_at_its_bytes(monkeypatch):
    monkeypatch.setattr(channel, "_MAX_UNSENT_BYTES", 2**20)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        link = await channel.Channel({}).open(ours)
        with pytest.raises(ConnectionError):
            await link.call("tokenize", bytes(2**22))
