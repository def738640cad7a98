"""The picker's listener: its health service, its certificates, its workers, and how it starts and stops."""

import asyncio
import os
import signal
import socket
from pathlib import Path

import grpc
import psutil
import pytest

from adp_router.config.document import ConfigError
from adp_router.proxy.worker import SetupError
from tests.support.certificates import Files
from tests.support.gateway import DUPLEX, NONE, PICKER, PROCESSOR, address_of, completion, connected, picking
from tests.support.ports import free_ports
from tests.support.processes import serving
from tests.support.routers import configuration, load, running, through
from tests.support.split_pools import answer_to, each_protocol, servers, text_of
from tests.support.stubs import SSE
from tests.support.topologies import DONE, TOKEN_EVENT
from tests.support.waiting import until


async def test_it_is_ready_while_a_rank_is_up_and_alive_throughout(engine):
    async with picking(engine.url) as (router, gateway):
        names = ("liveness", "readiness", PROCESSOR, "")
        assert [await gateway.health(name) for name in names] == ["SERVING"] * 4
        await engine.close()
        await until(lambda: not router.router.scheduler.catalog.is_ready)
        assert [await gateway.health(name) for name in names] == ["SERVING"] + ["NOT_SERVING"] * 3
        assert (await gateway.ask(completion())).status == 503
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            await gateway.health("other")


def trusting(files, own=None):
    pair = () if own is None else (Path(own.key).read_bytes(), Path(own.cert).read_bytes())
    return grpc.ssl_channel_credentials(Path(files.ca).read_bytes(), *pair)


async def is_served(router, credentials):
    async with connected(router.router.extproc_address, credentials) as gateway:
        try:
            return bool((await gateway.ask(completion())).destination)
        except grpc.RpcError:
            return False


