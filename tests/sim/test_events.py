import asyncio
import random

import msgspec
import pytest
import zmq
import zmq.asyncio

from tests.sim.calls import cached_tokens, matches, post
from tests.support.waiting import until


@pytest.fixture
async def connect():
    context = zmq.asyncio.Context()
    sockets = []

    def connect(kind, address):
        sockets.append(socket := context.socket(kind))
        if kind == zmq.SUB:
            socket.subscribe(b"")
        socket.connect(address)
        return socket

    yield connect
    context.destroy(linger=0)


async def receive(socket):
    return await asyncio.wait_for(socket.recv_multipart(), 20)


async def batch(socket):
    topic, number, payload = await receive(socket)
    _, events, rank = msgspec.msgpack.decode(payload)
    assert topic == b"kv"
    return int.from_bytes(number), rank, events


async def replayed(socket, start):
    await socket.send_multipart([b"", start.to_bytes(8)])
    batches = []
    while (frames := await receive(socket)) != [b"", b"", b"\xff" * 8, b""]:
        batches.append(frames)
    return batches


async def test_each_rank_publishes_its_blocks_with_their_scope(emulated, connect):
    emulator, client = await emulated(ranks=2, adapters=["a"], events_port=0)
    async with client.get("/kv_event_sources") as response:
        sources = await response.json()
    host, _, port = emulator.events_address.rpartition(":")
    assert [source["endpoint"] for source in sources.values()] == [f"{host}:{int(port) + rank}*" for rank in (0, 1)]
    socket = connect(zmq.SUB, sources["1"]["endpoint"].rstrip("*"))
    await until(lambda: emulator.subscribers == [0, 1])

    for length in (40, 40, 50):
        await cached_tokens(client, range(length), rank=1, model="a", cache_salt="red")
    number, rank, (root,) = await batch(socket)
    hashes = root.pop("block_hashes")
    assert (number, rank, len(hashes)) == (0, 1, 2)
    assert root == {
        "type": "BlockStored",
        "parent_block_hash": None,
        "token_ids": list(range(32)),
        "block_size": 16,
        "lora_id": 1,
        "medium": "GPU",
        "lora_name": "a",
        "extra_keys": [["a", "red"], ["a"]],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }
    number, _, (child,) = await batch(socket)  # the plain hit published nothing
    assert (number, child["parent_block_hash"], child["extra_keys"]) == (1, hashes[1], [["a"]])


async def test_removals_come_leaf_first_and_a_reset_waits_for_the_next_step(emulated, connect):
    emulator, client = await emulated(ranks=1, cache_blocks=3, events_port=0)
    socket = connect(zmq.SUB, emulator.events_address)
    await until(lambda: emulator.subscribers == [1])
    await cached_tokens(client, range(49), cache_salt="red")
    await cached_tokens(client, range(33))
    assert await post(client, "/reset_prefix_cache", None) == {"success": True}
    assert await cached_tokens(client, range(33)) == 0

    first, second, third = [(await batch(socket))[2] for _ in range(3)]
    assert (first[0]["extra_keys"], second[-1]["extra_keys"]) == ([["red"], None, None], [None, None])
    assert [event["type"] for event in second] == ["BlockRemoved", "BlockRemoved", "BlockStored"]
    assert [event["block_hashes"][0] for event in second[:2]] == first[0]["block_hashes"][:0:-1]
    assert third == [{"type": "AllBlocksCleared"}, second[-1]]


async def test_replay_gives_what_is_left_in_its_buffer(emulated, connect):
    emulator, client = await emulated(ranks=1, events_port=0, replay_port=0, replay_batches=3)
    live, dealer = connect(zmq.SUB, emulator.events_address), connect(zmq.DEALER, emulator.replay_address)
    await until(lambda: emulator.subscribers == [1])
    for token in range(5):
        await cached_tokens(client, [token] * 17)
    published = [[b"", *await receive(live)] for _ in range(5)]
    await dealer.send(b"malformed")
    assert [await replayed(dealer, start) for start in (0, 4, 5)] == [published[2:], published[4:], []]


async def test_the_events_add_up_to_what_the_probe_reports(emulated, connect):
    emulator, client = await emulated(ranks=1, block_size=2, cache_blocks=24, events_port=0, replay_port=0)
    rng = random.Random(1)
    prompts = [rng.choices([1, 2], weights=[5, 1], k=rng.randint(1, 60)) for _ in range(80)]
    await asyncio.gather(*(cached_tokens(client, prompt, max_tokens=rng.randint(1, 9)) for prompt in prompts))

    prefixes = {None: ()}
    for *_, payload in await replayed(connect(zmq.DEALER, emulator.replay_address), 0):
        for event in msgspec.msgpack.decode(payload)[1]:
            for at, block in enumerate(event["block_hashes"]):
                if event["type"] == "BlockRemoved":
                    del prefixes[block]
                else:
                    prefixes[block] = (*prefixes[event["parent_block_hash"]], *event["token_ids"][: 2 * at + 2])
    assert len(prefixes) == 1 + 24
    for prompt in [*prompts, *prefixes.values()]:
        longest = max(len(prefix) for prefix in prefixes.values() if tuple(prompt[: len(prefix)]) == prefix)
        assert await matches(client, prompt) == [longest]
