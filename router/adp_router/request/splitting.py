"""Makes a client's request fit for a split pool, where only the router may speak of transfers."""

import re
from typing import Any

from msgspec import Raw

from adp_router.config.transfer import ProtocolName
from adp_router.messages.errors import RefusedError
from adp_router.request.bodies import raw_fields
from adp_router.request.context import RequestContext
from adp_router.request.forms import Form
from adp_router.request.members import join_members
from adp_router.transfer.registry import TRANSFERS

TRANSFER_FIELDS = frozenset(
    {
        *("kv_transfer_params", "ec_transfer_params", "disaggregated_params"),
        *("decode_tp_size", "disagg_prefill_dp_rank", "routed_dp_rank", "data_parallel_rank"),
    }
)
_HOLDERS = ("vllm_xargs", "sampling_params", "extra_args", "parameters")
"""The engines copy what these hold to where their connectors read."""
_OBJECT_WITH_MEMBERS = re.compile(rb'[\s\0\xef\xbb\xbf\xfe\xff]*+\{[\s\0]*+"')  # in any encoding of JSON
_TRANSFER_HEADERS = re.compile(
    rb"^(?:x-override-(?:bootstrap|disagg|routed)[\w-]*|x-trtllm-disagg-auth):[^\n]*\n", re.IGNORECASE | re.MULTILINE
)


def prepare_split(context: RequestContext, body: bytes, fields: dict[str, Any] | None, protocol: ProtocolName) -> bytes:
    """Gives the body to send, and tells the scheduler whether it can be split. Raises `RefusedError`."""
    context.headers.passed = _TRANSFER_HEADERS.sub(b"", context.headers.passed)
    context.wanted.protocol = protocol
    if context.api is not None:
        context.wanted.obstacle = TRANSFERS[protocol].obstacle(context.api, fields) if fields else "no JSON object"
    return _stripped(body, len(_HOLDERS))


def check_form(form: Form) -> None:
    """Raises `RefusedError`. A form's parts are not rewritten."""
    if any(name in _HOLDERS or _is_of_transfer(name) for name in form.names):
        raise RefusedError(400, "cannot_split", "A form to a split pool may not have a field that steers transfers.")


def _is_of_transfer(key: str) -> bool:
    return key in TRANSFER_FIELDS or key.startswith("bootstrap_")


def _stripped(text: bytes, depth: int) -> bytes:
    """The same object if there is nothing to take out."""
    if not _OBJECT_WITH_MEMBERS.match(text):
        return text
    if (members := raw_fields(text)) is None:  # an engine's parser may still take it
        raise RefusedError(400, "cannot_split", "The request cannot be split, as its fields cannot be told apart.")
    kept = {key: value for key, value in members.items() if not _is_of_transfer(key)}
    has_changed = len(kept) < len(members)
    for key in kept.keys() & _HOLDERS if depth else ():
        inner = bytes(kept[key])
        if (left := _stripped(inner, depth - 1)) is not inner:
            kept[key], has_changed = Raw(left), True
    return join_members(kept) if has_changed else text
