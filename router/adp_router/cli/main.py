"""The entry point, which makes a command of each module in `commands`."""

from importlib import import_module
from importlib.metadata import version
from pkgutil import iter_modules
from typing import Annotated

import typer

from adp_router.cli import commands

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for module in iter_modules(commands.__path__):
    command = getattr(import_module(f"{commands.__name__}.{module.name}"), module.name)
    if isinstance(command, typer.Typer):
        app.add_typer(command, name=module.name, no_args_is_help=True)
    else:
        app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"adp-router {version('adp-router')}")
        raise typer.Exit


@app.callback()
def _main(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    """A cache-aware request router for LLM replicas with attention data parallelism."""
