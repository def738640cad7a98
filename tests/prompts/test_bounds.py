"""The work and the memory for one prompt have bounds, and the work ends when nobody waits for it."""

import asyncio
import random
import threading
from contextlib import closing

import pytest

from adp_router.prompts import assembly, bounds, encoder, reader, sandbox, seams, template
from adp_router.prompts.apis import Api
from adp_router.prompts.dialects import DIALECTS
from adp_router.prompts.reader import PromptReader
from adp_router.prompts.threads import BusyError, Threads
from tests.prompts.readers import SMOL, Spy, assert_exact, chat, encode, make_reader, read

PART_CHARS, TEXT_BYTES = 1024, 40_000
WORDS = ["the", "Café", "don't", "x_1", "12345", "你好，世界。", "😀", "e\u0301", "\n\n", "  ", "</s>", "a.b()", "?!"]  # noqa: RUF001
SHAPES = {
    "words": lambda chars: chat(words(chars)),
    "one word": lambda chars: chat("ab" * (chars // 2)),
    "no word": lambda chars: chat("😀" * chars),
    "half pairs": lambda chars: chat("a\ud83d" * (chars // 2)),
    "turns": lambda chars: chat(*(words(100, seed) for seed in range(chars // 100))),
    "batch": lambda chars: {"prompt": [words(chars // 100, seed) for seed in range(100)]},
}


def words(chars, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=chars))[:chars]


def api_of(body):
    return Api.CHAT if "messages" in body else Api.COMPLETIONS


@pytest.fixture(autouse=True)
def _small_bounds(monkeypatch):
    for module in (seams, encoder):
        monkeypatch.setattr(module, "PART_CHARS", PART_CHARS)
    for module in (bounds, reader):
        monkeypatch.setattr(module, "MAX_TEXT_BYTES", TEXT_BYTES)
    monkeypatch.setattr(reader, "_MAX_INLINE_BODY_BYTES", 0)


@pytest.mark.parametrize("name", [SMOL, "google-t5/t5-small", "FacebookAI/xlm-roberta-base"])
async def test_a_text_in_parts_has_the_ids_of_the_whole(threads, name):
    text = words(25_000)
    reading = await read(make_reader(threads, name=name), {"prompt": text}, Api.COMPLETIONS)
    assert_exact(reading, encode(text, name, special=True))


@pytest.mark.parametrize("shape", SHAPES)
async def test_the_tokenizer_gets_a_bounded_text_in_bounded_steps(threads, shape):
    steps = []
    spy, body = Spy(lambda: steps.append(len(spy.texts))), SHAPES[shape](10 * TEXT_BYTES)
    prompt, fallback = await read(make_reader(threads, tokenizer=spy), body, api_of(body))
    step_chars = [sum(map(len, spy.texts[start:end])) for start, end in zip(steps, [*steps[1:], None], strict=True)]
    assert max(step_chars) <= 2 * PART_CHARS
    assert sum(step_chars) < 3 * TEXT_BYTES  # at this scale, the search for seams is much of it
    assert fallback is None
    assert len(prompt.tokens) <= TEXT_BYTES < 2 * TEXT_BYTES < prompt.length


@pytest.mark.parametrize("has_tokenizer", [True, False])
async def test_later_turns_of_an_overlong_chat_match_what_is_read_and_weigh_more(threads, has_tokenizer):
    own = make_reader(threads) if has_tokenizer else PromptReader(DIALECTS["vllm"], threads)
    first, later = [(await read(own, chat(words(TEXT_BYTES), *more))).prompt for more in ([], ["Yes", "So? " * 50])]
    assert first.tokens.tolist() == later.tokens.tolist()
    assert len(first.tokens) < first.length < later.length
    assert not first.exact


async def test_an_overlong_prompt_whose_end_is_kept_matches_nothing(threads):
    body = {"prompt": words(2 * TEXT_BYTES), "truncate_prompt_tokens": 100}
    assert (await read(make_reader(threads), body, Api.COMPLETIONS)).fallback == "unreadable"


async def test_an_overlong_prompt_is_not_sent_to_the_engine_for_its_ids(threads):
    asked = []
    own = PromptReader(DIALECTS["vllm"], threads, remote=lambda *question: asked.append(question))
    prompt, _ = await read(own, chat(words(2 * TEXT_BYTES)))
    assert (asked, prompt.tokens.nbytes) == ([], TEXT_BYTES)


async def test_only_so_many_ids_are_held(threads, monkeypatch):
    monkeypatch.setattr(assembly, "MAX_TOKENS", 100)
    prompt, _ = await read(make_reader(threads), {"prompt": list(range(1000))}, Api.COMPLETIONS)
    assert (prompt.tokens.tolist(), prompt.tokens.base, prompt.length) == (list(range(100)), None, 1000)


@pytest.mark.parametrize(
    "source", ["{% for m in messages %}{{ messages }}{% endfor %}", "{{ messages | tojson(indent=1000) | length }}"]
)
async def test_a_template_that_multiplies_its_input_is_given_up(threads, monkeypatch, source):
    monkeypatch.setattr(template, "_MAX_RENDERED_CHARS", 10 * TEXT_BYTES)
    monkeypatch.setattr(sandbox, "_MAX_INDENTED_CHARS", 10 * TEXT_BYTES)
    assert (await read(make_reader(threads, template=source), chat(*["Hello"] * 1000))).fallback == "unreadable"


@pytest.mark.parametrize("shape", SHAPES)
async def test_tokenizing_ends_at_the_next_step_once_its_caller_has_left(shape):
    began, gate = threading.Event(), threading.Event()
    spy, body = Spy(lambda: (began.set(), gate.wait())), SHAPES[shape](10 * TEXT_BYTES)
    with closing(Threads(60.0, count=1)) as threads:
        reading = asyncio.create_task(read(make_reader(threads, tokenizer=spy), body, api_of(body)))
        await asyncio.to_thread(began.wait)
        reading.cancel()
        gate.set()
        await threads.run(int)
    assert sum(map(len, spy.texts)) < 4 * PART_CHARS


async def test_waiting_jobs_are_bounded_in_bytes_but_any_one_may_wait():
    with closing(Threads(60.0, count=0, max_waiting_bytes=100)) as threads:
        for sizes in ([1000], [60, 40]):
            waiting = [asyncio.create_task(threads.run(int, size)) for size in sizes]
            await asyncio.sleep(0)
            assert threads.waiting == len(sizes)
            with pytest.raises(BusyError):
                await threads.run(int, 1)
            for task in waiting:
                task.cancel()
            await asyncio.wait(waiting)
