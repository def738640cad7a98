"""Engines and routers as processes of their own."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import Request, urlopen

from prometheus_client.parser import text_string_to_metric_families

from tests.support.paths import ROOT

ENGINES = Path(os.environ.get("ADP_ENGINES", Path.home() / ".cache" / "adp-engines"))
TOKENIZER = os.fspath(ENGINES / "models" / "SmolLM2-135M-Instruct")
TEMPLATE = os.fspath(Path(__file__).with_name("tools.jinja"))
LAUNCHERS = ROOT / "scripts" / "engines"
COMMAND = [sys.executable, "-m", "adp_router"]
PATIENCE_S = 600


def fetch(url, method="GET"):
    with urlopen(Request(url, method=method), timeout=PATIENCE_S) as reply:
        return reply.read()


def total(url, name, **labels):
    """The sum of a server's samples of a metric that have these labels."""
    families = text_string_to_metric_families(fetch(f"{url}/metrics").decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


class Process:
    def __init__(self, command, port, log, **environment):
        self.url = f"http://127.0.0.1:{port}"
        self.health_url = f"{self.url}/health"
        self.log = log
        self._command = command
        self._environment = os.environ | {"PORT": str(port), **environment}

    def start(self):
        assert not self._is_healthy(), f"something else serves {self.url}"
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )
        try:
            wait_for(lambda: self._process.poll() is not None or self._is_healthy())
            assert self._process.poll() is None, self.log.read_text()[-4000:]
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        self.kill()  # an engine's workers can outlive it

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    __enter__ = start

    def __exit__(self, *error):
        self.stop()

    def _is_healthy(self):
        with suppress(OSError):
            return fetch(self.health_url) is not None


class Router(Process):
    def __init__(self, folder, port, pool, **top):
        self.admin_url = f"http://127.0.0.1:{port + 1}"
        self.config = folder / f"router-{port}.yaml"
        listeners = {"listen": f"127.0.0.1:{port}", "admin": {"listen": f"127.0.0.1:{port + 1}"}}
        # The engines share their cores with the router, so a probe can take longer than it would in service.
        self.config.write_text(json.dumps({**listeners, "pools": [{"probe_timeout": "30s", **pool}], **top}))
        super().__init__([*COMMAND, "serve", "-c", self.config], port, self.config.with_suffix(".log"))

    @classmethod
    def from_text(cls, folder, text):
        """Of a configuration with the default listeners."""
        router = cls(folder, 8080, {})
        router.config.write_text(text)
        return router

    def ranks(self):
        return json.loads(fetch(f"{self.admin_url}/v1/ranks"))["ranks"]

    def wait_for_ranks(self, *facts):
        wait_for(lambda: all(rank[fact] for rank in self.ranks() for fact in ("healthy", *facts)))


@contextmanager
def mirroring(folder, vllm, pool=None, **top):
    """A router that is told nothing of the engine but its URL."""
    with Router(folder, 18300, {"model": "smol", "endpoints": [vllm.url], **(pool or {})}, **top) as router:
        router.wait_for_ranks("connected")
        yield router


def run(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=PATIENCE_S, check=False)
