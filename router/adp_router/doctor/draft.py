"""Writes a first configuration from what live engines tell of themselves."""

import asyncio
import json
import os.path
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from ssl import SSLContext
from typing import NamedTuple

from adp_router.config.schema import EndpointConfig
from adp_router.doctor.survey import Survey, survey
from adp_router.engines.client import CallError, Client, open_session
from adp_router.engines.registry import ENGINES
from adp_router.prompts.apis import Api

_TIMEOUT_S = 10.0
_PLAIN = re.compile(r"(?!(true|false|null)$)[a-z/][\w./:-]*(?<!:)", re.ASCII | re.IGNORECASE)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_HEAD = """\
# Written by `adp-router init`. Test it with `adp-router doctor -c FILE`, and run it with `adp-router serve -c FILE`.
listen: 127.0.0.1:8080  # where clients connect
admin:
  listen: 127.0.0.1:8081  # metrics, probes and status; off loopback it needs tokens
pools:"""


class Sighting(NamedTuple):
    given: EndpointConfig
    engine: str
    survey: Survey
    tokenize_error: str | None


async def look_at(endpoints: Sequence[EndpointConfig]) -> list[Sighting]:
    """Raises `CallError` if one is down or refuses us."""
    async with open_session(_TIMEOUT_S) as session:
        looks = [_look(Client(session, one.url, one.api_key, _TIMEOUT_S, _trust(one)), one) for one in endpoints]
        results = await asyncio.gather(*looks, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [result for result in results if isinstance(result, Sighting)]


def write(found: Sequence[Sighting], tokenizer: str | None, key_variable: str | None) -> str:
    """Endpoints that serve the same model make one pool."""
    pools: dict[str | None, list[Sighting]] = {}
    for one in found:
        pools.setdefault(next((model.id for model in one.survey.models), None), []).append(one)
    lines = [_HEAD]
    for model, members in pools.items():
        settings = [*_tokenizer(members, tokenizer), "policy: default  # a preset, or a file of your own", "endpoints:"]
        if model is not None:
            settings.insert(0, f"model: {_scalar(model)}  # what clients ask for; its adapters are found while running")
        for member in members:
            settings += _item(list(_endpoint(member, key_variable)))
        lines += _item(settings)
    return "\n".join(lines) + "\n"


def _trust(endpoint: EndpointConfig) -> SSLContext | None:
    return None if endpoint.tls is None else endpoint.tls.context()


async def _look(client: Client, endpoint: EndpointConfig) -> Sighting:
    named = endpoint.engine if "engine" in endpoint.model_fields_set else None
    found = await survey(client, named)
    engine = named or found.engine or "openai"
    chat = {"model": next((model.id for model in found.models), ""), "messages": [{"role": "user", "content": "Hi"}]}
    try:
        ids = await ENGINES[engine](client).tokenize(Api.CHAT, chat)
    except CallError as error:
        return Sighting(endpoint, engine, found, str(error))
    return Sighting(endpoint, engine, found, None if ids else f"{endpoint.url} gave no ids")


def _tokenizer(members: list[Sighting], given: str | None) -> Iterator[str]:
    """The engine's own is right whatever flags it was started with, which its name for the model cannot promise."""
    root = next((model.root for member in members for model in member.survey.models[:1] if model.root), "")
    is_at_hand = _HUB_NAME.fullmatch(root) or (root and os.path.lexists(Path(root, "tokenizer.json")))
    example = _scalar(root) if is_at_hand else "ORG/MODEL"
    errors = [member.tokenize_error for member in members if member.tokenize_error is not None]
    if given is not None:
        yield f"tokenizer: {_scalar(given)}"
        yield "# chat_template: FILE  # if the engine was started with a template of its own"
    elif not errors:
        yield "tokenizer: engine  # the engine's own ids, at the cost of a call for each request"
        yield f"# tokenizer: {example}  # faster; doctor then says whether the pool also needs a chat_template"
    else:
        yield f"# The engine did not tokenize for the router: {_scalar(errors[0])}"
        yield f"# tokenizer: {example}  # without one, text matches only what this router sent"


def _endpoint(found: Sighting, key_variable: str | None) -> Iterator[str]:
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
    if (facts.ranks or 1) > 1:
        yield "# lockstep: true  # if the ranks step together, as those of a model with expert layers do"
    if found.engine == "adp-router":
        yield "# cache: {url: URL, token: TOKEN}  # the sidecar's admin listener, unless it is open on the next port"
    elif facts.event_sources and len(facts.event_sources) == facts.ranks:
        yield f"cache: {{source: events}}  # announced at {facts.event_sources[0].address}"
    elif found.engine == "trtllm":
        yield "# cache: {source: events}  # needs event_buffer_max_size, and no other reader of the events"
    elif found.survey.may_be_sidecar:
        yield "# It tells nothing of its ranks or events. If it is a sidecar, set engine: adp-router."
    elif found.engine in ("vllm", "sglang"):
        yield "# It announces no KV events within reach, so its cache is learned. See its --kv-events-config."
    else:
        yield "cache: {source: learned}  # this engine publishes no KV events"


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
