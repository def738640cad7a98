"""What an endpoint tells of itself, by calls that change nothing."""

from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from adp_router.engines.base import Facts
from adp_router.engines.client import CallError, Client, SilenceError, as_peer
from adp_router.engines.parts import Part
from adp_router.engines.registry import ENGINES
from adp_router.engines.shapes import shaped

_ENGINE_OF_OWNER = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llamacpp", "tensorrt_llm": "trtllm"}
_PART_TRIES = 12


class ListedModel(msgspec.Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    """Where its weights came from: a name on the hub, or a folder on the engine's host."""
    parent: str | None = None


class _Models(msgspec.Struct):
    data: list[ListedModel]


class Survey(NamedTuple):
    engine: str | None
    """The kind that it seems to be, if it shows one."""
    models: list[ListedModel]
    """Without its adapters."""
    facts: Facts

    @property
    def may_be_sidecar(self) -> bool:
        """A sidecar tells its engine's models and release, and hides the routes that tell the rest."""
        return self.engine in ("vllm", "sglang") and self.facts == Facts(version=self.facts.version)


class SglangModel(msgspec.Struct):
    """What SGLang tells of its model, and of how it caches recurrent states."""

    model_path: str | None = None
    model_type: str | None = None
    architectures: list[str] | None = None
    uses_mamba_radix_cache: bool | None = None
    mamba_radix_cache_strategy: str | None = None
    disable_overlap_schedule: bool | None = None
    disable_radix_cache: bool | None = None
    chunked_prefill_size: int | None = None


async def sglang_model(client: Client) -> SglangModel:
    told: dict[str, Any] = {}
    for route in ("/server_info", "/model_info"):
        with suppress(CallError):
            told |= shaped(await client.get_json(route), dict[str, Any])
    with suppress(CallError):
        return shaped(told, SglangModel)
    return SglangModel()


async def ask_part(client: Client, engine: str) -> Part:
    """vLLM's first answer takes seconds, as it lists its packages."""
    asked = ENGINES[engine](client)
    with suppress(CallError):
        for _ in range(_PART_TRIES):
            with suppress(SilenceError):
                return await asked.part()
            await asked.is_asleep()
            if not asked.will_tell_part:
                break
    return Part()


def advice(error: CallError, *, for_key: str, for_certificate: str) -> str:
    """What to do about a failed survey."""
    if error.status in (401, 403):
        return for_key
    if error.status == 404:
        return "check the URL: the router needs GET /health under it to answer 200"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return for_certificate
    return "check the URL, whether it is http or https, and that the engine has finished starting"


async def survey(client: Client, engine: str | None = None, peer_token: str | None = None) -> Survey:
    """Asks as the kind `engine` would be asked, if one is given. Raises `CallError` if it is down or refuses us."""
    await ENGINES[engine or "openai"](client).check_health()
    listed: list[ListedModel] = []
    try:
        listed = shaped(await client.get_json("/v1/models", as_peer(peer_token)), _Models).data
    except CallError as error:
        if error.status in (401, 403):
            raise
    listed = [model for model in listed if model.id]
    seeming = next(filter(None, (_ENGINE_OF_OWNER.get(model.owned_by or "") for model in listed)), None)
    facts = Facts()
    with suppress(CallError):
        facts = await ENGINES[engine or seeming or "openai"](client).discover()
    adapters = [model.id for model in listed if model.parent not in (None, "", model.id)]
    return Survey(seeming, [model for model in listed if model.id not in adapters], facts)
