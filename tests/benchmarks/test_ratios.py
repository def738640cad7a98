"""What each router is set against, and where its target stands."""

from scripts.benchmarks.ratios import by_heats, ratio_cells
from scripts.benchmarks.traffic import WORKLOADS

CPU_US = {
    "adp-router": [4, 8, 12],
    "front+sidecar": [6, 12, 18],
    "smg": [2, 4, 6],
    "vllm-router": [8, 16, 24],
    "dynamo": [1, 2, 3],
}


def test_a_slow_heat_does_not_move_the_ratio():
    assert by_heats([2, 2, 2, 20, 9], [1, 1, 1, 10, 1]) == (2.0, "2.00 to 2.00")


def test_dynamo_has_a_ratio_of_its_own_even_if_it_is_the_cheapest():
    ours = ratio_cells(WORKLOADS["chat-1k"], CPU_US)["adp-router"]
    assert (ours["Ratio to smg"], ours["Target"], ours["Ratio to dynamo"]) == (2.0, 1.25, 4.0)
    assert "Ratio to vllm-router" not in ours


def test_the_sidecar_is_set_against_our_single_router():
    rows = ratio_cells(WORKLOADS["chat-1k"], CPU_US)
    cells = {name: (row["Ratio to adp-router"], row["Target, to adp-router"]) for name, row in rows.items()}
    assert cells == dict.fromkeys(CPU_US, (None, None)) | {"front+sidecar": (1.5, 1.6)}


def test_a_router_that_did_not_run_has_no_column():
    assert ratio_cells(WORKLOADS["turn"], {"adp-router": [1.0]}) == {"adp-router": {}}
    rows = ratio_cells(WORKLOADS["turn"], {"adp-router": [1.0], "dynamo": [2.0]})
    assert rows["adp-router"] == {"Ratio to dynamo": 0.5, "Quartiles, to dynamo": "0.50 to 0.50"}
