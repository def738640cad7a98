"""A Dynamo worker whose ranks are the stubs. It runs in Dynamo's environment, and decides nothing.

    worker.py SOCKET MODEL_FOLDER MODEL_NAME BLOCK_SIZE EVENTS_ADDRESS...

It writes each request to the socket as [number, rank, packed tokens], and reads back [number, output] for each output.
Both are MessagePack, after their length in 4 bytes. Dynamo's own relay passes on the KV events of each rank.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from itertools import count
from typing import Any

import uvloop
from dynamo.llm import KvEventPublisher, ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime
from msgspec import msgpack


class Relay:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._outputs: dict[int, asyncio.Queue[dict[str, Any]]] = {}
        self._numbers = count()

    async def generate(self, request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        number = next(self._numbers)
        outputs = self._outputs[number] = asyncio.Queue()
        message = msgpack.encode([number, request["routing"]["dp_rank"], request["token_ids"]])
        self._writer.writelines([len(message).to_bytes(4), message])
        while "finish_reason" not in (output := await outputs.get()):
            yield output
        del self._outputs[number]
        yield output

    async def read_outputs(self) -> None:
        while True:
            size = int.from_bytes(await self._reader.readexactly(4))
            number, output = msgpack.decode(await self._reader.readexactly(size))
            self._outputs[number].put_nowait(output)


async def main(socket: str, folder: str, model: str, block_size: str, *addresses: str) -> None:
    relay = Relay(*await asyncio.open_unix_connection(socket))
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp")
    endpoint = runtime.endpoint("dynamo.backend.generate")
    publishers = [
        KvEventPublisher(endpoint, kv_block_size=int(block_size), dp_rank=rank, zmq_endpoint=address)
        for rank, address in enumerate(addresses)
    ]
    config = ModelRuntimeConfig()
    config.data_parallel_size, config.enable_local_indexer = len(publishers), False
    await register_model(
        *(ModelInput.Tokens, ModelType.Chat | ModelType.Completions, endpoint, folder, model),
        worker_type=WorkerType.Aggregated,
        kv_cache_block_size=int(block_size),
        runtime_config=config,
    )
    await asyncio.gather(endpoint.serve_endpoint(relay.generate), relay.read_outputs())


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
