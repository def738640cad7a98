"""Fleets that split prefill from decode: the model, the figures, and the comparison of splits."""

import json
import re
from base64 import b64decode

import pytest

from adp_router.config.schema import MAX_RANKS
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator import layouts
from adp_router.sim.simulator.outcomes import Slo
from adp_router.sim.simulator.study import Study
from adp_router.sim.simulator.traffic import pooled_hit_rate
from adp_router.sim.simulator.workloads import generate
from tests.sim.test_findings import said
from tests.sim.test_simulator import simulate

ALWAYS = {"conditional": False}
ONE_OF_EACH = {"ranks": 1, "prefill": {"ranks": 1}, "transfer": ALWAYS}
CHAT = "--workload=chat", "--requests=30"


def fleet_of(**keys):
    return FleetSpec.model_validate(keys)


@pytest.fixture
def options(tmp_path):
    """For a fleet with these keys, and a trace of (arrival in ms, ids of the prompt, output tokens)."""

    def write(keys, *requests):
        (tmp_path / "fleet.yaml").write_text(json.dumps(keys))
        lines = [
            json.dumps({"timestamp": at, "input_length": 512 * len(ids) + 1, "output_length": n, "hash_ids": [*ids, 0]})
            for at, ids, n in requests
        ]
        (tmp_path / "trace.jsonl").write_text("\n".join(lines))
        return f"--fleet={tmp_path / 'fleet.yaml'}", *([f"--trace={tmp_path / 'trace.jsonl'}"] if requests else CHAT)

    return write


def results(*options):
    return json.loads(simulate(*options, "--policy=default", "--json").stdout)["results"]


@pytest.mark.parametrize(("protocol", "second_lacks"), [("nixl", 1025), ("sglang", 3073)])
def test_a_transfer_takes_as_long_as_what_the_decode_rank_lacks(options, protocol, second_lacks):
    def transfer_s(token):
        keys = ONE_OF_EACH | {"transfer": ALWAYS | {"protocol": protocol, "token": token}}
        (result,) = results(*options(keys, (0, range(1, 5), 2), (9000, range(1, 7), 2)))
        return result["transfer_mean_s"]

    assert transfer_s("100us") - transfer_s("0us") == pytest.approx(100e-6 * (2049 + second_lacks) / 2)


def test_paired_prompts_do_not_stall_a_decode_ranks_streams(options):
    stream, prompts = (0, [1], 400), [(500 * at, range(100 * at, 100 * at + 16), 1) for at in range(1, 6)]

    def token_s(keys, *others):
        """The other replies have one token, and so add nothing to the sum."""
        (result,) = results(*options(keys | {"lockstep": True}, stream, *others))
        return result["token_mean_s"] * result["requests"]

    assert token_s(ONE_OF_EACH, *prompts) == pytest.approx(token_s(ONE_OF_EACH), rel=0.01)
    assert token_s({"ranks": 2}, *prompts) > 1.2 * token_s({"ranks": 2})


def test_the_figures_of_pairs_worked_by_hand(options):
    requests = (0, [1, 2], 3), (9000, [1, 2], 3)
    (split,), (whole,) = (results(*options(keys, *requests)) for keys in (ONE_OF_EACH, {"ranks": 1}))
    assert (split["paired_share"], split["hit_rate"]) == (1, 1024 / 2050)
    assert (split["requests_by_rank"], split["prefilled_tokens_by_rank"]) == ([2, 2], [1026, 0])
    last_token_s = 0.012 + 40e-6 + 1024.5e-9
    assert split["transfer_mean_s"] == pytest.approx(0.005 + 1.5e-6 * (1025 + 1) / 2 + last_token_s)
    assert (whole["paired_share"], whole["transfer_mean_s"]) == (0, None)


def test_the_pooled_cache_is_that_of_the_ranks_that_may_prefill():
    arrivals, small = generate("chat", 300, 512, 0), {"cache_blocks": 250}
    one, eight = (pooled_hit_rate(arrivals, fleet_of(ranks=ranks, **small)) for ranks in (1, 8))
    split = {"ranks": 7, "prefill": {"ranks": 1}, **small}
    assert pooled_hit_rate(arrivals, fleet_of(**split)) == eight > 1.5 * one
    for transfer in (ALWAYS, {"protocol": "sglang"}):
        assert pooled_hit_rate(arrivals, fleet_of(**split, transfer=transfer)) == pytest.approx(one, abs=0.02)


def test_a_flag_splits_each_replica_and_only_then_are_pairs_shown(options):
    whole = *options({"replicas": 2, "ranks": 4, "transfer": ALWAYS}), "--policy=default"
    text = said(*whole, "--prefill-ranks=1")
    assert "2 x 1 prefill + 2 x 3 decode independent ranks" in text
    assert re.search(r"Paired .* default 100.0% \d+ ms [\d.]+ ms", text)
    assert "Paired" not in said(*whole)