async def test_tls_with_client_certificates_that_rotate(engine, tmp_path):
    old, new, clients = (Files.issue(tmp_path / name) for name in ("old", "new", "clients"))
    async with running(engine.url, extproc=PICKER | {"tls": old.listening(client_ca=clients.ca)}) as router:
        ways = (None, trusting(old), trusting(old, new), trusting(old, clients), trusting(new, clients))
        assert [await is_served(router, way) for way in ways] == [False, False, False, True, False]
        rotated = PICKER | {"tls": new.listening(client_ca=clients.ca)}
        await router.router.reload(load(configuration(engine.url, extproc=rotated)))
        assert [await is_served(router, way) for way in ways] == [False, False, False, False, True]


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"extproc": {"tls": None}}, "extproc.tls.cert"),
        ({"extproc": {"tls": {"cert": "none.pem", "key": "none.pem"}}}, "cannot be read"),
        ({"extproc": {"listen": "0.0.0.0:8080"}, "listen": "127.0.0.1:8080"}, "same address"),
        ({"extproc": PICKER, "pool": {"transfer": {"protocol": "nixl"}}}, "move the roles and transfer into a sidecar"),
    ],
)
def test_a_file_that_cannot_work_is_refused(settings, told):
    with pytest.raises(ConfigError, match=told):
        load(configuration("http://127.0.0.1:1", **settings))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("adp_router.config.load.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"adp-router\[extproc\]"):
        load(configuration("http://127.0.0.1:1", extproc=PICKER))


async def test_what_grpc_fixes_at_its_start_needs_a_restart(engine):
    async with picking(engine.url) as (router, _):
        for settings in ({}, {"extproc": PICKER | {"max_streams": 1}}, {"extproc": PICKER, "limits": {"body": "1MB"}}):
            with pytest.raises(SetupError, match="restart"):
                await router.router.reload(load(configuration(engine.url, **settings)))
        await router.router.reload(load(configuration(engine.url, extproc=PICKER | {"max_lease": "1m"})))


async def test_a_port_that_is_taken_is_not_shared(engine):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        with pytest.raises(SetupError, match="Cannot listen"):
            async with running(engine.url, workers=2, extproc={"listen": f"127.0.0.1:{taken.getsockname()[1]}"}):
                pass


async def test_a_drain_lets_streams_end_and_at_its_deadline_cuts_only_those_that_need_the_router(engine):
    async with running(engine.url, extproc=PICKER, timeouts={"drain": "1s"}) as router:
        async with connected(router.router.extproc_address) as gateway:
            ending, slow, unseen, unanswered = (gateway.stream(DUPLEX, mode) for mode in (DUPLEX, DUPLEX, NONE, DUPLEX))
            for stream in (ending, slow, unseen, unanswered):
                await stream.ask(completion(stream=True))
            await slow.head(200, SSE)
            draining = asyncio.create_task(router.router.drain())
            await until(lambda: router.router.http_worker.reception.is_draining)
            assert (await ending.reply([TOKEN_EVENT, DONE])).body == TOKEN_EVENT + DONE
            await draining
            await router.router.http_worker.close()
            assert await unseen.read() is None
            assert (await unanswered.picked(None)).error_code == "shutting_down"
            with pytest.raises(grpc.RpcError, match="shutting_down"):
                await slow.read()


@pytest.mark.slow
async def test_workers_share_the_port_and_a_dead_one_leaves_no_lease(engine, other, tmp_path):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    data = configuration(engine.url, other.url, workers=2, extproc={"listen": address})
    async with serving(tmp_path, data) as router:
        workers = psutil.Process(router.process.pid).children()
        listens = [{f"127.0.0.1:{one.laddr.port}" for one in worker.net_connections()} for worker in workers]
        assert [address in ports for ports in listens] == [True, True]
        async with connected(address) as gateway:
            stream = gateway.stream()
            await stream.ask(completion(), subset=[address_of(engine)])
            assert (await stream.head(served=address_of(other)))["x-adp-rank"] == "b/0"
            assert await router.active() == [0, 1]
            for worker in workers:
                os.kill(worker.pid, signal.SIGKILL)
            await until(router.is_idle)

        async def is_back():
            async with connected(address) as gateway:
                try:
                    return (await gateway.ask(completion())).destination
                except grpc.RpcError:
                    return None

        await until(is_back, 120)
        router.process.terminate()
        assert await router.process.wait() == 0


@each_protocol
async def test_a_split_pool_is_served_by_a_sidecar_that_runs_both_legs(protocol):
    async with servers(protocol, prefills=2) as sides, running(*sides.endpoints(), pool=sides.pool()) as sidecar:
        async with picking(through(sidecar), pool={"model": "emulated"}) as (router, gateway):
            await until(lambda: router.router.scheduler.pools[0].fleet.entries)
            prefilled_on = set()
            for prompt in ("rivers", "islands"):
                pick = await gateway.ask(completion(prompt, max_tokens=8))
                headers = {name: value for name, value in pick.headers.items() if name[0] != ":"}
                reply = await sidecar.post(pick.body, headers=headers)
                assert (text_of(reply), reply.rank) == (answer_to(prompt), "d0/0")
                assert reply.headers["x-adp-prefill-rank"] == pick.headers["x-adp-rank-id"]
                prefilled_on.add(reply.headers["x-adp-prefill-rank"])
    assert prefilled_on == {"p0/0", "p1/0"}


async def test_roles_that_only_the_router_could_join_are_refused_with_the_reason():
    async with servers("sglang") as sides:
        prefill, decode = (running(endpoint, pool=sides.pool()) for endpoint in sides.endpoints())
        async with (
            prefill as prefill,
            decode as decode,
            picking(through(prefill), through(decode)) as (router, gateway),
        ):
            await until(lambda: router.router.scheduler.pools[0].fleet.entries is not None)
            reply = await gateway.ask(completion())
    assert (reply.status, reply.error_code) == (503, "cannot_split")


async def test_the_admin_api_cannot_give_an_endpoint_a_role(engine, other):
    async with picking(engine.url) as (router, _):
        reply = await router.put("p", other.url, role="prefill")
        assert (reply.status, list(await router.endpoints())) == (409, ["a"])
    assert b"sidecar" in reply.body
