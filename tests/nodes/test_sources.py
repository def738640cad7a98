"""Where each rank's events are sought, and what the router and doctor say when some are elsewhere."""

from urllib.parse import urlsplit

import pytest

from adp_router.config.schema import EndpointConfig
from adp_router.doctor.examination import examine
from adp_router.doctor.findings import Grade
from adp_router.engines import announcements, nodes
from adp_router.fleet.sources import event_sources, missing_nodes
from tests.support.mirrors import until_ranks
from tests.support.publishers import Publisher, free_address
from tests.support.routers import configuration, load, running
from tests.support.stubs import Stub, usage
from tests.support.waiting import until

URL = "http://10.0.0.1:8000"


def of_vllm(*endpoints, url=URL):
    reply = {rank: {"endpoint": f"tcp://{endpoint}"} for rank, endpoint in enumerate(endpoints)}
    return announcements.of_vllm(url, reply).sources


def server_info(ranks, nnodes, **more):
    events = {"endpoint_port_base": 5557, "replay_endpoint_port_base": 5600, "dp_size": ranks}
    return {"nnodes": nnodes, "kv_events": events, **more}


def endpoint(**cache):
    return EndpointConfig.model_validate({"url": URL, "cache": cache})


@pytest.mark.parametrize(
    ("announced", "host"),
    [
        ("10.0.0.2", "10.0.0.2"),
        ("100.64.3.4", "100.64.3.4"),
        ("[fd00::2]", "[fd00::2]"),
        *((other, "10.0.0.1") for other in ("203.0.113.9", "169.254.1.1", "[fe80::1]", "[::ffff:192.0.2.9]", "node2")),
    ],
)
def test_an_announcement_leads_to_no_other_host_but_a_private_address(announced, host):
    sources = of_vllm("10.0.0.1:41873", f"{announced}:36121")
    assert [(one.address, one.bind) for one in sources] == [
        ("tcp://10.0.0.1:41873", False),
        (f"tcp://{host}:36121", False),
    ]


@pytest.mark.parametrize("loopback", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
def test_a_remote_endpoint_cannot_name_the_routers_loopback(loopback):
    assert of_vllm("10.0.0.1:41873", f"{loopback}:36121") == ()


def test_ports_that_were_picked_are_told_from_those_to_which_ranks_connect():
    local = "http://127.0.0.1:8000"
    assert of_vllm("10.0.0.9:5557", "10.0.0.9:5558") == ()
    assert [one.bind for one in of_vllm("127.0.0.1:5557", "127.0.0.1:5558", url=local)] == [True, True]
    assert [one.bind for one in of_vllm("127.0.0.1:41873", "127.0.0.1:36121", url=local)] == [False, False]
    assert of_vllm("10.0.0.1:41873", url=local) == (("tcp://10.0.0.1:41873", None, False, 0, 1),)


@pytest.mark.parametrize(
    ("ranks", "pp_size", "hosts"), [(8, 1, "aabbccdd"), (2, 1, "ac"), (1, 1, "a"), (4, 2, "aabb"), (2, 4, "aa")]
)
def test_sglangs_ranks_are_on_the_nodes_of_its_first_stage(ranks, pp_size, hosts):
    announced = announcements.of_sglang(URL, server_info(ranks, 4, pp_size=pp_size), 1).sources
    sources = event_sources(endpoint(nodes=list("abcd")), ranks, announced)
    assert [one[:2] for one in sources] == [
        (f"tcp://{host}:{5557 + rank}", f"tcp://{host}:{5600 + rank}") for rank, host in enumerate(hosts)
    ]
    needs_nodes = set(hosts) != {"a"}
    advice = [missing_nodes(endpoint(nodes=list(known)), ranks, announced) for known in ("", "ab", "abcd")]
    assert list(map(bool, advice)) == [needs_nodes, needs_nodes, False]


def test_listed_nodes_share_the_ports_after_a_configured_address():
    config = endpoint(address="tcp://10.0.0.1:5557", nodes=["203.0.113.9", "fd00::2"])
    assert [one.address.removeprefix("tcp://") for one in event_sources(config, 4, ())] == [
        *("203.0.113.9:5557", "203.0.113.9:5558"),
        *("[fd00::2]:5559", "[fd00::2]:5560"),
    ]


async def events_finding(entry, **top):
    findings = [finding async for _, finding in examine(load(configuration(entry, **top)), 0.05)]
    return next(finding for finding in findings if finding.check == "events")


async def test_doctor_says_what_to_add_when_sglang_has_more_nodes():
    async with Stub({"usage": usage()}, {"/server_info": server_info(4, 2)}) as engine:
        finding = await events_finding({"url": engine.url, "engine": "sglang"}, pool={"model": "smol"})
    assert (finding.grade, "2 nodes" in finding.verdict, "cache.nodes" in finding.fix) == (Grade.FAILURE, True, True)


async def test_ranks_that_stay_apart_while_others_connect_are_reported(caplog):
    async with Publisher() as first:
        ports = [urlsplit(address).port for address in (first.address, free_address())]
        routes = {"/kv_event_sources": {rank: {"endpoint": f"tcp://*:{port}"} for rank, port in enumerate(ports)}}
        async with Stub({"usage": usage()}, routes) as engine, running(engine.url):
            await until(lambda: "No KV events of a/1" in caplog.text)
            finding = await events_finding(engine.url, pool={"model": "smol"})
    assert "cache.nodes" in caplog.text
    assert (finding.grade, "1 of 2 ranks" in finding.verdict, "cache.nodes" in finding.fix) == (
        Grade.FAILURE,
        True,
        True,
    )


async def test_a_node_is_learned_until_its_name_resolves_and_outlasts_the_resolver(monkeypatch, caplog):
    answers, asked = [], []

    async def resolve(host):
        asked.append(host)
        if not answers:
            raise OSError("no such name")
        return answers

    monkeypatch.setattr(nodes, "resolve", resolve)
    async with Publisher() as rank, Stub() as engine:
        async with running({"url": engine.url, "cache": rank.cache | {"nodes": ["worker"]}}) as router:
            await until_ranks(router, "source", ["learned"])
            assert "The node worker cannot be resolved" in caplog.text
            answers.append("127.0.0.1")
            await until_ranks(router, "connected", [True])
            answers.clear()
            asked.clear()
            await until(lambda: len(asked) > 2)
            assert (await router.ranks())["a/0"]["connected"]


@pytest.mark.parametrize(
    ("announced", "binds"),
    [("10.0.0.1:5557", True), ("10.0.0.7:41234", True), ("10.0.0.7:5557", False), ("picker.example:41234", False)],
)
def test_a_single_rank_that_sends_to_another_subscriber_is_not_taken_to_bind(announced, binds):
    assert bool(of_vllm(announced)) == binds
