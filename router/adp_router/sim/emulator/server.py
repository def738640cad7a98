"""Starting and stopping an emulated replica."""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from typing import Self

from aiohttp import ClientSession, ClientTimeout, web

from adp_router.config.transfer import Role
from adp_router.config.values import HostPort
from adp_router.sim.emulator.engine import Engine
from adp_router.sim.emulator.events import Publisher
from adp_router.sim.emulator.routes import Routes
from adp_router.sim.emulator.transfers import Connector
from adp_router.sim.model import Change, FleetSpec, ReuseSpec
from adp_router.sim.tokenizer import word_tokens

DEFAULT_FLEET = FleetSpec(ranks=4, block_size=16, cache_blocks=4096)

_KEEP_ALIVE_S = 5.0  # as vLLM's
_LEASE_S = 30.0  # likewise
_READ_TIMEOUT_S = 30.0
_CLOSE_TIMEOUT_S = 0.01
_BACKLOG = 2048


class Emulator:
    """Emulated ranks behind one HTTP port.

    `speed` divides every time, and `math.inf` never waits. A port of 0 is any free one. Without `events_port` there
    are no KV events. Started again after `close`, it is a restarted engine: the same ports, and empty caches.

    It serves one replica of `fleet`, or else 4 ranks with 4,096 blocks of 16 tokens. `ranks`, `block_size`,
    `cache_blocks`, `lockstep` and `reuse` replace the fleet's keys of those names. With `rank_ports`, each rank also
    has a free port of its own, as under vLLM's external load balancing.

    With a `role` it has vLLM's NixlConnector, whose leases run by `clock` at any speed.
    """

    def __init__(
        self,
        *,
        fleet: FleetSpec | None = None,
        ranks: int | None = None,
        model: str = "emulated",
        adapters: Sequence[str] = (),
        block_size: int | None = None,
        cache_blocks: int | None = None,
        lockstep: bool | None = None,
        reuse: ReuseSpec | None = None,
        speed: float = 1.0,
        host: str = "127.0.0.1",
        port: int = 0,
        rank_ports: bool = False,
        events_port: int | None = None,
        replay_port: int | None = None,
        replay_batches: int = 10_000,
        role: Role | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if not speed > 0:
            raise ValueError("the speed must be more than 0")
        if replay_port is not None and events_port is None:
            raise ValueError("a replay port needs an events port")
        cache = {"block_size": block_size, "cache_blocks": cache_blocks, "reuse": reuse}
        given = {"ranks": ranks, "lockstep": lockstep, **cache}
        fleet = fleet or DEFAULT_FLEET
        _, member = fleet.members()[0 if role == "prefill" else -1]
        keys = dict(member) | {"speeds": fleet.speeds[: ranks or member.ranks]}
        self.spec = FleetSpec.model_validate(keys | {key: value for key, value in given.items() if value is not None})
        """The model that `start` will serve."""
        self.model = model
        self.role = role
        self._clock = clock
        self._adapters = list(adapters)
        self._speed = speed
        self._address = HostPort(host, port)
        self._rank_addresses = [HostPort(host, 0)] * (self.spec.ranks if rank_ports else 0)
        self._events_port = events_port
        self._replay_port = replay_port
        self._replay_batches = replay_batches
        self._engine = Engine(self.spec, speed, self._publish)
        self._publisher: Publisher | None = None
        self._connector: Connector | None = None
        self._cleanup = AsyncExitStack()

    @property
    def url(self) -> str:
        return f"http://{self._address}"

    @property
    def rank_urls(self) -> list[str]:
        return [f"http://{address}" for address in self._rank_addresses]

    @property
    def events_address(self) -> str | None:
        """Rank 0's. Rank r is r ports above it."""
        return self._publisher.address(self._events_port) if self._publisher else None

    @property
    def replay_address(self) -> str | None:
        return self._publisher.address(self._replay_port) if self._publisher else None

    @property
    def subscribers(self) -> list[int]:
        """How many subscriptions each rank's event socket has seen."""
        return list(self._publisher.subscribers) if self._publisher else [0] * self.spec.ranks

    @property
    def active_requests(self) -> list[int]:
        return [len(state.active) for state in self._engine.ranks]

    async def start(self) -> None:
        """Raises `OSError`, with the address as its `filename`, if it cannot listen."""
        await asyncio.to_thread(word_tokens)  # builds the tokenizer
        async with AsyncExitStack() as cleanup:
            listener = cleanup.enter_context(await _listen(self._address))
            self._address = HostPort(*listener.getsockname()[:2])
            if self._events_port is not None:
                self._publisher = Publisher(self.spec, self._adapters, self._address.host, self._replay_batches)
                cleanup.push_async_callback(self._publisher.close)
                self._publisher.start(self._events_port, self._replay_port)
                self._events_port, self._replay_port = self._publisher.events_port, self._publisher.replay_port
            self._engine = Engine(self.spec, self._speed, self._publish)
            cleanup.callback(self._engine.stop)
            if self.role is not None:
                session = await cleanup.enter_async_context(ClientSession(timeout=ClientTimeout(_READ_TIMEOUT_S)))
                self._connector = Connector(self.role, self.spec, session, _LEASE_S, self._clock)
            await self._serve(listener, None, cleanup)
            for rank, address in enumerate(self._rank_addresses):
                listener = cleanup.enter_context(await _listen(address))
                self._rank_addresses[rank] = HostPort(*listener.getsockname()[:2])
                await self._serve(listener, rank, cleanup)
            self._cleanup = cleanup.pop_all()

    async def close(self) -> None:
        """Requests that are still running are cut off."""
        await self._cleanup.aclose()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _serve(self, listener: socket.socket, only_rank: int | None, cleanup: AsyncExitStack) -> None:
        runner = web.AppRunner(
            Routes(self._engine, self._publisher, self._connector, self.model, self._adapters, only_rank).application(),
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=_KEEP_ALIVE_S,
            shutdown_timeout=_CLOSE_TIMEOUT_S,
        )
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()

    def _publish(self, rank: int, changes: list[Change]) -> None:
        if self._publisher:
            self._publisher.publish(rank, changes)


async def _listen(where: HostPort) -> socket.socket:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(*where, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0])  # IPv4, if the name has both
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise OSError(error.errno, reason, str(where)) from None
