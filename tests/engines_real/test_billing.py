"""How far the estimate of a stream's output is from what the engine counts."""

import json
from concurrent.futures import ThreadPoolExecutor
from random import Random
from urllib.request import Request, urlopen

import pytest

from tests.engines_real.processes import PATIENCE_S, Router, wait_for
from tests.engines_real.setups import MODEL, SETUPS
from tests.engines_real.traffic import asked, words

pytestmark = pytest.mark.engines(name="vllm-dense")

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
TOKENS, STREAMS = 96, 16


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    folder = tmp_path_factory.mktemp("billing")
    with SETUPS["vllm-dense"].process(folder) as engine:
        with Router(
            folder,
            18300,
            {"model": MODEL, "tokenizer": "engine", "endpoints": [engine.url]},
            timeouts={"tokenize": "30s"},
        ) as router:
            router.wait_for_ranks("connected")
            yield router


def body_for(route, seed, tokens=TOKENS):
    text = words(Random(seed), 60)
    if route == RESPONSES:
        return {"input": text, "max_output_tokens": tokens}
    fields = {"prompt": text} if route == COMPLETIONS else {"messages": [asked(text)]}
    return fields | {"max_tokens": tokens} | ({} if route == MESSAGES else {"ignore_eos": True})


def stream(router, route, body, events=None):
    """Gives the events that were read before hanging up, and the request's log line."""
    data = json.dumps({"model": MODEL, "stream": True, "temperature": 0, **body}).encode()
    with urlopen(Request(router.url + route, data, {"content-type": "application/json"}), timeout=PATIENCE_S) as reply:
        name, read = reply.headers["x-request-id"], []
        for line in reply:
            read += [json.loads(line[5:])] if line.startswith(b"data: {") else []
            if len(read) == events:
                break
    wait_for(lambda: name in router.log.read_text())
    return read, next(json.loads(line) for line in router.log.read_text().splitlines() if name in line)


@pytest.mark.parametrize("at_once", [1, STREAMS])
@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_a_stream_with_no_usage(router, report, route, at_once):
    with ThreadPoolExecutor(at_once) as threads:
        lines = [*threads.map(lambda seed: stream(router, route, body_for(route, seed))[1], range(max(at_once, 4)))]
    billed, made = [line["billed"]["output"] for line in lines], TOKENS * len(lines)
    report(f"{sum(billed)} of {made} tokens; the worst stream {min(billed)} of {TOKENS}")
    assert all("output" in line["estimated"] for line in lines)
    assert max(billed) <= TOKENS
    assert sum(billed) >= 0.8 * made


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_a_stream_that_the_client_left(router, report, route):
    """The same greedy request, cut off at the estimate, gives about the text that the client had."""
    read, left = stream(router, route, body_for(route, route, 600), events=64)
    options = {"stream_options": {"include_usage": True}} if route in (CHAT, COMPLETIONS) else {}
    whole, told = stream(router, route, body_for(route, route, left["billed"]["output"]) | options)
    had, billed = text_of(read), text_of(whole)
    report(f"{left['billed']}, estimated {left['estimated']}; {len(billed)} characters for the {len(had)} it had read")
    assert (left["ended_by"], told["estimated"]) == ("client", [])
    assert "output" in left["estimated"]
    assert left["billed"]["prompt"] == told["billed"]["prompt"]
    assert len(billed) == pytest.approx(len(had), rel=0.2)


def text_of(events):
    def piece(event):
        said = (event.get("choices") or [event])[0]
        delta = said.get("delta", said if "choices" in event else "")
        return delta if isinstance(delta, str) else delta.get("content") or delta.get("text") or ""

    return "".join(map(piece, events))
