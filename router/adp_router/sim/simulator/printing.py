"""Results as a table or as JSON, and the progress bar."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table

from adp_router.sim.simulator.study import Follow, Result, Study

_COLUMNS = {
    "policy": ("Policy", "{}"),
    "hit_rate": ("Hit rate", "{:.1%}"),
    "ttft_mean_s": ("TTFT mean", "{:.2f} s"),
    "ttft_p99_s": ("TTFT p99", "{:.2f} s"),
    "latency_mean_s": ("Latency mean", "{:.1f} s"),
    "slo_attainment": ("Within SLO", "{:.1%}"),
    "capacity": ("Capacity", "{:.2f}x"),
}


@contextmanager
def progress() -> Iterator[Follow]:
    """Shown on standard error, and only on a terminal."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("")
        yield lambda label, total, arrived: bar.update(task, description=label, total=total, completed=arrived)


def cells(results: Sequence[Result]) -> list[list[str]]:
    """The headings, and then a row for each policy."""
    keys = [key for key in _COLUMNS if key in results[0].figures]
    rows = [
        ["none found" if figures[key] is None else _COLUMNS[key][1].format(figures[key]) for key in keys]
        for figures in (result.figures for result in results)
    ]
    return [[_COLUMNS[key][0] for key in keys], *rows]


def footnote(study: Study) -> str:
    return (
        f"One pooled cache of the same size would hit {study.pooled_hit_rate:.1%}. "
        f"SLO: the first token within {study.slo.ttft_s:g} s, and then {study.slo.token_s * 1000:g} ms a token."
    )


def print_table(study: Study, results: Sequence[Result]) -> None:
    (first, *headings), *rows = cells(results)
    columns = (Column(heading, justify="right") for heading in headings)
    table = Table(Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False).print(study.summary, table, footnote(study), sep="\n")


def print_json(study: Study, results: Sequence[Result]) -> None:
    figures = [result.figures for result in results]
    print(json.dumps({"results": figures, "simulated": True, "pooled_hit_rate": study.pooled_hit_rate}))
