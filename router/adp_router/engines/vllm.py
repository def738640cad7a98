"""vLLM: ranks, block size and load from its metrics, and event addresses from `/kv_event_sources`."""

import re
from contextlib import suppress

import msgspec

from adp_router.config.releases import release_of
from adp_router.config.schema import MAX_RANKS
from adp_router.engines import announcements, parts
from adp_router.engines.base import Engine, Facts, Load
from adp_router.engines.client import CallError
from adp_router.engines.prometheus import by_rank, samples
from adp_router.engines.shapes import shaped
from adp_router.engines.tokenizing import VllmTokenizing

SERVER_INFO = "/server_info?config_format=json"
_START = re.compile(rb"^process_start_time_seconds (.{1,64})", re.MULTILINE)
_DISCOVERIES_FOR_EACH_PART = 30  # with several API servers, the metrics do not show a restart


class _Version(msgspec.Struct):
    version: str


class _Sleep(msgspec.Struct):
    is_sleeping: bool


class Vllm(Engine):
    _tokenizing_kind = VllmTokenizing
    _can_sleep = True
    _start: list[bytes] | None = None
    _discoveries = 0

    async def is_asleep(self) -> bool:
        """The route is there only in development mode, as is the one that puts it to sleep."""
        if not self._can_sleep:
            return False
        try:
            is_asleep = shaped(await self.client.get_json("/is_sleeping"), _Sleep).is_sleeping
        except CallError as error:
            if error.status is None:
                raise
            is_asleep = self._can_sleep = False
        self.will_tell_part = self._can_sleep
        return is_asleep

    async def discover(self) -> Facts:
        self._can_sleep = True
        facts = Facts()
        with suppress(CallError):
            page = await self.client.get("/metrics")
            self._notice_restart(page)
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
        match await self.client.get_json(SERVER_INFO):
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

    async def _read_part(self) -> parts.Part:
        """Only a development route tells the role. The metrics of NIXL are the same on both sides."""
        part = parts.of_vllm(await self._get_if_served(SERVER_INFO))
        with suppress(CallError):
            if part == parts.Part() and b"vllm:nixl_" in await self.client.get("/metrics"):
                return parts.Part(protocol="nixl")
        return part

    def _notice_restart(self, metrics: bytes) -> None:
        earlier, self._start = self._start, _START.findall(metrics)[:1]
        self._discoveries += 1
        if earlier not in (None, self._start) or self._discoveries % _DISCOVERIES_FOR_EACH_PART == 0:
            self.forget_part()


def _number(label: str) -> int | None:
    return int(label) or None if label.isdecimal() and len(label) < 10 else None
