"""The picker behind a real Envoy, with the configuration that is shipped."""

import asyncio
import gzip
import json
import math
from random import Random

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from adp_router.sim.emulator import Emulator
from scripts.benchmarks.envoy import filters_of
from tests.support.certificates import Files
from tests.support.envoy import MODES, behind_envoy
from tests.support.gateway import DESTINATION, address_of, completion
from tests.support.routers import COMPLETIONS, ids, running, through
from tests.support.split_pools import answered, each_protocol, last_line, servers
from tests.support.stubs import SSE, Stub, never
from tests.support.topologies import DONE, TOKEN_EVENT, answering, await_states, streaming
from tests.support.waiting import until

pytestmark = pytest.mark.envoy
each_mode = pytest.mark.parametrize("mode", MODES)
with_bodies = pytest.mark.parametrize("mode", ["duplex", "buffered"])
TENANTS = {"secret": "first-secret", "keys": [{"name": name, "api_key": name} for name in ("acme", "zeta")]}


def probed(ranks):
    return {"url": ranks.url, "cache": {"source": "probe"}}


def keeping_clients_headers(config):
    del filters_of(config)[0]


@each_mode
async def test_tenants_reach_their_warm_ranks_and_never_each_others_cache(mode):
    async with Emulator(ranks=4, speed=math.inf) as ranks:
        async with behind_envoy(probed(ranks), mode=mode, tenants=TENANTS) as router:
            keys = [{"x-api-key": name} for name in ("acme", "zeta", "acme", "zeta")]
            replies = [await router.complete(ids(2000), key) for key in keys]
            assert (await router.complete(ids(2000))).error_code == "invalid_api_key"
            await until(router.is_idle)
    assert [reply.cached for reply in replies] == [0, 0, 1984, 1984]


@each_mode
async def test_an_event_arrives_before_the_next_is_made(mode):
    turn = asyncio.Semaphore(0)

    async def reply(request):
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        for event in (TOKEN_EVENT, TOKEN_EVENT, DONE):
            await response.write(event)
            await turn.acquire()
        return response

    async with Stub(reply) as engine, behind_envoy(engine.url, mode=mode) as router:
        async with router.session.post(router.url + COMPLETIONS, json=completion(stream=True)) as response:
            for event in (TOKEN_EVENT, TOKEN_EVENT, DONE):
                assert await response.content.readexactly(len(event)) == event
                turn.release()
            assert await response.read() == b""


@with_bodies
async def test_both_sdks_are_served_and_refused_in_their_own_shapes(mode, emulated_tokenizer):
    async with Emulator(ranks=2, speed=math.inf) as ranks:
        pool = {"model": "emulated", "tokenizer": emulated_tokenizer, "request_usage": True}
        async with behind_envoy(probed(ranks), mode=mode, pool=pool, tenants=TENANTS) as router:
            asked = {"messages": [{"role": "user", "content": "rivers " * 50}], "max_tokens": 4}
            async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="acme", max_retries=0) as client:
                assert [model.id async for model in client.models.list()] == ["emulated"]
                for _ in range(2):
                    chunks = [
                        one
                        async for one in await client.chat.completions.create(model="emulated", stream=True, **asked)
                    ]
                    assert all(chunk.choices for chunk in chunks)
                with pytest.raises(openai.NotFoundError, match="is not served here"):
                    await client.chat.completions.create(model="other", **asked)
            async with anthropic.AsyncAnthropic(base_url=router.url, api_key="wrong", max_retries=0) as client:
                with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                    await client.messages.create(model="emulated", **asked)
            await last_line(router, 5)
            assert await router.metric("adp_predictions_total", outcome="exact") == 2


@with_bodies
async def test_large_and_compressed_bodies_pass_whole_both_ways(mode):
    async def echo(request):
        return web.Response(body=request["body"], content_type="application/json")

    body = json.dumps(completion("rivers " * 800_000)).encode()
    async with Stub(echo) as engine, behind_envoy(engine.url, mode=mode, limits={"body": "6MB"}) as router:
        assert (await router.post(completion("x" * 900_000))).json == completion("x" * 900_000)
        assert (await router.post(gzip.compress(body), headers={"content-encoding": "gzip"})).body == body
        async with router.session.post(router.url + COMPLETIONS, data=in_pieces(body)) as response:
            assert await response.read() == body
        async with router.session.post(router.url + COMPLETIONS, data=in_pieces(body + b" " * 500_000)) as response:
            assert response.status == 413


