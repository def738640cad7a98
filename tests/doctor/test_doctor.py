"""Doctor passes a sound deployment of emulated ranks, and names each fault that is put into one."""

import json
import math
import shutil
from itertools import cycle
from pathlib import Path

import pytest
from aiohttp import web

from adp_router.config.tls import ListenerTls
from adp_router.doctor.examination import examine
from adp_router.doctor.findings import Grade
from adp_router.prompts.apis import Api
from adp_router.sim.emulator import Emulator
from adp_router.sim.model import ReuseSpec
from adp_router.sim.tokenizer import CHAT_TEMPLATE
from tests.support.hops import hop, in_blocks_of, without
from tests.support.mirrors import until_ranks
from tests.support.publishers import Publisher, stored
from tests.support.routers import configuration, ids, load, running, through
from tests.support.stubs import Stub, usage
from tests.support.waiting import PATIENCE_S, until

BRIEF_S = 0.05  # where nothing is going to come
TENANTS = {"secret": "s" * 32, "keys": [{"name": "acme", "api_key": "k" * 32}]}


class Findings(dict):
    def graded(self, grade):
        return {check: finding.verdict for check, finding in self.items() if finding.grade is grade}

    def assert_only_failure(self, check, words):
        assert self.graded(Grade.FAILURE).keys() == {check}, self
        assert words in self[check].verdict
        assert self[check].fix


@pytest.fixture
def doctor(emulated_tokenizer):
    async def run(*endpoints, pool=None, wait_s=PATIENCE_S, **top):
        """Gives the findings for the last endpoint."""
        data = configuration(
            *endpoints, pool={"model": "emulated", "tokenizer": emulated_tokenizer, **(pool or {})}, **top
        )
        findings = [finding async for finding in examine(load(data), wait_s)]
        last = [finding for title, finding in findings if title == findings[-1][0]]
        last = [finding for finding in last if finding.check != "lockstep"]  # see test_lockstep.py
        worst_salt = [finding for finding in last if finding.check == "salt"][:1]  # test_salts.py looks at the others
        return Findings({finding.check: finding for finding in last + worst_salt})

    return run


def probed(url, engine):
    return {"url": url, "cache": {"url": engine.url}}


def mirrored(engine):
    return {"address": engine.events_address, "replay": engine.replay_address}


def beside(router):
    """The settings of a router that is running."""
    return {"listen": router.url.removeprefix("http://"), "admin": {"listen": router.admin_url.removeprefix("http://")}}


@pytest.mark.parametrize("source", ["events", "probe"])
async def test_a_sound_engine_passes_every_check_and_keeps_its_cache(doctor, engine, source):
    endpoint = {"url": engine.url, "cache": mirrored(engine) if source == "events" else {"source": source}}
    async with running(endpoint, pool={"model": "emulated"}, trust_client_pins=True) as router:
        home = {"x-data-parallel-rank": (await router.complete(ids(49))).rank}
        findings = await doctor(endpoint, **beside(router))
        assert (await router.complete(ids(49), home)).cached == 48
    checks = ["reachable", "ranks", "tokens", "usage", "pin", source, "block size", "salt"]
    assert list(findings.graded(Grade.OK)) == list(findings) == checks
    assert findings["tokens"].verdict == "our ids equal the engine's for plain text, a chat, several turns, tools"


@pytest.mark.parametrize("has_events", [True, False])
async def test_a_sidecar_passes_and_is_pinned_as_a_front_would(doctor, engine, has_events):
    cache = mirrored(engine) if has_events else {"source": "learned"}
    async with running({"url": engine.url, "cache": cache}, pool={"model": "emulated"}) as sidecar:
        await until_ranks(sidecar, "connected", [has_events or None] * 2)
        findings = await doctor(through(sidecar))
    assert findings.graded(Grade.OK).keys() == findings.keys() >= {"pin", "probe", "salt", "tokens"}
    assert findings["ranks"].verdict == "2"


@pytest.mark.parametrize("source", ["probe", "learned"])
async def test_a_sidecar_with_no_tokens_is_pinned_by_the_one_that_it_offers(doctor, engine, source):
    async with running({"url": engine.url, "cache": {"source": source}}, pool={"model": "emulated"}) as sidecar:
        findings = await doctor(through(sidecar, token="of-another-sidecar"))
    assert "pin" in findings.graded(Grade.OK)


async def test_a_sidecars_ranks_count_from_0_whatever_first_rank_is(doctor, engine):
    async with running({"url": engine.url, "cache": mirrored(engine)}, pool={"model": "emulated"}) as sidecar:
        await until_ranks(sidecar, "connected", [True, True])
        findings = await doctor(through(sidecar) | {"first_rank": 4, "ranks": 2})
    assert findings.graded(Grade.OK)["pin"] == "each completion's blocks turned up on the rank that it named"


