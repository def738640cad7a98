"""TensorRT-LLM's context and generation requests. The decode leg goes on from the prefill's first token."""

import hmac
import json
import secrets
from typing import Any

from adp_router.prompts.apis import Api
from adp_router.transfer.base import BadReplyError, Members, Next, Transfer

PARAMS = "disaggregated_params"

_UNFINISHED = ("length", "not_finished")
_IDS = ("prompt_token_ids", "prompt_token_ids_b64")
_LEAST_ID = 2**42  # the engine numbers its own requests below this


class ContextFirst(Transfer):
    @classmethod
    def obstacle(cls, api: Api, fields: dict[str, Any]) -> str | None:
        return "the Messages API" if api is Api.MESSAGES else super().obstacle(api, fields)

    def prefill_body(self) -> Members:
        self._id = _LEAST_ID + secrets.randbelow(2**63 - _LEAST_ID)
        return self._unstreamed() | {PARAMS: {"request_type": "context_only", "disagg_request_id": self._id}}

    def take_reply(self, reply: dict[str, Any]) -> Next:
        """A reply that is the whole answer loses what was meant for the decode leg."""
        match reply:
            case {"choices": [dict() as holder]}:
                pass
            case {"object": "response"}:
                holder = reply
            case _:
                raise BadReplyError("it has no choice")
        params, ids = holder.pop(PARAMS, None), {key: reply.pop(key, None) for key in _IDS}
        if not isinstance(params, dict):  # the server has taken it for an ordinary request
            return Next.ANSWER
        if holder.get("finish_reason") not in _UNFINISHED and params.get("remote_tail_start") is None:
            return Next.ANSWER
        if not isinstance(ids["prompt_token_ids"], list):
            raise BadReplyError("it has no prompt_token_ids")
        self._ids = ids["prompt_token_ids"]
        self._params = params | {"request_type": "generation_only", "ctx_usage": _as_chat_usage(reply.get("usage"))}
        self._params["disagg_request_id"] = params.get("disagg_request_id") or self._id
        if self.pairing.auth_key is not None:
            self.decode_headers = b"x-trtllm-disagg-auth: sha256=%b\r\n" % _signature(params, self.pairing.auth_key)
        return Next.TRANSFER

    def decode_body(self) -> Members:
        body = {key: value for key, value in self.body.items() if key not in _IDS}
        return body | {"prompt" if self.api is Api.COMPLETIONS else "prompt_token_ids": self._ids, PARAMS: self._params}


def _as_chat_usage(usage: Any) -> Any:
    if not (isinstance(usage, dict) and "input_tokens" in usage):
        return usage
    details = usage.get("input_tokens_details")
    return {
        "prompt_tokens": usage["input_tokens"],
        "completion_tokens": usage.get("output_tokens"),
        "total_tokens": usage.get("total_tokens"),
        "prompt_tokens_details": {"cached_tokens": (isinstance(details, dict) and details.get("cached_tokens")) or 0},
    }


def _signature(params: dict[str, Any], key: str) -> bytes:
    signed = {name: params.get(name) for name in ("ctx_info_endpoint", "encoded_opaque_state")}
    if isinstance(endpoints := signed["ctx_info_endpoint"], list):
        signed["ctx_info_endpoint"] = next(iter(endpoints), None)
    if params.get("multimodal_cache_salt") is not None:
        signed["multimodal_cache_salt"] = params["multimodal_cache_salt"]
    text = json.dumps(signed, sort_keys=True, separators=(",", ":"))
    return hmac.digest(key.encode(), text.encode(), "sha256").hex().encode()
