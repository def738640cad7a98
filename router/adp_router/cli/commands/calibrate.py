"""`adp-router calibrate`."""

import asyncio
import os
from pathlib import Path
from random import Random
from typing import Annotated

import typer

from adp_router.cli import settings
from adp_router.config.schema import Config


def calibrate(
    file: Annotated[Path, typer.Argument(help="The fleet file to write. It must not exist.", metavar="FILE")],
    config: settings.ConfigOption = None,
    endpoints: settings.EndpointsOption = None,
    engine: Annotated[str | None, typer.Option(help="The kind of engine. Default: what it seems to be.")] = None,
    ranks: settings.RanksOption = None,
    requests: Annotated[
        int, typer.Option(min=1, help="The most requests that it may send. More allow larger batches.")
    ] = 1500,
) -> None:
    """Time the first replica's steps, and write a fleet file for `simulate --fleet`.

    It loads the engine fully for a few minutes and displaces its cache, so take the replica out of service first.
    It exits with 1 if the engine cannot be measured, and with 2 for wrong arguments.

    For an API key, TLS, discovery, or ranks that have a URL each, give a router's configuration with -c.

    Example: adp-router calibrate fleet.yaml --endpoint http://127.0.0.1:8000
    """
    _, loaded = settings.from_options(config, endpoints, endpoint={"engine": engine, "ranks": ranks}, pool={}, top={})
    if loaded.pools[0].declares_split:
        settings.fail(
            "The first pool splits prefill from decode, and calibrate times one replica that does both; "
            "give such a replica with --endpoint URL, and then try simulate --splits on the file.",
            2,
        )
    if os.path.lexists(file):
        settings.fail(f"{file} exists; remove it, or name another file.", 2)
    if not (os.path.isdir(file.parent) and os.access(file.parent, os.W_OK)):  # noqa: PTH112 (it never raises)
        settings.fail(f"cannot write {file}; name a file in a folder that exists and can be written.", 2)

    from adp_router.calibration.target import CalibrationError

    try:
        text = asyncio.run(_measure(loaded, requests))
    except CalibrationError as error:
        settings.fail(f"{error}.", 1)
    print(text, end="")
    try:
        with file.open("x", encoding="utf-8") as output:
            output.write(text)
    except OSError as error:
        settings.fail(f"cannot write {file}: {error.strerror}; save the text above yourself.", 1)
    _tell(f"Wrote {file}")


async def _measure(config: Config, budget: int) -> str:
    from adp_router.calibration.connecting import connect
    from adp_router.calibration.fleet_file import compose
    from adp_router.calibration.plan import Plan
    from adp_router.engines.client import open_session

    async with open_session(config.timeouts.idle_connection) as session:
        title, target = await connect(config, session)
        plan = Plan(target, budget, Random(), _tell)
        _tell(f"Sending at most {budget} requests to {target.told.ranks} rank(s) of {title}")
        text, warnings = compose(title, target.told, await plan.run())
    for warning in warnings:
        _tell(f"Warning: {warning}")
    return text


def _tell(news: str) -> None:
    typer.echo(f"{news}.", err=True)
