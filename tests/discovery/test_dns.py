"""Endpoints by DNS name, and what a template makes of an address."""

import socket
import ssl

import pytest
import trustme

from adp_router.config.schema import EndpointConfig
from adp_router.discovery import dns
from adp_router.discovery.found import Found, endpoint_of
from adp_router.discovery.searches import look
from tests.support.discovering import A, B, C, engines_on_one_port, settles_on, template
from tests.support.routers import ids, running
from tests.support.waiting import until

DNS = {"source": "dns", "interval": "10ms"}


@pytest.fixture
def addresses(monkeypatch):
    """What any name resolves to. While it is empty, the resolver fails."""
    answer = []

    async def resolve(host):
        if not answer:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure")
        return list(answer)

    monkeypatch.setattr(dns, "resolve", resolve)
    return answer


async def test_the_systems_resolver_is_asked_for_the_urls_host(engines):
    found = await look(EndpointConfig(url=f"http://localhost:{engines[0].port}", discover=DNS))
    assert [(endpoint.name, endpoint.url) for endpoint in found] == [(f"{A}:{engines[0].port}", engines[0].url)]


async def test_addresses_come_and_go_and_outlast_the_resolver(engines, addresses, caplog):
    addresses[:] = B, A, A, "::1"
    async with running(template(engines, DNS)) as client:
        await settles_on(client, A, B)
        addresses.clear()
        await until(lambda: "pod cannot be resolved" in caplog.text)
        assert (await client.complete(ids(64))).status == 200
        addresses[:] = C, B
        await settles_on(client, B, C)


async def test_an_address_that_returns_starts_afresh(engines, addresses):
    addresses[:] = [A]
    async with running(template(engines, DNS)) as client:
        await client.complete(ids(256))
        assert (await client.complete(ids(256))).matched
        for address in (B, A):
            addresses[:] = [address]
            await settles_on(client, address)
        assert not (await client.complete(ids(256))).matched


@pytest.mark.parametrize(
    ("host", "tls", "status"), [("pod", {}, 200), ("other", {}, 503), ("other", {"server_name": "pod"}, 200)]
)
async def test_a_certificate_is_checked_against_the_name_as_written(addresses, tmp_path, host, tls, status):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("pod").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    addresses[:] = [B]
    async with engines_on_one_port(ssl=context) as engines:
        keys = {"url": f"https://{host}:{engines[0].port}", "tls": {"ca": str(tmp_path / "ca.pem"), **tls}}
        async with running(template(engines, DNS, **keys), wait=False) as client:
            (monitor,) = await until(lambda: client.router.scheduler.pools[0].monitors)
            await monitor.has_checked.wait()
            assert (await client.complete(ids(64))).status == status


def test_every_address_of_a_template_gets_the_host_that_was_found():
    cache = {"address": "tcp://pod:5557", "replay": "tcp://pod:5600"}
    made = endpoint_of(EndpointConfig(url="http://pod:8000/base", cache=cache, discover=DNS), Found("a", "fd00::7"))
    assert (made.name, made.url) == ("a:8000", "http://[fd00::7]:8000/base")
    assert (made.cache.address, made.cache.replay) == ("tcp://[fd00::7]:5557", "tcp://[fd00::7]:5600")

    sidecar = EndpointConfig(url="http://pod", engine="adp-router", cache={"url": "http://pod:9"}, discover=DNS)
    made = endpoint_of(sidecar, Found("a", B))
    assert (made.name, made.url, made.probe_url) == ("a", f"http://{B}", f"http://{B}:9")
