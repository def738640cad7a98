"""The status page in Chromium, against vLLM's own metrics and usage: directly, and through a sidecar."""

import json
import re
from contextlib import ExitStack
from functools import partial
from random import Random
from urllib.request import Request, urlopen

import pytest
from playwright.async_api import expect

from tests.engines_real.processes import PATIENCE_S, Router, fetch, mirroring, total, wait_for
from tests.engines_real.setups import MODEL, SETUPS
from tests.support.browsers import chromium
from tests.support.routers import COMPLETIONS

pytestmark = pytest.mark.engines(name="vllm-dense")

PATIENCE_MS = 60_000
PROMPT_TOKENS = 161


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with SETUPS["vllm-dense"].process(tmp_path_factory.mktemp("engine")) as engine:
        yield engine


@pytest.fixture(params=["events", "probe"])
def router(request, engine, tmp_path):
    with ExitStack() as stack:
        router = stack.enter_context(mirroring(tmp_path, engine, {"model": MODEL}))
        wait_for(lambda: not any(rank["partial"] for rank in router.ranks()))
        if request.param == "probe":
            endpoint = {"url": router.url, "engine": "adp-router"}
            router = stack.enter_context(Router(tmp_path, 18310, {"model": MODEL, "endpoints": [endpoint]}))
            router.wait_for_ranks("connected")
        assert [rank["source"] for rank in router.ranks()] == [request.param] * 2
        yield router


@pytest.fixture
async def page():
    async with chromium() as browser:
        yield await browser.new_page()


def counts_of(engine):
    names = ("prompt_tokens_total", "prefix_cache_hits_total", "request_success_total")
    ttfts = [(f"time_to_first_token_seconds_{part}", rank) for part in ("count", "sum") for rank in "01"]
    counts = {name: total(engine.url, f"vllm:{name}") for name in names}
    return counts | {(name, rank): total(engine.url, f"vllm:{name}", engine=rank) for name, rank in ttfts}


def post(url, prompt, headers=None, **fields):
    body = json.dumps({"model": MODEL, "prompt": prompt, "stream": True, "max_tokens": 2, **fields}).encode()
    return urlopen(Request(url, body, {"content-type": "application/json", **(headers or {})}), timeout=PATIENCE_S)


def stream(router, prompt, *, has_usage):
    """Gives its cached tokens, if it asked for them."""
    with post(router.url + COMPLETIONS, prompt, stream_options={"include_usage": has_usage}) as reply:
        *_, last, _ = reply.read().split(b"data: ")
    usage = json.loads(last).get("usage")
    assert bool(usage) == has_usage
    return usage and usage["prompt_tokens_details"]["cached_tokens"]


def is_mirrored(router, prompt):
    with post(f"{router.admin_url}/v1/explain", prompt) as reply:
        return json.load(reply)["matched_tokens"] == len(prompt) - 1


def percent(share):
    return f"{int(100 * share + 0.5)}%"


async def test_hits_and_first_tokens_agree_when_half_of_the_streams_carry_no_usage(engine, router, page, report):
    def summed(key, last=0):
        return sum(step[key] for step in data["history"][-last:])

    def has_all():
        data.update(json.loads(fetch(f"{router.admin_url}/page/data")))
        return summed("served") == len(cached)

    rng, before, cached, data = Random(router.url), counts_of(engine), [], {}
    for _ in range(12):  # a cold stream without usage, and then a warm one with it
        prompt = rng.choices(range(1, 250), k=PROMPT_TOKENS)
        cached.append(stream(router, prompt, has_usage=False))
        wait_for(partial(is_mirrored, router, prompt))
        cached.append(stream(router, prompt, has_usage=True))
    wait_for(has_all)
    wait_for(lambda: counts_of(engine)["request_success_total"] == before["request_success_total"] + len(cached))
    grown = {name: count - before[name] for name, count in counts_of(engine).items()}
    await page.route("**/page/data", lambda route: route.fulfill(json=data))  # its ten seconds must not move on
    await page.goto(router.admin_url)

    in_window = cached[-summed("prompts", 10) :]
    audited = [tokens for tokens in in_window if tokens is not None]
    real, of_all = (percent(sum(audited) / len(some) / PROMPT_TOKENS) for some in (audited, in_window))
    chart = page.locator(".chart").first
    await expect(chart.locator(".readout b")).to_have_text([real, real, of_all], timeout=PATIENCE_MS)
    await expect(chart).to_contain_text(f"Of the {percent(len(audited) / len(in_window))} of replies")
    assert summed("prompt_tokens") == grown["prompt_tokens_total"]
    assert summed("matched_tokens") == summed("cached_tokens") == grown["prefix_cache_hits_total"] > 0
    assert data["warnings"] == []
    times = []
    for number, rank in zip("01", data["pools"][0]["ranks"], strict=True):
        count, sum_s = (
            total(router.admin_url, f"adp_rank_ttft_seconds_{part}", rank=rank["id"]) for part in ("count", "sum")
        )
        engines_s = grown["time_to_first_token_seconds_sum", number]
        assert count == grown["time_to_first_token_seconds_count", number]
        assert sum_s >= engines_s  # the router's time encloses the engine's
        if count:
            shown = await page.text_content(f"[data-rank='{rank['id']}'] .first-token")
            means = f"mean {1000 * sum_s / count:.1f} ms, by the engine {1000 * engines_s / count:.1f} ms"
            times.append(f"rank {number}: {count:.0f} streams, median shown {shown}, {means}")
    report(
        f"shown {real} real, {real} predicted, {of_all} predicted for all; the engine found "
        f"{grown['prefix_cache_hits_total']:.0f} of {grown['prompt_tokens_total']:.0f} tokens cached; "
        + "; ".join(times)
    )


async def test_load_follows_the_engine_once_no_traffic_passes_the_router(engine, router, page, report):
    def of_ranks(name):
        return [total(engine.url, f"vllm:{name}", engine=rank) for rank in "01"]

    await page.goto(router.admin_url)
    requests, in_use = page.locator("td.requests"), page.locator("td.in-use")
    with ExitStack() as streams:
        for start, rank in enumerate("001", 1):
            pin = {"x-data-parallel-rank": rank}
            streams.enter_context(post(engine.url + COMPLETIONS, [start] * 64, pin, max_tokens=1400, ignore_eos=True))
        wait_for(lambda: of_ranks("num_requests_running") == [2, 1])
        stream(router, [9] * 40, has_usage=False)  # the last request, whose probe finds the ranks busy
        await expect(requests).to_have_text(["2", "1"], timeout=PATIENCE_MS)
        await expect(in_use).to_have_text([re.compile(r"^[1-9]")] * 2, timeout=PATIENCE_MS)
        shown, usage = await in_use.all_text_contents(), of_ranks("kv_cache_usage_perc")
        assert all(int(text[:-1]) <= 100 * share + 3 for text, share in zip(shown, usage, strict=True))  # it only grows
    wait_for(lambda: of_ranks("num_requests_running") == of_ranks("kv_cache_usage_perc") == [0, 0])
    await expect(requests).to_have_text(["0", "0"], timeout=PATIENCE_MS)
    await expect(in_use).to_have_text(["0%", "0%"], timeout=PATIENCE_MS)
    report(f"cache in use: {shown} shown, and {list(map(percent, usage))} by the engine a moment later")
