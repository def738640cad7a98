"""vLLM: ranks, block size and load from its metrics, and event addresses from `/kv_event_sources`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from adp_router.config.salts import release_of
from adp_router.config.schema import MAX_RANKS
from adp_router.engines.addresses import event_source
from adp_router.engines.base import Count, Engine, EventSource, Facts, Load, shaped
from adp_router.engines.client import CallError
from adp_router.engines.prometheus import by_rank, samples
from adp_router.prompts.apis import Api

_FIRST_TO_PIN_RESPONSES = (0, 35)


class _Publisher(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None
    publisher: str = "zmq"
    enable_kv_cache_events: bool = True


class _Version(msgspec.Struct):
    version: str


class _Sleep(msgspec.Struct):
    is_sleeping: bool


class _Rendered(msgspec.Struct):
    token_ids: list[Count]


class _Tokenized(msgspec.Struct):
    tokens: list[Count]


class Vllm(Engine):
    _can_render = _can_sleep = True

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
        self._can_render = self._can_sleep = True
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
            publishers = shaped(await self.client.get_json("/kv_event_sources"), dict[int, _Publisher])
            sources = [self._source(publishers[rank]) for rank in sorted(publishers)[:MAX_RANKS]]
            facts = facts._replace(ranks=facts.ranks or len(sources) or None)
            if all(sources):
                facts = facts._replace(event_sources=list(filter(None, sources)))
        with suppress(CallError):
            version = shaped(await self.client.get_json("/version"), _Version).version
            if any(release := release_of(version)):
                facts = facts._replace(pins_responses=release >= _FIRST_TO_PIN_RESPONSES, version=version[:64])
        return facts

    async def loads(self) -> dict[int, Load]:
        page = await self.client.get("/metrics")
        waiting = by_rank(page, "vllm:num_requests_waiting", "engine")
        usage = by_rank(page, "vllm:kv_cache_usage_perc", "engine")
        return {
            rank: Load(int(running + waiting.get(rank, 0)), kv_usage=min(usage.get(rank, 0), 1))
            for rank, running in by_rank(page, "vllm:num_requests_running", "engine").items()
        }

    async def tokenize(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        """By the render route where it is switched on: `/tokenize` drops reasoning, and knows only two APIs."""
        if self._can_render and api is not Api.EMBEDDINGS:
            try:
                rendered = await self.client.pass_on(f"{api.value}/render", body)
                return shaped(rendered[0] if isinstance(rendered, list) and rendered else rendered, _Rendered).token_ids
            except CallError as error:
                if error.status not in (403, 404, 405):  # 403 without --enable-scale-out
                    raise
        if api not in (Api.CHAT, Api.COMPLETIONS):
            raise CallError("only the render routes tokenize this API", 404)
        tokens = shaped(await self.client.pass_on("/tokenize", body), _Tokenized).tokens
        self._can_render = False  # the refusal was about the route, not about the request's model
        return tokens

    def _source(self, publisher: _Publisher) -> EventSource | None:
        if publisher.publisher != "zmq" or not publisher.enable_kv_cache_events:
            return None
        engine_binds = "*" in publisher.endpoint or "::" in publisher.endpoint
        return event_source(self.client.url, publisher.endpoint, publisher.replay_endpoint, engine_binds=engine_binds)


def _number(label: str) -> int | None:
    return int(label) or None if label.isdecimal() and len(label) < 10 else None
