"""What a run is asked for, and the tables that it gives."""

from dataclasses import dataclass, field

Cell = str | int | float | None


@dataclass(frozen=True)
class Options:
    routers: list[str]
    rounds: int
    clients: int
    quick: bool

    def scaled(self, number: int) -> int:
        return max(number // 8, 1) if self.quick else number


@dataclass
class Table:
    title: str
    rows: list[dict[str, Cell]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        lines = [columns, ["---"] + ["--:"] * (len(columns) - 1)] if columns else []
        lines += [[_written(row.get(column)) for column in columns] for row in self.rows]
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        parts = [f"### {self.title}", grid, *self.notes, *(f"FAILED: {failure}" for failure in self.failures)]
        return "\n\n".join(filter(None, parts)) + "\n"


def _written(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:,.{0 if abs(cell) >= 100 else 1 if abs(cell) >= 10 else 2}f}"
    return f"{cell:,}" if isinstance(cell, int) else cell or ""
