"""TensorRT-LLM's `trtllm-serve`. HTTP cannot pin one of its ranks, so a whole server is one rank to the router.

Reading `/kv_cache_events` or `/metrics` removes what was read. The router reads the first only when told to, and
never the second.
"""

import asyncio
from collections.abc import Iterator

import msgspec
import numpy as np

from adp_router.cache.changes import one_store
from adp_router.cache.mirror import Cleared, Event, Removed
from adp_router.engines.base import Engine, Facts
from adp_router.engines.client import CallError, Client
from adp_router.engines.events import alias_of, extra_hash
from adp_router.engines.feed import Feed, Sink
from adp_router.engines.shapes import Count, Positive, shaped

_POLL_INTERVAL_S = 0.05
_RETRY_INTERVAL_S = 1.0
_MAX_INNER_RANKS = 1024


class _ServerInfo(msgspec.Struct):
    tokens_per_block: Positive | None = None


class _Token(msgspec.Struct):
    token_id: Count | str
    """The V2 manager gives the digest of an image, as text, in place of its token."""


class _Block(msgspec.Struct):
    block_hash: int | str
    tokens: list[_Token]
    cache_salt: str | None = None
    lora_id: int | None = None
    mm_keys: list[object] | None = None


class _Data(msgspec.Struct):
    type: str
    parent_hash: int | str | None = None
    blocks: list[_Block] = []
    block_hashes: list[int | str] = []


class _Envelope(msgspec.Struct):
    data: _Data
    event_id: int | None = None
    window_size: int | None = None
    attention_dp_rank: Count | None = None
    layer_group_id: int | None = None


# As objects, a reply would take several times its size. So each event stays text until its turn.
_split = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode = msgspec.json.Decoder(_Envelope, strict=False).decode


class TrtLlm(Engine):
    async def discover(self) -> Facts:
        return Facts(block_size=shaped(await self.client.get_json("/server_info"), _ServerInfo).tokens_per_block)


class PolledFeed(Feed):
    """Mirrors the blocks of all the server's inner ranks together, each rank's under aliases of its own."""

    def __init__(self, sink: Sink, client: Client, block_size: int | None) -> None:
        super().__init__(sink)
        self._client = client
        self._block_size = block_size or 0
        self._window = 0
        self._group: int | None = None
        self._last_ids: dict[int, int] = {}

    async def run(self) -> None:
        while True:
            await self._poll()
            await asyncio.sleep(_POLL_INTERVAL_S if self.is_connected else _RETRY_INTERVAL_S)

    async def _poll(self) -> None:
        try:
            events = _split(await self._client.post("/kv_cache_events"))
        except (CallError, msgspec.DecodeError, RecursionError) as error:
            self.is_connected = False
            # Unless the server refused, it may have given up events for a reply that was lost, too long or garbled.
            if not isinstance(error, CallError) or error.status in (None, 200):
                self.lose()
            return
        self.is_connected = True
        for event in events:
            self._take(event)
            await asyncio.sleep(0)

    def _take(self, raw: msgspec.Raw) -> None:
        try:
            envelope = _decode(raw)
        except (ValueError, RecursionError):
            self.apply([None])
            return
        self._check_order(envelope)
        if self._follows(envelope):
            self.apply(self._events(envelope))

    def _follows(self, envelope: _Envelope) -> bool:
        """The first group of layers with the largest window keeps whole prefixes. Its number may be any."""
        window, group, mirror = envelope.window_size or self._window, envelope.layer_group_id, self.sink.mirror
        if window > self._window:
            self._window, self._group = window, None
            if mirror.block_size is not None:  # the removals of the group that was followed will be passed over
                mirror.forget(partial=mirror.partial)
                self.sink.on_change()
        if window == self._window and self._group is None:
            self._group = group
        return window == self._window and group in (None, self._group)

    def _check_order(self, envelope: _Envelope) -> None:
        """Each inner rank counts its own events, from 0."""
        number, rank = envelope.event_id, (envelope.attention_dp_rank or 0) % _MAX_INNER_RANKS
        if number is None:
            return
        last = self._last_ids.get(rank)
        if last is not None and number < last:
            self._last_ids.clear()
            self._window, self._group, last = 0, None, None
            self.restart()
        if number not in ((0,) if last is None else (last, last + 1)):
            self.lose()
        self._last_ids[rank] = number

    def _events(self, envelope: _Envelope) -> Iterator[Event]:
        data, inner_rank = envelope.data, extra_hash(envelope.attention_dp_rank or 0)

        def alias(block_hash: int | str) -> int:
            return alias_of(block_hash) ^ inner_rank

        if data.type == "created" and not envelope.attention_dp_rank and len(self._last_ids) < 2:
            yield Cleared()
        elif data.type == "removed":
            yield Removed(np.array([alias(block_hash) for block_hash in data.block_hashes], np.uint64))
        elif data.type == "stored" and data.blocks:
            self._block_size = max(self._block_size, len(data.blocks[0].tokens))
            whole = next((at for at, block in enumerate(data.blocks) if len(block.tokens) != self._block_size), None)
            blocks = data.blocks[:whole]
            if blocks and self._block_size:
                yield one_store(
                    aliases=np.array([alias(block.block_hash) for block in blocks], np.uint64),
                    parent=None if data.parent_hash is None else alias(data.parent_hash),
                    tokens=np.array([_id_of(token) for block in blocks for token in block.tokens], np.uint32),
                    block_size=self._block_size,
                    adapter=f"#{blocks[0].lora_id}" if blocks[0].lora_id else None,
                    salt=blocks[0].cache_salt,
                    extras={at: extra_hash(media) for at, block in enumerate(blocks) if (media := _media_of(block))},
                )


def _id_of(token: _Token) -> int:
    return 0 if isinstance(token.token_id, str) else token.token_id


def _media_of(block: _Block) -> list[object]:
    return [*(block.mm_keys or ()), *(token.token_id for token in block.tokens if isinstance(token.token_id, str))]
