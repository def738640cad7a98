"""Prefill and decode servers that hand over a prompt as their engines do, and can be given faults."""

import asyncio
import json
import secrets
from collections import Counter, defaultdict
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support.stubs import Stub, usage

PARAMS = "kv_transfer_params"
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer", "both": "kv_both"}
_CONNECTORS = {"nixl": "NixlConnector", "mooncake": "MooncakeConnector"}


def vllm_info(connector, kv_role, port=8998, **extra):
    """The members of a real reply that matter. Every server has the variable, whatever its connector."""
    config = {"kv_connector": connector, "kv_role": kv_role, "kv_port": 14579, "kv_connector_extra_config": extra}
    return {"vllm_config": {"kv_transfer_config": config}, "vllm_env": {"VLLM_MOONCAKE_BOOTSTRAP_PORT": port}}


class Side(Stub):
    """Two ranks, for which a word is a token. `wire` is what lies between the servers."""

    def __init__(self, protocol, role, wire, bootstrap, tells=True):
        self.protocol, self.role, self.wire, self.bootstrap = protocol, role, wire, bootstrap
        self.engine = "vllm" if protocol in _CONNECTORS else protocol
        self.text, self.counts_cached, self.has_counters, self.ignores_legs = " on", True, True, False
        self.tokens, self._caches = Counter(), defaultdict(set)
        routes = {"/v1/models": {"data": [{"id": "m", "owned_by": self.engine}]}, "/metrics": self._metrics}
        if self.engine == "sglang":
            mode = {"disaggregation_mode": "null" if role == "both" else role} if tells else {}
            routes["/server_info"] = {"dp_size": 2, "disaggregation_bootstrap_port": bootstrap.port, **mode}
        elif tells and self.engine == "vllm":
            routes["/server_info"] = vllm_info(_CONNECTORS[protocol], _KV_ROLES[role], bootstrap.port)
        super().__init__(self._generate, routes | {"/tokenize": _absent})

    def endpoint(self, **keys):
        return {"url": self.url, "engine": self.engine, "lockstep": False, **keys}

    async def _metrics(self, request):
        lines = [f'vllm:num_requests_running{{engine="{rank}"}} 0' for rank in range(2)]
        if self.protocol == "nixl":
            lines.append("vllm:nixl_num_failed_transfers_total 0")
        for source in ("local_compute", "external_kv_transfer") * self.has_counters:
            lines.append(f'vllm:prompt_tokens_by_source_total{{source="{source}"}} {2**32 + self.tokens[source]}')
        return web.Response(text="\n".join(lines) + "\n")

    async def _generate(self, request):
        body, rank = json.loads(request["body"]), request.headers.get("x-data-parallel-rank", "0")
        if request.path not in ("/v1/completions", "/v1/chat/completions"):
            return web.Response(status=404)
        prompt = body["prompt"] if "prompt" in body else str(body["messages"])
        length, key = len(prompt.split() if isinstance(prompt, str) else prompt), (str(prompt), body.get("cache_salt"))
        cached = length - 1 if key in self._caches[rank] else 0
        self._caches[rank].add(key)
        reply = {"choices": [{"text": self.text, "finish_reason": "length"}], "usage": usage(length, cached)}
        reply["usage"]["completion_tokens"] = body["max_tokens"]
        self.tokens["local_compute"] += length - cached
        if not self.ignores_legs:
            await getattr(self, f"_as_{self.engine}")(body, reply, reply["usage"]["prompt_tokens_details"])
        if not self.counts_cached:
            del reply["usage"]["prompt_tokens_details"]
        return web.json_response(reply)

    async def _as_vllm(self, body, reply, details):
        params, length = body.get(PARAMS) or {}, reply["usage"]["prompt_tokens"]
        if params.get("do_remote_decode"):
            self.wire[name := params.get("transfer_id") or secrets.token_hex(4)].set()
            if self.protocol == "nixl":
                count = {"remote_prefill_cached_tokens": details["cached_tokens"]}
                reply[PARAMS] = {"do_remote_prefill": True, "remote_request_id": name, **count}
        elif params.get("do_remote_prefill"):
            if self.wire.pop(params.get("transfer_id") or params["remote_request_id"], None) is None:
                raise web.HTTPInternalServerError
            self.tokens.update(external_kv_transfer=length, local_compute=-length)
            details["cached_tokens"] = params.get("remote_prefill_cached_tokens", length)

    async def _as_sglang(self, body, reply, details):
        if self.role == "both":
            return
        if (room := body.get("bootstrap_room")) is None:
            raise web.HTTPBadRequest
        other = "decode" if self.role == "prefill" else "prefill"
        if self.role == "prefill":
            reply["usage"]["completion_tokens"] = 1
        elif body["bootstrap_port"] != self.bootstrap.port:
            raise web.HTTPInternalServerError
        self.wire[room, self.role].set()
        await self.wire[room, other].wait()

    async def _as_trtllm(self, body, reply, details):
        if body.get("disaggregated_params", {}).get("request_type") == "context_only":
            reply["choices"][0]["disaggregated_params"] = {"ctx_request_id": 1, "encoded_opaque_state": "AA=="}
            reply["prompt_token_ids"] = [1, 2, 3]


async def _absent(request):
    return web.Response(status=404)


@asynccontextmanager
async def sides(protocol, *roles, tells=True):
    """A server for each role, or else a prefill and a decode server."""
    wire, directory = defaultdict(asyncio.Event), {str(rank): {"engine_id": f"id_dp{rank}"} for rank in range(2)}
    async with Stub(routes={"/query": directory}) as bootstrap:
        servers = [Side(protocol, role, wire, bootstrap, tells) for role in roles or ("prefill", "decode")]
        try:
            yield [await server.start() for server in servers]
        finally:
            for server in servers:
                await server.close()
