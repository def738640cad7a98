"""Records a set-up of `scripts/check --engines`: what its routes say, and its first rank's events and hits.

scripts/engines/isolated python -m tests.data.engines.record SETUP
"""

import gzip
import json
import sys
import tempfile
import time
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from random import Random
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import zmq

from tests.engines_real.processes import fetch
from tests.engines_real.setups import MODEL, REPLAY_PORT, SETUPS

HERE = Path(__file__).parent
STEPS = 60
EVENT_DELAY_S = 0.3
LAST_REPLAYED = b"\xff" * 8
# The rest of these replies is long, and tells of the machine.
KEPT_OF_SERVER_INFO = (
    *("version", "dp_size", "attn_dp_size", "enable_dp_attention", "tp_size", "nnodes", "page_size"),
    *("max_total_num_tokens", "kv_events", "kv_events_config", "speculative_algorithm"),
)
KEPT_METRICS = ("vllm:cache_config_info", "vllm:num_requests_running", "vllm:kv_cache_usage_perc")


def routes(url):
    found = {}
    for route in ("/version", "/kv_event_sources", "/v1/loads", "/server_info"):
        with suppress(HTTPError):
            found[route] = json.loads(fetch(url + route + "?config_format=json" * (route == "/server_info")))
    if info := found.get("/server_info"):
        found["/server_info"] = {key: info[key] for key in KEPT_OF_SERVER_INFO if key in info}
        if "vllm_config" in info:
            parallel = info["vllm_config"]["parallel_config"]
            kept = {key: parallel[key] for key in ("is_moe_model", "data_parallel_size", "enable_expert_parallel")}
            found["/server_info"] = {"vllm_config": {"parallel_config": kept}}
    with suppress(HTTPError):
        lines = fetch(f"{url}/metrics").decode().splitlines(keepends=True)
        found["/metrics"] = "".join(line for line in lines if line.startswith(KEPT_METRICS))
    return found


def prompts(rng):
    """New ones, repeats, forks and continuations, which often end or part at the edge of a block."""
    sent = []
    for _ in range(STEPS):
        salt, stem = rng.choice(sent[-12:]) if sent and rng.random() < 0.7 else (rng.choice([None, "red"]), [])
        stem = stem[: rng.choice([600, 600, rng.randrange(600), 32 * rng.randrange(1, 12)])]
        more = rng.choice([0, 1, 64, 128, rng.randrange(300)]) if stem else rng.choice([256, rng.randrange(100, 400)])
        sent.append((rng.choice([salt] * 9 + ["blue"]), stem + rng.choices(range(40, 128), k=more)))
        yield sent[-1]


def replayed(socket, first):
    time.sleep(EVENT_DELAY_S)
    socket.send_multipart([b"", first.to_bytes(8, "big")])
    while (frames := socket.recv_multipart())[-2] != LAST_REPLAYED:
        yield b64encode(frames[-1]).decode()


def steps(url, socket):
    heard = 0
    for salt, ids in prompts(Random(0)):
        body = json.dumps({"model": MODEL, "prompt": ids, "cache_salt": salt, "max_tokens": 1}).encode()
        headers = {"content-type": "application/json", "x-data-parallel-rank": "0"}
        with urlopen(Request(f"{url}/v1/completions", body, headers), timeout=600) as reply:
            cached = json.load(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]
        batches = list(replayed(socket, heard))
        heard += len(batches)
        yield {"ids": ids, "salt": salt, "cached_tokens": cached, "batches": batches}


def record(name, url):
    (HERE / f"{name}-routes.json").write_text(json.dumps(routes(url)) + "\n")
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.connect(f"tcp://127.0.0.1:{REPLAY_PORT}")
        lines = "".join(json.dumps(step) + "\n" for step in steps(url, socket))
    (HERE / f"{name}-steps.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, SETUPS[sys.argv[1]].process(Path(folder)) as engine:
        record(sys.argv[1], engine.url)
