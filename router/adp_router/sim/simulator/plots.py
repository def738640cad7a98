"""The report's plots, as SVG. This module needs matplotlib."""

import io
from collections.abc import Callable
from textwrap import fill
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from adp_router.sim.simulator.capacity import ATTAINMENT
from adp_router.sim.simulator.findings import Findings

Plot = Callable[[Axes, Findings], None]

_LABEL_WIDTH = 26
_GUIDE: dict[str, Any] = {"color": "#555", "linestyle": ":", "linewidth": 1.2}
_DASHES = "-", "--", "-."
_COLORS = 10


def svg(draw: Plot, findings: Findings) -> bytes:
    lines = len(findings.ranked) * max(label.count("\n") + 1 for label in _labels(findings))
    with matplotlib.rc_context({"text.parse_math": False, "svg.hashsalt": "adp", "axes.spines.top": False}):
        figure = Figure((6.4, max(4, 1.5 + 0.2 * lines)), layout="constrained")
        axes = figure.subplots()
        axes.spines.right.set_visible(False)
        draw(axes, findings)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def ttft(axes: Axes, findings: Findings) -> None:
    shares = np.linspace(0.001, 0.999, 400)
    for at, result in enumerate(findings.ranked):
        axes.plot(np.quantile(result.outcome.ttft_s, shares), shares, **_line(at))
    axes.axvline(findings.study.slo.ttft_s, **_GUIDE)
    _label_shares(axes, findings, "Seconds", "Requests with a first token", "SLO")


def attainment(axes: Axes, findings: Findings) -> None:
    for at, result in enumerate(findings.ranked):
        axes.plot(*zip(*result.attainment_by_load.items(), strict=True), marker=".", **_line(at))
    axes.axhline(ATTAINMENT, **_GUIDE)
    across = "Users" if findings.study.has_users else "Multiple of the traffic's own rate"
    _label_shares(axes, findings, across, "Requests within the SLO", f"{ATTAINMENT:.0%}")


def load(axes: Axes, findings: Findings) -> None:
    _by_rank(axes, findings, "prefilled_tokens_by_rank", 1000, "Thousands of tokens prefilled")


def requests(axes: Axes, findings: Findings) -> None:
    _by_rank(axes, findings, "requests_by_rank", 1, "Requests or legs")


def hit_rate(axes: Axes, findings: Findings) -> None:
    rates = [result.figures["hit_rate"] for result in findings.ranked]
    colors = [_line(at)["color"] for at in range(len(rates))]
    bars = axes.barh(range(len(rates)), rates, color=colors, tick_label=_labels(findings))
    axes.bar_label(bars, fmt="{:.1%}", padding=3, bbox={"color": "white", "pad": 1})
    axes.axvline(findings.pooled_hit_rate, label="one pooled cache", **_GUIDE)
    axes.set(xlabel="Prompt tokens found in the cache", xlim=(0, 1.15 * max(*rates, findings.pooled_hit_rate, 0.01)))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))


def _by_rank(axes: Axes, findings: Findings, figure: str, unit: int, label: str) -> None:
    """A row for each policy and a cell for each rank, which stays readable with many of both."""
    values = np.array([result.figures[figure] for result in findings.ranked]) / unit
    cells = axes.imshow(values, aspect="auto", interpolation="nearest", cmap="Blues", vmin=0)
    axes.figure.colorbar(cells, label=label)
    axes.hlines(np.arange(1, len(values)) - 0.5, -0.5, values.shape[1] - 0.5, color="white", linewidth=3)
    axes.set_yticks(range(len(values)), _labels(findings))
    axes.set(xlabel="Rank")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    if prefill_ranks := findings.study.fleet.prefill_ranks:
        axes.axvline(prefill_ranks - 0.5, color="C1", linewidth=2)
        axes.set(xlabel="Rank: prefill to the left of the line, decode to the right")


def _labels(findings: Findings) -> list[str]:
    """Wrapped and never cut, as two names may differ anywhere."""
    return [fill(findings.label[result.policy], _LABEL_WIDTH) for result in findings.ranked]


def _line(at: int) -> dict[str, Any]:
    return {"color": f"C{at % _COLORS}", "linestyle": _DASHES[at // _COLORS % len(_DASHES)]}


def _label_shares(axes: Axes, findings: Findings, across: str, up: str, guide: str) -> None:
    axes.set(xscale="log", xlabel=across, ylabel=up, ylim=(0, 1.02))
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    labels = [*_labels(findings), guide]
    axes.legend(axes.get_lines(), labels, frameon=False, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
