"""Doctor on Messages and Responses."""

import pytest
from aiohttp import web

from adp_router.doctor.examination import examine
from adp_router.doctor.findings import Grade
from tests.support.agents_engine import MESSAGES, RESPONSES, agents_engine
from tests.support.routers import configuration, load


@pytest.fixture
def doctor(engine, emulated_tokenizer):
    async def run(url, tokenizer=emulated_tokenizer, cache=None):
        """For each of the two, the findings after the first, which is that this engine takes no tools."""
        endpoint = {"url": url, "cache": cache or {"url": engine.url}}
        config = load(configuration(endpoint, pool={"model": "emulated", "tokenizer": tokenizer}))
        findings = [finding async for _, finding in examine(config, 0.05)]
        both = [[one for one in findings if one.check == check] for check in ("messages", "responses")]
        assert all("refuses a request with tools" in of_route[0].verdict for of_route in both)
        return [of_route[1:] for of_route in both]

    return run


async def test_sound_routes_pass(doctor, engine):
    async with agents_engine(engine.url) as sound:
        for tokens, pin in await doctor(sound.url):
            assert (tokens.grade, pin.grade) == (Grade.OK, Grade.OK)
            assert "match what the engine cached" in tokens.verdict


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda text: f"Note. {text}", "in length"), (lambda text: " ".join(reversed(text.split())), "our tokens on")],
)
async def test_other_tokens_fail_even_if_they_are_as_many(doctor, engine, change, words):
    async with agents_engine(engine.url, change) as converting:
        for tokens, _ in await doctor(converting.url):
            assert tokens.grade is Grade.FAILURE
            assert words in tokens.verdict


@pytest.mark.parametrize(("version", "grade"), [("0.32.0", Grade.WARNING), ("0.35.0", Grade.FAILURE)])
async def test_an_ignored_pin_is_named_and_fails_where_the_router_would_rely_on_it(doctor, engine, version, grade):
    async with agents_engine(engine.url, unpinned=[RESPONSES], version=version) as faulty:
        (_, on_messages), (_, on_responses) = await doctor(faulty.url)
    assert (on_messages.grade, on_responses.grade) == (Grade.OK, grade)
    assert f"ignores the pin on {RESPONSES}" in on_responses.verdict


@pytest.mark.parametrize(("cache", "grade"), [(None, Grade.FAILURE), ({"source": "learned"}, Grade.WARNING)])
async def test_a_route_that_falls_back_never_passes_in_silence(doctor, engine, cache, grade):
    async def failing(request):
        return web.Response(status=500)

    async with agents_engine(engine.url) as faulty:
        faulty.routes[f"{MESSAGES}/render"] = failing
        (tokens, _), _ = await doctor(faulty.url, "engine", cache)
    assert tokens.grade is grade
    assert "fall back (tokenize_failed)" in tokens.verdict
