"""vLLM: ranks, block size and load from its metrics, and event addresses from `/kv_event_sources`."""

from contextlib import suppress

import msgspec

from adp_router.config.salts import release_of
from adp_router.config.schema import MAX_RANKS
from adp_router.engines import announcements
from adp_router.engines.base import Engine, Facts, Load
from adp_router.engines.client import CallError
from adp_router.engines.prometheus import by_rank, samples
from adp_router.engines.shapes import shaped
from adp_router.engines.tokenizing import VllmTokenizing


class _Version(msgspec.Struct):
    version: str


class _Sleep(msgspec.Struct):
    is_sleeping: bool


class Vllm(Engine):
    _tokenizing_kind = VllmTokenizing
    _can_sleep = True

    async def is_asleep(self) -> bool:
        """The route is there only in development mode, as is the one that puts it to sleep."""
        try:
            return self._can_sleep and shaped(await self.client.get_json("/is_sleeping"), _Sleep).is_sleeping
        except CallError as error:
            if error.status is None:
                raise
            self._can_sleep = False
            return False

    async def discover(self) -> Facts:
        self._can_sleep = True
        facts = Facts()
        with suppress(CallError):
            page = await self.client.get("/metrics")
            labels = next((sample.labels for sample in samples(page, "vllm:cache_config_info")), {})
            facts = Facts(
                ranks=min(len(by_rank(page, "vllm:num_requests_running", "engine")), MAX_RANKS) or None,
                block_size=_number(labels.get("block_size", "")),
                capacity_tokens=_number(labels.get("kv_cache_size_tokens", "")),
            )
        with suppress(CallError):
            announced = announcements.of_vllm(self.client.url, await self.client.get_json("/kv_event_sources"))
            facts = facts._replace(ranks=facts.ranks or announced.ranks, event_sources=announced.sources)
        with suppress(CallError):
            version = shaped(await self.client.get_json("/version"), _Version).version
            if any(release_of(version)):
                facts = facts._replace(version=version[:64])
        self.tokenizing.follow(facts.version)
        return facts

    async def is_lockstep(self) -> bool | None:
        """Only a development route tells. The ranks of a dense model are engines of their own."""
        match await self.client.get_json("/server_info?config_format=json"):
            case {"vllm_config": {"parallel_config": {"is_moe_model": bool(has_experts), **rest}}}:
                return has_experts and rest.get("data_parallel_size") != 1
        return None

    async def loads(self) -> dict[int, Load]:
        page = await self.client.get("/metrics")
        waiting = by_rank(page, "vllm:num_requests_waiting", "engine")
        usage = by_rank(page, "vllm:kv_cache_usage_perc", "engine")
        return {
            rank: Load(int(running + waiting.get(rank, 0)), kv_usage=min(usage.get(rank, 0), 1))
            for rank, running in by_rank(page, "vllm:num_requests_running", "engine").items()
        }


def _number(label: str) -> int | None:
    return int(label) or None if label.isdecimal() and len(label) < 10 else None
