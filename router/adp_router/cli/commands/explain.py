"""`adp-router explain`."""

import asyncio
import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from adp_router.cli.settings import fail

_TIMEOUT_S = 30


def explain(
    request_id: Annotated[str | None, typer.Argument(help="The x-request-id of a recent reply.")] = None,
    body: Annotated[Path | None, typer.Option(help="A file with a request's JSON body, or - for stdin.")] = None,
    prompt: Annotated[str | None, typer.Option(help="A user's message, to be explained as a chat.")] = None,
    model: Annotated[str | None, typer.Option(help="The model for --prompt, if the router serves several.")] = None,
    route: Annotated[str | None, typer.Option(help="The route for --body, such as /v1/messages.")] = None,
    tenant: Annotated[str | None, typer.Option(help="The tenant that would send the request.")] = None,
    admin: Annotated[str, typer.Option(help="The router's admin listener.")] = "http://127.0.0.1:8081",
    token_env: Annotated[str, typer.Option(help="The variable that holds the token.")] = "ADP_TOKEN",
    as_json: Annotated[bool, typer.Option("--json", help="Print the router's answer as it is.")] = False,
) -> None:
    """Show why a recent request went where it did, or where a request would go now.

    Nothing is sent to an engine. A past request needs a read token and a new one an admin token, if tokens are set.

    Example: adp-router explain --prompt "Hello"
    """
    if [request_id, body, prompt].count(None) != 2:
        fail("Give one of these: a request id, --body FILE, or --prompt TEXT.", 2)
    if (model and prompt is None) or (route and body is None) or (tenant and request_id is not None):
        fail("--model goes with --prompt, --route with --body, and --tenant with either.", 2)
    token = os.environ.get(token_env, "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        fail(f"{token_env} cannot stand in a header; a token is printable ASCII with no spaces.", 2)
    path, data = "/v1/explain", None
    if request_id is not None:
        path = f"/v1/decisions/{quote(request_id, safe='', errors='replace')}"
    elif body is not None:
        data = _read(body)
    else:
        data = json.dumps({"model": model, "messages": [{"role": "user", "content": prompt}]}).encode()
    query = {name: value for name, value in {"route": route, "tenant": tenant}.items() if value}
    status, answer = asyncio.run(_call(admin.rstrip("/") + path, query, data, token))
    from adp_router.cli.explanations import print_explanation, printable

    if status == 200 and as_json:
        print(json.dumps(answer, indent=2))
    elif status == 200 and "ranks" in answer:
        print_explanation(answer)
    elif isinstance(error := answer.get("error"), dict) and not (
        status == 404 and error.get("code") == "unknown_route"
    ):
        fail(printable(error.get("message")) + (f" Put it in {token_env}." if status == 401 else ""), 1)
    else:
        fail(f"{admin} is not a router's admin listener (it answered {status}); check --admin.", 1)


def _read(path: Path) -> bytes:
    try:
        return sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        fail(f"{path} cannot be read ({error.strerror}); check the path.", 2)


async def _call(url: str, query: dict[str, str], data: bytes | None, token: str) -> tuple[int, dict[str, Any]]:
    import aiohttp

    method, headers = "GET" if data is None else "POST", {"authorization": f"Bearer {token}"} if token else {}
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_S), headers=headers) as session,
            session.request(method, url, params=query, data=data, allow_redirects=False) as reply,
        ):
            text = await reply.read()
    except (ValueError, aiohttp.NonHttpUrlClientError):
        fail("--admin is not an HTTP URL; write it like http://127.0.0.1:8081.", 2)
    except (aiohttp.ClientError, TimeoutError) as error:
        fail(f"The router cannot be reached ({str(error) or 'no answer'}); check --admin.", 1)
    try:
        answer = json.loads(text)
    except ValueError:
        answer = None
    return reply.status, answer if isinstance(answer, dict) else {}
