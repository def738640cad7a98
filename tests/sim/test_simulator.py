"""The simulator, its inputs and its command, and what it shows of the default policy."""

import gzip
import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from adp_router.cli.commands import simulate as command
from adp_router.cli.main import app
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.capacity import find_capacity
from adp_router.sim.simulator.inputs import load_fleet, load_policy
from adp_router.sim.simulator.outcomes import Slo
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.traces import read_trace
from adp_router.sim.simulator.traffic import retime
from adp_router.sim.simulator.workloads import WORKLOADS, generate
from tests.support.paths import ROOT

LINES = [
    '{"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]}',
    '{"timestamp": 9000, "input_length": 1600, "output_length": 1, "hash_ids": [0, 1, 3, 4]}',
]
CLEAN = "\n".join(LINES) + "\n"


def simulate(*arguments):
    return CliRunner().invoke(app, ["simulate", *map(str, arguments)])


def run(fleet, policy, arrivals):
    return Simulation(fleet, load_policy(policy), arrivals, 0).run()


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "trace.jsonl").write_text(CLEAN)
    return tmp_path / "trace.jsonl"


def test_the_json_has_the_figures_of_a_run_worked_by_hand(trace):
    result = simulate("--trace", trace, "--fleet=reference", "--policy=default", "--policy=round-robin", "--json")
    ours, in_turn = json.loads(result.stdout)["results"]
    assert (ours["policy"], ours["requests"], ours["hit_rate"], in_turn["hit_rate"]) == ("default", 2, 1024 / 2700, 0)
    ttfts = 0.012 + 1100 * (40e-6 + 550e-9), 0.012 + 576 * (40e-6 + 1312e-9)
    assert ours["ttft_mean_s"] == pytest.approx(sum(ttfts) / 2)
    assert ours["latency_mean_s"] == pytest.approx((sum(ttfts) + 4 * (0.0121 + 1102.5 * 30e-9)) / 2)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n  ").encode(),
        "\n".join(reversed(LINES)).encode(),
        gzip.compress(CLEAN.encode()),
    ],
    ids=["bom", "utf-16", "crlf and blank lines", "out of order", "gzip"],
)
def test_a_trace_reads_the_same_however_it_was_saved(trace, saved):
    clean = [(*arrival[:3], arrival.keys.tolist()) for arrival in read_trace(trace, 512).arrivals]
    trace.write_bytes(saved)
    assert [(*arrival[:3], arrival.keys.tolist()) for arrival in read_trace(trace, 512).arrivals] == clean


@pytest.mark.parametrize(("block_size", "shared"), [(16, 64), (512, 2), (1024, 1), (768, 1)])
def test_a_trace_shares_the_same_prefix_in_blocks_of_any_size(trace, block_size, shared):
    first, second = (arrival.keys.tolist() for arrival in read_trace(trace, block_size).arrivals)
    assert first[:shared] == second[:shared]
    assert len({*first, *second}) == len(first) + len(second) - shared


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN + "{", r":3: this line is not JSON"),
        (CLEAN.replace('"output_length": 1,', ""), r":2: .*output_length"),
        (CLEAN.replace("1600", "-4"), r":2: .*input_length"),
        (CLEAN.replace("1600", "64"), r":2: 4 hash_ids do not fit(.|\n)*--trace-block-size"),
        ('{"format": "adp-trace", "version": 2}', r":1: this is not adp-trace version 1"),
        ("\n", r": there are no requests"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line_and_a_fix(trace, text, said):
    trace.write_text(text)
    result = simulate("--trace", trace)
    assert result.exit_code == 2
    assert re.search(rf"trace\.jsonl{said}", result.stderr)
    assert "fix:" in result.stderr


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--policy=defualt", "did you mean default?"),
        ("--fleet=fleet.yaml", "fleet.yaml:2: rank: unknown key"),
        ("--jitter=3", "--jitter: expected a number with a unit"),
        ("--rate=nan", "--rate"),
        ("--workload=chat", "either --trace"),
        ("--report=trace.jsonl", "is an input"),
    ],
)
def test_a_bad_option_is_refused(trace, monkeypatch, option, said):
    monkeypatch.chdir(trace.parent)
    trace.with_name("fleet.yaml").write_text("lockstep: true\nrank: 3\n")
    result = simulate("--trace", trace, option)
    assert (result.exit_code, said in result.stderr, trace.read_text()) == (2, True, CLEAN)


