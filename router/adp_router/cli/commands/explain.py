"""`adp-router explain`."""

import json
import sys
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from adp_router.cli.admin import DEFAULT_TOKEN_ENV, DEFAULT_URL, Admin, JsonOption, TokenEnvOption, UrlOption
from adp_router.cli.settings import fail


def explain(
    request_id: Annotated[
        str | None, typer.Argument(help="The x-request-id of a recent reply, its first 8 characters, or the client's.")
    ] = None,
    body: Annotated[Path | None, typer.Option(help="A file with a request's JSON body, or - for stdin.")] = None,
    prompt: Annotated[str | None, typer.Option(help="A user's message, to be explained as a chat.")] = None,
    model: Annotated[str | None, typer.Option(help="The model for --prompt, if the router serves several.")] = None,
    route: Annotated[str | None, typer.Option(help="The route for --body, such as /v1/messages.")] = None,
    tenant: Annotated[str | None, typer.Option(help="The tenant that would send the request.")] = None,
    admin: UrlOption = DEFAULT_URL,
    token_env: TokenEnvOption = DEFAULT_TOKEN_ENV,
    as_json: JsonOption = False,
) -> None:
    """Show why a recent request went where it did, or where a request would go now.

    No engine runs the request. A past request needs a read token and a new one an admin token, if tokens are set.

    Example: adp-router explain --prompt "Hello"
    """
    if [request_id, body, prompt].count(None) != 2:
        fail("Give one of these: a request id, --body FILE, or --prompt TEXT.", 2)
    if (model and prompt is None) or (route and body is None) or (tenant and request_id is not None):
        fail("--model goes with --prompt, --route with --body, and --tenant with either.", 2)
    path, data = "/v1/explain", None
    if request_id is not None:
        path = f"/v1/decisions/{quote(request_id, safe='', errors='replace')}"
    elif body is not None:
        data = _read(body)
    else:
        named = {"model": model} if model else {}  # SGLang does not tokenize for a model of null
        data = json.dumps({**named, "messages": [{"role": "user", "content": prompt}]}).encode()
    query = {name: value for name, value in {"route": route, "tenant": tenant}.items() if value}
    answer = Admin(admin, token_env).ask(path, "ranks", query, data)
    if as_json:
        print(json.dumps(answer, indent=2))
    else:
        from adp_router.cli.explanations import print_explanation

        print_explanation(answer)


def _read(path: Path) -> bytes:
    try:
        return sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        fail(f"{path} cannot be read ({error.strerror}); check the path.", 2)
