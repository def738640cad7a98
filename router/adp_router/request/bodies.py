"""A request's body: parsing it within bounds, and what it says of its cache's scope and its conversation."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
import orjson
from xxhash import xxh3_128_intdigest

from adp_router.cache.keys import Scope
from adp_router.messages.catalog import Model
from adp_router.messages.errors import RefusedError
from adp_router.prompts.apis import Api
from adp_router.prompts.bodies import written
from adp_router.request.headers import CONVERSATIONS, SUBAGENT
from adp_router.request.members import split_leniently

MAX_VALUES = 2_000_000
"""Parsing holds the event loop, for a time that goes with the number of values."""

_MAX_NAME_CHARS = 4096
_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def parse(body: bytes) -> Any:
    if len(body) > MAX_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise RefusedError(413, "request_too_large", f"The body has more than {MAX_VALUES} commas and brackets.")
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise RefusedError(400, "invalid_json", "The request's body nests deeper than 1024 levels.") from None
        try:
            return json.loads(body)  # engines use this parser, which also takes NaN, a BOM and half a surrogate pair
        except (ValueError, RecursionError):
            message = f"The request's body is not valid JSON: {error.msg} at character {error.pos}."
            raise RefusedError(400, "invalid_json", message) from None


def raw_fields(body: bytes) -> dict[str, msgspec.Raw] | None:
    """The members of an object, each as it was written. None unless the body is one that an engine would parse."""
    try:
        return _split(body)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return split_leniently(body)


def text_of(fields: dict[str, Any], key: str) -> str | None:
    """A name in the body, made safe to encode. One that is too long to keep becomes its hash."""
    value = fields.get(key)
    if not isinstance(value, str):
        return None
    if len(value) > _MAX_NAME_CHARS:
        return f"#{xxh3_128_intdigest(value.encode(errors='surrogatepass')):x}"
    return value if value.isascii() else value.encode(errors="backslashreplace").decode()


def scope_of(api: Api | None, fields: dict[str, Any], model: Model, dialect: str) -> Scope:
    adapter, salt = model.adapter, text_of(fields, "cache_salt") if "cache_salt" in fields else None
    if dialect == "sglang":  # it lists an adapter by its bare name, but runs the base model for that
        named = None if adapter == fields.get("model") else adapter
        adapter = None if api is Api.RESPONSES else named or text_of(fields, "lora_path")
    return Scope(model.base, adapter, salt)


def conversation_id(
    fields: dict[str, Any], read: dict[bytes, bytes], headers: Sequence[bytes] = CONVERSATIONS
) -> bytes | None:
    params = fields.get("conversation_params")
    if isinstance(params, dict) and (named := text_of(params, "conversation_id")):
        return named.encode()
    session = next(filter(None, map(read.get, headers)), None)
    return session + b"\n" + read[SUBAGENT] if session and SUBAGENT in read else session


def conversation_key(conversation: bytes, scope: Scope) -> int:
    """Two tenants may use the same id for their own conversations."""
    return xxh3_128_intdigest(conversation, scope.root_key())


def opening_of(fields: dict[str, Any]) -> bytes | None:
    """What all the turns of a chat have in common: its messages up to the user's first."""
    messages = fields.get("messages")
    for at, message in enumerate(messages if isinstance(messages, list) else ()):
        if isinstance(message, dict) and message.get("role") == "user":
            try:
                return written(fields["messages"][: at + 1])
            except RecursionError:
                return None
    return None
