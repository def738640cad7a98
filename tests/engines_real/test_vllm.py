"""vLLM with two data-parallel ranks, and caches of 40 blocks."""

import os
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import takewhile
from operator import eq
from random import Random

import pytest
from anthropic import Anthropic

from tests.engines_real.processes import (
    LAUNCHERS,
    TEMPLATE,
    TOKENIZER,
    Process,
    Router,
    fetch,
    mirroring,
    run,
    wait_for,
)
from tests.engines_real.traffic import BLOCK, Chat, asked, connect, exact, misses, mixed, new_chat, summary, words
from tests.support.paths import ROOT

pytestmark = pytest.mark.engines(name="vllm")

PROMPTS = {"tokenizer": TOKENIZER, "chat_template": TEMPLATE}
CACHE_BLOCKS = 40
REPLAY_BATCHES = 4


def plugin_path(folder):
    """The checkout's plugin as vLLM would find it installed."""
    (folder / "adp_router").symlink_to(ROOT / "router" / "adp_router")
    (metadata := folder / "adp_router-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: adp-router\nVersion: 0\n")
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [f"[{group}]\nadp_probe = {names['adp_probe']}\n" for group, names in groups.items() if "vllm" in group]
    (metadata / "entry_points.txt").write_text("".join(lines))
    return os.fspath(folder)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    flags = ["--chat-template", TEMPLATE, "--max-model-len", "768", "--num-gpu-blocks-override", str(CACHE_BLOCKS)]
    with Process(
        [LAUNCHERS / "vllm", *flags],
        18200,
        folder / "vllm.log",
        PYTHONPATH=plugin_path(folder),
        REPLAY_BATCHES=str(REPLAY_BATCHES),
        VLLM_PLUGINS="adp_probe",
        VLLM_ENABLE_RESPONSES_API_STORE="1",
    ) as engine:
        yield engine


@pytest.fixture
def vllm(engine):
    reset(engine)
    return engine


def reset(vllm):
    fetch(f"{vllm.url}/reset_prefix_cache", "POST")


def shared_tokens(one, other):
    return sum(takewhile(bool, map(eq, one.ids, other.ids)))


def assert_no_hit_across_scopes(results):
    for at, result in enumerate(results):
        own = [shared_tokens(result, other) for other in results[:at] if other.scope == result.scope]
        assert result.matched <= max(own, default=0)


def test_a_front_and_a_sidecar_find_the_warm_rank(vllm, tmp_path, report):
    rng = Random(1)
    with mirroring(tmp_path, vllm) as sidecar:
        pool = {"model": "smol", "endpoints": [{"url": sidecar.url, "engine": "adp-router"}], **PROMPTS}
        with Router(tmp_path, 18310, pool) as front, connect(front.url) as client:
            chat = Chat(salt="green")
            turns = [chat.add_turn(rng).send(client) for _ in range(3)]
            stranger = replace(chat, salt="grey").send(client)
            results = [chat.send(client, stream=rng.random() < 0.5) for chat in mixed(rng, 64)]
            doctors = [run("doctor", "-c", router.config) for router in (front, sidecar)]
    report(summary(results))
    assert {turn.rank for turn in turns} == {turns[0].rank}
    assert 0 == turns[0].cached < turns[1].cached < turns[2].cached
    assert stranger.matched == stranger.cached == 0
    assert exact(results) >= 0.95 * len(results)
    assert sum(bool(result.cached) for result in results) >= len(results) / 2
    assert len({result.rank for result in results}) == 2
    for doctor in doctors:
        assert doctor.returncode == 0, doctor.stdout + doctor.stderr


def test_the_plugin_serves_as_a_probe(vllm, tmp_path, report):
    pool = {"model": "smol", "endpoints": [{"url": vllm.url, "cache": {"source": "probe"}}], **PROMPTS}
    with Router(tmp_path, 18300, pool) as router, connect(router.url) as client:
        results = [chat.send(client) for chat in mixed(Random(2), 24, live=3)]
        assert [rank["source"] for rank in router.ranks()] == ["probe", "probe"]
    report(summary(results))
    assert exact(results) == len(results)
    assert sum(bool(result.cached) for result in results) >= len(results) / 2
    doctor = run("doctor", "-c", router.config)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr


def test_responses_and_messages_pass_with_their_sdks(vllm, tmp_path):
    text = words(Random(3), 70)
    with mirroring(tmp_path, vllm, PROMPTS) as router, connect(router.url) as client:
        assert {model.id for model in client.models.list()} == {"smol", "tuned"}
        first = client.responses.create(model="smol", input="Hello", max_output_tokens=2, store=True)
        follow_up = client.responses.create(
            model="smol", input="So?", previous_response_id=first.id, max_output_tokens=2
        )
        assert follow_up.usage.input_tokens > first.usage.input_tokens
        with Anthropic(base_url=router.url, api_key="unused", max_retries=0) as anthropic:
            create = anthropic.messages.with_raw_response.create
            raws = [create(model="smol", max_tokens=1, messages=[asked(text)]) for _ in range(2)]
            cached = [raw.parse().usage.cache_read_input_tokens for raw in raws]
    assert [int(raw.headers["x-adp-matched-tokens"]) for raw in raws] == cached == [0, 2 * BLOCK]


