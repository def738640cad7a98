"""A gateway's side of ext_proc, message by message, over a real gRPC channel. `tests/envoy` has a real gateway."""

import asyncio
import json
from contextlib import asynccontextmanager
from queue import SimpleQueue
from typing import NamedTuple

import grpc
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingRequest, ProcessingResponse
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.routers import COMPLETIONS, Reply, running
from tests.support.stubs import SSE
from tests.support.waiting import PATIENCE_S, until

DUPLEX, BUFFERED, STREAMED, NONE = "FULL_DUPLEX_STREAMED", "BUFFERED", "STREAMED", "NONE"
DESTINATION = "x-gateway-destination-endpoint"
PROCESSOR = "envoy.service.ext_proc.v3.ExternalProcessor"
PICKER = {"listen": "127.0.0.1:0"}
JSON = {"content-type": "application/json"}


def header_map(headers):
    pairs = headers.items() if isinstance(headers, dict) else headers
    return {"headers": [{"key": name, "raw_value": str(value).encode()} for name, value in pairs]}


def mutated(headers, mutation):
    kept = {name: value for name, value in headers.items() if name not in mutation.remove_headers}
    return kept | {one.header.key: one.header.raw_value.decode() for one in mutation.set_headers}


def address_of(server):
    return server.url.removeprefix("http://")


def completion(prompt="rivers", **fields):
    return {"model": "emulated", "prompt": prompt, "max_tokens": 1, **fields}


class Pick(NamedTuple):
    """The request, as the gateway would send it on."""

    headers: dict
    body: bytes
    in_metadata: str

    @property
    def destination(self):
        assert self.headers[DESTINATION] == self.in_metadata
        return self.in_metadata

    @property
    def pin(self):
        return self.headers.get("x-data-parallel-rank")

    @property
    def json(self):
        return json.loads(self.body)


