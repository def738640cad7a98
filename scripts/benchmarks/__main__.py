"""The command line of scripts/bench."""

import argparse
import asyncio
import gc
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import orjson
import uvloop

from adp_router.prompts.files import ModelFiles, TokenizerError

from . import compare, mirror, workers
from .calls import BenchError
from .dynamo import frontend
from .isolation import isolate
from .processes import LOAD_CORE, ROUTER_CORE
from .profiling import profile
from .report import Options, Table
from .routers import DYNAMO, ENVOY, PICKERS, ROUTERS, RUST_PEERS, TOOLS, envoy_binary, find_nginx, tool
from .traffic import TOKENIZER, WORKLOADS, Writer

Benchmark = Callable[[Writer, Options], Awaitable[Table]]

_BENCHMARKS: dict[str, Benchmark] = {
    **{name: partial(compare.compare, workload) for name, workload in WORKLOADS.items()},
    "cold-128k": compare.cold_chat,
    "ranks": compare.ranks,
    "workers": workers.scheduler_cost,
    "mirror-intake": mirror.intake,
    "mirror-scale": mirror.scale,
    "start": compare.start_up,
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description="Measure the router beside its peers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(_BENCHMARKS)}")
    parser.add_argument(
        "--only",
        action="append",
        choices=[*ROUTERS, DYNAMO],
        help="run this router; may be repeated. Those with Envoy run only if named",
    )
    parser.add_argument("--quick", action="store_true", help="an eighth of the work, in two rounds")
    parser.add_argument("--rounds", type=int, help="turns for each router; default: 5")
    parser.add_argument("--clients", type=int, default=16, help="requests in flight for CPU time; default: 16")
    parser.add_argument("--json", action="store_true", help="print JSON; the Markdown goes to standard error")
    parser.add_argument("--profile", action="store_true", help="sample our router under each named workload")
    arguments = parser.parse_args()
    known = WORKLOADS if arguments.profile else _BENCHMARKS
    arguments.names = arguments.names or list(known)
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"{unknown[0]} is not one of {', '.join(known)}")
    if arguments.rounds is None:
        arguments.rounds = 2 if arguments.quick else 5
    if arguments.rounds < 1 or not 1 <= arguments.clients <= 256:
        parser.error("use at least 1 round, and 1 to 256 clients")
    if LOAD_CORE == ROUTER_CORE:
        parser.error("two cores are needed: one for the router, and one for its load")
    return arguments


def _set_up(arguments: argparse.Namespace) -> tuple[Options, Table]:
    with_envoy = {*PICKERS, ENVOY}
    known = [*ROUTERS, DYNAMO]
    routers = [name for name in known if name in (arguments.only or set(known) - with_envoy)]
    notes = []
    if with_envoy.intersection(routers) and not arguments.profile:
        with suppress(BenchError):
            envoy_binary()
    for name in RUST_PEERS:
        if name in routers and not arguments.profile:
            with suppress(BenchError):  # each table reports it
                tool(name)  # later, an installation would stall the stubs under the routers that have started
    if DYNAMO in routers and (arguments.profile or WORKLOADS.keys().isdisjoint(arguments.names)):
        routers.remove(DYNAMO)
    elif DYNAMO in routers:
        try:
            frontend.install()
            frontend.model_files()
            ModelFiles(TOKENIZER).templates()
            isolate()  # last, as nothing can be downloaded after it
        except (BenchError, TokenizerError) as error:
            routers.remove(DYNAMO)
            notes.append(f"{DYNAMO} is skipped, as {error}.")
    cpu = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    facts = {
        "Processor": cpu[0].partition(": ")[2] if cpu else platform.machine(),
        "System": f"Linux {platform.release()}, Python {platform.python_version()}",
        "Load average at the start": f"{os.getloadavg()[0]:.2f}",
        "Run": f"{arguments.rounds} rounds, {arguments.clients} clients{', quick' if arguments.quick else ''}",
        "adp-router": version("adp-router"),
        **{name: TOOLS[name] for name in (*RUST_PEERS, DYNAMO) if name in routers},
    }
    if "nginx" in routers and (nginx := find_nginx()):
        facts["nginx"] = subprocess.run([nginx, "-v"], capture_output=True, text=True).stderr.split("/")[-1].strip()
    elif "nginx" in routers:
        routers.remove("nginx")
        notes.append("nginx is skipped, as it is not installed. On Debian: apt-get install nginx-light")
    table = Table("Set-up", [{"Item": item, "Value": value} for item, value in facts.items()], notes)
    return Options(routers, arguments.rounds, arguments.clients, arguments.quick), table


async def _run(arguments: argparse.Namespace, options: Options, show: Callable[[str, Table], None]) -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGTERM, signal.SIGHUP):  # the routers are in process groups of their own
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    writer = Writer()
    gc.disable()  # a collection here would count as a router's latency; they are run between the rounds
    gc.freeze()
    for name in arguments.names:
        benchmark = partial(profile, WORKLOADS[name]) if arguments.profile else _BENCHMARKS[name]
        try:
            show(name, await benchmark(writer, options))
        except BenchError as error:
            show(name, Table(name, failures=[str(error)]))
        gc.collect()


def main() -> int:
    arguments = _arguments()
    tables: dict[str, Table] = {}

    def show(name: str, table: Table) -> None:
        tables[name] = table
        print(table.markdown(), file=sys.stderr if arguments.json else sys.stdout, flush=True)

    options, set_up = _set_up(arguments)
    os.sched_setaffinity(0, {LOAD_CORE})  # not before: the set-up may start this program anew
    show("set-up", set_up)
    try:
        uvloop.run(_run(arguments, options, show))
    except TokenizerError as error:
        sys.exit(f"The benchmarks need their tokenizer: {error}")
    except (KeyboardInterrupt, asyncio.CancelledError):
        return 130
    if arguments.json:
        print(orjson.dumps({"version": 1, "tables": tables}, option=orjson.OPT_INDENT_2).decode())
    return int(any(table.failures for table in tables.values()))


if __name__ == "__main__":
    sys.exit(main())
