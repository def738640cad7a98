"""Pauses, flushes, new weights and adapters by broadcast, on a router that starts empty."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random
from threading import Event

import pytest

from tests.engines_real.processes import ENGINES, LAUNCHERS, TOKENIZER, Process, Router, fetch, run, total, wait_for
from tests.engines_real.setups import MODEL, SETUPS, TEMPLATE
from tests.engines_real.traffic import Chat, asked, connect, words

ACTORS = 3


def command(router, *arguments):
    result = run(*arguments, "--admin", router.admin_url)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def expected_tokens(router, result):
    """With what the CPU tier was expected to give."""
    ranks = json.loads(fetch(f"{router.admin_url}/v1/decisions/{result.id}"))["ranks"]
    return max(rank["matched_tokens"] + rank.get("cpu_tokens", 0) for rank in ranks)


@contextmanager
def rollouts(router):
    """Gives the list of the finished streams' reasons. A request that fails raises at the end."""
    reasons, stop = [], Event()

    def act(seed):
        rng = Random(seed)
        with connect(router.url) as client:
            while not stop.is_set():
                chunks = client.chat.completions.create(
                    model=MODEL, messages=[asked(words(rng, 30))], max_tokens=12, stream=True
                )
                reasons.append([chunk for chunk in chunks if chunk.choices][-1].choices[0].finish_reason)

    with ThreadPoolExecutor(ACTORS) as threads:
        actors = [threads.submit(act, seed) for seed in range(ACTORS)]
        try:
            yield reasons
        finally:
            stop.set()
    for actor in actors:
        actor.result()


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.engines(name=name)) for name in ("vllm-experts", "vllm-tier", "sglang")],
)
def test_a_training_step_loses_no_request_and_leaves_no_old_hit(name, tmp_path, report):
    setup, rng = SETUPS[name]._replace(has_development_routes=True), Random(1)
    weights = os.fspath(ENGINES / "models" / f"tiny-{setup.model}")
    pool = {"model": MODEL, "tokenizer": weights, "chat_template": os.fspath(TEMPLATE)}
    chats = [Chat(MODEL, f"salt-{number}", messages=[asked(words(rng, 150))]) for number in range(6)]
    router = Router(tmp_path, 18300, pool, state={"folder": "state"}, health={"interval": "1s", "timeout": "3s"})
    router.health_url = f"{router.admin_url}/healthz"  # an empty router is alive, but not ready

    def send_all():
        with connect(router.url) as client:
            results = [chat.send(client, wants_ids=False) for chat in chats]
        return [(expected_tokens(router, result), result.cached) for result in results]

    def warm_up():
        send_all()
        assert all(expected >= cached > 0 for expected, cached in send_all())

    with setup.process(tmp_path) as engine, router:
        command(router, "endpoint", "add", "a", engine.url, "--engine", setup.engine, "--wait", "1m")
        router.wait_for_ranks("connected")
        warm_up()
        with rollouts(router) as reasons:
            wait_for(lambda: len(reasons) >= ACTORS)
            command(router, "broadcast", "pause")
            wait_for(lambda: total(router.admin_url, "adp_waiting_requests") == ACTORS)
            wait_for(lambda: "Endpoint a is down" in router.log.read_text())
            assert {rank["state"] for rank in router.ranks()} == {"paused"}
            if setup.engine == "sglang":
                command(router, "broadcast", "/update_weights_from_disk", "--body", json.dumps({"model_path": weights}))
            else:
                command(router, "broadcast", "/collective_rpc", "--body", '{"method": "reload_weights"}')
            command(router, "broadcast", "flush")
            command(router, "broadcast", "resume")
            before = len(reasons)
            wait_for(lambda: len(reasons) >= before + 2 * ACTORS)
        assert set(reasons) <= {"length", "stop"}
        assert send_all() == [(0, 0)] * len(chats)

        warm_up()
        command(router, "broadcast", "flush")
        router.kill()
        router.start()
        router.wait_for_ranks("connected")
        assert send_all() == [(0, 0)] * len(chats)
    report(f"{len(reasons)} streams, none lost; {2 * len(chats)} prompts from before a flush, none predicted or cached")


@pytest.mark.engines(name="vllm")
def test_an_adapter_works_as_soon_as_it_is_loaded(tmp_path):
    body = json.dumps({"lora_name": "fresh", "lora_path": os.fspath(ENGINES / "models" / "lora-test")})
    chat = Chat("fresh", messages=[asked(words(Random(1), 80))])
    with Process([LAUNCHERS / "vllm"], 18700, tmp_path / "vllm.log", VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as engine:
        pool = {"model": "smol", "tokenizer": TOKENIZER, "endpoints": [engine.url]}
        with Router(tmp_path, 18300, pool) as router, connect(router.url) as client:
            router.wait_for_ranks("connected")
            command(router, "broadcast", "load_adapter", "--body", body)
            cold, warm = chat.send(client), chat.send(client)
            assert (cold.cached, warm.matched) == (0, warm.cached)
            assert warm.cached > 0
            command(router, "broadcast", "unload_adapter", "--body", '{"lora_name": "fresh"}')
            assert "fresh" not in [model.id for model in client.models.list()]