class Stream:
    """By the client that has threads: that of asyncio may drop the picker's last answer if a write crosses it."""

    def __init__(self, channel, request_mode=DUPLEX, response_mode=DUPLEX):
        self.request_mode, self.response_mode = request_mode, response_mode
        self._outbox = SimpleQueue()
        process = channel.stream_stream(f"/{PROCESSOR}/Process")
        self.call = process(iter(self._outbox.get, None), timeout=2 * PATIENCE_S)

    async def send(self, metadata=None, **fields):
        message = ProcessingRequest(**fields)
        for namespace, values in (metadata or {}).items():
            message.metadata_context.filter_metadata[namespace].update(values)
        await self.send_bytes(message.SerializeToString())

    async def send_bytes(self, data):
        self._outbox.put(data)

    def close(self):
        """As Envoy does when it has no more to tell."""
        self._outbox.put(None)
        self.call.cancel()

    async def read(self):
        """None if the picker has ended the stream in good order."""
        data = await asyncio.to_thread(next, self.call, None)
        return None if data is None else ProcessingResponse.FromString(data)

    async def open(self, headers=None, route=COMPLETIONS, method="POST", subset=None, *, has_body=True):
        self.headers = {":method": method, ":path": route, ":authority": "gateway", **JSON, **(headers or {})}
        await self.send(
            None if subset is None else {"envoy.lb.subset_hint": {f"{DESTINATION}-subset": subset}},
            request_headers={"headers": header_map(self.headers), "end_of_stream": not has_body},
            protocol_config={"request_body_mode": self.request_mode, "response_body_mode": self.response_mode},
        )

    async def ask(self, body, *arguments, **keys):
        """Gives a `Pick`, or the picker's own `Reply`."""
        body = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        await self.open(*arguments, has_body=body is not None, **keys)
        if body is not None and self.request_mode == BUFFERED:
            if (answer := await self.read()).HasField("immediate_response"):
                return own_reply(answer)
            self.headers = mutated(self.headers, answer.request_headers.response.header_mutation)
        if body is not None:
            await self.send(request_body={"body": body, "end_of_stream": True})
        return await self.picked(body)

    async def picked(self, sent):
        if (answer := await self.read()).HasField("immediate_response"):
            return own_reply(answer)
        is_buffered = sent is not None and self.request_mode == BUFFERED
        assert answer.WhichOneof("response") == ("request_body" if is_buffered else "request_headers")
        common, body = getattr(answer, answer.WhichOneof("response")).response, sent or b""
        assert common.clear_route_cache
        if is_buffered and common.HasField("body_mutation"):
            body = common.body_mutation.body
        elif sent is not None and not is_buffered:
            body = await self._streamed_back("request_body", is_last=True)
        headers = mutated(self.headers, common.header_mutation)
        assert sent is None or int(headers["content-length"]) == len(body)
        return Pick(headers, body, answer.dynamic_metadata["envoy.lb"][DESTINATION])

    async def head(self, status=200, headers=JSON, served=None):
        """Gives the headers that the client would get."""
        headers = {":status": status, **headers}
        metadata = served and {"envoy.lb": {f"{DESTINATION}-served": served}}
        await self.send(metadata, response_headers={"headers": header_map(headers)})
        return mutated(headers, (await self.read()).response_headers.response.header_mutation)

    async def piece(self, body, *, is_last=False):
        """Gives what the client would get of it."""
        await self.send(response_body={"body": body, "end_of_stream": is_last})
        if self.response_mode == DUPLEX:
            return await self._streamed_back("response_body", is_last=is_last)
        common = (await self.read()).response_body.response
        return common.body_mutation.body if common.HasField("body_mutation") else body

    async def reply(self, value, status=200, **keys):
        """A list of events is a stream."""
        headers = await self.head(status, SSE if isinstance(value, list) else JSON, **keys)
        *pieces, last = value if isinstance(value, list) else [json.dumps(value).encode()]
        body = b"".join([await self.piece(piece) for piece in pieces]) + await self.piece(last, is_last=True)
        assert await self.read() is None
        return Reply(status, headers, body)

    async def _streamed_back(self, kind, *, is_last):
        body = b""
        while True:
            chunk = getattr(await self.read(), kind).response.body_mutation.streamed_response
            assert len(chunk.body) < 64_000
            body += chunk.body
            if chunk.end_of_stream or not is_last:
                assert chunk.end_of_stream == is_last
                return body


def own_reply(answer):
    own = answer.immediate_response
    return Reply(own.status.code, mutated({}, own.headers), own.body)


class Gateway:
    def __init__(self, channel):
        self.channel = channel
        self.streams = []

    def stream(self, *modes):
        self.streams.append(stream := Stream(self.channel, *modes))
        return stream

    async def ask(self, body, *arguments, **keys):
        """In full duplex. The stream stays open."""
        return await self.stream().ask(body, *arguments, **keys)

    async def health(self, service):
        stub = health_pb2_grpc.HealthStub(self.channel)
        reply = await asyncio.to_thread(stub.Check, health_pb2.HealthCheckRequest(service=service), timeout=PATIENCE_S)
        return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


@asynccontextmanager
async def connected(address, credentials=None):
    target = f"ipv4:{address}"
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
    if credentials is None:
        channel = grpc.insecure_channel(target, options)
    else:
        channel = grpc.secure_channel(target, credentials, options)
    gateway = Gateway(channel)
    try:
        yield gateway
    finally:
        for stream in gateway.streams:
            stream.close()
        await asyncio.to_thread(channel.close)


@asynccontextmanager
async def picking(*endpoints, extproc=None, **settings):
    """Gives a running router and its `Gateway`. When that has gone, the router may hold nothing of its requests."""
    async with running(*endpoints, extproc=PICKER | (extproc or {}), **settings) as router:
        async with connected(router.router.extproc_address) as gateway:
            yield router, gateway
        reception = router.router.http_worker.reception
        await until(lambda: not (reception.active or reception.buffers.used_bytes))
        assert not router.router.scheduler._attempts
