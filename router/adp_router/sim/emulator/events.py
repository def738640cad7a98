"""KV events as vLLM 0.32.0 publishes them over ZMQ, and their replay."""

import asyncio
import errno
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from adp_router.config.values import HostPort
from adp_router.sim.emulator.sequences import Generation
from adp_router.sim.model import Beside, Change, Evicted, FleetSpec, Stored

TOPIC = b"kv"
_MEDIA = {"cpu": "CPU", "disk": "STORAGE"}
_HIGH_WATER_MARK = 100_000
_END_OF_REPLAY = b"\xff" * 8
_PORT_SEARCHES = 100
_REPLAYED_PER_TURN = 256
_MAX_INCOMING_BYTES = 4096


class Publisher:
    """One socket for each rank on consecutive ports, and as many for replay."""

    def __init__(self, spec: FleetSpec, adapters: Sequence[str], host: str, replay_batches: int) -> None:
        self.subscribers = [0] * spec.ranks
        self.events_port: int | None = None
        self.replay_port: int | None = None
        self._spec = spec
        self._adapters = adapters
        self._host = host
        self._replay_batches = replay_batches
        self._batches = [deque[tuple[int, bytes]](maxlen=replay_batches) for _ in range(spec.ranks)]
        self._next_batch = [0] * spec.ranks
        self._context = zmq.asyncio.Context()
        self._context.set(zmq.MAX_SOCKETS, 4 * spec.ranks + _PORT_SEARCHES)
        self._sockets: list[zmq.asyncio.Socket] = []
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, events_port: int, replay_port: int | None) -> None:
        """Port 0 is any free run. Raises `OSError` if a port is taken."""
        self.events_port, self._sockets = self._bind_run(zmq.XPUB, events_port)
        self._tasks += [asyncio.create_task(self._count_subscribers(rank)) for rank in range(self._spec.ranks)]
        if replay_port is not None:
            self.replay_port, sockets = self._bind_run(zmq.ROUTER, replay_port)
            self._tasks += [asyncio.create_task(self._replay(rank, socket)) for rank, socket in enumerate(sockets)]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._context.destroy(linger=0)

    def address(self, base_port: int | None, rank: int = 0) -> str | None:
        return None if base_port is None else f"tcp://{HostPort(self._host, base_port + rank)}"

    def source(self, rank: int) -> dict[str, Any]:
        return {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": f"{self.address(self.events_port, rank)}*",  # with no star, vLLM would connect and not bind
            "replay_endpoint": self.address(self.replay_port, rank),
            "buffer_steps": self._replay_batches,
            "hwm": _HIGH_WATER_MARK,
            "max_queue_size": _HIGH_WATER_MARK,
            "topic": TOPIC.decode(),
        }

    def publish(self, rank: int, changes: list[Change]) -> None:
        events = [event for change in changes for event in self._events(change)]
        payload = msgspec.msgpack.encode([time.time(), events, rank])
        number = self._next_batch[rank]
        self._next_batch[rank] += 1
        if self.replay_port is not None:
            self._batches[rank].append((number, payload))
        self._sockets[rank].send_multipart([TOPIC, number.to_bytes(8), payload], zmq.DONTWAIT)

    def _events(self, change: Change) -> Iterator[dict[str, Any]]:
        if isinstance(change, Evicted):
            for key in change.keys:
                yield {"type": "BlockRemoved", "block_hashes": [key], "medium": "GPU", "group_idx": 0}
        elif isinstance(change, Stored):
            assert isinstance(change.job, Generation)
            yield self._stored(change.job, change.first, change.end)
        elif isinstance(change, Beside):
            yield from self._beside(change)
        else:
            yield {"type": "AllBlocksCleared"}

    def _beside(self, change: Beside) -> Iterator[dict[str, Any]]:
        """A state names only its block's hash. So does an offload, which does not even give a block size."""
        if change.store == "states":
            where = {"medium": "GPU", "group_idx": 1}
            shape = {"block_size": self._spec.block_size, "kv_cache_spec_kind": "mamba"}
        else:
            where, shape = {"medium": _MEDIA[change.store], "group_idx": 0}, {"block_size": 0}
        if change.added or not change.removed:
            blocks = {"block_hashes": change.added, "parent_block_hash": None, "token_ids": []}
            yield {"type": "BlockStored", **blocks, **shape, **where}
        if change.removed:
            yield {"type": "BlockRemoved", "block_hashes": change.removed, **where}

    def _stored(self, generation: Generation, first: int, end: int) -> dict[str, Any]:
        _, adapter, salt = generation.namespace
        size = self._spec.block_size
        return {
            "type": "BlockStored",
            "block_hashes": generation.keys[first:end],
            "parent_block_hash": generation.keys[first - 1] if first else None,
            "token_ids": generation.tokens[first * size : end * size],
            "block_size": size,
            "lora_id": self._adapters.index(adapter) + 1 if adapter in self._adapters else None,
            "medium": "GPU",
            "lora_name": adapter,
            "extra_keys": [
                [value for value in (adapter, None if block else salt) if value] or None for block in range(first, end)
            ],
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        }

    def _bind_run(self, kind: int, port: int) -> tuple[int, list[zmq.asyncio.Socket]]:
        searches_left = 1 if port else _PORT_SEARCHES
        while True:
            sockets: list[zmq.asyncio.Socket] = []
            base = port
            try:
                for rank in range(self._spec.ranks):
                    sockets.append(socket := self._open(kind))
                    if base + rank > 65535:
                        raise zmq.ZMQError(errno.EADDRNOTAVAIL)
                    socket.bind(f"tcp://{HostPort(self._host, base + rank)}")
                    base = base or int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
                return base, sockets
            except zmq.ZMQError as error:
                for socket in sockets:
                    socket.close()
                searches_left -= 1
                if not searches_left:
                    code = error.errno or errno.EADDRINUSE
                    raise OSError(code, os.strerror(code), str(HostPort(self._host, base + rank))) from None

    def _open(self, kind: int) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.IPV6, ":" in self._host)
        socket.setsockopt(zmq.MAXMSGSIZE, _MAX_INCOMING_BYTES)
        socket.setsockopt(zmq.SNDHWM, _HIGH_WATER_MARK + self._replay_batches)
        if kind == zmq.XPUB:
            socket.setsockopt(zmq.XPUB_VERBOSE, 1)
        return socket

    async def _count_subscribers(self, rank: int) -> None:
        while True:
            if (await self._sockets[rank].recv())[:1] == b"\x01":
                self.subscribers[rank] += 1
            await asyncio.sleep(0)

    async def _replay(self, rank: int, socket: zmq.asyncio.Socket) -> None:
        while True:
            frames = await socket.recv_multipart()
            await asyncio.sleep(0)
            if len(frames) != 3:
                continue
            client, start = frames[0], int.from_bytes(frames[2])
            for number, payload in [batch for batch in self._batches[rank] if batch[0] >= start]:
                await socket.send_multipart([client, b"", TOPIC, number.to_bytes(8), payload])
                if (number + 1) % _REPLAYED_PER_TURN == 0:
                    await asyncio.sleep(0)
            await socket.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])
