"""A real Envoy with the configuration that is shipped, in front of a router's endpoint picker."""

import asyncio
import os
import socket
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from scripts.benchmarks.envoy import arguments_for, filters_of, shipped_config
from tests.support.ports import free_ports
from tests.support.routers import running
from tests.support.waiting import until

_BINARY = Path(os.environ.get("ADP_ENGINES") or Path.home() / ".cache/adp-engines") / "envoy/envoy/_bin/envoy"
_NO_REPLY = {"response_body_mode": "NONE"}
_BUFFERED = {"request_body_mode": "BUFFERED", "request_trailer_mode": "SKIP"}
MODES = {
    "duplex": {},
    "buffered": _BUFFERED | {"response_body_mode": "STREAMED"},
    "no bodies": _NO_REPLY,
    "buffered, no bodies": _BUFFERED | _NO_REPLY,
    "headers only": _NO_REPLY | {"response_trailer_mode": "SKIP"},
    "nothing": _NO_REPLY | {"response_trailer_mode": "SKIP", "response_header_mode": "SKIP"},
    "buffered, nothing": _BUFFERED | _NO_REPLY | {"response_trailer_mode": "SKIP", "response_header_mode": "SKIP"},
}
"""What each changes of the shipped `processing_mode`."""


class Envoy:
    def __init__(self, picker_port, mode="duplex", change=None):
        (self.port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        self.config = shipped_config(self.port, picker_port)
        filters_of(self.config)[1]["typed_config"]["processing_mode"] |= MODES[mode]
        if change is not None:
            change(self.config)

    def start(self):
        self.process = subprocess.Popen([_BINARY, *arguments_for(self.config)])

    def is_up(self):
        assert self.process.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def running(self):
        self.start()
        try:
            yield self
        finally:
            self.kill()


@asynccontextmanager
async def behind_envoy(*endpoints, mode="duplex", change=None, extproc=None, **settings):
    """As `running`, but the client's `.url` is that of `.envoy`."""
    async with running(*endpoints, extproc={"listen": "127.0.0.1:0", **(extproc or {})}, **settings) as router:
        with Envoy(router.router.extproc_address.port, mode, change).running() as envoy:
            await until(lambda: asyncio.to_thread(envoy.is_up))
            router.envoy, router.url = envoy, envoy.url
            yield router
