"""`adp-router serve`."""

import asyncio
import gc
import signal
import sys
from contextlib import suppress
from typing import Annotated

import typer

from adp_router.cli import settings
from adp_router.config.document import Document
from adp_router.config.schema import Config
from adp_router.telemetry.logs import LineWriter
from adp_router.telemetry.tasks import Tasks
from adp_router.workers.process import lines_to, serving_process


def serve(
    config: settings.ConfigOption = None,
    endpoints: settings.EndpointsOption = None,
    prefill: settings.PrefillOption = None,
    decode: settings.DecodeOption = None,
    protocol: settings.ProtocolOption = None,
    empty: Annotated[bool, typer.Option("--empty", help="Start with no endpoints, and add them later.")] = False,
    state: Annotated[str | None, typer.Option(help="A folder that keeps what the admin API changes.")] = None,
    engine: settings.EngineOption = None,
    ranks: settings.RanksOption = None,
    tokenizer: settings.TokenizerOption = None,
    policy: Annotated[str | None, typer.Option(help="A preset or a file. Default: default.")] = None,
    listen: settings.ListenOption = None,
    admin_listen: settings.AdminListenOption = None,
) -> None:
    """Route requests to the ranks that hold their prompts.

    Example: adp-router serve --endpoint http://127.0.0.1:8000 --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
    """
    document, loaded = settings.from_options(
        config,
        endpoints,
        endpoint={"engine": engine, "ranks": ranks},
        pool={"tokenizer": tokenizer, "policy": policy, "transfer": settings.transfer_of(protocol)},
        is_empty=empty,
        top={
            "listen": listen,
            "state": None if state is None else {"folder": state},
            "admin": None if admin_listen is None else {"listen": admin_listen},
        },
        roles={"prefill": prefill, "decode": decode},
    )
    for number in (signal.SIGTERM, signal.SIGINT):  # until the router runs, there is nothing to drain
        signal.signal(number, lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a file that changes meanwhile is noticed all the same

    import uvloop

    from adp_router.proxy.worker import SetupError

    try:
        with serving_process(loaded.log.level), lines_to(sys.stdout) as requests:
            uvloop.run(_run(document, loaded, requests))
    except SetupError as error:
        if error.location is not None:
            settings.fail(document.problem(error.location, error.message), 2)
        settings.fail(error.message, 1)


async def _run(document: Document, config: Config, request_log: LineWriter) -> None:
    from adp_router.cli.reloading import Reloader
    from adp_router.server import Router

    signals: asyncio.Queue[None] = asyncio.Queue(2)

    def note_signal() -> None:
        with suppress(asyncio.QueueFull):
            signals.put_nowait(None)

    async with Router(config, request_log) as router:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, note_signal)
        tasks = Tasks()
        if document.stamps:
            reloader = Reloader(router, document)
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.asked.set)
            tasks.keep(reloader.run)
        gc.freeze()
        await signals.get()
        await tasks.close()
        draining, second_signal = asyncio.create_task(router.drain()), asyncio.create_task(signals.get())
        await asyncio.wait([draining, second_signal], return_when=asyncio.FIRST_COMPLETED)
        draining.cancel()
        second_signal.cancel()
