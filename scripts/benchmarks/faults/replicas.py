"""An emulated replica with its sidecar, and a hand on its events and its probe."""

import asyncio
from contextlib import suppress
from random import Random
from typing import Any

import zmq
import zmq.asyncio

from ..ports import HOST, free_ports
from .stage import Command, Router, Stage

HEALTH = {"interval": "250ms", "timeout": "1s", "eject_for": "1s", "slow_start": "2s"}
"""Shorter than the defaults, so that many faults fit into a short run."""

_RANKS = 2


def _port_run(length: int) -> int:
    """The first of some free ports in a row, below those that the system gives to outgoing connections."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
    while True:
        first = Random().randrange(20_000, 30_000)
        with context.socket(zmq.PUB) as socket, suppress(zmq.ZMQError):
            for port in range(first, first + length):
                socket.bind(f"tcp://{HOST}:{port}")
            return first


class Replica:
    def __init__(self, stage: Stage, name: str, *, replays: bool) -> None:
        self.name = name
        self.drop_share = 0.0
        self.dropped = 0
        self.probes_flow = asyncio.Event()
        self.probes_flow.set()
        self._stage = stage
        self._events_port = _port_run(3 * _RANKS + 1)
        self._relayed_port, port = self._events_port + 2 * _RANKS, self._events_port + 3 * _RANKS
        (self._probe_port,) = free_ports(1)
        url = f"http://{HOST}:{port}"
        options = [f"--listen={HOST}:{port}", f"--ranks={_RANKS}", "--speed=4", f"--events-port={self._events_port}"]
        self.engine = Command(stage, name, ["emulate", *options], f"{url}/health")
        cache = {"address": f"tcp://{HOST}:{self._relayed_port}"}
        if replays:
            cache["replay"] = f"tcp://{HOST}:{self._events_port + _RANKS}"
        pool = {"model": "emulated", "endpoints": [{"name": name, "url": url, "cache": cache}]}
        self.sidecar = Router(stage, f"{name}-sidecar", {"health": HEALTH, "pools": [pool]})

    @property
    def endpoint(self) -> dict[str, Any]:
        probe_url = f"http://{HOST}:{self._probe_port}"
        return {"name": self.name, "url": self.sidecar.url, "engine": "adp-router", "cache": {"url": probe_url}}

    async def start(self) -> None:
        stack = self._stage.stack
        context = zmq.asyncio.Context()
        stack.callback(context.destroy, 0)
        for rank in range(_RANKS):
            stack.callback(asyncio.create_task(self._relay_events(context, rank)).cancel)
        stack.callback((await asyncio.start_server(self._relay_probes, HOST, self._probe_port)).close)
        await self.engine.start()
        await self.sidecar.start()

    async def _relay_events(self, context: zmq.asyncio.Context, rank: int) -> None:
        source, sink, rng = context.socket(zmq.SUB), context.socket(zmq.PUB), Random(self._stage.seed + rank)
        source.subscribe(b"")
        source.connect(f"tcp://{HOST}:{self._events_port + rank}")
        sink.bind(f"tcp://{HOST}:{self._relayed_port + rank}")
        while True:
            batch = await source.recv_multipart()
            if rng.random() < self.drop_share:
                self.dropped += 1
            else:
                await sink.send_multipart(batch)

    async def _relay_probes(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
            try:
                while data := await source.read(2**16):
                    await self.probes_flow.wait()
                    sink.write(data)
                    await sink.drain()
            finally:
                sink.close()

        with suppress(OSError, RuntimeError, asyncio.CancelledError):
            try:
                sidecar_reader, sidecar_writer = await asyncio.open_connection(HOST, self.sidecar.admin_port)
                await asyncio.gather(copy(reader, sidecar_writer), copy(sidecar_reader, writer), return_exceptions=True)
            finally:
                writer.close()
