"""`adp-router endpoint`."""

import json
import os
import time
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import quote

import typer

from adp_router.cli import settings
from adp_router.cli.admin import (
    DEFAULT_TOKEN_ENV,
    DEFAULT_URL,
    Admin,
    JsonOption,
    PoolOption,
    TokenEnvOption,
    UrlOption,
    printable,
)
from adp_router.cli.settings import fail

endpoint = typer.Typer(
    help="""List, add, drain and remove the endpoints of a running router.

    A change needs an admin token, if tokens are set.

    Example: adp-router endpoint add a http://127.0.0.1:8000
    """
)

_NameArgument = Annotated[str, typer.Argument(help="The endpoint's name.")]
_Answer = dict[str, Any]
_POLL_S = 0.2
_COLUMNS = ("name", "pool", "state", "ranks", "active_requests", "version", "arm", "origin", "url")


@endpoint.command("list")
def list_all(
    admin: UrlOption = DEFAULT_URL, token_env: TokenEnvOption = DEFAULT_TOKEN_ENV, as_json: JsonOption = False
) -> None:
    """Show each endpoint with its state.

    Example: adp-router endpoint list
    """
    answer = Admin(admin, token_env).ask("/v1/endpoints", "endpoints")
    if as_json:
        print(json.dumps(answer, indent=2))
        return
    rows = [[name.removeprefix("active_") for name in _COLUMNS]]
    for one in answer["endpoints"]:
        shown = one | {"state": _state(one)}
        rows.append(["-" if shown[name] is None else printable(shown[name]) for name in _COLUMNS])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


@endpoint.command()
def add(
    name: _NameArgument,
    url: Annotated[str, typer.Argument(help="The engine's URL.")],
    pool: PoolOption = None,
    engine: settings.EngineOption = None,
    ranks: settings.RanksOption = None,
    role: Annotated[str | None, typer.Option(help="prefill, decode or both.")] = None,
    arm: Annotated[str | None, typer.Option(help="The arm that it joins, such as a canary.")] = None,
    api_key_env: Annotated[str | None, typer.Option(help="The variable that holds the engine's key.")] = None,
    keys: Annotated[str, typer.Option(help="Its other keys, as a JSON object.", metavar="JSON")] = "{}",
    wait: Annotated[str | None, typer.Option(help="Wait so long for it to be up, such as 10m.")] = None,
    admin: UrlOption = DEFAULT_URL,
    token_env: TokenEnvOption = DEFAULT_TOKEN_ENV,
) -> None:
    """Add an endpoint, or replace the one of this name. The requests on the old one go on to their end.

    Example: adp-router endpoint add a http://127.0.0.1:8000 --engine sglang --keys '{"lockstep": true}'
    """
    wait_s = None if wait is None else settings.duration_of("--wait", wait)
    if api_key_env is not None and api_key_env not in os.environ:
        fail(f"The environment has no {printable(api_key_env)}; set that variable.", 2)
    flags = {"url": url, "pool": pool, "engine": engine, "ranks": ranks, "role": role, "arm": arm}
    flags["api_key"] = api_key_env and os.environ[api_key_env]
    body = settings.object_of("--keys", keys) | {key: value for key, value in flags.items() if value is not None}
    router = Admin(admin, token_env)
    answer = router.ask(_route(name), "state", data=json.dumps(body).encode(), method="PUT")
    _finish(router, answer, wait_s, _can_serve)


@endpoint.command()
def drain(
    name: _NameArgument,
    pool: PoolOption = None,
    wait: Annotated[str | None, typer.Option(help="Wait so long for its requests to end, such as 10m.")] = None,
    admin: UrlOption = DEFAULT_URL,
    token_env: TokenEnvOption = DEFAULT_TOKEN_ENV,
) -> None:
    """Give an endpoint no new requests.

    Example: adp-router endpoint drain a --wait 10m
    """
    wait_s, router = None if wait is None else settings.duration_of("--wait", wait), Admin(admin, token_env)
    answer = router.ask(f"{_route(name)}/drain", "state", _query(pool), b"")
    _finish(router, answer, wait_s, lambda one: not one["active_requests"])


@endpoint.command()
def resume(
    name: _NameArgument,
    pool: PoolOption = None,
    admin: UrlOption = DEFAULT_URL,
    token_env: TokenEnvOption = DEFAULT_TOKEN_ENV,
) -> None:
    """End the drain of an endpoint and of its ranks.

    Example: adp-router endpoint resume a
    """
    print(_sentence(Admin(admin, token_env).ask(f"{_route(name)}/resume", "state", _query(pool), b"")))


@endpoint.command()
def remove(
    name: _NameArgument,
    pool: PoolOption = None,
    admin: UrlOption = DEFAULT_URL,
    token_env: TokenEnvOption = DEFAULT_TOKEN_ENV,
) -> None:
    """Remove an endpoint. Its requests go on to their end, so drain it first if you will stop its engine.

    Example: adp-router endpoint remove a
    """
    print(_sentence(Admin(admin, token_env).ask(_route(name), "state", _query(pool), method="DELETE")))


def _finish(router: Admin, answer: _Answer, wait_s: float | None, is_done: Callable[[_Answer], bool]) -> None:
    until_s = time.monotonic() + (wait_s or 0)
    while wait_s is not None and not is_done(answer):
        if time.monotonic() >= until_s:
            fail(f"The wait is over. {_sentence(answer)}", 1)
        time.sleep(_POLL_S)
        answer = router.ask(_route(answer["name"]), "state", _query(answer["pool"]))
    print(_sentence(answer))


def _can_serve(one: _Answer) -> bool:
    """Now, or as soon as it is resumed."""
    return one["state"] in ("up", "paused") or (one["state"] == "drained" and one["passes_checks"])


def _route(name: str) -> str:
    return f"/v1/endpoints/{quote(name, safe='')}"


def _query(pool: str | None) -> dict[str, str]:
    return {} if pool is None else {"pool": pool}


def _state(one: _Answer) -> str:
    is_explained = one["state"] == "removed" or one["reason"] in (None, one["state"])
    return str(one["state"]) if is_explained else f"{one['state']} ({one['reason']})"


def _sentence(one: _Answer) -> str:
    counts = f"{one['ranks']} rank(s) and {one['active_requests']} request(s)"
    return printable(f"Endpoint {one['name']} of pool {one['pool']} is {_state(one)}, with {counts}.")
