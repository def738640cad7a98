"""A command's call to a router's admin listener."""

import asyncio
import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import typer

from adp_router.cli.settings import fail

DEFAULT_URL, DEFAULT_TOKEN_ENV = "http://127.0.0.1:8081", "ADP_TOKEN"
UrlOption = Annotated[str, typer.Option(help="The router's admin listener.", envvar="ADP_ADMIN")]
TokenEnvOption = Annotated[str, typer.Option(help="The variable that holds the token.")]
PoolOption = Annotated[str | None, typer.Option(help="The pool's model, if the router has several.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the router's answer as it is.")]

TIMEOUT_S = 30


def printable(value: object) -> str:
    """A client's text must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


class Admin(NamedTuple):
    url: str
    token_env: str

    def ask(
        self,
        path: str,
        expected: str,
        query: Mapping[str, str] | None = None,
        data: bytes | None = None,
        *,
        method: str | None = None,
        timeout_s: float = TIMEOUT_S,
    ) -> dict[str, Any]:
        """Gives an answer that has the field `expected`, or ends the command with the reason."""
        token = os.environ.get(self.token_env, "").strip()
        if not re.fullmatch(r"[!-~]*", token):
            fail(f"{self.token_env} cannot stand in a header; a token is printable ASCII with no spaces.", 2)
        method = method or ("GET" if data is None else "POST")
        status, answer = asyncio.run(_call(method, self.url.rstrip("/") + path, query, data, token, timeout_s))
        error = answer.get("error")
        if isinstance(error, dict) and not (status == 404 and error.get("code") == "unknown_route"):
            fail(printable(error.get("message")) + (f" Put it in {self.token_env}." if status == 401 else ""), 1)
        if expected not in answer:
            fail(f"{self.url} is not a router's admin listener (it answered {status}); check --admin.", 1)
        return answer


async def _call(
    method: str, url: str, query: Mapping[str, str] | None, data: bytes | None, token: str, timeout_s: float
) -> tuple[int, dict[str, Any]]:
    import aiohttp

    headers = {"authorization": f"Bearer {token}"} if token else {}
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout_s), headers=headers) as session,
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
