"""Are the router's token ids the engine's?"""

from contextlib import suppress
from typing import Any

import orjson

from adp_router.cache.keys import Scope
from adp_router.doctor.findings import Finding, failure, ok, skipped, warning
from adp_router.doctor.replies import Served
from adp_router.doctor.subject import Subject, api_of
from adp_router.engines.client import CallError
from adp_router.prompts.reader import PromptReader

_CHECK = "tokens"
# Tokenizers that agree on prose part ways at runs of blanks, at digits and outside ASCII.
_TEXT = "x =  1\n\n2. It's 12345.67 km\tto Zürich, 東京 or 🙂;  \n    return [a_b, 'C']"
_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather in <city> & around, in °C.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Zürich"}'}}
_ASKED = [{"role": "user", "content": _TEXT}]
_TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hello."}, {"type": "text", "text": "Who is there?"}]},
    {"role": "assistant", "content": "A model."},
    *_ASKED,
]
_CALLED = [
    *_ASKED,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "21"},
]
# Each sample has one or more forms, of which the first that the engine takes is used.
_SAMPLES: dict[str, list[dict[str, Any]]] = {
    "plain text": [{"prompt": _TEXT}],
    "a chat": [{"messages": _ASKED}],
    "several turns": [{"messages": _TURNS}, {"messages": _TURNS[1:]}],
    "tools": [{"messages": _CALLED, "tools": [_TOOL], **choice} for choice in ({}, {"tool_choice": "none"})],
}


async def check_tokens(subject: Subject, reader: PromptReader, is_reported: bool) -> Finding:
    """`is_reported` says that the cache is known from events or a probe, which only the engine's own ids match."""
    if subject.pool.tokenizer is None:
        fix = "give the pool a tokenizer: the model's name on the hub, its folder, or `engine`"
        verdict = "the pool has no tokenizer, so text matches only what this router sent"
        return warning(_CHECK, verdict, fix) if is_reported else skipped(_CHECK, verdict)
    equal: list[str] = []
    by_count = False
    for name, forms in _SAMPLES.items():
        body, theirs = await _first_taken(subject, forms)
        if theirs is None or theirs.prompt_tokens is None:
            continue
        prompt, fallback = await reader.read(api_of(body), body, len(orjson.dumps(body)), Scope(subject.model))
        if fallback is not None:
            return _unread(name, fallback)
        ours = prompt.tokens.tolist()
        if theirs.ids is not None and ours != theirs.ids[:-1]:
            differences = (at for at, (one, other) in enumerate(zip(ours, theirs.ids, strict=False)) if one != other)
            return _differing(subject, name, equal, f"at token {next(differences, min(len(ours), len(theirs.ids)))}")
        if prompt.length != theirs.prompt_tokens:
            return _differing(subject, name, equal, f"in length, {prompt.length} against {theirs.prompt_tokens}")
        equal.append(name)
        by_count |= theirs.ids is None
    if not equal:
        return skipped(_CHECK, "the engine gave neither token ids nor counts")
    return ok(_CHECK, f"our {'counts' if by_count else 'ids'} equal the engine's for {', '.join(equal)}")


async def _first_taken(subject: Subject, forms: list[dict[str, Any]]) -> tuple[dict[str, Any], Served | None]:
    for form in forms:
        body = {"model": subject.model, **form}
        try:
            return body, await _engine_tokens(subject, body)
        except CallError:
            continue
    return {}, None


async def _engine_tokens(subject: Subject, body: dict[str, Any]) -> Served:
    ids = None
    with suppress(CallError):
        ids = list(await subject.engine.tokenize(api_of(body), body))
    # Where the router's ids come from that very route, only a real request can contradict them.
    if ids is not None and subject.pool.tokenizer != "engine":
        return Served(len(ids), None, ids)
    gives_ids = subject.pool.dialect == "vllm"  # others may refuse a field that they do not know
    served = await subject.send(body | {"return_token_ids": True} if gives_ids else body)
    return served._replace(ids=served.ids or ids)


def _differing(subject: Subject, sample: str, equal: list[str], where: str) -> Finding:
    verdict = f"our tokens for {sample} differ from the engine's {where}"
    if subject.pool.tokenizer == "engine":
        fix = "give the pool a tokenizer and a chat_template of its own"
        return failure(_CHECK, f"the engine's tokenize route and its real prompt for {sample} differ {where}", fix)
    if sample == "plain text":
        fix = "set the pool's tokenizer to the model that the engine serves, or to `engine`"
        return failure(_CHECK, f"wrong tokenizer: {verdict}", fix)
    fix = "give the pool the engine's chat_template and chat_template_kwargs, or set tokenizer: engine"
    return failure(_CHECK, f"wrong template{'' if equal else ' or tokenizer'}: {verdict}", fix)


def _unread(sample: str, fallback: str) -> Finding:
    if fallback == "unreadable":
        fix = "give the pool the engine's chat_template, or set tokenizer: engine"
        return failure(_CHECK, f"wrong template: ours refuses {sample}, which the engine takes", fix)
    fix = "give the pool a tokenizer and a chat_template of its own"
    return failure(_CHECK, f"the engine did not tokenize {sample} for the router ({fallback})", fix)
