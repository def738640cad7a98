"""CPU times against each other. A heat is set against the same heat, which met the machine at much the same speed."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from .report import Cell
from .routers import DYNAMO, OURS, RUST_PEERS, WITH_SIDECAR
from .traffic import Workload


def by_heats(times: Sequence[float], other_times: Sequence[float]) -> tuple[float, str]:
    """The median of the ratios, and their quartiles."""
    low, middle, high = np.percentile(np.divide(times, other_times), (25, 50, 75))
    return float(middle), f"{low:.2f} to {high:.2f}"


def ratio_cells(workload: Workload, cpu_us: Mapping[str, Sequence[float]]) -> dict[str, dict[str, Cell]]:
    """For each router, from its time in each heat. Every row has every column, so that they keep their order."""
    rows: dict[str, dict[str, Cell]] = {name: {} for name in cpu_us}

    def add(names: Sequence[str], other: str, suffix: str) -> None:
        for name, row in rows.items():
            cells = by_heats(cpu_us[name], cpu_us[other]) if name in names else (None, None)
            row[f"Ratio to {other}"], row[f"Quartiles{suffix}"] = cells

    def add_target(column: str, whose: str, target: float | None) -> None:
        for name, row in rows.items():
            row[column] = target if name == whose else None

    if peers := [name for name in RUST_PEERS if name in rows]:
        add(list(rows), min(peers, key=lambda name: fmean(cpu_us[name])), "")
        add_target("Target", OURS, workload.most_ratio)
    if DYNAMO in rows and rows.keys() & {OURS, WITH_SIDECAR}:
        add([OURS, WITH_SIDECAR], DYNAMO, f", to {DYNAMO}")
    if OURS in rows and WITH_SIDECAR in rows:
        add([WITH_SIDECAR], OURS, f", to {OURS}")
        if workload.most_sidecar_ratio:
            add_target(f"Target, to {OURS}", WITH_SIDECAR, workload.most_sidecar_ratio)
    return rows
