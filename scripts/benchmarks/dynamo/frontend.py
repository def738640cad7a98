"""How Dynamo's frontend is installed, set up and started."""

import asyncio
import re
import tempfile
from collections.abc import Iterable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import orjson
from huggingface_hub import hf_hub_download

from ..calls import BenchError
from ..isolation import is_isolated
from ..load import send_all
from ..ports import HOST, free_ports
from ..processes import LOAD_CORE, ROUTER_CORE, Router, launch, scrape, spawn
from ..routers import DYNAMO, TOOLS, Program, environment
from ..stubs import Stubs
from ..traffic import BLOCK_SIZE, MODEL, TOKENIZER, Request
from .ranks import Ranks, TokenCall, Word

_NEEDS = (f"ai-dynamo-runtime=={TOOLS[DYNAMO]}", "msgspec", "packaging", "pyyaml")
_CONTEXT_TOKENS = 2**18
_WORDS = 2000
_FORESEEN_SHARE = "dynamo_component_router_kv_hit_rate_sum"
_ON_LOOPBACK = {
    "DYN_DISCOVERY_BACKEND": "file",
    "DYN_REQUEST_PLANE": "tcp",
    "DYN_EVENT_PLANE": "zmq",
    "DYN_TCP_RPC_HOST": HOST,
    "DYN_TCP_RESPONSE_STREAM_HOST": HOST,
    "DYN_EVENT_PLANE_HOST": HOST,
}
_FOR_LOW_CPU = {
    # It still logs a line for each request. Only a filter by field stops that, and such a filter costs as much.
    "DYN_LOG": "warn",
    "DYN_TOKEN_IDS_AS_BYTES": "1",
    "DYN_TOKENIZER": "fastokens",
    "DYN_TOKENIZER_FALLBACK": "false",
    # The cache misses on a chat whose last message is replaced. Even when made to hit, it costs more than fastokens.
    "DYN_TOKENIZER_CACHE": "0",
    "DYN_RUNTIME_NUM_WORKER_THREADS": "1",
    "DYN_COMPUTE_THREADS": "0",
    "FASTOKENS_BPE_THREADS": "1",
    "FASTOKENS_SPIN_US": "0",
}


def install() -> str:
    """The path of Dynamo's Python. Its other dependencies go unused, and one of them would fetch from another index."""
    binary = "--only-binary=:all:"
    return str(environment(DYNAMO, [binary, *_NEEDS], [binary, "--no-deps", f"ai-dynamo=={TOOLS[DYNAMO]}"]) / "python")


def model_files() -> dict[str, Path]:
    names = ("config.json", "tokenizer.json", "tokenizer_config.json")
    try:
        return {name: Path(hf_hub_download(TOKENIZER, name)) for name in names}
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise BenchError(f"the files of {TOKENIZER} cannot be fetched ({type(error).__name__})") from error


def write_model(files: dict[str, Path], folder: Path) -> list[Word]:
    """Gives words for the replies, each of one token."""
    documents = {name: orjson.loads(path.read_bytes()) for name, path in files.items()}
    documents["config.json"]["max_position_embeddings"] = _CONTEXT_TOKENS  # or the long chats would be refused
    documents["tokenizer_config.json"]["model_max_length"] = _CONTEXT_TOKENS
    tokenizer = documents["tokenizer.json"]
    # Ours leaves out the step that splits digits, as engines do.
    tokenizer["pre_tokenizer"] = tokenizer["pre_tokenizer"]["pretokenizers"][-1]
    folder.mkdir()
    for name, document in documents.items():
        (folder / name).write_bytes(orjson.dumps(document))
    vocabulary = tokenizer["model"]["vocab"].items()
    return [Word(token, f" {text[1:]}") for text, token in vocabulary if re.fullmatch("Ġ[a-z]+", text)][:_WORDS]


class Frontend(Router):
    """Only the frontend is measured. Its worker stands for the engines, and shares the core of the stubs."""

    def __init__(self, stubs: Stubs, port: int, words: list[Word]) -> None:
        super().__init__(DYNAMO, stubs, port)
        self.holdings = stubs.holdings
        self._ranks = Ranks(stubs)
        self._call_for = partial(TokenCall, words)

    @classmethod
    async def start_with_worker(cls, stack: AsyncExitStack) -> "Frontend":
        if not is_isolated():
            raise BenchError("its sockets bind every address, so it runs only inside scripts/engines/isolated")
        (port,) = free_ports(1)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="adp-bench-")))
        stubs = await Stubs.start(stack)  # its own, since a sidecar must not hear these KV events
        frontend = cls(stubs, port, write_model(model_files(), folder / "model"))
        stack.callback((await asyncio.start_unix_server(frontend._ranks.serve, folder / "ranks")).close)
        in_folder = {"DYN_FILE_KV": folder / "discovery", "HOME": folder}  # it keeps a copy of each model at home
        settings = [f"{name}={value}" for name, value in {**_ON_LOOPBACK, **_FOR_LOW_CPU, **in_folder}.items()]
        python = ["env", "-i", *settings, install(), "-I"]
        worker = [Path(__file__).with_name("worker.py"), folder / "ranks", folder / "model", MODEL, BLOCK_SIZE]
        worker += [publisher.address for publisher in stubs.publishers]
        worker_log = folder / "worker.log"
        spawn(stack, [*python, *map(str, worker)], worker_log, {LOAD_CORE})
        flags = ["--router-mode", "kv", "--http-host", HOST, "--http-port", str(port)]
        program = Program([*python, "-m", "dynamo.frontend", *flags], port, f"http://{HOST}:{port}/v1/models/{MODEL}")
        try:
            frontend.pids.append(await launch(stack, program, folder, {ROUTER_CORE}))
        except BenchError as error:
            raise BenchError(f"{error}\nIts worker: {worker_log.read_text()[-600:]}") from None
        return frontend

    async def send(self, requests: Iterable[Request], clients: int, per_event: bool = False) -> list[float]:
        return await send_all(self.stubs, self.port, requests, clients, per_event, self._call_for)

    async def audit(self) -> str:
        samples = await scrape(f"http://{HOST}:{self.port}")
        return self._ranks.audit(sum(sample.value for sample in samples if sample.name == _FORESEEN_SHARE))
