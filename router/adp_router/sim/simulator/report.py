"""One self-contained HTML page of results. This module needs matplotlib."""

import io
from base64 import b64encode
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from adp_router.sim.simulator.capacity import ATTAINMENT
from adp_router.sim.simulator.printing import cells, footnote
from adp_router.sim.simulator.study import Result, Study

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { padding: .3rem .9rem; text-align: right; border-bottom: 1px solid #ddd; white-space: nowrap }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(30rem, 100%), 1fr)); gap: 0 2rem }
h2 { font-size: 1.1rem; margin: 1.5rem 0 0 }
img { width: 100% }
"""
_MAX_LABEL = 16
_GUIDE: dict[str, Any] = {"color": "#555", "linestyle": ":", "linewidth": 1.2}


def render(study: Study, results: Sequence[Result]) -> str:
    headings, *rows = cells(results)
    table = "".join(
        f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>"
        for tag, row in (("th", headings), *(("td", row) for row in rows))
    )
    plots = {
        "Time to first token": _ttft,
        "Requests within the SLO, against the rate": _attainment,
        "Load by rank": _load,
        "Hit rate, against one pooled cache": _hit_rate,
    }
    sections = "".join(
        f'<section><h2>{title}</h2><img alt="{title}" src="{_image(draw, study, results)}"></section>'
        for title, draw in plots.items()
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>adp-router simulation</title><style>{_STYLE}</style>
<h1>adp-router simulation</h1>
<p>{escape(study.summary)} Seed {study.seed}, jitter {study.jitter_s:g} s.</p>
<table>{table}</table>
<p>{escape(footnote(study))} Capacity is the highest rate at which {ATTAINMENT:.0%} of requests are within it.</p>
<main>{sections}</main>
<details><summary>The fleet, with its costs in seconds</summary>
<pre>{escape(study.fleet.model_dump_json(indent=2))}</pre></details>
</html>
"""


def _image(draw: Callable[[Axes, Study, Sequence[Result]], None], study: Study, results: Sequence[Result]) -> str:
    with matplotlib.rc_context({"text.parse_math": False, "svg.hashsalt": "adp", "axes.spines.top": False}):
        figure = Figure((6.4, 4), layout="constrained")
        axes = figure.subplots()
        axes.spines.right.set_visible(False)
        draw(axes, study, results)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"


def _label(result: Result) -> str:
    """A policy's path may be long, and matplotlib leaves a label that starts with _ out of the legend."""
    name = result.policy
    return f"…{name[-_MAX_LABEL:]}" if len(name) > _MAX_LABEL or name.startswith("_") else name


def _ttft(axes: Axes, study: Study, results: Sequence[Result]) -> None:
    shares = np.linspace(0.001, 0.999, 400)
    for result in results:
        axes.plot(np.quantile(result.outcome.ttft_s, shares), shares, label=_label(result))
    axes.axvline(study.slo.ttft_s, label="SLO", **_GUIDE)
    _label_shares(axes, "Seconds", "Requests with a first token")


def _attainment(axes: Axes, study: Study, results: Sequence[Result]) -> None:
    for result in results:
        axes.plot(*zip(*result.attainment_by_rate.items(), strict=True), marker=".", label=_label(result))
    axes.axhline(ATTAINMENT, label="capacity", **_GUIDE)
    _label_shares(axes, "Multiple of the traffic's own rate", "Requests within the SLO")


def _label_shares(axes: Axes, across: str, up: str) -> None:
    axes.set(xscale="log", xlabel=across, ylabel=up, ylim=(0, 1.02))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)


def _load(axes: Axes, study: Study, results: Sequence[Result]) -> None:
    width = 0.8 / len(results)
    for at, result in enumerate(results):
        tokens = np.array(result.figures["prefilled_tokens_by_rank"])
        axes.bar(np.arange(len(tokens)) - 0.4 + (at + 0.5) * width, tokens / 1000, width, label=_label(result))
    axes.set(xlabel="Rank", ylabel="Thousands of tokens prefilled")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1))


def _hit_rate(axes: Axes, study: Study, results: Sequence[Result]) -> None:
    rates, colors = [result.figures["hit_rate"] for result in results], [f"C{at}" for at in range(len(results))]
    bars = axes.barh(range(len(results)), rates, color=colors, tick_label=[_label(result) for result in results])
    axes.bar_label(bars, fmt="{:.1%}", label_type="center", color="white")
    axes.axvline(study.pooled_hit_rate, label="one pooled cache", **_GUIDE)
    axes.set(xlabel="Prompt tokens found in the cache")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
