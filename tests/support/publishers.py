"""One rank's KV event sockets, sending what a test tells them to."""

import asyncio
from collections import deque
from contextlib import suppress

import msgspec
import zmq
import zmq.asyncio

from tests.support.ports import free_ports
from tests.support.waiting import PATIENCE_S

BLOCK = 16


def free_address():
    return f"tcp://127.0.0.1:{free_ports(1)[0]}"


def hashes(tokens, salt=None):
    return [hash((salt, *tokens[:end])) % 2**64 for end in range(BLOCK, len(tokens) + 1, BLOCK)]


def stored(tokens, skip=0, salt=None, **fields):
    """vLLM's map form, for the whole blocks of a prompt after the first `skip`."""
    own = hashes(tokens, salt)
    return {
        "type": "BlockStored",
        "block_hashes": own[skip:],
        "parent_block_hash": own[skip - 1] if skip else None,
        "token_ids": tokens[skip * BLOCK : len(own) * BLOCK],
        "block_size": BLOCK,
        "lora_id": None,
        "medium": "GPU",
        "extra_keys": [[salt] if salt and not at else None for at in range(skip, len(own))],
        **fields,
    }


def removed(tokens, skip=0, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes(tokens)[skip:], "medium": "GPU", **fields}


def batch(*events, time_s=0.0):
    return msgspec.msgpack.encode([time_s, events, 0])


class Publisher:
    """It binds, unless it is to `connect`. Started again after `close`, it is a restarted engine."""

    def __init__(self, *, connect=False, replay=True, kept=1000, topic_in_replay=True, context=None):
        self.address = free_address() if connect else "tcp://127.0.0.1:*"
        self.replay_address = "tcp://127.0.0.1:*" if replay else None
        self.replays = []
        """The first batch of each replay that was asked for."""
        self._connect, self._kept, self._topic = connect, kept, [b"kv"] * topic_in_replay
        self._shared_context = context

    @property
    def cache(self):
        return {"address": self.address, "replay": self.replay_address, "bind": self._connect}

    async def start(self):
        self.seq, self._buffer = 0, deque(maxlen=self._kept)
        self._context = self._shared_context or zmq.asyncio.Context()
        self._socket, self._replay = self._context.socket(zmq.XPUB), self._context.socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.XPUB_VERBOSE, 1)
        (self._socket.connect if self._connect else self._socket.bind)(self.address)
        self.address = self._socket.last_endpoint.decode()
        if self.replay_address:
            self._replay.bind(self.replay_address)
            self.replay_address = self._replay.last_endpoint.decode()
        self._server = asyncio.create_task(self._serve_replays())
        return self

    async def close(self):
        self._server.cancel()
        with suppress(asyncio.CancelledError):
            await self._server
        self._socket.close(linger=0)
        self._replay.close(linger=0)
        if self._shared_context is None:
            self._context.destroy(linger=0)

    __aenter__ = start

    async def __aexit__(self, *error):
        await self.close()

    async def subscribed(self):
        await self._receive(b"\x01")

    async def unsubscribed(self):
        await self._receive(b"\x00")

    async def _receive(self, message):
        async with asyncio.timeout(PATIENCE_S):
            while await self._socket.recv() != message:
                pass

    async def publish(self, *events, lost=False, payload=None):
        """A `lost` batch reaches only the replay buffer."""
        frames = [self.seq.to_bytes(8, "big"), payload or batch(*events, time_s=asyncio.get_running_loop().time())]
        self.seq += 1
        self._buffer.append(frames)
        if not lost:
            await self.send_frames([b"kv", *frames])

    async def send_frames(self, frames):
        await self._socket.send_multipart(frames)

    async def answer_replay(self, first):
        kept = [[b"", *self._topic, *frames] for frames in self._buffer if frames[0] >= first]
        return [*kept, [b"", *[b""] * len(self._topic), b"\xff" * 8, b""]]

    async def _serve_replays(self):
        while True:
            asker, _, first = await self._replay.recv_multipart()
            self.replays.append(int.from_bytes(first, "big"))
            for frames in await self.answer_replay(first):
                await self._replay.send_multipart([asker, *frames])
