"""What differs from route to route: pins, counts of cached tokens, salts, and how far predictions are trusted."""

import asyncio
import json
import math

import pytest
from aiohttp import web

from adp_router.prompts.quirks import SglangQuirks
from adp_router.prompts.releases import NEWEST
from adp_router.sim.emulator import Emulator
from tests.support.agents_engine import MESSAGES, RESPONSES, agents_engine
from tests.support.mirrors import until_ranks
from tests.support.routers import CHAT, ids, running, through
from tests.support.slow import slow_but
from tests.support.stubs import Stub, usage


def asked(text, role="user"):
    return {"role": role, "content": text}


def telling(engine, version):
    return {"/version" if engine == "vllm" else "/server_info": {"version": version}}


@pytest.mark.parametrize("has_sidecar", [False, True])
@pytest.mark.parametrize(
    ("engine", "version", "route", "is_obeyed"),
    [
        ("sglang", "0.5.18", RESPONSES, False),
        ("sglang", "0.5.23", RESPONSES, True),
        ("vllm", "0.32.0", RESPONSES, False),
        ("vllm", "0.35.0", RESPONSES, True),
        ("sglang", "1.0.1", "/v1/embeddings", False),
        ("vllm", "0.35.0", "/v1/embeddings", False),
    ],
)
async def test_a_hit_is_predicted_only_where_the_pin_is_obeyed(engine, version, route, is_obeyed, has_sidecar):
    async with Stub(routes=telling(engine, version)) as stub:
        async with running({"url": stub.url, "engine": engine, "ranks": 2}) as last, running(through(last)) as front:
            router = front if has_sidecar else last
            replies = [await router.post({"input": "Hello there. " * 40}, route) for _ in range(2)]
    assert (replies[1].matched > 0) == is_obeyed


async def test_where_the_pin_is_ignored_a_follow_up_still_reaches_its_server():
    async with Stub(routes=telling("vllm", "0.32.0")) as one, Stub(routes=telling("vllm", "0.32.0")) as other:
        async with running(*({"url": stub.url, "ranks": 2} for stub in (one, other))) as router:
            for number in range(9):
                turns = [{"input": f"{number} and so on. " * 300 * turn} for turn in (1, 2, 3)]
                assert len({(await router.post(turn, RESPONSES)).rank[0] for turn in turns}) == 1


@pytest.mark.parametrize(
    ("engine", "version", "shown_on", "cached"),
    [
        ("sglang", "1.0.1", MESSAGES, 0),
        ("sglang", "1.0.1", CHAT, 0),
        ("sglang", "0.5.10", CHAT, None),
        ("vllm", "0.35.0", CHAT, None),
        ("sglang", "1.0.1", None, None),
    ],
)
async def test_no_count_means_0_once_the_route_is_known_to_count(engine, version, shown_on, cached):
    body = {"messages": [asked("Hi")]}
    async with Stub(routes=telling(engine, version)) as stub, running({"url": stub.url, "engine": engine}) as router:
        if shown_on is not None:
            counts = usage(9, 8) if shown_on == CHAT else {"input_tokens": 1, "cache_read_input_tokens": 8}
            stub.reply = {"usage": counts}
            await router.post(body, shown_on)
        stub.reply = {"usage": {"input_tokens": 9, "output_tokens": 1}}
        reply = await router.post(body, MESSAGES)
        decision = await router.admin(f"/v1/decisions/{reply.headers['x-request-id']}")
    assert decision.json["outcome"]["cached_tokens"] == cached


@pytest.mark.parametrize(("version", "is_shared"), [("0.5.23", True), ("1.0.1", False)])
async def test_a_salt_that_the_release_drops_is_dropped_from_the_prediction(version, is_shared):
    async with (
        Stub(routes=telling("sglang", version)) as stub,
        running({"url": stub.url, "engine": "sglang"}) as router,
    ):
        body = {"messages": [asked("Hello there. " * 40)]}
        replies = [await router.post(body | {"cache_salt": salt}, MESSAGES) for salt in ("red", "blue")]
    assert (replies[1].matched > 0) == is_shared


@pytest.mark.parametrize("route", slow_but([MESSAGES], [MESSAGES, RESPONSES]))
@pytest.mark.parametrize("change", [lambda text: f"Note. {text}", str.swapcase], ids=["longer", "as long"])
async def test_a_route_with_other_tokens_keeps_its_affinity_and_discredits_no_other(
    emulated_tokenizer, caplog, route, change
):
    async with Emulator(ranks=2, speed=math.inf) as engine, agents_engine(engine.url, change) as converting:
        endpoint = {"url": converting.url, "ranks": 2, "cache": {"url": engine.url}}
        async with running(endpoint, pool={"model": "emulated", "tokenizer": emulated_tokenizer}) as router:
            for number in range(31):
                messages = [asked(f"{number} qqq zzz " * 60)]
                body = {"model": "emulated", "messages" if route == MESSAGES else "input": messages}
                ranks = {(await router.post(body, route)).rank for _ in range(5)}
                assert len(ranks) == 1 or (change is str.swapcase and number < 8)
            assert await router.metric("adp_audit_route_drift", route=route) == 1
            assert await router.metric("adp_audit_route_drift") == 1
            assert await router.metric("adp_audit_drift") == 0
            await router.call("POST", f"{engine.url}/v1/completions", {"model": "emulated", "prompt": ids(65)})
            unsent = await router.complete(ids(65))
            assert unsent.matched == unsent.cached == 64
            (warning,) = (await router.admin("/page/data")).json["warnings"]
    assert route in warning
    assert warning in caplog.text


