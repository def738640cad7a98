"""vLLM's NixlConnector: a prefill rank holds a prompt's blocks for a lease, and a decode rank reads them once.

What travels is the prompt's digest, which decides the reply. So a read of the wrong blocks gives the wrong text.
"""

import secrets
import uuid
from collections import Counter
from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

import aiohttp

from adp_router.config.transfer import Role
from adp_router.config.values import HostPort
from adp_router.sim.emulator.bodies import ReadBody, TransferParams
from adp_router.sim.emulator.errors import ApiError
from adp_router.sim.emulator.sequences import Generation
from adp_router.sim.model import FleetSpec

READ_ROUTE = "/nixl/read"
READS, FAILED, EXPIRED = "xfer_time_seconds_count", "num_failed_transfers_total", "num_kv_expired_reqs_total"

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer", "both": "kv_both"}
_MAX_HELD = 65_536


class _Held(NamedTuple):
    rank: int
    digest: int
    blocks: int
    until_s: float


class Connector:
    def __init__(
        self, role: Role, spec: FleetSpec, session: aiohttp.ClientSession, lease_s: float, clock: Callable[[], float]
    ) -> None:
        self.config = {"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[role], "engine_id": str(uuid.uuid4())}
        self.counts: Counter[tuple[int, str]] = Counter()
        """By rank and metric."""
        self._spec = spec
        self._session = session
        self._lease_s = lease_s
        self._clock = clock
        self._held: dict[str, _Held] = {}

    def held_blocks(self, rank: int) -> int:
        self._expire()
        return sum(held.blocks for held in self._held.values() if held.rank == rank)

    def hold(self, generation: Generation, where: HostPort) -> dict[str, Any]:
        """Gives the parameters by which a decode rank finds the blocks."""
        name, blocks = secrets.token_hex(16), -(-generation.prompt_tokens // self._spec.block_size)
        self._held[name] = _Held(generation.rank, generation.digest, blocks, self._clock() + self._lease_s)
        self._expire()
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [[*range(1, blocks + 1)]],
            "remote_engine_id": self._engine_id(generation.rank),
            "remote_request_id": name,
            "remote_host": where.host,
            "remote_port": where.port,
            **dict.fromkeys(("tp_size", "dcp_size", "pp_size"), 1),
            "remote_num_tokens": generation.prompt_tokens,
            "remote_blocks_expiry_time": None,
            "transfer_mode": "pull",
            "remote_prefill_cached_tokens": generation.cached_tokens,
        }

    def give(self, read: ReadBody) -> int:
        """Blocks that were read or have expired are another prompt's by now, and nothing tells the reader."""
        if read.engine_id not in map(self._engine_id, range(self._spec.ranks)):
            raise ApiError("There is no such engine.", "engine_id", 404, "NotFoundError")
        self._expire()
        held = self._held.pop(read.request_id, None)
        return secrets.randbits(63) if held is None else held.digest

    async def fetch(self, params: TransferParams, rank: int) -> int:
        """Gives the digest of what the blocks held."""
        url = f"http://{HostPort(params.remote_host or '', params.remote_port or 0)}{READ_ROUTE}"
        read = {"engine_id": params.remote_engine_id, "request_id": params.remote_request_id}
        try:
            async with self._session.post(url, json=read, allow_redirects=False) as reply:
                digest = int(await reply.content.read(32))
        except (aiohttp.ClientError, TimeoutError, ValueError):
            self.counts[rank, FAILED] += 1
            raise ApiError("Internal server error", status=500, kind="InternalServerError") from None
        self.counts[rank, READS] += 1
        return digest

    def _engine_id(self, rank: int) -> str:
        return self.config["engine_id"] + (f"_dp{rank}" if self._spec.ranks > 1 else "")

    def _expire(self) -> None:
        now_s, excess = self._clock(), len(self._held) - _MAX_HELD
        due = takewhile(lambda item: item[0] < excess or self._held[item[1]].until_s <= now_s, enumerate(self._held))
        for _, name in list(due):
            self.counts[self._held.pop(name).rank, EXPIRED] += 1
