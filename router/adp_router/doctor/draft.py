"""Writes a first configuration from what live engines tell of themselves."""

import asyncio
import json
import os.path
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from ssl import SSLContext
from typing import NamedTuple

from adp_router.config.schema import Config, EndpointConfig
from adp_router.config.sections import AdminConfig
from adp_router.config.values import HostPort
from adp_router.doctor import draft_roles
from adp_router.doctor.survey import SglangModel, Survey, ask_part, sglang_model, survey
from adp_router.engines.client import CallError, Client, open_session
from adp_router.engines.parts import Part
from adp_router.engines.registry import ENGINES
from adp_router.fleet.lockstep import Basis, Lockstep, conclude
from adp_router.health.lockstep import read_signs
from adp_router.prompts.apis import Api
from adp_router.prompts.families import GPT_OSS, KIMI_K3, Family, family_of
from adp_router.prompts.model_config import HUB_NAME, model_config

_TIMEOUT_S = 10.0
_PLAIN = re.compile(r"(?!(true|false|null)$)[a-z/][\w./:-]*(?<!:)", re.ASCII | re.IGNORECASE)
_HEAD = """\
# Written by `adp-router init`. Test it with `adp-router doctor -c FILE`, and run it with `adp-router serve -c FILE`.
listen: {}  # where clients connect
admin:
  listen: {}  # metrics, probes and status; off loopback it needs tokens"""
_TIMEOUTS = """\
timeouts:
  tokenize: 5s  # an engine may need more than the default of 1s for an agent's prompt of 100,000 tokens"""
_STATE_CHUNK_TOKENS = 64


class Sighting(NamedTuple):
    given: EndpointConfig
    engine: str
    survey: Survey
    tokenize_error: str | None
    family: Family | None
    sglang: SglangModel
    lockstep: Lockstep
    part: Part


class Listeners(NamedTuple):
    public: HostPort = Config.model_fields["listen"].default
    admin: HostPort = AdminConfig().listen
    token_variable: str | None = None
    """The one that holds the admin token."""


_DEFAULT_LISTENERS = Listeners()


