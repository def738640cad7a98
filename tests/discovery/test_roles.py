"""Pods that have their role from a label."""

import pytest

from adp_router.config.schema import EndpointConfig
from adp_router.discovery.searches import look
from tests.support.apiserver import LWS, group_pod, pod
from tests.support.discovering import A, B, C, settles_on, template
from tests.support.routers import ids, running
from tests.support.sides import PARAMS
from tests.support.stubs import usage
from tests.support.waiting import until

LABEL = "llm-d.ai/role"


async def roles(api, role=None, **keys):
    entry = {"url": "http://pod:8000", "role": role, "discover": api.discover(role_label=LABEL, **keys)}
    return {one.name.partition(":")[0]: one.role for one in await look(EndpointConfig.model_validate(entry))}


def labelled(one, value):
    one["metadata"]["labels"][LABEL] = value
    return one


@pytest.mark.parametrize(
    ("value", "role"),
    [
        *((role, role) for role in ("prefill", "decode", "both")),
        ("encode-prefill", "prefill"),
        ("prefill-decode", "both"),
        ("encode-prefill-decode", "both"),
    ],
)
@pytest.mark.parametrize("of_entry", [None, "decode"])
async def test_the_label_gives_the_role_and_a_pod_without_it_has_the_entrys(api, value, role, of_entry):
    api.put(labelled(pod("a", A), value), pod("b", B))
    assert await roles(api, of_entry) == {"a": role, "b": of_entry}


@pytest.mark.parametrize("value", ["encode", "Prefill", ""])
async def test_a_pod_with_an_unknown_value_is_left_out_with_one_warning(api, engines, caplog, value):
    api.put(labelled(pod("a", A), value), pod("b", B))
    async with running(template(engines, api.discover(role_label=LABEL))) as client:
        await settles_on(client, "b")
        api.put(pod("c", C))
        await settles_on(client, "b", "c")
        api.put(labelled(api.pods["a"], "decode"))
        await settles_on(client, "a", "b", "c")
    assert caplog.text.count(f"Pod a is left out, as its label {LABEL} is {value!r}") == 1


async def test_a_group_has_its_leaders_role(api):
    for group, values in enumerate([("prefill", "worker"), ("decode", "prefill"), ("leader", "decode")]):
        api.put(*(labelled(group_pod(group, at, f"10.0.{group}.{at + 1}"), one) for at, one in enumerate(values)))
    assert await roles(api, **LWS) == {"group-0": "prefill", "group-1": "decode"}


async def test_a_changed_label_moves_the_legs(api, engines):
    for engine in engines:
        engine.reply = {"choices": [{"text": "ok"}], "usage": usage(), PARAMS: {"do_remote_prefill": True}}
    api.put(labelled(pod("a", A), "prefill"), labelled(pod("b", B), "decode"))
    entry = template(engines, api.discover(role_label=LABEL))
    async with running(entry, pool={"transfer": {"conditional": False}}) as client:
        await settles_on(client, "a", "b")
        assert (await client.complete(ids(64))).rank == "e.b/0"
        api.put(labelled(api.pods["a"], "decode"), labelled(api.pods["b"], "prefill"))
        fleet = client.router.scheduler.pools[0].fleet
        await until(lambda: [rank.role for rank in fleet.ranks] == ["decode", "prefill"])
        assert (await client.complete(ids(64))).rank == "e.a/0"
    is_decode_leg = [[seen.json[PARAMS]["do_remote_prefill"] for seen in engine.seen] for engine in engines[:2]]
    assert is_decode_leg == [[False, True], [True, False]]
