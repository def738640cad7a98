"""SGLang: ranks, role, page size and event addresses from `/server_info`, and load from `/v1/loads` or its metrics."""

import msgspec

from adp_router.engines import announcements, parts
from adp_router.engines.base import Engine, Facts, Load
from adp_router.engines.client import CallError
from adp_router.engines.prometheus import by_rank
from adp_router.engines.shapes import Count, Positive, RankCount, shaped
from adp_router.engines.tokenizing import SglangTokenizing


class _ServerInfo(msgspec.Struct):
    dp_size: RankCount | None = None
    attn_dp_size: RankCount | None = None
    page_size: Positive | None = None
    max_total_num_tokens: Positive | None = None
    version: object = None


class _RankLoad(msgspec.Struct):
    dp_rank: Count | None = None
    num_running_reqs: Count = 0
    num_waiting_reqs: Count = 0
    num_waiting_uncached_tokens: Count = 0
    num_used_tokens: Count = 0
    token_usage: float = 0.0


class _Loads(msgspec.Struct):
    loads: list[_RankLoad]


class Sglang(Engine):
    _tokenizing_kind = SglangTokenizing
    _has_loads_route = True
    will_tell_part = True

    async def discover(self) -> Facts:
        self._has_loads_route = True
        reply = await self.client.get_json("/server_info")
        self._part = parts.of_sglang(reply)
        info = shaped(reply, _ServerInfo)
        version = info.version[:64] if isinstance(info.version, str) else None
        self.tokenizing.follow(version)
        # Newer releases count the ranks of DP attention apart from replicas, and allow only one of the two.
        ranks = max(info.dp_size or 1, info.attn_dp_size or 1)
        announced = announcements.of_sglang(self.client.url, reply, ranks)
        return Facts(
            ranks=announced.ranks or (ranks if info.dp_size else None),
            block_size=announced.block_size or info.page_size,
            capacity_tokens=info.max_total_num_tokens,
            event_sources=announced.sources,
            version=version,
        )

    async def is_lockstep(self) -> bool | None:
        """Without DP attention its ranks are replicas, whatever the model."""
        match await self.client.get_json("/server_info"):
            case {"attn_dp_size": int(ranks)} if ranks > 1:
                return True
            case {"enable_dp_attention": bool(is_on)}:
                return is_on
            case {"attn_dp_size": int() | None}:
                return False
        return None

    async def loads(self) -> dict[int, Load]:
        if self._has_loads_route:
            try:
                loads = shaped(await self.client.get_json("/v1/loads"), _Loads).loads
            except CallError as error:
                if error.status != 404:
                    raise
                self._has_loads_route = False
            else:
                return {load.dp_rank or 0: _load(load) for load in loads}
        page = await self.client.get("/metrics")
        waiting, used, usage = (
            by_rank(page, f"sglang:{name}", "dp_rank") for name in ("num_queue_reqs", "num_used_tokens", "token_usage")
        )
        return {
            rank: Load(int(running + waiting.get(rank, 0)), 0, int(used.get(rank, 0)), min(usage.get(rank, 0), 1))
            for rank, running in by_rank(page, "sglang:num_running_reqs", "dp_rank").items()
        }

    async def _read_part(self) -> parts.Part:
        return parts.of_sglang(await self._get_if_served("/server_info"))


def _load(load: _RankLoad) -> Load:
    requests = load.num_running_reqs + load.num_waiting_reqs
    return Load(requests, load.num_waiting_uncached_tokens, load.num_used_tokens, min(max(load.token_usage, 0), 1))