async def look_at(endpoints: Sequence[EndpointConfig]) -> list[Sighting]:
    """Raises `CallError` if one is down or refuses us."""
    async with open_session(_TIMEOUT_S) as session:
        looks = [_look(Client(session, one.url, one.api_key, _TIMEOUT_S, _trust(one)), one) for one in endpoints]
        results = await asyncio.gather(*looks, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [result for result in results if isinstance(result, Sighting)]


def write(
    found: Sequence[Sighting],
    tokenizer: str | None,
    key_variable: str | None,
    protocol: str | None = None,
    listeners: Listeners = _DEFAULT_LISTENERS,
) -> str:
    """Endpoints that serve the same model make one pool. Raises `MismatchError`."""
    pools: dict[str | None, list[Sighting]] = {}
    for one in found:
        pools.setdefault(next((model.id for model in one.survey.models), None), []).append(one)
    lines = [*_listeners(listeners), "pools:"]
    for model, members in pools.items():
        roles = draft_roles.plan([(one.given, _engine_behind(one), one.part) for one in members], protocol)
        policy = "policy: default  # a preset, or a file of your own"
        settings = [*_tokenizer(members, tokenizer), policy, *roles.of_pool, "endpoints:"]
        if model is not None:
            settings.insert(0, f"model: {_scalar(model)}  # what clients ask for; its adapters are found while running")
        for member, of_role in zip(members, roles.of_endpoints, strict=True):
            lines_of_member = [*_endpoint(member, key_variable, is_split=roles.is_split), *of_role]
            settings += _item(_with_states(lines_of_member, member))
        lines += _item(settings)
    if any(_asks_engine(members, tokenizer) for members in pools.values()):
        lines.append(_TIMEOUTS)
    return "\n".join(lines) + "\n"


def _listeners(listeners: Listeners) -> Iterator[str]:
    public, admin, variable = listeners
    yield _HEAD.format(*(json.dumps(str(one)) if str(one)[0] in "[*" else one for one in (public, admin)))
    if variable is not None:
        yield f'  tokens: {{admin: ["${{{variable}}}"]}}  # add `read` for Prometheus, and `peer` for fronts'


def _engine_behind(found: Sighting) -> str:
    return (found.engine in ("adp-router", "openai") and found.survey.engine) or found.engine


def _trust(endpoint: EndpointConfig) -> SSLContext | None:
    return None if endpoint.tls is None else endpoint.tls.context()


async def _look(client: Client, endpoint: EndpointConfig) -> Sighting:
    named = endpoint.engine if "engine" in endpoint.model_fields_set else None
    found = await survey(client, named)
    engine = named or found.engine or "openai"
    chat = {"model": next((model.id for model in found.models), ""), "messages": [{"role": "user", "content": "Hi"}]}
    sglang = await sglang_model(client) if engine == "sglang" else SglangModel()
    family = await asyncio.to_thread(_family, found, sglang)
    try:
        problem = None if await ENGINES[engine](client).tokenize(Api.CHAT, chat) else f"{endpoint.url} gave no ids"
    except CallError as error:
        problem = str(error)
    part = await ask_part(client, engine)
    signs = await read_signs(ENGINES[engine](client), None) if (found.facts.ranks or 1) > 1 else {}
    lockstep = conclude([(None, signs)], found.facts.ranks or 1)
    return Sighting(endpoint, engine, found, problem, family, sglang, lockstep, part)


def _family(found: Survey, sglang: SglangModel) -> Family | None:
    """Blocks. What an endpoint names is never downloaded."""
    names = [name for model in found.models[:1] for name in (sglang.model_path, model.root, model.id) if name]
    if sglang.model_type or sglang.architectures:
        return family_of({"model_type": sglang.model_type, "architectures": sglang.architectures})
    return family_of(model_config(names[0], may_download=False) if names else None, *names)


def _asks_engine(members: list[Sighting], given: str | None) -> bool:
    first = members[0]
    if given is not None:
        return given == "engine" or bool(first.family and first.family.bypassed(first.engine))
    # The flag that the comment asks for will make it answer.
    return _needs_render_routes(first) or all(member.tokenize_error is None for member in members)


def _needs_render_routes(found: Sighting) -> bool:
    return found.engine == "vllm" and found.family in (GPT_OSS, KIMI_K3)


def _tokenizer(members: list[Sighting], given: str | None) -> Iterator[str]:
    """The engine's own is right whatever flags it was started with, which its name for the model cannot promise."""
    root = next((model.root for member in members for model in member.survey.models[:1] if model.root), "")
    is_at_hand = HUB_NAME.fullmatch(root) or (root and os.path.lexists(Path(root, "tokenizer.json")))
    example = _scalar(root) if is_at_hand else "ORG/MODEL"
    errors = [member.tokenize_error for member in members if member.tokenize_error is not None]
    family, engine = members[0].family, members[0].engine
    bypassed = sorted(api.value for api in family.bypassed(engine)) if family else []
    if family and _needs_render_routes(members[0]):
        yield f"# {family.name}: start vLLM with --enable-scale-out, or some prompts match only what this router sent."
    elif family is GPT_OSS and engine == "sglang":
        yield "# gpt-oss: SGLang has no route that tokenizes Responses, so they match only what this router sent."
    if given is not None:
        yield f"tokenizer: {_scalar(given)}"
        yield "# chat_template: FILE  # if the engine was started with a template of its own"
        if bypassed and given != "engine":
            yield f"# The engine uses no template on {', '.join(bypassed)}, so it is asked for those ids."
    elif _asks_engine(members, None):
        yield "tokenizer: engine  # the engine's own ids, at the cost of a call for each request"
        if family and not family.has_tokenizer_json:
            yield f"# {family.name} has no tokenizer.json, so no local tokenizer will do."
        elif family and Api.CHAT.value in bypassed:
            yield f"# The engine renders {family.name} with code of its own, so a local tokenizer would not be faster."
        else:
            yield f"# tokenizer: {example}  # faster; doctor then says whether the pool also needs a chat_template"
    else:
        yield f"# The engine did not tokenize for the router: {_scalar(errors[0])}"
        yield f"# tokenizer: {example}  # without one, text matches only what this router sent"


def _with_states(lines: list[str], found: Sighting) -> list[str]:
    """SGLang's events name only the attention blocks of a hybrid model, so the router needs its rule for states."""
    sglang, page_tokens = found.sglang, found.survey.facts.block_size or 1
    is_hybrid = sglang.uses_mamba_radix_cache or (found.family is not None and found.family.is_hybrid)
    if found.engine != "sglang" or not is_hybrid or sglang.disable_radix_cache:
        return lines
    strategy = sglang.mamba_radix_cache_strategy or "auto"
    if strategy == "auto":
        strategy = "extra_buffer" if page_tokens > 1 or not sglang.disable_overlap_schedule else "no_buffer"
    if strategy.startswith("extra_buffer"):
        rule = f"align_tokens: {max(page_tokens, _STATE_CHUNK_TOKENS)}, at_branch: instead"
    else:
        rule = "align_tokens: 1, at_branch: never"
    if 16 <= (chunk_tokens := sglang.chunked_prefill_size or 0) <= 2**24:
        rule += f", interval_tokens: {chunk_tokens}"
    cache = next((line for line in lines if line.startswith("cache: {")), "cache: {}")
    return [
        *(line for line in lines if line != cache),
        "# A hybrid model resumes only where SGLang saved a state, and its events do not say where.",
        cache.replace("{", f"{{states: {{{rule}}}{'' if cache == 'cache: {}' else ', '}", 1),
    ]


def _endpoint(found: Sighting, key_variable: str | None, *, is_split: bool) -> Iterator[str]:
    facts = found.survey.facts
    yield f"url: {_scalar(found.given.url)}"
    yield f"engine: {found.engine}"
    if key_variable is not None:
        yield f'api_key: "${{{key_variable}}}"'
    if found.given.tls is not None and found.given.tls.ca is not None:
        yield f"tls: {{ca: {_scalar(found.given.tls.ca)}}}"
    if others := [_scalar(model.id) for model in found.survey.models[1:]]:
        yield f"# It also lists {', '.join(others[:8])}. Each needs a pool, unless this one is left with no `model`."
    if facts.ranks:
        yield f"# ranks: {facts.ranks}  # as it reports; while this is unset, the router follows it"
    yield from _lockstep(found.lockstep, is_split=is_split)
    if found.engine == "adp-router":
        yield "# cache: {url: URL, token: TOKEN}  # the sidecar's admin listener, unless it is open on the next port"
    elif found.part.role == "decode" and found.sglang.disable_radix_cache:
        yield "# It has no prefix cache, which a decode server does not need."
    elif facts.event_sources and len(facts.event_sources) == facts.ranks:
        yield f"cache: {{source: events}}  # announced at {facts.event_sources[0].address}"
        if facts.event_sources[-1].node:
            nodes = facts.event_sources[0].nodes
            yield f"# Its {nodes} nodes each publish their own events. Add their hosts, in order, as cache.nodes."
    elif found.engine == "trtllm":
        yield "# cache: {source: events}  # needs event_buffer_max_size, and no other reader of the events"
    elif found.survey.may_be_sidecar:
        yield "# It tells nothing of its ranks or events. If it is a sidecar, set engine: adp-router."
    elif found.engine in ("vllm", "sglang"):
        yield "# It announces no KV events within reach, so its cache is learned. See its --kv-events-config."
    else:
        yield "cache: {source: learned}  # this engine publishes no KV events"


def _lockstep(found: Lockstep, *, is_split: bool) -> Iterator[str]:
    key = f"lockstep: {str(found.holds).lower()}"
    if found.basis is Basis.ENGINE:
        yield f"# {key}  # as it reports; while this is unset, the router follows it"
    elif found.basis is Basis.MODEL:  # the router may run where that file is not
        yield f"{key}  # the model's config.json has {'experts' if found.holds else 'no experts'}"
    elif found.basis is Basis.NONE and is_split:
        yield "# lockstep: true  # if the model has experts; the traffic of a split pool cannot show it"
    elif found.basis is Basis.NONE:
        yield "# lockstep: true  # if the model has experts; while this is unset, the router learns it from traffic"


def _item(lines: list[str]) -> list[str]:
    """One entry of a list. Comments that lead it go above its dash."""
    first = next(at for at, line in enumerate(lines) if not line.startswith("#"))
    return [("  - " if at == first else "  " if at < first else "    ") + line for at, line in enumerate(lines)]


def _scalar(text: str) -> str:
    """An endpoint's text stays text: it can neither add keys nor have the environment read."""
    if _PLAIN.fullmatch(text):
        return text
    written = json.dumps(text.replace("${", "$${"), ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in written)
