"""The endpoint picker before the pods of an InferencePool."""

import socket
from contextlib import AsyncExitStack

import pytest

from tests.support.apiserver import inference_pool, pod
from tests.support.discovering import A, B, settles_on
from tests.support.gateway import completion, picking
from tests.support.routers import ids
from tests.support.stubs import Stub, usage


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("written", "address", "host"),
    [
        (B, B, B),
        pytest.param("0:0::01", "::1", "[::1]", marks=pytest.mark.skipif(not has_ipv6(), reason="needs IPv6")),
    ],
)
async def test_a_pick_is_a_pods_address_and_port_within_the_gateways_subset(api, written, address, host):
    pools = api.serve_inference_pools()
    async with AsyncExitStack() as stack:
        ports = [(await stack.enter_async_context(Stub(address=address))).port for _ in range(2)]
        await stack.enter_async_context(Stub(address=A, port=ports[0]))
        pools.put(inference_pool(*ports))
        api.put(pod("a", A, annotations={"llm-d.ai/active-ports": str(ports[0])}), pod("b", written))
        entry = {"name": "e", "url": "http://pod", "engine": "openai", "discover": api.discover(inference_pool="llm")}
        router, gateway = await stack.enter_async_context(picking(entry))
        await settles_on(router, f"a:{ports[0]}", *(f"b:{port}" for port in ports))

        async def served(subset=None, served=None):
            stream = gateway.stream()
            pick = await stream.ask(completion(ids(128)), subset=subset)
            return pick.destination, (await stream.reply({"usage": usage(128)}, served=served)).rank

        first, second, other = (*(f"{host}:{port}" for port in ports), f"{A}:{ports[0]}")
        assert await served([other]) == (other, f"e.a:{ports[0]}/0")
        assert (await served([address]))[0] in (first, second)
        assert await served([first]) == (first, f"e.b:{ports[0]}/0")
        assert await served([second, f"{A}:{ports[1]}"]) == (second, f"e.b:{ports[1]}/0")
        assert await served([other], served=second) == (other, f"e.b:{ports[1]}/0")

        api.delete("b")
        await settles_on(router, f"a:{ports[0]}")
        assert (await gateway.ask(completion(), subset=[first, second])).status == 503
        assert (await served())[0] == other