@pytest.mark.parametrize("token", [None, "peer"])
async def test_a_sidecar_with_tenants_is_reached_as_a_peer(doctor, engine, token):
    tenants = {"secret": "a-long-secret", "keys": [{"name": "acme", "api_key": "acme-key"}]}
    admin = {"tokens": {"peer": [token], "admin": ["root"]}} if token else {}
    async with running(engine.url, tenants=tenants, admin=admin) as sidecar:
        findings = await doctor(through(sidecar, token=token))
    assert findings.graded(Grade.OK).keys() >= {"reachable", "pin"}


@pytest.mark.parametrize("token", [None, "wrong", "reader"])
async def test_a_refused_probe_fails(doctor, engine, token):
    admin = {"tokens": {"peer": ["peer"], "read": ["reader"], "admin": ["root"]}}
    async with running(engine.url, admin=admin) as sidecar:
        findings = await doctor({"url": engine.url, "cache": {"url": sidecar.admin_url, "token": token}})
    findings.assert_only_failure("probe", "refused")


async def test_endpoints_that_share_a_probe_each_get_their_own_ranks(doctor, engine):
    async with Stub() as first, running(first.url, {"url": engine.url, "cache": mirrored(engine)}) as sidecar:
        await until_ranks(sidecar, "connected", [None, True, True])
        cache = {"url": sidecar.admin_url}
        findings = await doctor(
            {"url": first.url, "ranks": 1, "cache": cache}, {"url": engine.url, "ranks": 2, "cache": cache}, wait_s=0.5
        )
    assert findings.graded(Grade.OK).keys() == findings.keys() >= {"pin", "probe"}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("assistant", "model", "wrong template: our tokens for a chat"),
        ("if tools", "if false", "wrong template: our tokens for tools"),
        ("if tools", "if tools and raise_exception('no')", "wrong template: ours refuses tools"),
    ],
)
async def test_a_wrong_template_is_named(doctor, engine, tmp_path, old, new, words):
    (template := tmp_path / "wrong.jinja").write_text(CHAT_TEMPLATE.replace(old, new))
    findings = await doctor(probed(engine.url, engine), pool={"chat_template": str(template)})
    findings.assert_only_failure("tokens", words)


@pytest.fixture
def other_tokenizer(emulated_tokenizer, tmp_path):
    """It gives as many tokens, and only two of its ids differ."""
    path = Path(shutil.copytree(emulated_tokenizer, tmp_path / "other"), "tokenizer.json")
    definition = json.loads(path.read_text())
    vocab = definition["model"]["vocab"]
    vocab["1"], vocab["2"] = vocab["2"], vocab["1"]
    path.write_text(json.dumps(definition))
    return str(path.parent)


async def test_a_wrong_tokenizer_is_named(doctor, engine, other_tokenizer):
    findings = await doctor(probed(engine.url, engine), pool={"tokenizer": other_tokenizer})
    findings.assert_only_failure("tokens", "wrong tokenizer")


async def test_with_no_tokenize_route_the_counts_are_compared(doctor, engine, tmp_path):
    (template := tmp_path / "wrong.jinja").write_text("{{ messages[0].content }}")
    async with hop(engine.url, body=without("return_token_ids"), hidden=["/tokenize"]) as mute:
        right = await doctor(probed(mute.url, engine))
        wrong = await doctor(probed(mute.url, engine), pool={"chat_template": str(template)})
    assert "our counts equal" in right.graded(Grade.OK)["tokens"]
    wrong.assert_only_failure("tokens", "wrong template")


@pytest.mark.parametrize("bind", [False, True])
async def test_events_that_do_not_come_are_named(doctor, engine, bind):
    async with Publisher(connect=bind) as silent, hop(engine.url, hidden=["/metrics", "/kv_event_sources"]) as one_rank:
        findings = await doctor({"url": one_rank.url, "cache": silent.cache}, wait_s=BRIEF_S)
    findings.assert_only_failure("events", "no events")


@pytest.mark.parametrize(("cache", "grade"), [({"source": "events"}, Grade.FAILURE), ({}, Grade.WARNING)])
async def test_an_engine_that_announces_no_events_fails_only_where_they_are_asked_for(doctor, engine, cache, grade):
    async with hop(engine.url, hidden=["/kv_event_sources"]) as quiet:
        findings = await doctor({"url": quiet.url, "cache": cache})
    assert findings.graded(grade).keys() == {"events"}
    assert "--kv-events-config" in findings["events"].fix


