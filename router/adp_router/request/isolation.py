"""Makes a tenant's request fit for a shared engine: salted, and with nothing in it that steers the engine."""

import re
from typing import Any

from adp_router.messages.errors import RefusedError
from adp_router.peer.headers import BARRED
from adp_router.request.bodies import raw_fields
from adp_router.request.forms import Form
from adp_router.request.headers import CONVERSATIONS, REQUEST_ID, SUBAGENT, Headers, RawHeaders
from adp_router.request.members import join_members
from adp_router.request.responses import opened
from adp_router.request.tenants import Tenant
from adp_router.telemetry.logs import clip

STEERING_FIELDS = frozenset(
    {
        *("attention_dp_rank", "data_parallel_rank", "disagg_prefill_dp_rank", "id_slot", "routed_dp_rank"),
        *("priority", "scheduling_params", "request_id", "rid", "session_params", "custom_labels"),
        *("disaggregated_params", "ec_transfer_params", "kv_transfer_params", "custom_logit_processor", "vllm_xargs"),
        *("agent_hierarchy", "custom_params", "stream_interval", "watermark", "watermarking"),
        *("cache_salt_id", "extra_key", "input_ids", "mm_payload", "prompt_token_ids", "prompt_token_ids_b64"),
    }
)
PASSED_HEADERS = frozenset(
    b"accept anthropic-beta anthropic-version forwarded openai-beta origin traceparent tracestate user-agent "
    b"x-forwarded-for x-forwarded-host x-forwarded-proto x-request-id".split()
)
_PREFLIGHT_HEADERS = (b"origin", b"access-control-request-")
_JSON = b"content-type: application/json\r\n"
_ID_FIELDS = ("session_id", "conversation", "prompt_cache_key")
_ADAPTER_FIELDS = ("lora", "lora_request")
_MEDIA_HOLDERS = frozenset(
    {"messages", "input", "query", "queries", "documents", "items", "data_1", "data_2", "text_1", "text_2"}
)
_MEDIA_NAMES = ("uuid", "content_hash")
_UTF8_OBJECT = re.compile(rb'[ \t\r\n]*\{[ \t\r\n]*"[^\0]')
_MAX_FIELDS = 1024


def confine_headers(raw: RawHeaders, read: dict[bytes, bytes], tenant: Tenant) -> Headers:
    """Only known headers go on, as any other might mean something to an engine."""
    lines = [_JSON, *[b"%b: %b\r\n" % header for header in raw if header[0].lower() in PASSED_HEADERS]]
    kept = {name: read[name] for name in (REQUEST_ID, BARRED) if name in read}
    for name in (*CONVERSATIONS, SUBAGENT):
        if read.get(name):
            kept[name] = tenant.derive("conversation", read[name].decode(errors="surrogateescape")).encode()
            lines.append(b"%b: %b\r\n" % (name, kept[name]))
    return Headers(b"".join(lines), b"", kept)


def confine_preflight(raw: RawHeaders) -> Headers:
    """It comes with no key, so nothing but its question goes on."""
    lines = [b"%b: %b\r\n" % header for header in raw if header[0].lower().startswith(_PREFLIGHT_HEADERS)]
    return Headers(b"".join(lines), b"", {})


def confine_form(form: Form, headers: Headers) -> None:
    """A form is not written anew, so one that would need it is refused. Raises `RefusedError`."""
    if form.names.count("model") > 1:
        raise cannot_salt("its form names several models")
    for name in form.names:
        if _steers(name) or name in (*_ADAPTER_FIELDS, *_ID_FIELDS, "lora_path", "cache_salt", "previous_response_id"):
            raise cannot_salt(f"its form has the field {clip(name)}; leave it out")
    headers.passed = b"content-type: %b\r\n%b" % (form.content_type, headers.passed.removeprefix(_JSON))


def confine_body(body: bytes, fields: dict[str, Any], tenant: Tenant, *, salted: bool) -> bytes:
    """Changes `fields` to match. All other values keep their bytes and their order. Raises `RefusedError`."""
    if len(fields) > _MAX_FIELDS:
        raise cannot_salt(f"it has more than {_MAX_FIELDS} fields")
    _refuse_shared_names(fields)
    changes = _scoped_ids(fields, tenant)
    salt = tenant.derive("salt", _text(fields, "cache_salt"), _text(fields, "extra_key"))
    dropped = set(filter(_steers, fields))
    is_plain = salted and not changes and not dropped and "cache_salt" not in fields and _UTF8_OBJECT.match(body)
    if salted:
        changes["cache_salt"] = salt
    else:
        dropped.add("cache_salt")
    fields.update(changes)
    for key in dropped:
        fields.pop(key, None)
    if is_plain:
        return body.replace(b"{", b'{"cache_salt":"%b",' % salt.encode(), 1)
    raw = raw_fields(body)
    if raw is None:
        raise cannot_salt("its fields cannot be told apart")
    return join_members({key: value for key, value in raw.items() if key not in dropped} | changes)


def cannot_salt(reason: str) -> RefusedError:
    return RefusedError(400, "cannot_isolate", f"The request cannot be kept apart from other tenants': {reason}.")


def _steers(key: str) -> bool:
    return key in STEERING_FIELDS or key.startswith("bootstrap_")


def _text(fields: dict[str, Any], key: str) -> str | None:
    value = fields.get(key)
    if value is None or isinstance(value, str):
        return value
    raise cannot_salt(f"{key} is not a string")


def _scoped_ids(fields: dict[str, Any], tenant: Tenant) -> dict[str, Any]:
    changes: dict[str, Any] = {
        key: tenant.derive("conversation", name) for key in _ID_FIELDS if (name := _text(fields, key))
    }
    if (params := fields.get("conversation_params")) is not None:
        if not isinstance(params, dict):
            raise cannot_salt("conversation_params is not an object")
        name = _text(params, "conversation_id")
        changes["conversation_params"] = {"conversation_id": tenant.derive("conversation", name)} if name else None
    if sealed := _text(fields, "previous_response_id"):
        changes["previous_response_id"] = opened(sealed, tenant)
    return changes


def _refuse_shared_names(fields: dict[str, Any]) -> None:
    """Engines look these up among all their clients' adapters and media."""
    _text(fields, "lora_path")
    for key in _ADAPTER_FIELDS:
        if fields.get(key):
            raise cannot_salt(f"{key} may name any adapter; name yours in model")
    for key in _MEDIA_HOLDERS.intersection(fields):
        for item in fields[key] if isinstance(fields[key], list) else (fields[key],):
            if isinstance(item, dict):
                parts = [part for at in ("content", "output") if isinstance(item.get(at), list) for part in item[at]]
                if name := next(filter(None, map(_name_of_media, parts)), None):
                    raise cannot_salt(f"a {name} may name anyone's media; leave it out")


def _name_of_media(part: object) -> str | None:
    """The key by which a part names its media, so that the engine need not look at them."""
    if not isinstance(part, dict):
        return None
    holders = (part, *(value for key, value in part.items() if key.endswith("_url") and isinstance(value, dict)))
    return next((key for holder in holders for key in _MEDIA_NAMES if holder.get(key) is not None), None)
