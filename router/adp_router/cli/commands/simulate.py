"""`adp-router simulate`."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from adp_router.cli.settings import duration_of, fail
from adp_router.config.document import ConfigError
from adp_router.config.schema import MAX_RANKS

if TYPE_CHECKING:
    from adp_router.sim.simulator.offers import Offer

_POLICIES = ("default", "trtllm", "threshold", "dynamo", "llm-d", "lmetric", "round-robin")
_MAX_JITTER_S = 86_400
_MAX_USERS = 100_000


def simulate(
    trace: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="A Mooncake-format trace, or a recording made by serve. Repeat it for each front."
        ),
    ] = None,
    workload: Annotated[str | None, typer.Option(help="chat, agents, tenants, llm-d, edits or rag.")] = None,
    fleet: Annotated[str, typer.Option(help="reference, realistic, h100, h20, or a YAML file.")] = "reference",
    lockstep: Annotated[bool, typer.Option("--lockstep", help="Each step waits for the slowest rank.")] = False,
    ranks: Annotated[int | None, typer.Option(min=1, max=MAX_RANKS, help="Replaces the fleet's ranks.")] = None,
    prefill_ranks: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_RANKS, help="So many ranks of each replica only prefill, and the rest decode."),
    ] = None,
    splits: Annotated[
        bool, typer.Option("--splits", help="Compare ways to split the ranks between prefill and decode, and no split.")
    ] = False,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            help="A preset or a YAML file. Repeat it for more. Default: ours and, without --splits, the peers'."
        ),
    ] = None,
    closed_loop: Annotated[
        bool, typer.Option("--closed-loop", help="Each turn of a trace's sessions waits for the reply before it.")
    ] = False,
    users: Annotated[
        int | None,
        typer.Option(
            min=1, max=_MAX_USERS, help="A closed loop of this many users, who each take session after session."
        ),
    ] = None,
    rate: Annotated[float | None, typer.Option(help="Multiplies the arrival rate. Default: 1.")] = None,
    jitter: Annotated[str, typer.Option(help="First delays each arrival by a random part of this time.")] = "0",
    requests: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10**7,
            help="How many. Default: all of a trace, or 1,000 of a workload, and more where a steady state needs them.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the workload, the jitter and the policy's ties.")] = 0,
    trace_block_size: Annotated[int, typer.Option(min=1, max=2**24, help="Tokens for each id of a trace.")] = 512,
    slo_ttft: Annotated[
        str, typer.Option(help="A request is served well if its first token takes at most this,")
    ] = "5s",
    slo_token: Annotated[str, typer.Option(help="and each later token on average at most this.")] = "100ms",
    capacity: Annotated[
        bool,
        typer.Option(
            "--capacity", help="Also find the highest load, and the fewest ranks, at which 90% are served well."
        ),
    ] = False,
    report: Annotated[
        Path | None, typer.Option(help="Write an HTML report here. Implies --capacity; needs the extra plots.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Compare policies on modelled ranks, with the router's own dispatch code. All its figures are simulated.

    Example: adp-router simulate --workload chat --lockstep --policy default --policy lmetric
    """
    if (not trace) == (workload is None):
        fail("Give either --trace FILE or --workload NAME, such as --workload chat.", 2)
    if rate is not None and not 1e-6 <= rate <= 1e6:
        fail("--rate: use a number from 0.000001 to 1000000", 2)
    if (jitter_s := duration_of("--jitter", jitter)) > _MAX_JITTER_S:
        fail("--jitter: use at most 24h", 2)
    if users and (rate is not None or jitter_s):
        option = "--jitter" if jitter_s else "--rate"
        fail(f"{option} means nothing with --users, who send when they are answered; change --users for the load", 2)
    if closed_loop and not (trace or users):
        fail("--closed-loop starts a trace's sessions at their timestamps; for a workload, give --users N", 2)
    if splits and report is not None:
        fail("--report is of one fleet; leave it out, or give --prefill-ranks N in place of --splits", 2)
    limits_s = duration_of("--slo-ttft", slo_ttft), duration_of("--slo-token", slo_token)
    if report is not None:
        _check_report(report, [*(trace or ()), Path(fleet), *map(Path, policy or ())])

    from adp_router.sim.simulator import inputs, offers, printing
    from adp_router.sim.simulator.findings import Findings
    from adp_router.sim.simulator.outcomes import Slo
    from adp_router.sim.simulator.splits import measure_splits
    from adp_router.sim.simulator.study import Study

    try:
        spec = inputs.load_fleet(fleet, lockstep=lockstep, ranks=ranks, prefill_ranks=prefill_ranks)
        if splits:
            inputs.check_splits(spec)
        policies = {name: inputs.load_policy(name) for name in policy or (_POLICIES[:1] if splits else _POLICIES)}
        if trace:
            traffic, notes = inputs.load_traces(trace, requests, spec.block_size, trace_block_size)
        else:
            traffic, notes = inputs.load_workload(str(workload), requests, spec.block_size, seed, bool(users)), []
    except ConfigError as error:
        fail(error, 2)
    offer = (
        offers.ByUsers(traffic, users, seed)
        if users
        else offers.AtRate(traffic, rate or 1.0, seed, jitter_s, closed_loop)
    )
    for note in notes:
        print(note, file=sys.stderr)
    _check_sessions(offer, users, is_trace=bool(trace))
    study = Study(offer, spec, Slo(*limits_s))
    if splits:
        with printing.progress() as follow:
            compared = measure_splits(study, policies, follow, with_capacity=capacity)
        printing.show(compared, as_json=json)
        return
    with printing.progress() as follow:
        results = [
            study.measure(name, chosen, follow, with_capacity=capacity or report is not None)
            for name, chosen in policies.items()
        ]
    findings = Findings(study, results)
    printing.show(findings, as_json=json)
    if report is not None:
        from adp_router.sim.simulator.report import render

        try:
            report.write_text(render(findings, seed, jitter_s), encoding="utf-8", errors="replace")
        except OSError as error:
            fail(f"--report: cannot write {report}: {error.strerror}", 1)


def _check_sessions(offer: "Offer", users: int | None, *, is_trace: bool) -> None:
    from adp_router.sim.simulator.traffic import count_sessions

    arrivals = offer.arrivals(offer.load)
    sessions = count_sessions(arrivals)
    if users and users > sessions:
        fail(f"--users: there are only {sessions:,} sessions for {users:,} users. {offer.traffic.remedy}", 2)
    if users or not is_trace:
        return
    if offer.is_closed and sessions == len(arrivals):
        fail("--closed-loop: no session of this trace has a second turn; give its lines a session_id and a delay", 2)
    if not offer.is_closed and sessions < len(arrivals):
        print("This trace has sessions. With --closed-loop, each turn waits for the reply before it.", file=sys.stderr)


def _check_report(report: Path, inputs: list[Path]) -> None:
    """Before the runs, which can take minutes."""
    if find_spec("matplotlib") is None:
        fail("--report needs matplotlib; install it with: pip install 'adp-router[plots]'", 2)
    if report.is_dir() or not report.parent.is_dir():
        fail(f"--report: cannot write {report}; name a file in a folder that exists", 2)
    if report.exists() and any(path.exists() and report.samefile(path) for path in inputs):
        fail(f"--report: {report} is an input of this run; name another file", 2)