def test_the_report_stands_alone_and_keeps_names_as_text(trace, monkeypatch):
    policy, page = trace.with_name("<b>$_$[red].yaml"), trace.with_name("report.html")
    policy.write_text("preset: lmetric")
    assert simulate("--trace", trace, "--policy", policy, "--report", page).exit_code == 0
    html = page.read_text()
    assert html.count('src="data:image/svg+xml') == html.count("src=") == 4
    assert "<b>" not in html
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    assert "adp-router[plots]" in simulate("--trace", trace, "--report", page).stderr


@pytest.mark.parametrize("path", sorted((ROOT / "configs" / "fleets").iterdir()), ids=lambda path: path.name)
def test_an_example_fleet_serves_every_request(path):
    outcome = run(load_fleet(str(path)), "default", generate("chat", 60, 512, 0))
    assert (outcome.finished_s > outcome.arrived_s).all()


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_follows_its_seed_and_not_the_block_size(name):
    first, again, other = ([one[:3] for one in generate(name, 50, *how)] for how in ((512, 0), (64, 0), (512, 1)))
    assert first == again != other


def test_capacity_is_where_attainment_crosses_nine_tenths():
    assert find_capacity(lambda rate: 1 - rate / 37, 1) == pytest.approx(3.7)
    assert find_capacity(lambda rate: 1 - rate * 5, 1) == pytest.approx(0.02)
    assert find_capacity(lambda rate: 1, 1) is find_capacity(lambda rate: 0, 1) is None


@pytest.mark.parametrize("streams", [True, False])
def test_waves_cut_the_latency_of_a_busy_lockstep_replica(streams):
    arrivals = [arrival._replace(streams=streams) for arrival in retime(generate("tenants", 600, 512, 0), 2.5, 0, 0)]
    ours, peer = (run(FleetSpec(lockstep=True), policy, arrivals).figures(Slo()) for policy in ("default", "lmetric"))
    assert ours["latency_mean_s"] < 0.7 * peer["latency_mean_s"]
    assert 0 < ours["held_max_s"] <= 2


def test_a_choice_does_not_depend_on_what_the_router_cannot_yet_know():
    arrivals = retime(generate("chat", 200, 512, 0), 3, 0, 0)
    other = [*arrivals[:150], *(arrival._replace(output_tokens=5000) for arrival in arrivals[150:170])]
    first, second = (run(FleetSpec(lockstep=True), "default", traffic) for traffic in (arrivals, other))
    is_before = first.placed_s[:170] < min(first.finished_s[150:170].min(), arrivals[170].time_s)
    assert is_before[150:].any()
    assert (first.rank[:170] == second.rank)[is_before].all()


@pytest.mark.parametrize("streams", [True, False])
def test_a_slow_ranks_share_falls_and_returns_when_it_recovers(streams):
    arrivals = [arrival._replace(streams=streams) for arrival in generate("tenants", 1800, 512, 0)]
    simulation = Simulation(FleetSpec(ranks=4, speeds=(1 / 3, 1, 1, 1)), load_policy("default"), arrivals, 0)
    simulation.run_until(arrivals[700].time_s)
    simulation.replicas[0].set_speed(0, 1)
    on_it = simulation.run().rank == 0
    assert np.mean(on_it[200:700]) < 0.1
    assert np.mean(on_it[1300:]) > 0.18
