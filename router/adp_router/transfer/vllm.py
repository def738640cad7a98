"""vLLM's connectors. The prefill leg makes one token, which is dropped: the decode leg makes the whole reply."""

import secrets
from typing import Any

from adp_router.config.values import HostPort
from adp_router.prompts.apis import Api
from adp_router.transfer.base import BadReplyError, Members, Next, Transfer

PARAMS = "kv_transfer_params"

_TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
_TO_DECODE = {"do_remote_decode": False, "do_remote_prefill": True}


class _Vllm(Transfer):
    def _one_token(self) -> Members:
        if self.api is Api.RESPONSES:
            return self._unstreamed() | {"max_output_tokens": 1}
        given = [key for key in ("max_completion_tokens", "min_tokens") if key in self.body]
        return self._unstreamed() | dict.fromkeys(("max_tokens", *given), 1)


class Nixl(_Vllm):
    """The prefill's reply says where its blocks are. With push too, as both legs have the same request id."""

    def prefill_body(self) -> Members:
        unknown = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
        return self._one_token() | {PARAMS: _TO_PREFILL | unknown}

    def take_reply(self, reply: dict[str, Any]) -> Next:
        self._params = params = reply.get(PARAMS)
        if not (isinstance(params, dict) and params):
            return Next.RECOMPUTE
        self.reports_prefill = "remote_prefill_cached_tokens" in params
        return Next.TRANSFER

    def decode_body(self) -> Members:
        return self.body | {PARAMS: self._params}


class Mooncake(_Vllm):
    """The router names the transfer, and looks the prefill rank's engine id up.

    It does so for each pair: the id changes at a restart, and a decode rank would wait minutes for an old one.
    """

    reports_prefill = False

    @property
    def directory_url(self) -> str:
        return f"{self._bootstrap_url}/query"

    def take_directory(self, page: Any) -> None:
        entries = page if isinstance(page, dict) else {}
        # A server of one rank may list it under its number in a larger replica.
        entry = entries.get(str(self.pairing.rank))
        if entry is None and len(entries) == 1 == self.pairing.ranks:
            (entry,) = entries.values()
        if not (isinstance(entry, dict) and isinstance(entry.get("engine_id"), str)):
            raise BadReplyError(f"{self.directory_url} does not list rank {self.pairing.rank}")
        self._engine_id, self._transfer_id = entry["engine_id"], f"xfer-{secrets.token_hex(16)}"

    def prefill_body(self) -> Members:
        """It hands over only if it ends on its limit."""
        least = {"min_tokens": 1} if self.api in (Api.CHAT, Api.COMPLETIONS) else {}
        return self._one_token() | least | {PARAMS: _TO_PREFILL | {"transfer_id": self._transfer_id}}

    def take_reply(self, reply: dict[str, Any]) -> Next:
        match reply:
            case {"choices": [{"finish_reason": "stop"}]} | {"stop_reason": "end_turn"} | {"status": "completed"}:
                return Next.RECOMPUTE
        return Next.TRANSFER

    def decode_body(self) -> Members:
        source = {"remote_bootstrap_addr": self._bootstrap_url, "remote_engine_id": self._engine_id}
        return self.body | {PARAMS: _TO_DECODE | {"transfer_id": self._transfer_id} | source}

    @property
    def _bootstrap_url(self) -> str:
        return f"http://{HostPort(self.pairing.host, self.pairing.port)}"
