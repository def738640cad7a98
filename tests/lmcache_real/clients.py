"""Runs in an LMCache environment. It calls the stock clients, one action for each line of JSON that it is sent."""

import asyncio
import json
import sys
import time

import httpx
import stock

URL = sys.argv[1]
blend = stock.load("mp_coordinator.blend_client")
registrar = stock.load("mp_coordinator.registrar")
client = blend.BlendCoordinatorClient(URL)
subscribers = []


def matches(*query):
    client.submit_match("request", *query)
    while (found := client.poll_match("request")) is blend.PENDING:
        time.sleep(0.005)
    client.take_match("request")
    return found


def match(model, tokens):
    return [(found.object_key, found.old_st, found.cur_st) for found in matches(model, tokens)]


def look_up(model, salt, world_size, tokens):
    found = matches(tokens, blend.BlendNamespace(model, salt, world_size))
    return [(each.chunk_hash.hex(), each.old_st, each.cur_st) for each in found]


def bind(chunk_size):
    try:
        return registrar.bind_coordinator_chunk_size(URL, chunk_size)
    except httpx.HTTPStatusError as error:
        return f"status {error.response.status_code}"


def stay_registered(release):
    """The calls of its registration loop, when the coordinator forgets it after the first heartbeat."""
    calls = []

    async def run():
        enough = asyncio.Event()

        async def note(reply):
            calls.append([reply.request.method, reply.status_code])
            if len(calls) == 2:
                async with httpx.AsyncClient() as other:
                    await other.delete(f"{URL}/instances/a")
            if len(calls) == 5:
                enough.set()

        async with httpx.AsyncClient(event_hooks={"response": [note]}) as http:
            extra = {"on_registered": lambda: None, "chunk_size_provider": lambda: 256} if release == "newer" else {}
            settings = {"http_port": 1, "instance_id": "a", "advertise_ip": "127.0.0.1", "heartbeat_interval": 0.1}
            loop = asyncio.create_task(registrar.keep_registered(http, URL, **settings, **extra))
            await enough.wait()
            await asyncio.sleep(0.02)
            loop.cancel()
            await asyncio.wait([loop])

    asyncio.run(run())
    return calls


def start_server(incarnation):
    events = stock.load("mp_coordinator.cache_events")
    sink = events.HttpCacheEventSink(URL)
    subscribers.append((events.CacheEventSubscriber(sink, "a", incarnation, flush_interval=0), sink))


def announce(kind, hashes, chunks=()):
    """Hand the server's subscriber an event of its bus, for both shards of each chunk. Gives the entries it lost."""
    api, bus = stock.load("distributed.api"), stock.load("mp_observability.event")
    hashes = [bytes.fromhex(name) for name in hashes]
    ranks = [api.ObjectKey.ComputeKVRank(2, rank, 2, rank) for rank in range(2)]
    keys = [api.ObjectKey(name, "m", rank, cache_salt="red") for name in hashes for rank in ranks]
    meta = stock.load("distributed.internal_api").L1ObjectMeta(1024, api.L1BackendType.DRAM)
    metadata = {"keys": keys, "meta": [meta] * len(keys), "sizes": [1024] * len(keys), "backend": "fs"}
    metadata |= {"chunk_hashes": hashes, "token_chunks": chunks, "token_offsets": range(0, 256 * len(chunks), 256)}
    subscriber, sink = subscribers[-1]
    subscriber.get_subscriptions()[bus.EventType[kind]](bus.Event(bus.EventType[kind], metadata=metadata))
    return sink.dropped_events


for line in sys.stdin:
    action, *arguments = json.loads(line)
    print(json.dumps((globals().get(action) or getattr(client, action))(*arguments)), flush=True)
client.close()