async def test_a_fallback_is_warned_of_once_unless_the_engine_refuses_the_request_too(caplog):
    async def refusing(request):
        return web.Response(status=400)

    async with Stub(routes={"/tokenize": refusing, f"{MESSAGES}/render": refusing, CHAT: refusing}) as stub:
        async with running(stub.url, pool={"tokenizer": "engine"}) as router:
            await until_ranks(router, "healthy", [True])
            await router.post({"messages": []})
            replies = [await router.post({"messages": [asked("Hello there. " * 40)]}, MESSAGES) for _ in range(3)]
            (warning,) = (await router.admin("/page/data")).json["warnings"]
    assert replies[-1].matched > 0
    assert MESSAGES in warning
    assert "tokenize_failed" in warning
    assert caplog.text.count("Prompts of pool") == 1


@pytest.mark.parametrize(
    ("route", "model", "is_base"), [(CHAT, "sql", True), (CHAT, "base:sql", False), (RESPONSES, "base:sql", True)]
)
async def test_sglang_runs_an_adapter_only_by_its_full_name_and_never_on_responses(route, model, is_base):
    body = {"messages" if route == CHAT else "input": [asked("Hello there. " * 40)]}
    pool = {"model": "base", "adapters": ["sql"]}
    async with Stub() as stub, running({"url": stub.url, "engine": "sglang"}, pool=pool) as router:
        replies = [await router.post(body | {"model": name}, route) for name in ("base", model)]
    assert (replies[1].matched > 0) == is_base


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"x-claude-code-session-id": "s"}, {"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a"}),
        ({"session-id": "s", "thread-id": "s"}, {"session-id": "s", "thread-id": "t"}),
        ({"session_id": "s"}, {"session_id": "t"}),
    ],
)
@pytest.mark.parametrize("key", [None, "k" * 32])
async def test_agents_session_headers_name_a_conversation(one, other, key):
    top = {"tenants": {"secret": "s" * 32, "keys": [{"name": "acme", "api_key": key}]}} if key else {}
    async with Stub() as stub, running({"url": stub.url, "ranks": 4}, pool={"policy": "conversation"}, **top) as router:
        sent = [headers | {"authorization": f"Bearer {key}"} for headers in (one, other, one, other, one)]
        ranks = [(await router.complete(ids(20, at), headers)).rank for at, headers in enumerate(sent)]
    assert ranks[0] == ranks[2] == ranks[4] != ranks[1] == ranks[3]
    assert all((stub.seen[0].headers[name] == value) == (key is None) for name, value in one.items())


async def test_trtllm_gets_an_agents_session_in_a_header_that_it_reads():
    async with Stub() as stub, running({"url": stub.url, "engine": "trtllm"}) as router:
        for text, session in (("a", "s"), ("b", "s"), ("a", "t")):
            await router.post({"messages": [asked(text)]}, headers={"x-claude-code-session-id": session})
    first, same, other = (seen.headers["x-session-id"] for seen in stub.seen)
    assert first == same != other


async def tokenizing(request):
    body = json.loads(request["body"])
    return web.json_response({"tokens": list(json.dumps(body.get("messages") or body["prompt"])[:-1].encode())[::4]})


async def test_a_conversation_keeps_its_rank_at_the_turn_that_can_only_be_matched_by_bytes():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    routes = {"/server_info": {"version": "1.0.1", "dp_size": 8}, "/tokenize": tokenizing}
    async with Stub(routes=routes) as stub:
        async with running({"url": stub.url, "engine": "sglang"}, pool={"tokenizer": "engine"}) as router:
            for number in range(5):
                opening = [asked(f"{number} and so on. " * 2000)]
                turns = opening, [asked("A title?")], [*opening, asked("So.", "assistant"), asked([image])]
                session = {"x-claude-code-session-id": str(number)}
                first, _, last = [await router.post({"messages": turn}, MESSAGES, session) for turn in turns]
                assert last.rank == first.rank
            assert await router.metric("adp_fallbacks_total", reason="unknown_ids") == 5


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_the_engine_tokenizes_an_embeddings_text(engine):
    async with Stub(routes={"/tokenize": tokenizing}) as stub:
        async with running({"url": stub.url, "engine": engine}, pool={"tokenizer": "engine"}) as router:
            replies = [await router.post({"input": "Hello there. " * 40}, "/v1/embeddings") for _ in range(2)]
            assert await router.metric("adp_fallbacks_total") == 0
    assert replies[1].matched == 128


async def test_what_is_known_of_an_engines_rendering_serves_while_it_is_sought_again():
    probes, answer = SglangQuirks(NEWEST), asyncio.Future()
    assert await probes.model(lambda: asyncio.sleep(0, "old")) == "old"
    for _ in range(6):
        probes = probes.renewed(NEWEST)
    assert await probes.model(lambda: answer) == "old"
    answer.set_result("new")
    await asyncio.sleep(0)
    assert await probes.model(lambda: answer) == "new"
