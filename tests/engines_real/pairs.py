"""A prefill server and a decode server, each with two ranks, that hand over their KV by TCP on loopback."""

import json
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tests.engines_real.processes import ENGINES, Process, total
from tests.engines_real.setups import SHIMS, Setup

PORTS = {"prefill": 18700, "decode": 18800}
BOOTSTRAP_PORT = 18770
LEASE_S = 30  # as NIXL has it; Mooncake would keep unclaimed blocks for minutes

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_CONNECTORS = {
    "nixl": {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"},
    "mooncake": {"kv_connector": "MooncakeConnector", "kv_connector_extra_config": {"mooncake_protocol": "tcp"}},
}
# By default a decode rank keeps retracted requests in memory that it registers with CUDA.
_SGLANG = f"""--disaggregation-transfer-backend mooncake --disaggregation-bootstrap-port {BOOTSTRAP_PORT}
    --disaggregation-decode-retraction-backup cpu_tensor --page-size 16 --max-total-tokens 32768 --enable-metrics
    --enable-request-time-stats-logging"""
_STORE = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
_TRANSPORTS = {
    "LD_LIBRARY_PATH": os.fspath(ENGINES / "verbs" / "lib"),
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
    "MC_FORCE_TCP": "1",
    "MOONCAKE_PROTOCOL": "tcp",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(BOOTSTRAP_PORT),
    "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": str(LEASE_S),
}


class Pair(NamedTuple):
    engine: str
    protocol: str

    @property
    def serves_whole(self):
        """Whether a side can serve a request without the other."""
        return self.engine == "vllm"

    @contextmanager
    def running(self, folder):
        one_rank = ["--data-parallel-size" if self.engine == "vllm" else "--dp-size", "1"]
        processes = [*(self._side(folder, role) for role in PORTS), self._setup(one_rank).process(folder, **_STORE)]
        with ExitStack() as stack:
            with ThreadPoolExecutor() as threads:
                list(threads.map(stack.enter_context, processes))
            yield Servers(self, *processes, answers={})

    def _side(self, folder, role):
        if self.engine == "vllm":
            flags = ["--kv-transfer-config", json.dumps(_CONNECTORS[self.protocol] | {"kv_role": _KV_ROLES[role]})]
        else:
            flags = ["--disaggregation-mode", role, *_SGLANG.split()]
        variables = {
            "PYTHONPATH": f"{SHIMS / self.engine}{os.pathsep}{ENGINES / 'transports'}",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(PORTS[role] + 50),
        }
        return self._setup(flags).process(folder, PORTS[role], **_STORE, **_TRANSPORTS, **variables)

    def _setup(self, flags):
        """In 16 bits, the way that a prompt was cut into steps could change which token is likeliest."""
        return Setup(self.engine, "dense", flags, is_lockstep=False, has_development_routes=True, dtype="float32")


class Servers(NamedTuple):
    pair: Pair
    prefill: Process
    decode: Process
    alone: Process
    """An ordinary server of the same model, whose text is the right one."""
    answers: dict
    """What it has said so far."""

    def endpoint(self, role):
        is_met_by_name = role == "prefill" and self.pair.protocol != "nixl"
        bootstrap = {"bootstrap_port": BOOTSTRAP_PORT} if is_met_by_name else {}
        return {"url": getattr(self, role).url, "engine": self.pair.engine, "role": role, **bootstrap}

    def counts(self):
        """What the engines themselves have counted. vLLM's Mooncake connector has no metrics of its own."""
        prefill, decode = self.prefill.url, self.decode.url
        if self.pair.engine == "sglang":
            return Counter(
                transfers=total(prefill, "sglang:kv_transfer_total_mb_count"),
                failures=sum(
                    total(url, f"sglang:num_{stage}_failed_reqs_total")
                    for url in (prefill, decode)
                    for stage in ("bootstrap", "transfer")
                ),
            )
        unclaimed = self.prefill.log.read_text().count("without being sent")
        return Counter(
            transfers=total(decode, "vllm:nixl_xfer_time_seconds_count"),
            failures=total(decode, "vllm:nixl_num_failed_transfers_total"),
            expired=total(prefill, "vllm:nixl_num_kv_expired_reqs_total") + unclaimed,
            fetched_tokens=total(decode, "vllm:prompt_tokens_by_source_total", source="external_kv_transfer"),
            recomputed_tokens=total(decode, "vllm:prompt_tokens_by_source_total", source="local_compute"),
        )

    def rooms(self):
        """Each room that SGLang's prefill server has logged, with the rank that served it. Health checks use 0."""
        lines = re.findall(r"DP(\d+)\] ReqTimeStats\(rid=\w+, bootstrap_room=(\d+)", self.prefill.log.read_text())
        return [(int(room), int(rank)) for rank, room in lines if room != "0"]

    def holds_blocks(self):
        """Whether a prefill rank still keeps any for a decode rank."""
        gauge = "vllm:kv_cache_usage_perc" if self.pair.engine == "vllm" else "sglang:num_prefill_inflight_queue_reqs"
        return total(self.prefill.url, gauge) > 0


PAIRS = {
    "vllm-nixl": Pair("vllm", "nixl"),
    "vllm-mooncake": Pair("vllm", "mooncake"),
    "sglang-pd": Pair("sglang", "sglang"),
}
