"""The engines as ADP fleets run them: two ranks of a tiny model, with caches that are small enough to evict."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from tests.engines_real.processes import ENGINES, Process

PORT = 18600
REPLAY_PORT = PORT + 20
MODEL = "tiny"
CONTEXT_TOKENS = 2048
TEMPLATE = Path(__file__).with_name("agents.jinja")
SHIMS = Path(__file__).with_name("shims")

_TIER = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {
        "spec_name": "CopyingSpec",
        "spec_module_path": "cpu_tier",
        "cpu_bytes_to_use": 2**23,
    },
}
_BOTH = f"--served-model-name {MODEL} --host 127.0.0.1"
_VLLM = f"""{_BOTH} --data-parallel-size 2 --api-server-count 1 --enforce-eager --max-model-len {CONTEXT_TOKENS}
    --max-num-seqs 16 --block-size 32 --kv-cache-memory-bytes {2**27} --gpu-memory-utilization 0.1
    --enable-auto-tool-choice --tool-call-parser hermes --enable-prefix-caching --enable-prompt-tokens-details"""
_SGLANG = f"""{_BOTH} --dp-size 2 --device cpu --attention-backend torch_native --disable-overlap-schedule
    --sleep-on-idle --grammar-backend none --context-length {CONTEXT_TOKENS} --max-total-tokens 3072
    --max-running-requests 16 --tool-call-parser qwen25 --enable-cache-report"""
_ONE_THREAD_OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


class Setup(NamedTuple):
    engine: str
    model: str
    flags: list[str]
    is_lockstep: bool
    has_development_routes: bool = False
    dtype: str = "bfloat16"

    @property
    def unpinned_routes(self):
        return ["/v1/responses"] if self.engine == "vllm" else []

    def process(self, folder, port=PORT, **variables):
        model, venv = os.fspath(ENGINES / "models" / f"tiny-{self.model}"), ENGINES / self.engine / "bin"
        environment = _ONE_THREAD_OFFLINE | {"PYTHONPATH": os.fspath(SHIMS / self.engine)}
        if self.engine == "vllm":
            command, events = [venv / "vllm", "serve", model, *_VLLM.split()], {"enable_kv_cache_events": True}
            environment |= {
                "VLLM_NO_USAGE_STATS": "1",
                "VLLM_HOST_IP": "127.0.0.1",
                "VLLM_CPU_OMP_THREADS_BIND": "nobind",
                "OMP_WAIT_POLICY": "PASSIVE",
                "VLLM_SERVER_DEV_MODE": str(int(self.has_development_routes)),
            }
        else:
            command, events = [venv / "python", "-m", "sglang.launch_server", "--model-path", model], {}
            command += _SGLANG.split()
            environment |= {
                "TORCHDYNAMO_DISABLE": "1",
                "SGLANG_USE_CPU_ENGINE": "1",
                "SGLANG_HOST_IP": "127.0.0.1",
                "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
            }
        events |= {"publisher": "zmq", "endpoint": f"tcp://*:{port + 10}", "replay_endpoint": f"tcp://*:{port + 20}"}
        command += ["--port", str(port), "--dtype", self.dtype, "--chat-template", TEMPLATE]
        command += ["--kv-events-config", json.dumps(events), *self.flags]
        return Process(command, port, folder / f"engine-{port}.log", **environment | variables)


def _blocks(count):
    return ["--num-gpu-blocks-override", str(count)]


_CHUNKS = ["--max-num-batched-tokens", "256"]
_DP_ATTENTION = f"--tp-size 2 --enable-dp-attention --dist-init-addr 127.0.0.1:{PORT + 50} --nccl-port {PORT + 60}"
SETUPS = {
    "vllm-dense": Setup("vllm", "dense", [*_blocks(96), "--enable-scale-out"], is_lockstep=False),
    "vllm-experts": Setup("vllm", "moe", _blocks(96), is_lockstep=True),
    "vllm-linear": Setup("vllm", "linear", _blocks(64) + _CHUNKS, is_lockstep=True, has_development_routes=True),
    "vllm-window": Setup("vllm", "window", _blocks(140) + _CHUNKS, is_lockstep=False, has_development_routes=True),
    "vllm-tier": Setup("vllm", "dense", [*_blocks(72), "--kv-transfer-config", json.dumps(_TIER)], is_lockstep=False),
    "sglang": Setup("sglang", "dense", [], is_lockstep=False),
    "sglang-dp-attention": Setup("sglang", "moe", [*_DP_ATTENTION.split(), "--page-size", "16"], is_lockstep=True),
}