async def in_pieces(body):
    for at in range(0, len(body), 100_000):
        yield body[at : at + 100_000]


@each_mode
async def test_a_client_cannot_name_the_destination_even_if_envoy_lets_it(mode):
    async with Stub() as engine, Stub() as private:
        async with behind_envoy(engine.url, mode=mode, change=keeping_clients_headers) as router:
            headers = [(DESTINATION, address_of(private))] * 2 + [("x-data-parallel-rank", "1")]
            for route, status in ((COMPLETIONS, 200), ("/tokenize", 200), ("/anything", 404)):
                async with router.session.post(router.url + route, json=completion(), headers=headers) as response:
                    assert response.status == status
    assert ([seen.pin for seen in engine.seen], private.seen) == ([None, None], [])


@each_mode
async def test_envoys_own_refusals_reach_the_client(mode):
    def change(config):
        kind = "type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC"
        banned = {
            "permissions": [{"header": {"name": "x-banned", "present_match": True}}],
            "principals": [{"any": True}],
        }
        rules = {"action": "DENY", "policies": {"banned": banned}}
        filters_of(config).insert(1, {"name": "guard", "typed_config": {"@type": kind, "rules": rules}})
        config["static_resources"]["listeners"][0]["per_connection_buffer_limit_bytes"] = 100_000

    async with Stub() as engine, behind_envoy(engine.url, mode=mode, change=change) as router:
        denied = await router.complete("x", {"x-banned": "1"})
        assert (denied.status, denied.body) == (403, b"RBAC: access denied")
        assert (await router.complete("x" * 200_000)).status == (413 if "buffered" in mode else 200)
        await until(lambda: not router.router.http_worker.reception.active)


async def test_ranks_with_a_port_each():
    async with Emulator(ranks=3, rank_ports=True, speed=math.inf) as ranks:
        endpoints = [{"url": url, "replica": "one", "ranks": 1} for url in ranks.rank_urls]
        async with behind_envoy(*endpoints) as router:
            first = [await router.complete(ids(200, at)) for at in range(9)]
            again = [await router.complete(ids(200, at)) for at in range(9)]
    assert [(reply.rank, reply.matched, reply.cached) for reply in again] == [(reply.rank, 192, 192) for reply in first]


async def test_envoy_can_route_by_the_metadata_and_narrow_by_a_subset():
    async with Stub() as engine, Stub() as allowed:

        def change(config):
            hint = {
                "metadata_namespace": "envoy.lb.subset_hint",
                "value": {f"{DESTINATION}-subset": [address_of(allowed)]},
            }
            kind = "type.googleapis.com/envoy.extensions.filters.http.set_metadata.v3.Config"
            filters_of(config).insert(0, {"name": "hint", "typed_config": {"@type": kind, "metadata": [hint]}})
            key = {"key": "envoy.lb", "path": [{"key": DESTINATION}]}
            config["static_resources"]["clusters"][0]["original_dst_lb_config"] = {"metadata_key": key}

        async with behind_envoy(engine.url, allowed.url, change=change, pool={"policy": "round-robin"}) as router:
            assert [(await router.complete("x")).rank for _ in range(4)] == ["b/0"] * 4
    assert (len(engine.seen), len(allowed.seen)) == (0, 4)


async def test_envoy_reaches_the_picker_by_tls_with_its_own_certificate(tmp_path):
    ours, envoys = Files.issue(tmp_path / "ours"), Files.issue(tmp_path / "envoys")

    def change(config):
        context = {
            "alpn_protocols": ["h2"],
            "validation_context": {"trusted_ca": {"filename": ours.ca}},
            "tls_certificates": [
                {"certificate_chain": {"filename": envoys.cert}, "private_key": {"filename": envoys.key}}
            ],
        }
        kind = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext"
        socket = {"name": "tls", "typed_config": {"@type": kind, "common_tls_context": context}}
        config["static_resources"]["clusters"][1]["transport_socket"] = socket

    extproc = {"tls": ours.listening(client_ca=envoys.ca)}
    async with Stub() as engine, behind_envoy(engine.url, change=change, extproc=extproc) as router:
        assert (await router.complete("x")).rank == "a/0"


