"""`adp-router broadcast`."""

import json
from typing import Annotated, Any

import typer

from adp_policies.settings import suggest
from adp_router.cli import settings
from adp_router.cli.admin import (
    DEFAULT_TOKEN_ENV,
    DEFAULT_URL,
    TIMEOUT_S,
    Admin,
    JsonOption,
    PoolOption,
    TokenEnvOption,
    UrlOption,
    printable,
)
from adp_router.engines.operations import Action

_SHOWN_CHARACTERS = 300


def broadcast(
    what: Annotated[str, typer.Argument(help=f"An action ({', '.join(Action)}), or a path of the engines.")],
    body: Annotated[str | None, typer.Option(help="What the engines are sent, as an object.", metavar="JSON")] = None,
    pool: PoolOption = None,
    timeout: Annotated[str, typer.Option(help="How long the engines may take.")] = "2m",
    admin: UrlOption = DEFAULT_URL,
    token_env: TokenEnvOption = DEFAULT_TOKEN_ENV,
    as_json: JsonOption = False,
) -> None:
    """Make one call to every engine of a pool. It exits with 1 unless all succeed.

    It needs an admin token, if tokens are set.

    Example: adp-router broadcast load_adapter --body '{"lora_name": "sql", "lora_path": "/adapters/sql"}'
    """
    if not what.startswith("/") and what not in tuple(Action):
        settings.fail(f"This is neither an action nor a path that begins with /; {suggest(what, Action)}", 2)
    timeout_s = settings.duration_of("--timeout", timeout) + 2 * TIMEOUT_S
    order: dict[str, object] = {"pool": pool, "path" if what.startswith("/") else "action": what, "timeout": timeout}
    order["body"] = None if body is None else settings.object_of("--body", body)
    answer = Admin(admin, token_env).ask(
        "/v1/broadcast", "results", data=json.dumps(order).encode(), timeout_s=timeout_s
    )
    if as_json:
        print(json.dumps(answer, indent=2))
    else:
        for result in answer["results"]:
            print(_line(result))
        count = f"{sum(result['ok'] for result in answer['results'])} of {len(answer['results'])}"
        print(printable(f"{count} engine(s) of pool {answer['pool']} succeeded.{' It is paused.' * answer['paused']}"))
    raise typer.Exit(0 if answer["ok"] else 1)


def _line(result: dict[str, Any]) -> str:
    name = result["endpoint"] if result["via"] is None else f"{result['endpoint']} behind {result['via']}"
    said = "" if result["body"] is None else f"  {json.dumps(result['body'])[:_SHOWN_CHARACTERS]}"
    return printable(f"{name}: {'ok' if result['ok'] else 'FAILED, ' + result['error']}{said}")
