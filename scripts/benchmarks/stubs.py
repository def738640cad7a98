"""Endpoints that answer at once, remember which chats they hold, and tell of that by probe and by KV events."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from itertools import count
from typing import cast

import httptools
import msgspec
import numpy as np
import orjson
import zmq

from adp_router.cache.kernels import Keys
from adp_router.cache.keys import HASH_NAME, Prompt, Tokens
from adp_router.probe import frames
from adp_router.probe.stream_server import ServedStream

from .calls import Call, json_reply
from .ports import HOST
from .traffic import BLOCK_SIZE, MARK, MODEL, Chat, Request

_PAGES = {
    b"/health": b"{}",
    b"/v1/models": orjson.dumps({"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "vllm"}]}),
}

Holdings = dict[tuple[int, int], set[int]]
"""For an endpoint and the first key of a chat, the ranks that hold the chat."""


def stored_event(aliases: Keys, parent: int | None, tokens: Tokens, rank: int = 0) -> bytes:
    """A batch of one event, as vLLM writes it."""
    event = {
        "type": "BlockStored",
        "block_hashes": aliases.tolist(),
        "parent_block_hash": parent,
        "token_ids": tokens[: len(aliases) * BLOCK_SIZE].tolist(),
        "block_size": BLOCK_SIZE,
        "medium": "GPU",
    }
    return msgspec.msgpack.encode([0.0, [event], rank])


class Publisher:
    def __init__(self, stack: AsyncExitStack) -> None:
        self._socket: zmq.Socket[bytes] = stack.enter_context(zmq.Context.instance().socket(zmq.PUB))
        self._socket.linger = self._socket.sndhwm = 0
        self.address = f"tcp://{HOST}:{self._socket.bind_to_random_port(f'tcp://{HOST}')}"
        self._numbers = count()

    def send(self, batch: bytes) -> None:
        self._socket.send_multipart([b"", next(self._numbers).to_bytes(8, "big"), batch])


class Stubs:
    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        """For each endpoint."""
        self.ports: list[int] = []
        self.publishers: list[Publisher] = []
        self.calls: dict[int, Call] = {}
        self.holdings: Holdings = {}
        """Replaced for each router's turn, so that none finds what another has placed."""
        self.publishes = False
        self.connections: set[asyncio.Transport] = set()
        self._chats: dict[int, Chat] = {}
        self._random = np.random.default_rng(0)
        self._no_match = np.zeros((ranks, frames.FIELDS), np.int32)
        self._no_match[:, frames.FLAGS] = frames.ANSWERED | frames.HAS_LOAD

    @classmethod
    async def start(cls, stack: AsyncExitStack, endpoints: int = 8, ranks: int = 1) -> "Stubs":
        stubs, loop = cls(ranks), asyncio.get_running_loop()
        stack.callback(stubs._disconnect)
        for endpoint in range(endpoints):
            server = await loop.create_server(partial(_Connection, stubs, endpoint), HOST, 0, backlog=1024)
            stack.callback(server.close)
            stubs.ports.append(server.sockets[0].getsockname()[1])
            stubs.publishers.append(Publisher(stack))
        return stubs

    @property
    def urls(self) -> list[str]:
        return [f"http://{HOST}:{port}" for port in self.ports]

    def probe(self, endpoint: int, _ticket: int, prompt: Prompt) -> bytes:
        keys = prompt.keys(BLOCK_SIZE, MODEL)
        first = int(keys[0]) if len(keys) else 0
        holders = self.holdings.get((endpoint, first))
        if not holders:
            return self._no_match.tobytes()
        rows, held = self._no_match.copy(), self._chats[first].keys
        if len(keys) >= len(held) and keys[len(held) - 1] == held[-1]:
            for rank in holders:
                rows[rank, frames.MATCHED] = len(held) * BLOCK_SIZE
        return rows.tobytes()

    def serve(self, endpoint: int, rank: int, transport: asyncio.Transport, body: bytes) -> None:
        start = body.rfind(MARK) + len(MARK)
        serial = body[start : body.find(b'"', start)]
        call = self.calls.get(int(serial)) if serial.isdigit() else None
        if call is None:
            transport.write(json_reply(b'{"error":"no client sent this request"}', b"409 Conflict"))
            return
        chat = call.request.chat
        is_held = self.hold(endpoint, rank, chat)
        call.serve(transport, body, chat.block_tokens * is_held)
        if self.publishes:
            self.publish(endpoint, call.request, is_held)

    def hold(self, endpoint: int, rank: int, chat: Chat) -> bool:
        """Whether the rank held the chat already."""
        first = int(chat.keys[0])
        self._chats[first] = chat
        holders = self.holdings.setdefault((endpoint, first), set())
        is_held = rank in holders
        holders.add(rank)
        return is_held

    def publish(self, endpoint: int, request: Request, is_held: bool, rank: int = 0) -> None:
        """`rank` is the one that the events name."""
        publisher, chat = self.publishers[endpoint], request.chat
        if not is_held:
            publisher.send(stored_event(chat.keys, None, chat.tokens, rank))
        rest = np.concatenate([chat.tokens[chat.block_tokens :], request.new_tokens])
        aliases = self._random.integers(2**63, size=len(rest) // BLOCK_SIZE, dtype=np.uint64)
        publisher.send(stored_event(aliases, int(chat.keys[-1]), rest, rank))

    def _disconnect(self) -> None:
        for transport in list(self.connections):
            transport.abort()


class _Connection(asyncio.Protocol):
    def __init__(self, stubs: Stubs, endpoint: int) -> None:
        self._stubs = stubs
        self._endpoint = endpoint
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._stubs.connections.add(self._transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stubs.connections.discard(self._transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            hello = frames.Hello(frames.VERSION, self._stubs.ranks, HASH_NAME, BLOCK_SIZE, MODEL, peer_token="stub")
            ServedStream(self._transport, partial(self._stubs.probe, self._endpoint)).greet(hello)
        except httptools.HttpParserCallbackError:
            raise
        except httptools.HttpParserError:  # peers try whether an endpoint speaks gRPC
            self._transport.close()

    def on_message_begin(self) -> None:
        self._url, self._rank = b"", 0
        self._body: list[bytes] = []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"x-data-parallel-rank":
            self._rank = int(value)

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_message_complete(self) -> None:
        if self._url.endswith(b"/completions"):
            self._stubs.serve(self._endpoint, self._rank, self._transport, b"".join(self._body))
        elif self._url in _PAGES:
            self._transport.write(json_reply(_PAGES[self._url]))
        elif not self._parser.should_upgrade():
            self._transport.write(json_reply(b"{}", b"404 Not Found"))