def test_the_ranks_needed_keep_the_roles_in_proportion():
    fleet = fleet_of(ranks=2, replicas=2, prefill={"ranks": 6})
    assert [layouts.describe(layouts.with_width(fleet, ranks)) for ranks in (1, 6, 12)] == [
        "1 prefill + 2 x 1 decode",
        "6 prefill + 2 x 2 decode",
        "12 prefill + 2 x 4 decode",
    ]
    assert Study(None, fleet, Slo()).largest_fleet.all_ranks == 80
    large = fleet_of(ranks=MAX_RANKS // 4, prefill={"ranks": MAX_RANKS // 4})
    assert Study(None, large, Slo()).largest_fleet.all_ranks == MAX_RANKS


def test_a_report_counts_the_ranks_of_both_roles_and_plots_them(options, tmp_path):
    together = [(0, range(100 * at, 100 * at + 8), 2) for at in range(1, 4)]
    report = tmp_path / "report.html"
    (result,) = results(*options(ONE_OF_EACH, *together), "--slo-ttft=300ms", f"--report={report}")
    assert result["ranks_needed"] == 6
    images = [b64decode(image) for image in re.findall(r'base64,([^"]+)', report.read_text())]
    assert [b"decode to the right" in image for image in images] == [False, False, True, False, True]


@pytest.mark.parametrize(
    ("keys", "unsplit", "prefill_ranks"),
    [
        ({"ranks": 2}, ["2"], [1]),
        ({"ranks": 256}, ["256"], [32, 64, 96, 128, 160, 192, 224]),
        ({"replicas": 2, "ranks": 4}, ["2 x 4"], [2, 4, 6]),
        ({"replicas": 3, "ranks": 1}, ["3 x 1"], [1, 2]),
        ({"replicas": 4, "ranks": 8}, ["4 x 8"], [8, 16, 24]),
        ({"prefill": {"ranks": 8}}, ["2 x 8", "16"], [2, 4, 6, 8, 10, 12, 14]),
        ({"ranks": 13, "prefill": {"ranks": 3}}, ["16"], [2, 3, 4, 6, 8, 10, 12, 14]),
    ],
)
def test_few_splits_are_tried_and_each_has_all_the_ranks(keys, unsplit, prefill_ranks):
    fleet = fleet_of(**keys)
    assert list(map(layouts.describe, layouts.unsplit(fleet))) == unsplit
    assert [one.prefill_ranks for one in layouts.splits(fleet)] == prefill_ranks
    assert {one.all_ranks for one in (*layouts.unsplit(fleet), *layouts.splits(fleet))} == {fleet.all_ranks}


@pytest.mark.parametrize(("blocks", "output_tokens", "prefill_ranks"), [(32, 2, 3), (1, 500, 1)])
def test_the_best_split_follows_the_traffic(options, blocks, output_tokens, prefill_ranks):
    requests = [(10 * at, range(100 * at, 100 * at + blocks), output_tokens) for at in range(1, 13)]
    chosen = *options({"ranks": 4, "transfer": ALWAYS}, *requests), "--splits"
    printed = json.loads(simulate(*chosen, "--json").stdout)
    (best,), (whole, *splits) = printed["best_splits"], printed["results"]
    assert best["fleet"] == {
        "replicas": 1,
        "ranks": 4 - prefill_ranks,
        "prefill": {"replicas": 1, "ranks": prefill_ranks},
    }
    assert best["ratio"] == min(one["latency_mean_s"] for one in splits) / whole["latency_mean_s"]
    assert [one["paired_share"] for one in printed["results"]] == [0, 1, 1, 1]
    text = said(*chosen)
    assert text.startswith(f"The best split for default is {prefill_ranks} prefill + {4 - prefill_ranks} decode, with")
    assert "It takes 200 requests or more to tell." in text
    assert "Simulated: 12 requests" in text


def test_it_says_so_when_no_split_is_worth_it(options):
    slow = {"ranks": 2, "transfer": ALWAYS | {"request": "5s"}}
    text = said(*options(slow, *((1000 * at, [at + 1], 2) for at in range(200))), "--splits", "--policy=round-robin")
    assert re.match(r"The best split for round-robin is .* of 2 unsplit \(95% .*\): not splitting wins\.", text)


def test_with_capacity_the_best_split_is_the_one_that_takes_most(options):
    requests = [(1000 * at, range(100 * at, 100 * at + 16), 2) for at in range(1, 13)]
    chosen = *options({"ranks": 3, "transfer": ALWAYS}, *requests), "--splits", "--capacity", "--policy=round-robin"
    result = simulate(*chosen, "--slo-ttft=600ms", "--slo-token=1s", "--json")
    printed = json.loads(result.stdout)
    (best,), (whole, one, two) = printed["best_splits"], (row["capacity"] for row in printed["results"])
    assert one < two < whole
    assert (best["figure"], best["fleet"]["ranks"], best["ratio"]) == ("capacity", 1, two / whole)
    assert "no steady state" in result.stderr
    assert re.search(
        r"a capacity of over \S+, against over \S+ for 3 unsplit", said(*chosen, "--slo-ttft=1h", "--slo-token=1h")
    )


def test_it_warns_when_a_split_loses_a_slow_rank(options):
    for speeds, is_warned in (([1, 0.5], True), ([0.5], False)):
        result = simulate(*options({"ranks": 2, "speeds": speeds}, (0, [1], 2)), "--splits")
        assert (result.exit_code, "slow ranks" in result.stderr) == (0, is_warned)


@pytest.mark.parametrize(
    ("keys", "flags", "advice"),
    [
        ({"ranks": 8}, ["--prefill-ranks=8"], "raise --ranks"),
        (ONE_OF_EACH, ["--prefill-ranks=1"], "is split already"),
        ({"prefill": {"ranks": MAX_RANKS}}, [], f"at most {MAX_RANKS} in all"),
        ({"prefill": {"rank": 2}}, [], "ranks"),
        ({"ranks": 1}, ["--splits"], "raise --ranks"),
        ({"replicas": 2, "prefill": {"ranks": 3}}, ["--splits"], "the same replicas or the same ranks"),
        ({"ranks": 8}, ["--splits", "--report=report.html"], "--prefill-ranks"),
    ],
)
def test_a_split_that_cannot_be_made_gets_a_fix(options, keys, flags, advice):
    result = simulate(*options(keys), *flags)
    assert (result.exit_code, result.stdout, advice in result.stderr) == (2, "", True)
