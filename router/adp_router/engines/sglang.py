"""SGLang: ranks, page size and event addresses from `/server_info`, and load from `/v1/loads` or its metrics."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from adp_router.engines.addresses import event_source
from adp_router.engines.base import Count, Engine, Facts, Load, Positive, RankCount, shaped
from adp_router.engines.client import CallError
from adp_router.engines.prometheus import by_rank
from adp_router.prompts.apis import Api

_Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]


class _Events(msgspec.Struct):
    endpoint_port_base: _Port
    endpoint_host: str = "*"
    replay_endpoint_port_base: _Port | None = None
    block_size: Positive | None = None
    dp_size: RankCount | None = None


class _EventsFlag(msgspec.Struct):
    bind: bool | None = None


class _ServerInfo(msgspec.Struct):
    dp_size: RankCount | None = None
    attn_dp_size: RankCount | None = None
    page_size: Positive | None = None
    max_total_num_tokens: Positive | None = None
    kv_events: _Events | None = None
    kv_events_config: object = None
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


class _Tokenized(msgspec.Struct):
    tokens: list[Count]


class Sglang(Engine):
    _has_loads_route = True

    async def discover(self) -> Facts:
        self._has_loads_route = True
        info = shaped(await self.client.get_json("/server_info"), _ServerInfo)
        events, version = info.kv_events, info.version[:64] if isinstance(info.version, str) else None
        # Newer releases count the ranks of DP attention apart from replicas, and allow only one of the two.
        ranks = max(info.dp_size or 1, info.attn_dp_size or 1)
        if events is None:
            return Facts(ranks if info.dp_size else None, info.page_size, info.max_total_num_tokens, version=version)
        ranks = events.dp_size or ranks
        replay_base, engine_binds = events.replay_endpoint_port_base, _binds(events, info.kv_events_config)
        sources = [
            event_source(
                self.client.url,
                f"tcp://{events.endpoint_host}:{events.endpoint_port_base + rank}",
                f"tcp://*:{replay_base + rank}" if replay_base else None,
                engine_binds=engine_binds,
            )
            for rank in range(ranks)
        ]
        usable = tuple(filter(None, sources)) if all(sources) else ()
        return Facts(ranks, events.block_size or info.page_size, info.max_total_num_tokens, usable, version=version)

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

    async def tokenize(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        if api not in (Api.CHAT, Api.COMPLETIONS):
            return await super().tokenize(api, body)
        return shaped(await self.client.pass_on("/tokenize", body), _Tokenized).tokens


def _binds(events: _Events, flag: object) -> bool:
    """The `bind` key of `--kv-events-config` overrides what the host implies."""
    with suppress(msgspec.DecodeError):
        if isinstance(flag, str) and (bind := msgspec.json.decode(flag, type=_EventsFlag).bind) is not None:
            return bind
    return any(mark in events.endpoint_host for mark in ("*", "::", "0.0.0.0"))


def _load(load: _RankLoad) -> Load:
    requests = load.num_running_reqs + load.num_waiting_reqs
    return Load(requests, load.num_waiting_uncached_tokens, load.num_used_tokens, min(max(load.token_usage, 0), 1))
