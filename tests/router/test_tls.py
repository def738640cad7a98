"""TLS on both listeners and to endpoints, with real certificates."""

import aiohttp
import pytest

from adp_router.config.document import ConfigError
from adp_router.server import Router
from tests.support.certificates import Files
from tests.support.routers import configuration, ids, load, running, through
from tests.support.stubs import Stub
from tests.support.waiting import until


@pytest.fixture
def files(tmp_path):
    return Files.issue(tmp_path)


async def test_a_front_reaches_a_sidecar_that_asks_for_its_certificate(files, tmp_path):
    mutual = files.listening(client_ca=files.ca)
    async with Stub() as engine, Router(load(configuration(engine.url, tls=mutual, admin={"tls": mutual}))) as sidecar:
        endpoint = through(sidecar)
        async with running(endpoint | {"tls": files._asdict()}) as front:
            assert [(await front.complete(ids(100))).matched for _ in range(2)] == [0, 96]
            assert (await front.ranks())["a/0"]["connected"]
        for lacking in ({"ca": files.ca}, files._asdict() | {"ca": Files.issue(tmp_path / "other").ca}):
            async with running(endpoint | {"tls": lacking}, wait=False) as front:
                await front.router.scheduler.pools[0].monitors[0].has_checked.wait()
                assert (await front.complete("x")).status == 503


async def test_a_reload_rotates_the_listeners_certificate(files, tmp_path):
    async with Stub() as engine, aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        data = configuration(engine.url, tls=files.listening())
        async with Router(load(data)) as router:
            await until(lambda: router.scheduler.catalog.is_ready)
            old = files.client()
            async with session.post(router.url + "/v1/completions", json={}, ssl=old) as response:
                assert response.status == 200
            Files.issue(tmp_path)
            await router.reload(load(data))
            async with session.post(router.url + "/v1/completions", json={}, ssl=files.client()) as response:
                assert response.status == 200
            with pytest.raises(aiohttp.ClientConnectorCertificateError):
                await session.get(router.url + "/health", ssl=old)


def test_a_key_of_another_certificate_is_refused_offline(files, tmp_path):
    tls = files.listening(key=Files.issue(tmp_path / "other").key)
    with pytest.raises(ConfigError, match="tls: these files cannot be used"):
        load(configuration("http://127.0.0.1:1", tls=tls))