@each_protocol
async def test_a_sidecar_runs_both_legs(protocol):
    async with servers(protocol) as sides, running(*sides.endpoints(), pool=sides.pool()) as sidecar:
        async with behind_envoy(through(sidecar), pool={"model": "emulated"}) as router:
            await until(lambda: router.router.scheduler.pools[0].fleet.entries)
            for stream in (False, True):
                await answered(router, stream=stream)
            await until(router.is_idle)
        assert await sidecar.metric("adp_pairs_total", outcome="paired") == 2


@with_bodies
async def test_an_engine_that_never_answers_gives_504_and_one_that_falls_silent_is_cut(mode):
    timeouts = {"first_byte": "300ms", "silence": "300ms"}
    async with Stub(never) as engine, behind_envoy(engine.url, mode=mode, timeouts=timeouts) as router:
        assert (await router.complete("x")).error_code == "upstream_timeout"
        engine.reply = streaming(TOKEN_EVENT, then=never)
        with pytest.raises(aiohttp.ClientPayloadError):
            await router.complete("x", stream=True)
        await until(lambda: not engine.active)
        await until(router.is_idle)


@pytest.mark.parametrize("mode", ["duplex", "no bodies"])
async def test_an_engine_that_fails_with_a_green_health_check_is_ejected(mode):
    async with Stub(answering(503)) as failing, Stub() as good:
        async with behind_envoy(failing.url, good.url, mode=mode, pool={"policy": "round-robin"}) as router:
            statuses = [(await router.complete("x")).status for _ in range(20)]
            await await_states(router, "ejected", "up")
    assert statuses.count(503) <= 5


@each_mode
@pytest.mark.parametrize("how", ["clients hang up", "Envoy is killed"])
async def test_no_lease_is_left(mode, how):
    """Some requests wait in the queue, some for their first byte, and some stream."""
    async with Emulator(ranks=2, speed=1) as ranks:
        pool = {"policy": {"preset": "default", "max_active": 6}}
        async with behind_envoy(probed(ranks), mode=mode, pool=pool) as router:
            asking = [router.complete(ids(300, at), stream=at % 2 == 0, max_tokens=5000) for at in range(20)]
            tasks = [asyncio.create_task(one) for one in asking]

            async def are_all_in():
                return sum(await router.active()) + await router.metric("adp_waiting_requests") == 20

            await until(are_all_in)
            if how == "clients hang up":
                for task in tasks:
                    task.cancel()
            else:
                router.envoy.kill()
                router.envoy.start()
            await asyncio.gather(*tasks, return_exceptions=True)
            await last_line(router, 20)
            await until(router.is_idle)
            reception = router.router.http_worker.reception
            assert reception.active == reception.buffers.used_bytes == len(router.router.scheduler._attempts) == 0
            await until(lambda: asyncio.to_thread(router.envoy.is_up))
            assert (await router.complete("x")).status == 200


async def hit_rate(router):
    """Users come and go, so that the caches turn over. They share four openings."""
    counts = []

    async def user(number):
        rng = Random(number)
        for _ in range(4):
            prompt = ids(400, rng.randrange(4))
            for _ in range(6):
                prompt += rng.choices(range(1, 250), k=rng.randint(60, 240))
                options = {"stream": True, "stream_options": {"include_usage": True}}
                reply = await router.complete(prompt, max_tokens=rng.randint(4, 24), **options)
                usage = json.loads(reply.body.split(b"data: ")[-2])["usage"]
                counts.append((usage["prompt_tokens_details"]["cached_tokens"], len(prompt)))

    await asyncio.gather(*map(user, range(16)))
    return sum(cached for cached, _ in counts) / sum(length for _, length in counts)


@pytest.mark.parametrize("source", ["probe", "learned"])
async def test_the_hit_rate_is_within_a_point_of_the_proxys(source, capsys):
    rates = {}
    for mode in (None, "duplex", "buffered", "no bodies", "nothing"):
        async with Emulator(ranks=4, cache_blocks=1024) as ranks:
            endpoint = {"url": ranks.url, "ranks": 4, "cache": {"source": source}}
            async with running(endpoint) if mode is None else behind_envoy(endpoint, mode=mode) as router:
                rates[mode or "proxy"] = await hit_rate(router)
    with capsys.disabled():
        print(f"\n{source}:", ", ".join(f"{mode} {rate:.1%}" for mode, rate in rates.items()))
    assert rates["proxy"] > 0.7
    assert min(rates.values()) > rates["proxy"] - 0.01
