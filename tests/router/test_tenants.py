"""Tenants cannot see each other, and cannot steer an engine."""

import asyncio
import json
import logging
import math
import re

import anthropic
import openai
import pytest
from aiohttp import web

from adp_router.prompts.apis import Api
from adp_router.request.isolation import STEERING_FIELDS
from adp_router.sim.emulator import Emulator
from tests.support.routers import CHAT, COMPLETIONS, configuration, ids, load, running, through
from tests.support.stubs import SSE, Stub
from tests.support.waiting import Clock, until
from tests.support.wire import exchange, post_head

ACME, ZETA = {"authorization": "Bearer acme-key"}, {"x-api-key": "zeta-key"}
RECENT = {"/version": {"version": "0.32.0"}}


def tenants(acme=None, **more):
    keys = [
        {"name": "acme", "api_key": ["acme-key", "acme-old"], **(acme or {})},
        {"name": "zeta", "api_key": "zeta-key"},
    ]
    return {"secret": "first-secret", "keys": keys, **more}


@pytest.fixture
async def engine():
    async with Stub(routes=RECENT) as engine:
        yield engine


async def test_a_tenant_never_hits_anothers_cache_and_the_prediction_knows_it():
    async with Emulator(ranks=2, speed=math.inf) as ranks:
        async with running({"url": ranks.url, "cache": {"source": "probe"}}, tenants=tenants()) as router:
            calls = [(ACME, None), (ZETA, None), (ACME, "mine"), (ZETA, "mine"), (ACME, None), (ZETA, "mine")]
            replies = [await router.complete(ids(100), key, cache_salt=salt) for key, salt in calls]
    assert [reply.cached for reply in replies] == [reply.matched for reply in replies] == [0, 0, 0, 0, 96, 96]


@pytest.mark.parametrize(
    "headers", [{}, {"authorization": "Bearer wrong"}, {"authorization": "acme-key"}, {"x-tenant": "acme"}]
)
async def test_without_a_key_nothing_is_served(engine, headers):
    async with running(engine.url, tenants=tenants()) as router:
        assert (await router.complete("x", headers)).error_code == "invalid_api_key"
        assert (await router.post({}, "/v1/messages", headers)).json["error"]["type"] == "authentication_error"
        assert (await router.call("GET", router.url + "/v1/models", headers=headers)).status == 401
        assert (await router.call("GET", router.url + "/health")).status == 200
    assert not engine.seen


async def test_both_sdks_present_their_key_and_the_engine_sees_only_its_own(engine):
    async with running({"url": engine.url, "api_key": "engine-key"}, tenants=tenants()) as router:
        async with openai.AsyncOpenAI(base_url=router.url + "/v1", api_key="acme-old") as client:
            await client.chat.completions.create(model="m", messages=[])
        async with anthropic.AsyncAnthropic(base_url=router.url, api_key="acme-key") as client:
            await client.messages.create(model="m", messages=[], max_tokens=1)
    assert len({seen.json["cache_salt"] for seen in engine.seen}) == 1
    assert {seen.headers["authorization"] for seen in engine.seen} == {"Bearer engine-key"}
    assert "acme" not in repr(engine.seen)


async def test_the_salt_is_the_only_change_to_a_plain_body(engine):
    body = b' {\n"prompt" : "x\\u0041", "n": 1.50 }'
    async with running(engine.url, tenants=tenants()) as router:
        await router.post(body, headers=ACME)
    assert re.sub(rb'"cache_salt":"[0-9a-f]{64}",', b"", engine.seen[0].body, count=1) == body != engine.seen[0].body