async def test_a_replay_socket_that_does_not_answer_fails(doctor, engine, monkeypatch):
    monkeypatch.setattr("adp_router.engines.zmq_replay._REPLAY_TIMEOUT_S", 0.1)
    async with Publisher() as other, hop(engine.url, hidden=["/metrics", "/kv_event_sources"]) as one_rank:
        findings = await doctor(
            {"url": one_rank.url, "cache": {"address": engine.events_address, "replay": other.address}}
        )
    findings.assert_only_failure("replay", "does not answer")


@pytest.mark.parametrize("cache", [{"source": "learned"}, {"source": "probe"}])
@pytest.mark.parametrize("order", [[0], [1], [0, 1]])
async def test_an_ignored_pin_is_named(doctor, engine, cache, order):
    turns = cycle(order)
    async with hop(engine.url, pin=lambda given: given and next(turns)) as deaf:
        findings = await doctor({"url": deaf.url, "cache": cache}, wait_s=BRIEF_S)
    findings.assert_only_failure("pin", "ignored pin")


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ({"reply": in_blocks_of(32)}, "block size", "wrong block size"),
        ({"reply": in_blocks_of(10_000)}, "usage", "no cached tokens"),
        ({"reply": without("usage")}, "usage", "no cached_tokens"),
        ({"body": without("cache_salt")}, "salt", "ignores cache_salt"),
    ],
)
async def test_a_fault_of_the_engine_is_named(doctor, engine, fault, check, words):
    async with hop(engine.url, **fault) as faulty:
        findings = await doctor(probed(faulty.url, engine))
    findings.assert_only_failure(check, words)


async def test_a_model_that_takes_no_chats_is_tried_with_text(doctor, engine):
    async with hop(engine.url, body=without("messages")) as base_model:
        findings = await doctor(probed(base_model.url, engine))
    assert findings.graded(Grade.OK).keys() == findings.keys() >= {"pin", "salt"}
    assert findings["tokens"].verdict.endswith("for plain text")


def answering(status):
    async def answer(request):
        return web.Response(status=status)

    return answer


async def test_a_model_that_only_embeds_is_no_failure(doctor):
    async with Stub(answering(404), {"/v1/embeddings": {"data": []}}) as embedder:
        findings = await doctor({"url": embedder.url, "engine": "openai"})
    assert (findings.graded(Grade.WARNING).keys(), findings.graded(Grade.FAILURE)) == ({"requests"}, {})


@pytest.mark.parametrize(("status", "fix"), [(400, "engine's log"), (401, "api_key"), (404, "engine's log")])
async def test_a_server_that_refuses_every_request_fails_and_its_pin_is_not_blamed(doctor, status, fix):
    async with Stub(answering(status)) as stub:
        findings = await doctor({"url": stub.url, "engine": "openai", "ranks": 2})
    findings.assert_only_failure("requests", str(status))
    assert fix in findings["requests"].fix


@pytest.mark.parametrize(("top", "grade"), [({}, Grade.WARNING), ({"tenants": TENANTS}, Grade.FAILURE)])
async def test_a_server_that_refuses_a_salt_is_named(doctor, engine, top, grade):
    async with hop(engine.url, body=lambda body: {} if "cache_salt" in body else body) as strict:
        findings = await doctor({"url": strict.url, "engine": "openai", "ranks": 2}, **top)
    assert (findings["pin"].grade, findings["salt"].grade) == (Grade.OK, grade)
    assert "refused" in findings["salt"].verdict


async def test_the_engines_tokenize_route_is_set_against_its_real_prompts(doctor, engine):
    def with_a_token_more(reply):
        return reply | {"tokens": [*reply["tokens"], 50]} if "tokens" in reply else reply

    async with hop(engine.url, reply=with_a_token_more) as odd:
        findings = await doctor(probed(odd.url, engine), pool={"tokenizer": "engine"})
    findings.assert_only_failure("tokens", "tokenize route and its real prompt")


async def test_a_sidecar_that_is_taken_for_an_engine_is_suspected(doctor, engine):
    async with running({"url": engine.url, "cache": mirrored(engine)}, pool={"model": "emulated"}) as sidecar:
        findings = await doctor(sidecar.url)
    assert "engine: adp-router" in findings["engine"].fix


async def test_a_probe_that_ignores_the_salt_is_named(doctor, engine):
    async with hop(engine.url, body=without("cache_salt")) as probe:
        findings = await doctor(probed(engine.url, probe), wait_s=BRIEF_S)
    findings.assert_only_failure("salt", "the engine keeps salts apart, but the probe")


@pytest.mark.parametrize("has_tenants", [False, True])
async def test_llamacpp_is_reported_to_ignore_the_salt(doctor, engine, has_tenants):
    tenants = TENANTS | {"allow_unsalted": ["llamacpp"]}
    async with hop(engine.url, body=without("cache_salt")) as shared:
        endpoint = {"url": shared.url, "engine": "llamacpp"}
        findings = await doctor(endpoint, pool={"tokenizer": None}, **({"tenants": tenants} if has_tenants else {}))
    assert "llama.cpp ignores cache_salt" in findings["salt"].verdict
    assert findings["salt"].grade is Grade.WARNING


