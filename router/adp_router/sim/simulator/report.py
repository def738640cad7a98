"""One self-contained HTML page of results. This module needs matplotlib."""

from base64 import b64encode
from html import escape

from adp_router.sim.simulator import plots
from adp_router.sim.simulator.findings import Findings, Grid

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; line-height: 1.3; margin-bottom: .5rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto;
        margin-top: 1.5rem }
th, td { padding: .3rem .9rem; text-align: right; border-bottom: 1px solid #ddd; white-space: nowrap }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(30rem, 100%), 1fr)); gap: 0 2rem }
h2 { font-size: 1.1rem; margin: 1.5rem 0 0 }
img { width: 100% }
.note { color: #555; font-size: .9rem; margin: .4rem 0 }
.warning { background: #fff4d6; border-left: 4px solid #b57900; padding: .5rem .9rem }
"""
_PLOTS: dict[str, plots.Plot] = {
    "Time to first token": plots.ttft,
    "Requests within the SLO, against the load": plots.attainment,
    "Load by rank": plots.load,
    "Hit rate, against one pooled cache": plots.hit_rate,
}
_SPLIT_PLOTS = _PLOTS | {"Requests by rank": plots.requests}
"""A decode rank prefills little or nothing, so its tokens do not show its load."""


def render(findings: Findings, seed: int, jitter_s: float) -> str:
    warning = f'<p class="warning">{escape(findings.warning)}</p>' if findings.warning else ""
    sections = "".join(
        f'<section><h2>{title}</h2><img alt="{title}" '
        f'src="data:image/svg+xml;base64,{b64encode(plots.svg(draw, findings)).decode()}"></section>'
        for title, draw in (_PLOTS if findings.study.fleet.prefill is None else _SPLIT_PLOTS).items()
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>adp-router simulation</title><style>{_STYLE}</style>
<h1>{escape(findings.headline or "adp-router simulation")}</h1>
<p>{escape(findings.details)}</p>
<p>{escape(findings.setting)} Seed {seed}, jitter {jitter_s:g} s.
An interval covers chance in the traffic, and not the error of the model.</p>
{warning}
{"".join(map(_table, findings.grids()))}
<main>{sections}</main>
<details><summary>The fleet, with its costs in seconds</summary>
<pre>{escape(findings.study.fleet.model_dump_json(indent=2))}</pre></details>
</html>
"""


def _table(grid: Grid) -> str:
    rows = "".join(
        f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>"
        for tag, row in (("th", grid.headings), *(("td", row) for row in grid.rows))
    )
    return f'<table>{rows}</table><p class="note">{escape(grid.note)}</p>'
