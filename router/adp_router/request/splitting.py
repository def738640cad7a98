"""Makes a client's request fit for a split pool, where only the router may speak of transfers."""

import re
from typing import Any

from adp_router.config.transfer import ProtocolName
from adp_router.messages.errors import RefusedError
from adp_router.request.bodies import raw_fields
from adp_router.request.context import RequestContext
from adp_router.request.members import join_members
from adp_router.transfer.registry import ADAPTERS

TRANSFER_FIELDS = frozenset(
    {
        *("kv_transfer_params", "ec_transfer_params", "disaggregated_params"),
        *("bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key", "decode_tp_size"),
        *("disagg_prefill_dp_rank", "routed_dp_rank", "data_parallel_rank"),
    }
)
_HOLDERS = ("vllm_xargs", "sampling_params", "extra_args")
"""vLLM copies what these hold to where its connectors read."""
_TRANSFER_HEADERS = re.compile(
    rb"^(?:x-override-(?:bootstrap|disagg|routed)[\w-]*|x-trtllm-disagg-auth):[^\n]*\n", re.IGNORECASE | re.MULTILINE
)


def prepare_split(context: RequestContext, body: bytes, fields: dict[str, Any] | None, protocol: ProtocolName) -> bytes:
    """Gives the body to send, and tells the scheduler whether it can be split. Raises `RefusedError`."""
    context.headers.passed = _TRANSFER_HEADERS.sub(b"", context.headers.passed)
    context.wanted.protocol, members = protocol, raw_fields(body)
    if members is None and fields:
        raise RefusedError(400, "cannot_split", "The request cannot be split, as its fields cannot be told apart.")
    if context.api is not None:
        is_object = members is not None and fields is not None
        context.wanted.obstacle = (
            ADAPTERS[protocol].obstacle(context.api, fields or {}) if is_object else "no JSON object"
        )
    return body if members is None or (kept := _stripped(members, len(_HOLDERS))) is None else join_members(kept)


def _stripped(members: dict[str, Any], depth: int) -> dict[str, Any] | None:
    """None if there is nothing to take out."""
    changes = {}
    for key in _HOLDERS if depth else ():
        inner = raw_fields(bytes(members[key])) if key in members else None
        if inner is not None and (kept := _stripped(inner, depth - 1)) is not None:
            changes[key] = kept
    if not changes and TRANSFER_FIELDS.isdisjoint(members):
        return None
    return {key: value for key, value in members.items() if key not in TRANSFER_FIELDS} | changes
