"""Results as tables or as JSON, and the progress bar."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table

from adp_router.sim.simulator.findings import Findings
from adp_router.sim.simulator.splits import SplitFindings
from adp_router.sim.simulator.study import Follow


@contextmanager
def progress() -> Iterator[Follow]:
    """Shown on standard error, and only on a terminal."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("")
        yield lambda label, total, arrived: bar.update(task, description=label, total=total, completed=arrived)


def show(findings: Findings | SplitFindings, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(findings.as_json()))
    else:
        _print_tables(findings)
    if findings.warning:
        print(findings.warning, file=sys.stderr)


def _print_tables(findings: Findings | SplitFindings) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if findings.headline:
        console.print(findings.headline, style="bold")
        console.print(findings.details, end="\n\n")
    console.print(findings.setting)
    for (first, *headings), rows, note in findings.grids():
        columns = [
            Column(heading, justify="right", min_width=max(len(row[at]) for row in rows), overflow="fold")
            for at, heading in enumerate(_on_two_lines(headings), 1)
        ]
        table = Table(Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD, collapse_padding=True)
        for row in rows:
            table.add_row(*row)
        console.print(table, note, sep="\n")


def _on_two_lines(headings: Sequence[str]) -> list[str]:
    """That leaves room for long names of policies."""
    return ["\n".join(heading.rsplit(" ", 1)) for heading in headings]
