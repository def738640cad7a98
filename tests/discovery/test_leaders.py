"""Replicas of several pods, of which only the first serves the API."""

from adp_router.config.schema import EndpointConfig
from adp_router.discovery.searches import look
from tests.support.apiserver import LWS, group_pod, pod


async def found(api):
    template = EndpointConfig.model_validate({"url": "http://pod:8000", "discover": api.discover(**LWS)})
    return {one.url: (one.cache.nodes, one.first_rank) for one in await look(template)}


async def test_each_leader_has_its_own_groups_pods_as_its_nodes_in_order(api):
    addresses = [[f"10.0.{group}.{20 - index}" for index in range(12)] for group in range(3)]
    for group, own in enumerate(addresses):
        api.put(*(group_pod(group, index, address, size=12) for index, address in enumerate(own)))
    assert await found(api) == {f"http://{own[0]}:8000": (tuple(own), None) for own in addresses}


async def test_a_group_is_not_used_while_a_pod_is_missing_or_not_ready(api):
    api.put(group_pod(0, 0, "10.0.0.1"), group_pod(1, 1, "10.0.1.2"))
    api.put(group_pod(2, 0, "10.0.2.1"), group_pod(2, 1, "10.0.2.2", ready=False))
    api.put(group_pod(3, 0, "10.0.3.1", size=""), group_pod(3, 2, "10.0.3.3", size=""))
    api.put(pod("of-no-group", "10.0.4.1", labels={LWS["index_label"]: "0"}))
    assert await found(api) == {}
    api.put(group_pod(0, 1, "10.0.0.2"))
    assert await found(api) == {"http://10.0.0.1:8000": (("10.0.0.1", "10.0.0.2"), None)}