@pytest.mark.parametrize(
    "template",
    [
        '{"prompt":"x","cache_salt":"SALT"}',
        '{"prompt":"x","cache\\u005fsalt":"SALT"}',
        '{"cache_salt":"SALT","prompt":"x","cache_salt":"SALT"}',
        '{"cache_salt":"SALT","prompt":"x","cache_salt":null}',
        '{"prompt":"x","cache_salt":["SALT"]}',
        '{"prompt":"x","extra_key":"SALT"}',
        '{"prompt":"x","cache_salt":"SALT","n":NaN}',
        '\ufeff{"prompt":"x","cache_salt":"SALT"}',
        '[{"prompt":"x","cache_salt":"SALT"}]',
        "{}",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-32-be"])
async def test_no_way_of_writing_a_body_gets_anothers_salt_or_none(engine, template, encoding):
    async with running(engine.url, tenants=tenants()) as router:
        await router.complete("x", ACME)
        stolen = engine.seen.pop().json["cache_salt"]
        reply = await router.post(template.replace("SALT", stolen).encode(encoding), headers=ZETA)
    if reply.status == 400:
        assert not engine.seen
    else:
        (seen,) = engine.seen
        salts = [value for key, value in json.loads(seen.body, object_pairs_hook=list) if key == "cache_salt"]
        assert len(salts) == 1
        assert re.fullmatch("[0-9a-f]{64}", salts[0])
        assert stolen.encode() not in seen.body


async def test_what_steers_an_engine_does_not_reach_it(engine):
    fields = dict.fromkeys([*STEERING_FIELDS, "bootstrap_host", "bootstrap_room"], "1")
    names = ["x-data-parallel-rank", "x_data_parallel_rank", "x-override-priority", "x-vllm-priority", "x-adp-rank"]
    headers = ACME | dict.fromkeys(names, "1") | {"content-type": "multipart/form-data", "traceparent": "t"}
    async with running(engine.url, tenants=tenants()) as router:
        await router.post({"prompt": "x", **fields, "x_new": {"priority": 1}}, COMPLETIONS + "?priority=1", headers)
    (seen,) = engine.seen
    assert (seen.path, list(seen.json)) == (COMPLETIONS, ["prompt", "x_new", "cache_salt"])
    assert not any(name in seen.headers for name in [*names, "authorization"])
    assert (seen.headers["content-type"], seen.headers["traceparent"]) == ("application/json", "t")


@pytest.mark.parametrize("image", [{"image_url": None, "uuid": "u"}, {"image_url": {"url": "x", "content_hash": "h"}}])
async def test_media_cannot_be_named_by_a_shared_id(engine, image):
    messages = [{"role": "user", "content": [{"type": "image_url", **image}]}]
    async with running(engine.url, tenants=tenants()) as router:
        assert (await router.post({"messages": messages}, headers=ACME)).error_code == "cannot_isolate"


async def test_conversation_ids_are_each_tenants_own(engine):
    body = {"prompt": "x", "session_id": "s1", "conversation_params": {"conversation_id": "s1"}}
    async with running({"url": engine.url, "ranks": 4}, pool={"policy": "conversation"}, tenants=tenants()) as router:
        ranks = [(await router.post(body, headers=key | {"x-session-id": "s1"})).rank for key in (ACME, ZETA, ACME)]
    names = [
        {seen.headers["x-session-id"], seen.json["session_id"], seen.json["conversation_params"]["conversation_id"]}
        for seen in engine.seen
    ]
    assert ranks[0] == ranks[2] != ranks[1]
    assert names[0] == names[2] != names[1]
    assert len(names[0]) == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_can_be_followed_only_by_its_tenant_on_any_router_and_after_a_rotation(stream):
    async def reply(request):
        asked = json.loads(request["body"])
        answer = {
            "id": "resp_1",
            "previous_response_id": asked.get("previous_response_id"),
            "metadata": asked.get("metadata"),
        }
        if not stream:
            return web.json_response(answer)
        return web.Response(text=f"data: {json.dumps(answer)}\n\n", headers=SSE)

    async def ask(router, key, **fields):
        reply = await router.post({"input": "x", **fields}, "/v1/responses", key)
        return json.loads(reply.body.removeprefix(b"data: ")) if reply.status == 200 else reply.status

    rotated = tenants() | {"secret": ["second-secret", "first-secret"]}
    async with (
        Stub(reply) as engine,
        running(engine.url, tenants=tenants()) as one,
        running(engine.url, tenants=rotated) as other,
    ):
        first = await ask(one, ACME, metadata={"id": "resp_2"})
        assert first["metadata"] == {"id": "resp_2"}
        assert (await ask(other, ACME, previous_response_id=first["id"]))["previous_response_id"] == first["id"]
        assert engine.seen[-1].json["previous_response_id"] == "resp_1"
        for theirs in (first["id"], "resp_1"):
            assert await ask(one, ZETA, previous_response_id=theirs) == 404
    assert len(engine.seen) == 2
    assert engine.seen[0].json["cache_salt"] != engine.seen[1].json["cache_salt"]


async def test_a_tenants_adapter_does_not_exist_for_others(engine):
    engine.routes["/v1/models"] = {"data": [{"id": "m"}, {"id": "own", "parent": "m"}, {"id": "open", "parent": "m"}]}
    async with running(
        {"url": engine.url, "engine": "sglang"}, pool={"model": "m"}, tenants=tenants({"adapters": ["own"]})
    ) as router:
        for key, status, listed in ((ACME, 200, ["m", "own", "open"]), (ZETA, 404, ["m", "open"])):
            for fields in ({"model": "own"}, {"model": "m:own"}, {"model": "m", "lora_path": "own"}):
                assert (await router.complete("x", key, **fields)).status == status
            models = (await router.call("GET", router.url + "/v1/models", headers=key)).json["data"]
            assert [model["id"] for model in models] == listed
        assert (await router.complete("x", ZETA, model="m", lora_path=["own"])).status == 400


@pytest.mark.parametrize(("kind", "route"), [("llamacpp", CHAT), ("trtllm", COMPLETIONS), ("sglang", "/v1/embeddings")])
async def test_an_engine_that_ignores_salts_is_refused_unless_it_is_named(engine, kind, route):
    endpoint = {"url": engine.url, "engine": kind}
    async with running(endpoint, tenants=tenants()) as router:
        assert (await router.post({"prompt": "x"}, route, ACME)).error_code == "isolation_unavailable"
    async with (
        Stub(routes=RECENT) as safe,
        running(endpoint, safe.url, pool={"policy": "round-robin"}, tenants=tenants()) as router,
    ):
        assert {(await router.post({"prompt": "x"}, route, ACME)).rank for _ in range(4)} == {"b/0"}
        assert all("cache_salt" in seen.json for seen in safe.seen)
    assert not engine.seen
    async with running(endpoint, tenants=tenants(allow_unsalted=[kind])) as router:
        assert (await router.post({"prompt": "x"}, route, ACME)).status == 200
    assert ("cache_salt" in engine.seen[0].json) == (kind != "trtllm")


@pytest.mark.parametrize("through_sidecar", [False, True])
@pytest.mark.parametrize(
    ("kind", "version", "status"),
    [
        *(("vllm", version, 403) for version in ("0.26.0", "0.9.2", "dev", None)),
        *(("vllm", version, 200) for version in ("0.27.0", "0.32.0+cpu", "0.100.1", "1.0.0")),
        *(("sglang", version, 403) for version in ("0.5.23", "0.5.10.post1", None)),
        ("sglang", "1.0.1", 200),
    ],
)
async def test_messages_reach_only_a_release_that_takes_their_salt(kind, version, status, through_sidecar):
    routes = {key: {"version": version} for key in ("/version", "/server_info")} if version else {}
    async with Stub(routes=routes) as engine, running(endpoint := {"url": engine.url, "engine": kind}) as sidecar:
        endpoint = through(sidecar) if through_sidecar else endpoint
        async with running(endpoint, tenants=tenants()) as router:
            assert (await router.post({"messages": []}, "/v1/messages", ACME)).status == status
            assert len(engine.seen) == (status == 200)
            assert (await router.post({"messages": []}, CHAT, ACME)).status == 200
        async with running(endpoint, tenants=tenants(allow_unsalted=[kind])) as router:
            assert (await router.post({"messages": []}, "/v1/messages", ACME)).status == 200


@pytest.mark.parametrize("through_sidecar", [False, True])
async def test_a_tenant_named_by_a_gateway_has_one_salt_on_every_path(through_sidecar):
    probes = []

    async def probe(request):
        probes.append(json.loads(request["body"])["cache_salt"])
        return web.json_response({"ranks": [{"rank": 0, "matched_tokens": 0}]})

    settings = tenants(gateway={"tokens": ["gateway-key"]})
    vouched = {"authorization": "Bearer gateway-key", "x-tenant": "acme"}
    async with Stub(routes={"/v1/probe": probe} | RECENT) as engine:
        endpoint = {"url": engine.url, "cache": {"source": "probe"}}
        async with running(endpoint, tenants=tenants(), admin={"tokens": {"peer": ["p"], "admin": ["a"]}}) as sidecar:
            if through_sidecar:
                endpoint = through(sidecar, token="p")
            async with running(endpoint, tenants=settings) as router:
                probes.clear()  # of the empty one that asks for the peer token
                for api in Api:
                    assert (await router.post({"prompt": ids(40), "input": "x"}, api.value, vouched)).status == 200
                await router.complete(ids(40), ACME)
    assert len(probes) == len(engine.seen) == len(Api) + 1
    assert len({*probes, *(seen.json["cache_salt"] for seen in engine.seen)}) == 1


async def test_only_the_gateway_may_name_a_tenant(engine):
    near, far = {"networks": ["127.0.0.0/8"]}, {"networks": ["10.0.0.0/8"]}
    for gateway, tenant in ((near, "new"), (far, "zeta"), (near | {"tokens": "t"}, "zeta")):
        async with running(engine.url, tenants=tenants(gateway=gateway)) as router:
            await router.complete("x", ZETA | {"x-tenant": "new"})
            assert router.lines[0]["tenant"] == tenant
            twice = await exchange(router.url, post_head(2, "x-tenant: a", "x-tenant: b") + b"{}")
            assert twice[9:12] == (b"400" if gateway is near else b"401")


async def test_a_tenants_concurrency_is_limited_and_nobody_elses(engine):
    engine.gate.clear()
    async with running(engine.url, tenants=tenants({"max_concurrent": 4})) as router:
        held = asyncio.gather(*(router.complete("x", key) for key in [ACME] * 4 + [ZETA] * 6))
        await until(lambda: engine.active == 10)
        refused = await router.complete("x", ACME)
        assert (refused.status, refused.error_code, refused.headers["retry-after"]) == (429, "concurrency_limit", "1")
        engine.gate.set()
        await held
        assert (await router.complete("x", ACME)).status == 200


async def test_a_tenants_rate_is_limited(engine):
    clock = Clock()
    async with running(engine.url, tenants=tenants(defaults={"max_rate": "6/m", "burst": 2}), clock=clock) as router:
        replies = [await router.complete("x", key) for key in (ACME, ACME, ZETA, ACME, ACME)]
        assert [reply.status for reply in replies] == [200, 200, 200, 429, 429]
        assert replies[-1].headers["retry-after"] == "10"
        clock.now_s += 10
        assert [(await router.complete("x", ACME)).status for _ in range(2)] == [200, 429]


@pytest.mark.parametrize(("acme", "order"), [({"priority": 1}, "aaazzz"), ({}, "zazaza")])
async def test_the_queue_serves_by_priority_and_then_by_share(engine, acme, order):
    engine.gate.clear()
    pool = {"policy": {"preset": "default", "max_active": 1}}
    async with running(engine.url, pool=pool, tenants=tenants(acme), clock=Clock()) as router:
        replies = [asyncio.create_task(router.complete("-", ZETA))]
        await until(lambda: engine.active)
        for letter, key in [("z", ZETA)] * 3 + [("a", ACME)] * 3:
            replies.append(asyncio.create_task(router.complete(letter, key)))
            await until(lambda: len(router.router.scheduler.pools[0].dispatcher.waiting) == len(replies) - 1)
        engine.gate.set()
        await asyncio.gather(*replies)
    assert "".join(seen.json["prompt"] for seen in engine.seen[1:]) == order


async def test_salts_keys_and_prompts_reach_no_log_metric_or_recording(engine, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    recording = tmp_path / "trace.jsonl"
    async with running(engine.url, tenants=tenants(), record={"file": str(recording)}) as router:
        await router.complete("private words " * 50, ACME, cache_salt="own-salt")
        await router.post({"messages": "private words"}, headers=ACME)
        await router.complete("private words", {"authorization": "Bearer wrong-key"})
        shown = [router.lines, (await router.admin("/metrics")).body, await router.ranks(), router.router.config]
    text = repr([*shown, caplog.text, recording.read_text()])
    for secret in ("private", "own-salt", "acme-key", "wrong-key", "first-secret", engine.seen[0].json["cache_salt"]):
        assert secret not in text
    assert "hash_ids" in text


async def test_a_revoked_key_ends_with_the_reload(engine):
    async with running(engine.url, tenants=tenants()) as router:
        await router.complete("x", ACME)
        await router.router.reload(load(configuration(engine.url, tenants=tenants({"api_key": "acme-new"}))))
        assert (await router.complete("x", ACME)).status == 401
        assert (await router.complete("x", {"x-api-key": "acme-new"})).status == 200
    assert engine.seen[0].json["cache_salt"] == engine.seen[1].json["cache_salt"]


async def test_a_body_with_very_many_fields_is_refused(engine):
    async with running(engine.url, tenants=tenants()) as router:
        body = {f"bootstrap_{number}": 1 for number in range(1025)}
        assert (await router.post(body, headers=ACME)).error_code == "cannot_isolate"


@pytest.mark.parametrize("token", ["p", None])
async def test_a_sidecar_hides_no_engine_that_ignores_salts_and_no_way_to_name_an_adapter(engine, token):
    admin = {"tokens": {"peer": ["p"], "admin": ["a"]}}
    async with running({"url": engine.url, "engine": "llamacpp"}, admin=admin) as sidecar:
        endpoint = through(sidecar, token=token)
        async with running(endpoint, tenants=tenants({"adapters": ["own"]})) as front:
            assert (await front.complete("x", ACME)).error_code == "isolation_unavailable"
            assert (await front.complete("x", ZETA, model="base:own")).error_code == "model_not_found"
    assert not engine.seen
