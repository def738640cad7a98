"""Each set-up through `init`, `doctor` and `serve`, with the configuration just as `init` wrote it."""

import json
from itertools import pairwise
from random import Random

import pytest

from adp_router.sim.simulator.inputs import load_fleet
from tests.engines_real.agents import ClaudeCode, Codex
from tests.engines_real.processes import Router, fetch, run, total, wait_for
from tests.engines_real.setups import SETUPS
from tests.engines_real.traffic import chats, connect, exact, summary

SETUP_OF_EACH = [pytest.param(name, marks=pytest.mark.engines(name=name)) for name in SETUPS]


@pytest.fixture(scope="module", params=SETUP_OF_EACH)
def setup(request):
    return SETUPS[request.param]


@pytest.fixture(scope="module")
def engine(setup, tmp_path_factory):
    with setup.process(tmp_path_factory.mktemp("engine")) as engine:
        yield engine


@pytest.fixture(scope="module")
def written(engine):
    init = run("init", engine.url)
    assert init.returncode == 0, init.stderr
    return init.stdout


@pytest.fixture
def router(written, tmp_path):
    with Router.from_text(tmp_path, written) as router:
        router.wait_for_ranks("connected")
        wait_for(lambda: not any(rank["partial"] for rank in router.ranks()))
        yield router


def test_doctor_passes_and_says_where_the_pin_is_ignored(setup, written, tmp_path, report):
    (config := tmp_path / "router.yaml").write_text(written)
    doctor = run("doctor", "-c", config)
    report(f"\n{doctor.stdout}")
    text = " ".join(doctor.stdout.split())
    assert doctor.returncode == 0
    for route in (ClaudeCode.route, Codex.route):
        assert f"our tokens on {route} match what the engine cached" in text
        assert (f"ignores the pin on {route}" in text) == (route in setup.unpinned_routes)
    assert ("the ranks step together" in text) == setup.is_lockstep


def test_lockstep_is_found_with_no_key(setup, engine, tmp_path):
    with Router(tmp_path, 18300, {"endpoints": [{"url": engine.url, "engine": setup.engine}]}) as router:
        wait_for(lambda: all(rank["lockstep_source"] not in ("none", "one_rank") for rank in router.ranks()))
        found = [(rank["lockstep"], rank["lockstep_source"]) for rank in router.ranks()]
    tells = setup.engine == "sglang" or setup.has_development_routes
    assert found == [(setup.is_lockstep, "engine" if tells else "model")] * 2


def test_calibrate_writes_the_fleet_of_the_engine(setup, engine, tmp_path, report):
    if setup is not SETUPS["vllm-experts"]:
        pytest.skip("it takes minutes, so one set-up stands for all")
    calibrate = run("calibrate", tmp_path / "fleet.yaml", "--endpoint", engine.url, "--requests", "210")
    report(f"\n{calibrate.stdout}")
    assert calibrate.returncode == 0, calibrate.stderr
    assert "other request" not in calibrate.stderr
    fleet = load_fleet(str(tmp_path / "fleet.yaml"))
    assert (fleet.ranks, fleet.lockstep) == (2, setup.is_lockstep)
    assert fleet.costs.prefill_token + fleet.costs.prefill_context_token > 0
    assert "does not tell the size of its cache" not in calibrate.stderr


def test_predictions_are_exact_with_salts_and_eviction(setup, router, report):
    rng, results, seen, forgotten, from_tier = Random(6), [], set(), 0, 0
    with connect(router.url) as client:
        for chat in chats(rng, 150):
            result = chat.send(client, stream=rng.random() < 0.5, wants_ids=False)
            ranks = json.loads(fetch(f"{router.admin_url}/v1/decisions/{result.id}"))["ranks"]
            loaded = next(rank.get("cpu_tokens", 0) for rank in ranks if rank["id"] == result.rank)
            results.append(result._replace(matched=result.matched + loaded))
            sent = result.rank, chat.salt, chat.messages[1]["content"]
            forgotten += sent in seen and 2 * result.cached < result.prompt_tokens
            from_tier += loaded > 0
            seen.add(sent)
    report(f"{summary(results)}; {forgotten} had been evicted, and {from_tier} came from the CPU tier")
    assert exact(results) >= 0.99 * len(results), [one[:4] for one in results if one.matched != one.cached]
    assert sum(2 * result.cached > result.prompt_tokens for result in results) >= len(results) / 3
    assert forgotten
    assert bool(from_tier) == ("--kv-transfer-config" in setup.flags)
    assert len({result.rank for result in results}) == 2
    assert total(router.admin_url, "adp_fallbacks_total") == total(router.admin_url, "adp_audit_route_drift") == 0


@pytest.mark.parametrize("agent", [ClaudeCode, Codex])
def test_an_agents_follow_ups_reach_the_rank_that_holds_them(setup, router, agent, report):
    """Three at a time take turns, so that going round the two ranks would part each from its cache."""
    rng, conversations = Random(agent.route), []
    for _ in range(4):
        agents = [agent(rng) for _ in range(3)]
        conversations += zip(*([one.send(router.url) for one in agents] for _ in range(5)), strict=True)
    turns = [turn for conversation in conversations for turn in conversation]
    steps = [step for conversation in conversations for step in pairwise(conversation)]
    warm = sum(turn.rank == last.rank and turn.cached > 0.7 * last.prompt_tokens for last, turn in steps)
    audited = total(router.admin_url, "adp_predictions_total")
    report(f"{warm} of {len(steps)} follow-ups warm; {exact(turns)} of {len(turns)} exact, {audited:.0f} audited")
    assert total(router.admin_url, "adp_fallbacks_total") == total(router.admin_url, "adp_audit_route_drift") == 0
    if agent.route in setup.unpinned_routes:
        assert all(turn.matched <= turn.cached for turn in turns)
    else:
        assert warm >= 0.95 * len(steps)
        assert audited == len(turns)
