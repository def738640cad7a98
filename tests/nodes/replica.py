"""A router before a replica of four ranks on two nodes. test_namespaces.py runs it in namespaces of its own.

Each node has a network namespace, joined to the router's by a bridge. So a rank is reached only at its own node.
"""

import asyncio
import json
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from tests.support.apiserver import LWS, ApiServer, group_pod
from tests.support.mirrors import matches, until_matches, until_ranks
from tests.support.processes import serving
from tests.support.routers import configuration, ids
from tests.support.waiting import until

HEAD, WORKER, NEW_WORKER = "10.99.0.2", "10.99.0.3", "10.99.0.4"
EVENTS = {"endpoint_port_base": 5557, "replay_endpoint_port_base": 5600, "dp_size": 4}
SGLANG = {"/server_info": {"dp_size": 4, "nnodes": 2, "page_size": 16, "kv_events": EVENTS}}
PIPE = asyncio.subprocess.PIPE


async def run(command):
    assert await (await asyncio.create_subprocess_shell(command)).wait() == 0, command


class Node:
    def __init__(self, address, ranks, *, any_port=False):
        self.address, self.ranks, self.announced = address, ranks, {}
        self._any_port = any_port

    async def __aenter__(self):
        command = "unshare", "--net", sys.executable, "-m", "tests.nodes.node"
        self._process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
        await self._process.stdout.readline()
        pid = self._process.pid
        await run(f"ip link add v{pid} master br0 up type veth peer name eth0 netns {pid}")
        await run(f"nsenter -t {pid} -n sh -c 'ip address add {self.address}/24 dev eth0 && ip link set eth0 up'")
        for rank in self.ranks:
            places = [f"{self.address}:0"] * 2 if self._any_port else [f"*:{5557 + rank}", f"*:{5600 + rank}"]
            self.announced[rank] = await self.ask("bind", rank, *(f"tcp://{place}" for place in places))
        return self

    async def __aexit__(self, *error):
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()

    async def ask(self, *command):
        self._process.stdin.write(json.dumps(command).encode() + b"\n")
        return json.loads(await self._process.stdout.readline())

    async def vanish(self):
        """As a machine that loses power does: no connection is closed."""
        await run(f"ip link delete v{self._process.pid}")


def prompt_of(node, rank):
    return ids(49, start=10 * int(node.address[-1]) + rank)


async def each_rank_is_mirrored(router, *nodes):
    for node in nodes:
        for rank in node.ranks:
            await node.ask("store", rank, prompt_of(node, rank))
            await until_matches(router, prompt_of(node, rank), [48 * (other == rank) for other in range(4)])
    await until_ranks(router, "partial", [False] * 4)


async def main(way, folder):
    await run("ip link set lo up && ip link add br0 up type bridge && ip address add 10.99.0.1/24 dev br0")
    hosts = folder / "hosts"
    hosts.write_text(f"{HEAD} group-0.group\n{WORKER} group-0-1.group\n")
    await run(f"mount --bind {hosts} /etc/hosts")
    async with AsyncExitStack() as stack:
        enter, is_vllm = stack.enter_async_context, way == "announced"
        head = await enter(Node(HEAD, [0, 1], any_port=is_vllm))
        worker = await enter(Node(WORKER, [2, 3], any_port=is_vllm))
        await head.ask("serve", {"/kv_event_sources": head.announced | worker.announced} if is_vllm else SGLANG)
        api = await enter(ApiServer(folder))
        api.put(group_pod(0, 0, HEAD), group_pod(0, 1, WORKER))
        endpoint = {
            "announced": {"engine": "vllm"},
            "unknown": {},
            "names": {"cache": {"nodes": ["group-0.group", "group-0-1.group"]}},
            "pods": {"url": "http://pod:8000", "discover": api.discover(**LWS)},
        }[way]
        router = await enter(
            serving(folder, configuration({"url": f"http://{HEAD}:8000", "engine": "sglang"} | endpoint))
        )
        if way == "unknown":
            await until(lambda: any("on 2 nodes" in line and "cache.nodes" in line for line in router.messages))
            await until_ranks(router, "connected", [True, True, False, False])
            return
        await each_rank_is_mirrored(router, head, worker)
        if is_vllm:
            return
        await worker.vanish()
        new_worker = await enter(Node(NEW_WORKER, [2, 3]))
        hosts.write_text(f"{HEAD} group-0.group\n{NEW_WORKER} group-0-1.group\n")
        api.put(group_pod(0, 1, NEW_WORKER))
        await each_rank_is_mirrored(router, new_worker, head)
        assert await matches(router, prompt_of(worker, 2)) == [0] * 4


asyncio.run(main(sys.argv[1], Path(sys.argv[2])))
