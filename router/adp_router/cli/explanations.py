"""An explanation as a table for the terminal."""

from math import inf
from typing import Any

from rich.console import Console
from rich.table import Table

from adp_router.admin.findings.words import duration
from adp_router.cli.admin import printable

_WIDTH = 1000  # a row that wraps, or is cut short, is of no use in a pipe
_REUSE = ("branch", "cpu", "disk", "layer", "moved", "credited")
_HEADINGS = {"prefill": "Prefill", "decode": "Decode"}
_WEIGHED = (None, "lowest_cost", "tie", "only_rank")  # with any other `picked_by`, `why` is not what decided


def plain_console() -> Console:
    return Console(width=_WIDTH, markup=False, emoji=False, highlight=False)


def describe_opinion(opinion: dict[str, Any]) -> str:
    if opinion["outcome"] != "different":
        return "the shadow agrees" if opinion["outcome"] == "same" else "the shadow failed"
    if opinion["change"] is None:
        return "the shadow would wait for room"
    changes = (f"{change:+} {name.replace('_', ' ')}" for name, change in opinion["change"].items())
    return f"the shadow would take {opinion['chosen']}: {', '.join(changes)}"


def print_explanation(decision: dict[str, Any]) -> None:
    console = plain_console()
    outcome = decision["outcome"] or {}
    facts = {
        "request": decision["request_id"],
        "client's id": decision["client_request_id"],
        "pool": decision["pool"],
        "arm": decision.get("arm"),
        "tenant": decision["tenant"],
        "prompt tokens": decision["prompt_tokens"],
        "fallback": decision["fallback"],
        "status": outcome.get("status"),
        "ended by": outcome.get("ended_by"),
        "error": outcome.get("error"),
        "cached tokens": outcome.get("cached_tokens"),
        "prefill": _span(outcome.get("prefill_s"), "from sending the prefill leg to its reply"),
        "handover": _span(outcome.get("handover_s"), "from that reply to sending the decode leg"),
        "transfer": _span(outcome.get("transfer_s"), "from that reply to the first token"),
    }
    for name, value in facts.items():
        if value is not None:
            console.print(f"{name:<15}{printable(value)}")
    for attempt in (*decision["earlier_attempts"], decision):
        if prefill := attempt.get("prefill"):
            _print_leg(console, prefill)
            _print_leg(console, attempt | {"retry": None, "prices": None})  # the first leg has told of both
        else:
            _print_leg(console, attempt)


def _print_leg(console: Console, leg: dict[str, Any]) -> None:
    console.print(f"\n{_headline(leg)}", style="bold")
    unit = leg.get("cost_unit")
    if story := list(filter(None, (leg.get("picker_reason"), unit and f"Costs are in {unit}."))):
        console.print(" ".join(story))
    if ranks := [rank for rank in leg["ranks"] if rank["excluded"] != "role"]:
        console.print(_table(ranks, leg["chosen"]))
    if others := len(leg["ranks"]) - len(ranks):
        console.print(f"Left out for their role: {others} rank(s).", style="dim")


def _headline(attempt: dict[str, Any]) -> str:
    if attempt["chosen"] is None:
        return "No rank is chosen."
    notes = [
        attempt["why"] if attempt.get("picked_by") in _WEIGHED else attempt["picked_by"],
        attempt.get("unpaired") and f"not paired: {attempt['unpaired']}",
        attempt.get("prices") and _prices(**attempt["prices"]),
        attempt["runner_up"] and f"runner-up {attempt['runner_up']}",
        attempt["held_for"] and f"held for {attempt['held_for']}",
        attempt["held_s"] and f"waited {duration(attempt['held_s'])}",
        attempt["retry"] and f"retried after: {attempt['retry']}",
        attempt.get("shadow") and describe_opinion(attempt["shadow"]),
    ]
    heading = _HEADINGS.get(attempt.get("leg", ""), "Chosen")
    return f"{heading}: {attempt['chosen']} ({'; '.join(filter(None, notes))})"


def _prices(paired_s: float | None, whole_s: float | None, **later_fields: object) -> str | None:
    if paired_s is None or whole_s is None:
        return None
    return f"costs {paired_s:.4g} s as a pair, {whole_s:.4g} s whole"


def _table(ranks: list[dict[str, Any]], chosen: str | None) -> Table:
    ranks = sorted(ranks, key=lambda rank: (rank["id"] != chosen, inf if rank["total"] is None else rank["total"]))
    terms = list(ranks[0]["costs"])
    priced = [*terms, "cost"] if terms else []
    kinds = [kind for kind in _REUSE if any(rank.get(f"{kind}_tokens") for rank in ranks)]
    table = Table("rank", box=None, pad_edge=False)
    for title in ("matched", "pending", *kinds, "requests", "to prefill", *priced):
        table.add_column(title, justify="right")
    for title in ("excluded", "cache from", "load from"):
        table.add_column(title)
    for rank in ranks:
        matched = rank["matched_tokens"]
        pending = rank["expected_tokens"] - matched - rank.get("credited_tokens", 0)
        reuse = (rank[f"{kind}_tokens"] for kind in kinds)
        counts = matched, pending, *reuse, rank["active_requests"], rank["queued_prefill_tokens"]
        costs = [*(rank["costs"][term] for term in terms), rank["total"]] if terms else []
        table.add_row(
            rank["id"],
            *map(str, counts),
            *("-" if cost is None else f"{cost:.0f}" if abs(cost) >= 1000 else f"{cost:.4g}" for cost in costs),
            rank.get("outage") or rank["excluded"] or "-",
            *(_input(**rank["inputs"][kind]) for kind in ("cache", "load")),
            style="green" if rank["id"] == chosen else "dim" if rank["excluded"] else None,
        )
    return table


def _input(source: str, age_s: float | None, doubt: str | None = None, **later_fields: object) -> str:
    return ", ".join(filter(None, (source, None if age_s is None else f"{duration(age_s)} old", doubt)))


def _span(seconds: float | None, meaning: str) -> str | None:
    return None if seconds is None else f"{duration(seconds)} {meaning}"
