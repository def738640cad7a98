"""The JSON form of `POST /v1/probe`."""

import base64
import json
import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

PATH = "/v1/probe"
MAX_BODY_BYTES = 16 * 2**20  # about three million tokens

Reply = tuple[int, bytes]


class MalformedProbeError(ValueError):
    """The request is not a probe. Its text never quotes the request, whose salt is a secret."""


class Query(NamedTuple):
    model: str
    adapter: str | None
    salt: str | None
    tokens: list[int]


def read_query(body: bytes) -> Query:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        raise MalformedProbeError("the body is not JSON") from None
    if not isinstance(fields, dict):
        raise MalformedProbeError("the body is not a JSON object")
    model, adapter, salt, encoded = (_text(fields, key) for key in ("model", "adapter", "cache_salt", "tokens_b64"))
    if model is None or encoded is None:
        raise MalformedProbeError("model and tokens_b64 are required")
    try:
        packed = base64.b64decode(encoded, validate=True)
        tokens = struct.unpack(f"<{len(packed) // 4}I", packed)
    except (ValueError, struct.error):
        raise MalformedProbeError("tokens_b64 is not base64 of little-endian uint32 ids") from None
    return Query(model, adapter, salt, list(tokens))


def answer(ranks: Iterable[Mapping[str, float]]) -> Reply:
    """The reply that numbers these ranks from 0."""
    numbered = [{**fields, "rank": rank} for rank, fields in enumerate(ranks)]
    return 200, json.dumps({"ranks": numbered}, allow_nan=False).encode()


def refusal(status: int, message: str) -> Reply:
    return status, json.dumps({"error": {"message": message}}).encode()


def _text(fields: Mapping[str, object], key: str) -> str | None:
    value = fields.get(key)
    if value is None:
        return None
    if not isinstance(value, str):
        raise MalformedProbeError(f"{key} is not a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise MalformedProbeError(f"{key} is not valid Unicode") from None
    return value
