"""Two llama.cpp servers, whose caches the router can only learn."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from random import Random

import pytest

from tests.engines_real.processes import LAUNCHERS, TOKENIZER, Process, Router, run
from tests.engines_real.traffic import SYSTEM, Chat, asked, connect, words

pytestmark = pytest.mark.engines(name="llamacpp")

CHATS, TURNS, OPENING_WORDS = 8, 4, 200


@contextmanager
def servers(folder):
    with ExitStack() as stack:
        processes = [Process([LAUNCHERS / "llamacpp"], port, folder / f"{port}.log") for port in (18500, 18501)]
        yield [stack.enter_context(process).url for process in processes]


def converse(urls):
    """Chat n goes to URL n, counted round. The turns are shuffled, and sent two at a time."""
    order, results = Random(0), []
    rngs = [Random(number) for number in range(CHATS)]
    openings = [[SYSTEM, asked(words(rng, OPENING_WORDS)), {"role": "assistant", "content": "None."}] for rng in rngs]
    chats = [(Chat(messages=openings[at]), rngs[at], urls[at % len(urls)]) for at in range(CHATS)]

    def take_turn(entry):
        chat, rng, url = entry
        with connect(url) as client:
            return chat.add_turn(rng).send(client)

    with ThreadPoolExecutor(2) as threads:
        for _ in range(TURNS):
            results += threads.map(take_turn, order.sample(chats, CHATS))
    return results


def test_chats_get_the_cached_tokens_of_perfect_stickiness(tmp_path, report):
    with servers(tmp_path) as urls:
        sticky = sum(result.cached for result in converse(urls))
    with servers(tmp_path) as urls:
        pool = {"tokenizer": TOKENIZER, "endpoints": [{"url": url, "engine": "llamacpp"} for url in urls]}
        with Router(tmp_path, 18300, pool) as router:
            router.wait_for_ranks()
            results = converse([router.url])
    routed = sum(result.cached for result in results)
    report(f"{routed} cached tokens through the router, and {sticky} with each chat kept on one server")
    assert len({result.rank for result in results}) == 2
    assert routed >= 0.9 * sticky > 0


def test_doctor_passes_what_init_writes_and_reports_that_the_salt_is_ignored(tmp_path):
    with servers(tmp_path) as urls:
        written = run("init", *urls, "--tokenizer", TOKENIZER)
        (config := tmp_path / "router.yaml").write_text(written.stdout)
        doctor = run("doctor", "-c", config)
    assert doctor.returncode == 0, written.stderr + doctor.stdout + doctor.stderr
    assert doctor.stdout.count("ignores cache_salt") == 2
    assert "ids equal" in doctor.stdout
