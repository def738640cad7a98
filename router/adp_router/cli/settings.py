"""What commands are given: their shared flags, a configuration from a file or from flags, and errors in these."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from adp_policies.units import parse_duration
from adp_router.config.document import ConfigError, Document
from adp_router.config.load import load_config
from adp_router.config.schema import Config

ConfigOption = Annotated[Path | None, typer.Option("--config", "-c", help="The configuration file.")]
EndpointsOption = Annotated[list[str] | None, typer.Option("--endpoint", help="An engine's URL. Repeat it for more.")]
PrefillOption = Annotated[
    list[str] | None, typer.Option("--prefill", help="A prefill server's URL. Repeat it for more.", metavar="URL")
]
DecodeOption = Annotated[
    list[str] | None, typer.Option("--decode", help="A decode server's URL. Repeat it for more.", metavar="URL")
]
ProtocolOption = Annotated[
    str | None, typer.Option(help="How they hand over: nixl, mooncake, sglang or trtllm. Default: the engine's.")
]
EngineOption = Annotated[str | None, typer.Option(help="The kind of engine at the endpoints. Default: vllm.")]
RanksOption = Annotated[int | None, typer.Option(help="Ranks behind each endpoint. Default: what it reports, or 1.")]
TokenizerOption = Annotated[str | None, typer.Option(help="The model's name on the hub, its folder, or `engine`.")]
ListenOption = Annotated[str | None, typer.Option(help="Where clients connect. Default: 127.0.0.1:8080.")]
AdminListenOption = Annotated[str | None, typer.Option(help="The admin listener. Default: 127.0.0.1:8081.")]


def fail(message: object, code: int) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(code)


def duration_of(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        fail(f"{flag}: {error}", 2)


def object_of(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        fail(f"""{flag}: expected a JSON object; write it like '{{"key": "value"}}'""", 2)
    return value


def from_file(path: Path) -> tuple[Document, Config]:
    try:
        document = Document.read(path)
        return document, load_config(document)
    except ConfigError as error:
        fail(error, 2)


def transfer_of(protocol: str | None) -> dict[str, str] | None:
    return None if protocol is None else {"protocol": protocol}


def from_options(
    path: Path | None,
    urls: list[str] | None,
    *,
    endpoint: dict[str, Any],
    pool: dict[str, Any],
    top: dict[str, Any],
    roles: Mapping[str, list[str] | None] | None = None,
    is_empty: bool = False,
) -> tuple[Document, Config]:
    """The three mappings hold flags, by the key that each stands for. Those that are None were not given.

    `roles` has the URLs that were given for each role.
    """
    entries = [{"url": url} for url in urls or ()]
    entries += [{"url": url, "role": role} for role, given in (roles or {}).items() for url in given or ()]
    endpoint, pool, top = (
        {key: value for key, value in given.items() if value is not None} for given in (endpoint, pool, top)
    )
    if path is not None and (entries or endpoint or pool or top or is_empty):
        fail("A configuration file and flags cannot be mixed; put the settings in the file.", 2)
    if path is not None:
        return from_file(path)
    if is_empty and (entries or endpoint):
        fail("With --empty there are no endpoints; give their flags to adp-router endpoint add.", 2)
    if not entries and not is_empty:
        fail("There is nothing to route to; give -c FILE, or --endpoint URL.", 2)
    data = top | {"pools": [pool | {"endpoints": [endpoint | entry for entry in entries]}]}
    document = Document("the command line", data, Path.cwd())
    try:
        return document, load_config(document)
    except ConfigError as error:
        fail(error, 2)
