"""Tenants behind a gateway: their keys and salts, and whose word on them counts."""

import asyncio

import pytest

from tests.support.gateway import BUFFERED, DUPLEX, NONE, PICKER, Pick, completion, picking
from tests.support.routers import configuration, ids, load
from tests.support.split_pools import last_line
from tests.support.waiting import Clock, until

ACME, ZETA = {"authorization": "Bearer acme-key"}, {"x-api-key": "zeta-key"}
FAIRNESS_IDS = ["x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id"]
OBJECTIVES = ["x-llm-d-inference-objective", "x-gateway-inference-objective"]
HERE, ELSEWHERE = {"networks": ["127.0.0.1"]}, {"networks": ["10.0.0.0/8"]}


def tenants(**more):
    keys = [{"name": "acme", "api_key": "acme-key"}, {"name": "zeta", "api_key": "zeta-key"}]
    return {"secret": "first-secret", "keys": keys, **more}


@pytest.mark.parametrize("mode", [DUPLEX, BUFFERED])
async def test_an_engine_gets_from_the_gateway_what_it_gets_from_the_proxy(engine, mode):
    body = completion(ids(40), cache_salt="mine", priority=-9, data_parallel_rank=1)
    routing = {"x-gateway-model-name": "emulated", "x-envoy-internal": "true"}
    headers = ACME | {"x-secret-switch": "1", "x-session-id": "one", "x-request-id": "r", "user-agent": "u"} | routing
    async with picking(engine.url, tenants=tenants()) as (router, gateway):
        pick = await gateway.stream(mode).ask(body, headers, "/v1/completions?switch=1")
        assert (await gateway.ask(body, ZETA)).json["cache_salt"] != pick.json["cache_salt"]
        await router.post(body, headers=headers | {"accept": ""})
    (seen,) = engine.seen
    expected = {name.lower(): value for name, value in seen.headers.items() if name.lower() not in ("host", "accept")}
    assert {
        name: value for name, value in pick.headers.items() if name[0] != ":" and "destination" not in name
    } == expected | routing
    assert (pick.body, pick.headers[":path"]) == (seen.body, seen.path)
    assert pick.json.keys() == {"model", "prompt", "max_tokens", "cache_salt"}


@pytest.mark.parametrize("mode", [DUPLEX, BUFFERED])
async def test_without_a_key_no_body_is_waited_for(engine, mode):
    async with picking(engine.url, tenants=tenants()) as (_, gateway):
        stream = gateway.stream(mode)
        await stream.open(route="/v1/messages")
        assert (await stream.picked(None)).json["error"]["type"] == "authentication_error"
        assert (await gateway.ask(None, None, "/v1/models", "GET")).status == 401


async def test_a_tenants_response_ids_are_sealed(engine):
    async with picking(engine.url, tenants=tenants()) as (_, gateway):
        stream = gateway.stream()
        await stream.ask({"input": "x"}, ACME, "/v1/responses")
        assert "content-length" not in await stream.head(200, {"content-length": 16})
        sealed = (await stream.piece(b'{"id": "resp_1"}', is_last=True)).split(b'"')[3].decode()
        following = {"input": "y", "previous_response_id": sealed}
        assert sealed != "resp_1"
        assert (await gateway.ask(following, ACME, "/v1/responses")).json["previous_response_id"] == "resp_1"
        assert (await gateway.ask(following, ZETA, "/v1/responses")).status == 404


@pytest.mark.parametrize("header", FAIRNESS_IDS)
@pytest.mark.parametrize(
    ("proof", "tenant"),
    [
        (HERE, "zeta"),
        (None, "acme"),
        (ELSEWHERE, "acme"),
        ({"tokens": ["gateway-token"]}, "acme"),
        (HERE | {"header": "x-team"}, "acme"),
    ],
)
async def test_a_fairness_id_names_the_tenant_only_from_a_gateway_that_is_trusted_with_it(
    engine, header, proof, tenant
):
    async with picking(engine.url, tenants=tenants(gateway=proof)) as (router, gateway):
        stream = gateway.stream()
        await stream.ask(completion(), ACME | {header: "zeta"})
        await stream.reply({})
        await router.complete("x", ACME | {header: "zeta"})
        await last_line(router, 2)
    assert [line["tenant"] for line in router.lines] == [tenant, "acme"]


@pytest.mark.parametrize("header", OBJECTIVES)
@pytest.mark.parametrize(("proof", "first"), [(HERE, 1), (ELSEWHERE, 0)])
async def test_an_objective_goes_first_only_from_a_trusted_gateway(engine, header, proof, first):
    settings = {"tenants": tenants(gateway=proof | {"objectives": {"urgent": 10}})}
    async with picking(engine.url, pool={"policy": {"preset": "default", "max_active": 1}}, **settings) as (
        router,
        gateway,
    ):
        running, waiting = gateway.stream(), []
        await running.ask(completion(), ACME)
        for objective in ("unknown", "urgent"):
            waiting.append(asyncio.create_task(gateway.ask(completion(), ACME | {header: objective})))
            await until(lambda: router.router.scheduler.pools[0].dispatcher.waiting_requests == len(waiting))
        await running.reply({})
        done, (left,) = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        left.cancel()
    assert done == {waiting[first]}


async def test_a_tenants_limit_counts_until_the_reply_has_ended(engine):
    async with picking(engine.url, tenants=tenants(defaults={"max_concurrent": 1})) as (_, gateway):
        stream = gateway.stream()
        await stream.ask(completion(), ACME)
        assert (await gateway.ask(completion(), ACME)).status == 429
        await stream.reply({})
        assert (await gateway.ask(completion(), ACME)).destination


@pytest.mark.parametrize("ending", ["estimate", "pool is removed"])
async def test_a_tenants_limit_also_counts_a_reply_that_the_gateway_has_let_go(engine, ending):
    settings = {"tenants": tenants(defaults={"max_concurrent": 1})}
    async with picking(engine.url, clock=(clock := Clock()), **settings) as (router, gateway):
        stream = gateway.stream(DUPLEX, NONE)
        await stream.ask(completion(stream=True), ACME)
        stream.close()
        await last_line(router)
        assert (await gateway.ask(completion(), ACME)).error_code == "concurrency_limit"
        if ending == "pool is removed":
            renamed = configuration(engine.url, pool={"model": "emulated"}, extproc=PICKER, **settings)
            await router.router.reload(load(renamed))
        clock.now_s += 1

        async def is_picked():
            return isinstance(await gateway.ask(completion(), ACME), Pick)

        await until(is_picked)
