"""A router before real prefill and decode servers. Its text must be that of an ordinary server of the same model."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import pairwise
from random import Random

import pytest

from tests.engines_real.greedy import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TOKENS, Ask
from tests.engines_real.pairs import BOOTSTRAP_PORT, LEASE_S, PAIRS, PORTS
from tests.engines_real.processes import ENGINES, Router, run, total, wait_for
from tests.engines_real.setups import CONTEXT_TOKENS, MODEL, TEMPLATE
from tests.engines_real.traffic import asked, words

PROMPTS = {"tokenizer": str(ENGINES / "models" / "tiny-dense"), "chat_template": str(TEMPLATE)}
LAYOUTS = ("direct", "workers", "sidecars")
EOS = "2"
USERS = 4
TURNS = 4


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.engines(name=name)) for name in PAIRS])
def servers(request, tmp_path_factory):
    with PAIRS[request.param].running(tmp_path_factory.mktemp("engines")) as servers:
        yield servers


@pytest.fixture
def rng(request):
    """Each layout gets the same prompts, under salts of its own."""
    return Random(request.node.originalname)


def wait_for_caches(router):
    router.wait_for_ranks()
    wait_for(lambda: all(rank["connected"] and not rank["partial"] for rank in router.ranks() if is_prefill(rank)))


def is_prefill(rank):
    return rank["role"] == "prefill"


@contextmanager
def routing(servers, folder, layout="direct", *, conditional=False):
    endpoints = [servers.endpoint(role) for role in PORTS]
    transfer = {"protocol": servers.pair.protocol, "conditional": conditional}
    if servers.pair.protocol == "mooncake":
        transfer["lease"] = f"{LEASE_S}s"
    with ExitStack() as stack:
        if layout == "sidecars":
            sidecars = [
                Router(folder, 18320 + 10 * at, {"model": MODEL, "endpoints": [endpoint], "transfer": transfer})
                for at, endpoint in enumerate(endpoints)
            ]
            for sidecar in sidecars:
                wait_for_caches(stack.enter_context(sidecar))
            endpoints = [{"url": sidecar.url, "engine": "adp-router"} for sidecar in sidecars]
        pool = {"model": MODEL, "endpoints": endpoints, "transfer": transfer, **PROMPTS}
        router = stack.enter_context(Router(folder, 18300, pool, workers=2 if layout == "workers" else 1))
        wait_for(lambda: Counter(rank["role"] for rank in router.ranks()) == dict.fromkeys(PORTS, 2))
        if layout != "sidecars":
            wait_for_caches(router)
        yield router


@pytest.fixture
def router(servers, tmp_path):
    with routing(servers, tmp_path) as router:
        yield router


@pytest.fixture(scope="class", params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture(scope="class")
def any_router(servers, layout, tmp_path_factory):
    with routing(servers, tmp_path_factory.mktemp(layout), layout) as router:
        yield router


def outcomes(router, outcome):
    return total(router.admin_url, "adp_pairs_total", outcome=outcome)


def right_texts(servers, ask):
    """Neither a salt nor a stream may change them."""
    question = json.dumps([ask.route, ask.but(cache_salt=None, stream=None).body], sort_keys=True)
    if question not in servers.answers:
        reply = ask.but(stream=False).send(servers.alone.url)
        assert reply.is_whole, reply.parts
        assert any(reply.texts)
        servers.answers[question] = reply.texts
    return servers.answers[question]


def checked(servers, router, ask):
    reply = ask.send(router.url)
    assert reply.is_whole, (ask.route, reply.status, reply.parts)
    assert reply.texts == right_texts(servers, ask), ask.route
    return reply


@contextmanager
def transferring(servers, count):
    """The engines must count so many transfers, prefill no token on the decode side, and let every block go."""
    before, counts = servers.counts(), Counter()
    yield counts
    wait_for(lambda: not servers.holds_blocks())
    counts += servers.counts() - before
    assert counts["failures"] == counts["expired"] == counts["recomputed_tokens"] == 0
    if servers.pair.protocol == "mooncake":
        assert counts["fetched_tokens"] >= count
    else:
        assert counts["transfers"] == count


def converse(servers, router, rng, chats, opening=(100, 300)):
    """Some users talk at once. Each chat is had twice, under two salts."""

    def talk(seed):
        rng, replies = Random(seed), []
        ask = Ask.of(CHAT, words(rng, rng.randint(*opening)))
        for _ in range(TURNS):
            replies.append(checked(servers, router, ask.but(stream=rng.random() < 0.5)))
            turn = [{"role": "assistant", "content": replies[-1].texts[0]}, asked(words(rng, rng.randint(20, 60)))]
            ask = ask.but(messages=ask.body["messages"] + turn)
        return replies

    with ThreadPoolExecutor(USERS) as users:
        return list(users.map(talk, [rng.random() for _ in range(chats // 2)] * 2))


def is_pinned(servers, route):
    return route != RESPONSES or servers.pair.engine != "vllm"


def can_split(servers, route):
    """With Mooncake, the router must know which rank will prefill."""
    return is_pinned(servers, route) or servers.pair.protocol != "mooncake"


def foreign_fields(servers, rng):
    """Those of a transfer that is not this request's. NIXL's are real, and have been used for another prompt."""
    if servers.pair.protocol == "sglang":
        place = {"bootstrap_host": "127.0.0.1", "bootstrap_port": BOOTSTRAP_PORT, "bootstrap_room": 7}
        return place | {"disagg_prefill_dp_rank": 1, "routed_dp_rank": 0}
    if servers.pair.protocol == "mooncake":
        source = {"remote_bootstrap_addr": f"http://127.0.0.1:{BOOTSTRAP_PORT}", "remote_engine_id": "gone"}
        return {"kv_transfer_params": {"do_remote_prefill": True, "transfer_id": "old", **source}}
    other = Ask.of(COMPLETIONS, words(rng, 150))
    prefilled = other.but(max_tokens=1, kv_transfer_params={"do_remote_decode": True}).send(servers.prefill.url)
    fields = {"kv_transfer_params": prefilled.parts[0]["kv_transfer_params"]}
    assert other.but(**fields).send(servers.decode.url).texts == right_texts(servers, other)
    return fields


class TestEachLayout:
    def test_chats_are_transferred_and_return_to_their_prefill_rank(self, servers, any_router, layout, rng, report):
        count, paired = 120 if layout == "direct" else 32, outcomes(any_router, "paired")
        with transferring(servers, count) as counts:
            chats = converse(servers, any_router, rng, count // TURNS)
        replies = [reply for chat in chats for reply in chat]
        steps = [step for chat in chats for step in pairwise(chat)]
        warm = sum(
            reply.prefill_rank == last.prefill_rank and reply.cached > 0.7 * last.usage["prompt_tokens"]
            for last, reply in steps
        )
        exact = sum(reply.matched == reply.cached for reply in replies)
        report(f"{len(replies)} right, {exact} exact; {warm} of {len(steps)} later turns warm; {dict(counts)}")
        assert len({chat[0].texts[0] for chat in chats}) == len(chats) / 2
        assert len({reply.texts[0] for reply in replies}) >= 0.9 * len(replies) / 2
        assert exact >= 0.99 * len(replies), [(reply.matched, reply.cached) for reply in replies]
        assert warm >= 0.9 * len(steps)
        assert [chat[0].cached for chat in chats] == [0] * len(chats)
        assert len({reply.prefill_rank for reply in replies}) == len({reply.rank for reply in replies}) == 2
        assert outcomes(any_router, "paired") - paired == count
        assert total(any_router.admin_url, "adp_fallbacks_total") == 0

    @pytest.mark.parametrize("route", [COMPLETIONS, MESSAGES, RESPONSES])
    def test_other_apis_are_served(self, servers, any_router, layout, route):
        rng = Random(layout + route)  # SGLang has no salt on Messages
        asks = [Ask.of(route, words(rng, 150), stream=stream) for stream in (False, True)]
        is_split = can_split(servers, route)
        with transferring(servers, 2 * len(asks)) if is_split else nullcontext():
            for ask in asks:
                cold, warm = (
                    checked(servers, any_router, one) for one in (ask, ask.but(stream=not ask.body["stream"]))
                )
                assert [bool(reply.prefill_rank) for reply in (cold, warm)] == [is_split] * 2
                assert cold.cached == 0
                if is_pinned(servers, route):
                    assert warm.cached == warm.matched >= 128

    def test_limits_and_odd_prompts_are_transferred(self, servers, any_router, rng):
        asks = [
            Ask.of(CHAT, words(rng, 150), min_tokens=TOKENS - 2),
            Ask.of(CHAT, words(rng, 150), max_tokens=None, max_completion_tokens=TOKENS + 3),
            Ask.of(COMPLETIONS, words(rng, 150), max_tokens=1),
            Ask.of(COMPLETIONS, [words(rng, 150)]),
            Ask.of(COMPLETIONS, [rng.randrange(100, 40000) for _ in range(128)]),
            Ask.of(COMPLETIONS, "river bridge"),
        ]
        with transferring(servers, 2 * len(asks)):
            for ask in asks:
                cold, warm = (checked(servers, any_router, ask.but(stream=stream)) for stream in (False, True))
                assert (cold.cached, warm.cached) == (0, warm.matched)

    def test_several_sequences_are_served_whole_or_refused(self, servers, any_router, rng):
        for ask, named in (
            (Ask.of(COMPLETIONS, [words(rng, 150), words(rng, 90)]), "a list of prompts"),
            (Ask.of(CHAT, words(rng, 150), n=2, temperature=1, top_k=1), "more than one choice"),
        ):
            for stream in (False, True):
                if servers.pair.serves_whole:
                    reply = checked(servers, any_router, ask.but(stream=stream))
                    assert (len(reply.texts), reply.prefill_rank) == (2, None)
                else:
                    reply = ask.but(stream=stream).send(any_router.url)
                    assert reply.status == 400
                    assert named in reply.parts[0]["error"]["message"]

    def test_a_stored_response_is_continued(self, servers, any_router, rng):
        if not servers.pair.serves_whole:
            pytest.skip("a request that names a stored response cannot be split")
        first, second = (Ask.of(RESPONSES, words(rng, 150), store=True) for _ in range(2))
        texts = []
        for url in (any_router.url, servers.alone.url):
            reply = second.but(previous_response_id=first.send(url).parts[0]["id"]).send(url)
            assert reply.is_whole, reply.parts
            texts.append(reply.texts)
        assert texts[0] == texts[1] != right_texts(servers, second)

    def test_the_prefills_refusal_is_passed_on(self, servers, any_router, rng):
        for stream in (False, True):
            ask = Ask.of(CHAT, words(rng, CONTEXT_TOKENS + 100), stream=stream)
            reply = ask.send(any_router.url)
            assert reply.status == 400
            assert str(CONTEXT_TOKENS) in str(reply.parts)
        wait_for(lambda: not any(rank["active_requests"] for rank in any_router.ranks()))
        assert checked(servers, any_router, Ask.of(CHAT, words(rng, 150))).prefill_rank

    def test_a_clients_own_transfer_fields_have_no_effect(self, servers, any_router, rng):
        fields = foreign_fields(servers, rng)
        routes = [route for route in (CHAT, COMPLETIONS, RESPONSES, MESSAGES) if can_split(servers, route)]
        with transferring(servers, len(routes)):
            for route in routes:
                ask = Ask.of(route, words(rng, 150))
                assert ask.but(**fields).send(any_router.url).texts == right_texts(servers, ask)
        if servers.pair.serves_whole:
            unsplit = Ask.of(COMPLETIONS, [words(rng, 150), words(rng, 150)])
            assert unsplit.but(**fields).send(any_router.url).texts == right_texts(servers, unsplit)


@pytest.mark.parametrize("cause", ["stop", "eos"])
def test_a_reply_that_ends_at_its_first_token_leaves_no_blocks_behind(servers, router, rng, cause):
    ask, before = Ask.of(COMPLETIONS, words(rng, 150)), servers.counts()
    fields = {"stop": right_texts(servers, ask.but(max_tokens=1))} if cause == "stop" else {"logit_bias": {EOS: 100}}
    for stream in (False, True):
        stopping = ask.but(stream=stream, **fields)
        reply, alone = stopping.send(router.url), stopping.send(servers.alone.url)
        assert reply.is_whole, reply.parts
        assert (reply.texts, reply.usage["completion_tokens"]) == (alone.texts, 1)
    wait_for(lambda: not servers.holds_blocks())
    assert servers.counts()["expired"] == before["expired"]


def test_each_room_is_new_and_agrees_with_its_prefill_rank(servers, router, rng):
    if servers.pair.protocol != "sglang":
        pytest.skip("only SGLang has rooms")
    known = len(servers.rooms())
    replies = [reply for chat in converse(servers, router, rng, 4) for reply in chat]
    wait_for(lambda: len(servers.rooms()) >= known + len(replies))
    rooms = servers.rooms()[known:]
    assert len(dict(rooms)) == len(replies)
    assert [room % 2 for room, _ in rooms] == [rank for _, rank in rooms]
    assert sorted(rank for _, rank in rooms) == sorted(int(reply.prefill_rank[-1]) for reply in replies)


def test_the_text_is_right_where_the_router_may_skip_the_prefill(servers, tmp_path, rng, report):
    with routing(servers, tmp_path, conditional=True) as router:
        replies = [reply for chat in converse(servers, router, rng, 4, (1200, 1500)) for reply in chat]
        replies += [checked(servers, router, Ask.of(COMPLETIONS, words(rng, count))) for count in (2, 5, 150)]
    skipped = sum(reply.prefill_rank is None for reply in replies)
    report(f"{len(replies)} right, of which {skipped} had no prefill leg")
    assert bool(skipped) == servers.pair.serves_whole


def test_init_finds_the_roles_and_doctor_proves_a_transfer(servers, tmp_path, rng, report):
    init = run("init", servers.prefill.url, servers.decode.url)
    assert init.returncode == 0, init.stderr
    (config := tmp_path / "written.yaml").write_text(init.stdout)
    before = servers.counts()
    doctor = run("doctor", "-c", config)
    report(f"\n{doctor.stdout}")
    assert doctor.returncode == 0
    assert "not proven" not in doctor.stdout
    wait_for(lambda: not servers.holds_blocks())
    counts = servers.counts() - before
    assert counts["transfers"] or counts["fetched_tokens"]
    assert counts["failures"] == counts["expired"] == 0
    with Router.from_text(tmp_path, init.stdout.replace("transfer: {", "transfer: {conditional: false, ")) as router:
        wait_for_caches(router)
        assert [rank["role"] for rank in router.ranks()] == ["prefill", "prefill", "decode", "decode"]
        assert checked(servers, router, Ask.of(CHAT, words(rng, 150))).prefill_rank


def test_doctor_finds_roles_that_are_swapped(servers, tmp_path):
    swapped = [servers.endpoint(role) | {"role": other} for role, other in zip(PORTS, reversed(PORTS), strict=True)]
    pool = {"model": MODEL, "endpoints": swapped, "transfer": {"protocol": servers.pair.protocol}, **PROMPTS}
    doctor = run("doctor", "-c", Router(tmp_path, 18300, pool).config)
    for work in PORTS:
        assert f"the engine was started to {work}" in " ".join(doctor.stdout.split()), doctor.stdout + doctor.stderr
    assert doctor.returncode == (0 if servers.pair.protocol == "nixl" else 1)  # NIXL runs either leg on either side


@pytest.mark.parametrize("role", PORTS)
def test_a_killed_server_never_gives_wrong_text(servers, router, rng, role, report):
    victim, replies = getattr(servers, role), []
    asks = [Ask.of(CHAT, words(rng, 200), max_tokens=16, stream=bool(number % 2)) for number in range(24)]

    def send(ask):
        replies.append((ask, ask.send(router.url)))

    def is_busy():
        return sum(rank["active_requests"] for rank in router.ranks() if rank["role"] == role) >= 2

    try:
        with ThreadPoolExecutor(2 * USERS) as users:
            sent = users.map(send, asks)
            wait_for(lambda: len(replies) >= USERS and is_busy())
            victim.kill()
            ended = len(replies)
            list(sent)
        for ask, reply in replies:
            (right,) = right_texts(servers, ask)
            assert reply.texts == [right] if reply.is_whole else right.startswith("".join(reply.texts))
        wait_for(lambda: not any(rank["active_requests"] for rank in router.ranks()))
        wait_for(lambda: not any(rank["healthy"] for rank in router.ranks() if rank["role"] == role))
        for stream in (False, True):
            ask = Ask.of(CHAT, words(rng, 150), stream=stream)
            if servers.pair.serves_whole:
                assert checked(servers, router, ask).prefill_rank is None
            else:
                assert ask.send(router.url).status == 503
    finally:
        victim.kill()
        victim.start()
    outcomes = Counter(outcome(reply) for _, reply in replies[ended:])
    report(f"{ended} had ended; the others: {dict(outcomes)}")
    router.wait_for_ranks()
    with ThreadPoolExecutor(USERS) as users:
        again = [Ask.of(CHAT, words(rng, 150)) for _ in range(2 * USERS)]
        assert all(reply.prefill_rank for reply in users.map(lambda ask: checked(servers, router, ask), again))


def outcome(reply):
    if reply.is_whole:
        return "right"
    return "failed in the stream" if reply.status == 200 else f"status {reply.status}"