async def test_a_server_that_ignores_the_salt_fails_where_tenants_rely_on_it(doctor, engine):
    async with hop(engine.url, body=without("cache_salt")) as shared:
        findings = await doctor({"url": shared.url, "engine": "openai"}, tenants=TENANTS)
    findings.assert_only_failure("salt", "ignores cache_salt")


async def test_an_endpoint_is_reached_with_its_own_certificates(doctor, certificates):
    async with Stub(ssl=ListenerTls(**without("ca")(certificates)).context()) as stub:
        untrusted = await doctor(stub.url)
        trusted = await doctor({"url": stub.url, "tls": {"ca": certificates["ca"]}})
    untrusted.assert_only_failure("reachable", "certificate")
    assert trusted["reachable"].grade is Grade.OK


@pytest.mark.parametrize(
    ("endpoint", "pool", "check", "words"),
    [
        ({"ranks": 3}, {}, "ranks", "reports 2, but 3 are configured"),
        ({"first_rank": 4}, {}, "pin", "refused"),
        ({}, {"model": "other"}, "reachable", "serves 'emulated', and not 'other'"),
    ],
)
async def test_a_configuration_that_is_not_the_engines_is_named(doctor, engine, endpoint, pool, check, words):
    findings = await doctor({"url": engine.url, "cache": {"source": "learned"}, **endpoint}, pool=pool)
    findings.assert_only_failure(check, words)


@pytest.mark.parametrize(
    ("route", "status", "fix"),
    [("/health", 503, "check the URL"), ("/health", 404, "GET /health"), ("/v1/models", 401, "api_key")],
)
async def test_an_engine_that_is_down_or_wants_a_key_is_named(doctor, route, status, fix):
    async with Stub(routes={route: answering(status)}) as stub:
        findings = await doctor(stub.url)
    findings.assert_only_failure("reachable", str(status))
    assert fix in findings["reachable"].fix


@pytest.mark.parametrize("admin", ["open", "with TLS and tokens", "unknown"])
async def test_events_on_a_port_that_the_router_holds_are_seen_through_the_router(doctor, certificates, admin):
    async def generate(request):
        body = json.loads(request["body"])
        if isinstance(prompt := body.get("prompt"), list):
            await rank.publish(stored(prompt))
            return web.json_response({"usage": usage(len(prompt), (len(prompt) - 1) // 16 * 16)})
        return web.json_response({})

    async with Publisher(connect=True) as rank, Stub(generate) as stub:
        endpoint = {"url": stub.url, "cache": rank.cache}
        guards = {"tls": without("ca")(certificates), "tokens": {"admin": ["root"]}} if "TLS" in admin else {}
        async with running(endpoint, pool={"model": "emulated"}, admin=guards, wait=False) as router:
            await rank.subscribed()
            listen = {} if admin == "unknown" else {"listen": router.admin_url.partition("://")[2]}
            findings = await doctor(endpoint, admin=guards | listen)
            await rank.publish(stored(ids(49)))

            async def is_matched():
                return (await router.complete(ids(49))).headers.get("x-adp-matched-tokens") == "48"

            await until(is_matched)
    assert findings["events"].grade is (Grade.WARNING if admin == "unknown" else Grade.OK)


async def test_the_events_of_trtllm_are_left_to_their_one_reader(doctor):
    async with Stub({"usage": usage(100, 0)}) as stub:
        findings = await doctor({"url": stub.url, "engine": "trtllm", "cache": {"source": "events"}})
    assert findings.graded(Grade.SKIPPED).keys() >= {"events", "pin"}
    assert {seen.path for seen in stub.seen} == {api.value for api in Api}


@pytest.mark.parametrize("reuse", [ReuseSpec(states=64), ReuseSpec(cpu_blocks=4096)], ids=["hybrid", "tiers"])
async def test_ranks_with_states_or_tiers_pass(doctor, reuse):
    async with Emulator(ranks=2, speed=math.inf, reuse=reuse, events_port=0, replay_port=0) as engine:
        findings = await doctor({"url": engine.url, "cache": mirrored(engine)}, wait_s=3)
    assert not findings.graded(Grade.FAILURE)


async def test_a_pool_with_no_endpoint_is_passed_over():
    config = load(configuration("http://127.0.0.1:9"))
    empty = config.model_copy(update={"pools": (config.pools[0].model_copy(update={"endpoints": ()}),)})
    assert [(title, finding.grade) async for title, finding in examine(empty)] == [("Pool *", Grade.SKIPPED)]