def test_a_snapshot_outlasts_the_replay_buffer(vllm, tmp_path):
    rng, settings = Random(4), {"snapshots": {"folder": os.fspath(tmp_path / "mirrors")}}
    hot = Chat(salt="hot").add_turn(rng)
    pool = PROMPTS | {"policy": {"costs": {"uncached_tokens": {}}}}  # the default would copy so popular a prefix
    with mirroring(tmp_path, vllm, pool, **settings) as router, connect(router.url) as client:
        hot.send(client)
        for number in range(3 * REPLAY_BATCHES):  # each makes a batch of events on the same rank
            assert (
                Chat(salt="hot", messages=[*hot.messages, asked(f"{number} " + words(rng, BLOCK))]).send(client).cached
            )
    with mirroring(tmp_path, vllm, pool, **settings) as router, connect(router.url) as client:
        again = hot.send(client)
    assert again.matched == again.cached > 0


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [("template", "wrong template"), ("tokenizer", "wrong tokenizer"), ("address", "no events")],
)
def test_doctor_names_the_fault(vllm, tmp_path, emulated_tokenizer, fault, verdict):
    faults = {
        "template": {"chat_template": None},
        "tokenizer": {"tokenizer": emulated_tokenizer},
        "address": {"endpoints": [{"url": vllm.url, "cache": {"address": "tcp://127.0.0.1:18290", "bind": True}}]},
    }
    router = Router(tmp_path, 18300, {"model": "smol", "endpoints": [vllm.url], **PROMPTS, **faults[fault]})
    doctor = run("doctor", "-c", router.config)
    failures = [line for line in doctor.stdout.splitlines() if line.split()[:1] == ["FAIL"]]
    assert doctor.returncode == 1
    assert [verdict in line for line in failures] == [True], doctor.stdout


def test_doctor_names_a_pin_that_is_dropped_on_the_way(vllm, tmp_path):
    """A router that takes no pins from its clients is such a hop."""
    with mirroring(tmp_path, vllm, PROMPTS) as hop:
        doctor = run("doctor", "--endpoint", hop.url, "--ranks", "2")
    assert doctor.returncode == 1
    assert "ignored pin" in doctor.stdout


def test_init_writes_a_configuration_that_passes_doctor(vllm, tmp_path):
    written = run("init", vllm.url)
    assert written.returncode == 0, written.stderr
    (config := tmp_path / "router.yaml").write_text(written.stdout)
    doctor = run("doctor", "-c", config)
    assert doctor.returncode == 0, written.stdout + doctor.stdout
    assert "ids equal" in doctor.stdout, written.stdout + doctor.stdout  # a pool with no tokenizer is only a warning


def test_predictions_hold_through_evictions_a_reset_and_a_restart(vllm, tmp_path, report):
    rng = Random(5)
    chats = mixed(rng, 210)
    with mirroring(tmp_path, vllm, PROMPTS) as router, connect(router.url) as client:

        def send(count):
            return [next(chats).send(client, stream=rng.random() < 0.5) for _ in range(count)]

        def converse(seed):
            own = Random(seed)
            chat = replace(new_chat(own), salt=f"burst-{seed % 2}")  # several start on one cold prefix
            return [chat.add_turn(own).send(client) for _ in range(4)]

        before = send(80)
        known_blocks = [rank["known_blocks"] for rank in router.ranks()]
        reset(vllm)
        after_reset = send(60)
        with ThreadPoolExecutor(8) as threads:
            concurrent = [result for results in threads.map(converse, range(8)) for result in results]
        after_concurrent = send(20)
        vllm.stop()
        wait_for(lambda: not any(rank["healthy"] for rank in router.ranks()))
        vllm.start()
        router.wait_for_ranks("connected")
        after_restart = send(50)

    # A rank announces a reset only with its next batch of events.
    firsts = {result.rank: result for result in reversed(after_reset)}.values()
    judged = [result for result in after_reset if not any(result is first for first in firsts)]
    judged += before + after_concurrent + after_restart
    report(f"one at a time: {summary(judged)}")
    report(f"eight at a time: {summary(concurrent)}")
    for name, results in (
        ("first", before),
        ("after the reset", after_reset),
        ("after eight at a time", after_concurrent),
        ("after the restart", after_restart),
    ):
        report(f"misses, {name}: {misses(results)}")
    for name, results in (("eight at a time", concurrent), ("after the restart", after_restart)):
        report(f"requests by rank, {name}: {dict(Counter(result.rank for result in results))}")
    assert len(judged) >= 200
    assert exact(judged) >= 0.99 * len(judged)
    assert sum(bool(result.cached) for result in judged) >= len(judged) / 2
    assert sum(result.is_partial_hit for result in judged) >= len(judged) / 4
    stored_blocks = sum((result.prompt_tokens - result.cached) // BLOCK for result in before)
    assert sum(known_blocks) <= 2 * CACHE_BLOCKS < stored_blocks
    assert_no_hit_across_scopes(before + after_reset + concurrent + after_concurrent)
    assert_no_hit_across_scopes(after_restart)
