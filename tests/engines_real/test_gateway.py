"""The `openai` SDK, through a real Envoy and the picker, to vLLM with two ranks."""

import time
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest

from tests.engines_real.processes import Router, run, total, wait_for
from tests.engines_real.setups import MODEL, SETUPS
from tests.engines_real.traffic import SYSTEM, Chat, asked, chats, connect, exact, summary, words
from tests.support.envoy import Envoy

pytestmark = pytest.mark.engines(name="vllm-dense")
PICKER_PORT = 18390


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    with SETUPS["vllm-dense"].process(tmp_path_factory.mktemp("engine")) as engine:
        init = run("init", engine.url)
        assert init.returncode == 0, init.stderr
        yield f"{init.stdout}\nextproc: {{listen: '127.0.0.1:{PICKER_PORT}'}}\n"


@contextmanager
def gateway(folder, written, mode):
    with Router.from_text(folder, written) as router, Envoy(PICKER_PORT, mode).running() as envoy:
        router.wait_for_ranks("connected")
        wait_for(lambda: envoy.is_up() and not any(rank["partial"] for rank in router.ranks()))
        with connect(envoy.url) as client:
            yield router, client
        wait_for(lambda: not any(rank["active_requests"] for rank in router.ranks()))


each_mode = pytest.mark.parametrize("mode", ["duplex", "buffered", "no bodies"])


@each_mode
def test_predictions_are_exact(written, tmp_path, mode, report):
    rng = Random(mode)
    with gateway(tmp_path, written, mode) as (router, client):
        results = [chat.send(client, stream=rng.random() < 0.5, wants_ids=False) for chat in chats(rng, 150)]
        wait_for(lambda: total(router.admin_url, "adp_requests_total") == len(results))
        audited = total(router.admin_url, "adp_predictions_total")
        assert total(router.admin_url, "adp_fallbacks_total") == 0
    report(f"{summary(results)}; {audited:.0f} audited")
    assert exact(results) >= 0.99 * len(results), [one[:4] for one in results if one.matched != one.cached]
    assert audited == (0 if mode == "no bodies" else len(results))
    assert len({result.rank for result in results}) == 2


@each_mode
def test_later_turns_reach_the_warm_rank_and_salts_stay_apart(written, tmp_path, mode, report):
    """Three take turns, so that going round the two ranks would part each from its cache."""
    rng, conversations, salted = Random(mode), [], []
    with gateway(tmp_path, written, mode) as (_, client):
        for _ in range(4):
            live = [Chat(MODEL, "red", messages=[SYSTEM, asked(words(rng, 200))]) for _ in range(3)]
            rounds = [[chat.add_turn(rng).send(client, wants_ids=False) for chat in live] for _ in range(4)]
            conversations += zip(*rounds, strict=True)
            salted += [replace(chat, salt=f"{rng.random()}").send(client, wants_ids=False) for chat in live]
    steps = [step for conversation in conversations for step in pairwise(conversation)]
    warm = sum(turn.rank == last.rank and turn.cached > 0.7 * last.prompt_tokens for last, turn in steps)
    report(f"{warm} of {len(steps)} follow-ups warm; {sum(one.cached for one in salted)} tokens hit under new salts")
    assert warm >= 0.95 * len(steps)
    assert {(one.matched, one.cached) for one in salted} == {(0, 0)}


@each_mode
def test_a_stream_arrives_while_the_engine_still_makes_it(written, tmp_path, mode, report):
    with gateway(tmp_path, written, mode) as (router, client):
        options = {"max_tokens": 1500, "stream": True, "extra_body": {"ignore_eos": True}}
        with client.chat.completions.create(model=MODEL, messages=[SYSTEM, asked("river")], **options) as stream:
            arrivals = [time.monotonic() for _ in zip(range(50), stream, strict=False)]
            assert sum(rank["active_requests"] for rank in router.ranks()) == 1
            assert total(router.admin_url, "adp_requests_total") == 0
    report(f"50 of 1,500 events came over {arrivals[-1] - arrivals[0]:.2f} s, with the lease still open")
    assert len(arrivals) == 50
