"""The status page: one reply that holds its own style and scripts, and may run nothing else."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

from aiohttp import web

_SCRIPTS = ("elements", "patching", "findings", "charts", "ranks", "pools", "experiments", "decisions", "main")


class Page:
    def __init__(self) -> None:
        style, script = _read("style.css"), "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
        self._body = _read("shell.html").replace("/*style*/", style).replace("/*script*/", script).encode()
        policy = (
            "default-src 'none'",
            f"script-src {_hash(script)}",
            f"style-src {_hash(style)}",
            "connect-src 'self'",
            "img-src data:",
            "base-uri 'none'",
            "form-action 'none'",
            "frame-ancestors 'none'",
            "require-trusted-types-for 'script'",
        )
        self._headers = {
            "content-type": "text/html; charset=utf-8",
            "content-security-policy": "; ".join(policy),
            "x-content-type-options": "nosniff",
            "referrer-policy": "no-referrer",
            "cache-control": "no-cache",
        }

    async def serve(self, request: web.BaseRequest) -> web.StreamResponse:
        return web.Response(body=self._body, headers=self._headers)


def _read(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
