"""How each router is installed, set up and started."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from .calls import BenchError
from .envoy import arguments_for, filters_of, shipped_config
from .ports import HOST, free_ports
from .stubs import Stubs
from .traffic import MODEL, TOKENIZER

OURS, WITH_SIDECAR = "adp-router", "front+sidecar"
PICKERS = {"picker": "FULL_DUPLEX_STREAMED", "picker-no-bodies": "NONE"}
"""Ours as the endpoint picker of Envoy, with each `response_body_mode`."""
ENVOY = "envoy"
RUST_PEERS = ("smg", "vllm-router")
DYNAMO = "dynamo"
TOOLS = {"smg": "1.13.0", "vllm-router": "0.1.17", DYNAMO: "1.6.1", "py-spy": "0.4.4"}

_ROOT = Path(__file__).parents[2]
_PEER_ARGUMENTS = {
    "smg": ["launch", "--disable-tokenizer-autoload", "--log-level", "warn"],
    "vllm-router": ["--log-level", "warning"],
}
_NGINX_CONF = """\
daemon off;
user root;  # no other user exists inside scripts/engines/isolated; nginx ignores this unless root starts it
worker_processes 1;
pid nginx.pid;
error_log stderr warn;
events {{ worker_connections 1024; }}
http {{
    access_log off;
    client_max_body_size 64m;
    client_body_buffer_size 1m;
    keepalive_requests 1000000;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    upstream stubs {{ {servers} keepalive 256; keepalive_requests 1000000; }}
    server {{
        listen {listen};
        location / {{
            proxy_pass http://stubs;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_buffering off;
        }}
    }}
}}
"""


class Program(NamedTuple):
    command: list[str]
    port: int
    ready_url: str
    admin_url: str | None = None
    """Only ours has one."""
    is_gateway: bool = False
    """Its CPU time is told apart from the router's."""


def tool(name: str) -> str:
    """The path of a program from PyPI, which is installed on first use, apart from our own dependencies."""
    return str(environment(name, [f"{name}=={TOOLS[name]}"]) / name)


def environment(name: str, *installs: Sequence[str]) -> Path:
    """The folder of programs of a tool's own environment. Each of `installs` has the arguments for one run of pip."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    venv = home / "adp-router" / "bench" / f"{name}-{TOOLS[name]}"
    if not (venv / ".installed").exists() or not (venv / "bin" / "python").exists():
        print(f"Installing {name} into {venv}.", file=sys.stderr)
        pip = [f"{venv}/bin/python", "-m", "pip", "install", "--quiet"]
        for command in ([sys.executable, "-m", "venv", "--clear", str(venv)], *([*pip, *one] for one in installs)):
            if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
                raise BenchError(f"{name} cannot be installed")
        (venv / ".installed").touch()
    return venv / "bin"


def find_nginx() -> str | None:
    return shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


@cache
def envoy_binary() -> str:
    done = subprocess.run([_ROOT / "scripts/envoy/install"], stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise BenchError("Envoy cannot be installed")
    return done.stdout.strip()


def serve(
    folder: Path, endpoints: list[dict[str, Any]], tokenizer: str | None, picker_port: int | None = None, **pool: Any
) -> Program:
    port, admin_port = free_ports(2)
    config = {
        "listen": f"{HOST}:{port}",
        "admin": {"listen": f"{HOST}:{admin_port}"},
        "log": {"requests": False, "level": "warning"},
        "pools": [{"model": MODEL, "tokenizer": tokenizer, "endpoints": endpoints, **pool}],
        **({"extproc": {"listen": f"{HOST}:{picker_port}"}} if picker_port else {}),
    }
    path = folder / f"{port}.yaml"
    path.write_bytes(orjson.dumps(config))
    admin_url = f"http://{HOST}:{admin_port}"
    command = [sys.executable, "-m", "adp_router", "serve", "-c", str(path)]
    return Program(command, port, f"{admin_url}/readyz", admin_url)


def sidecar(stubs: Stubs, folder: Path) -> Program:
    endpoints = [
        {"url": url, "cache": {"source": "events", "address": publisher.address}}
        for url, publisher in zip(stubs.urls, stubs.publishers, strict=True)
    ]
    return serve(folder, endpoints, None)


def _ours(stubs: Stubs, folder: Path, picker_port: int | None = None) -> list[Program]:
    endpoints = [{"url": url, "engine": "adp-router", "cache": {"url": url}} for url in stubs.urls]
    return [serve(folder, endpoints, TOKENIZER, picker_port)]


def _envoy(response_mode: str | None, stubs: Stubs, folder: Path) -> list[Program]:
    """With the configuration that is shipped. With no mode it has no picker, and takes the stubs in turn."""
    port, picker_port = free_ports(2)
    config = shipped_config(port, picker_port)
    resources, filters = config["static_resources"], filters_of(config)
    if response_mode is None:
        del filters[1]
        addresses = [{"socket_address": {"address": HOST, "port_value": one}} for one in stubs.ports]
        endpoints = [{"lb_endpoints": [{"endpoint": {"address": address}} for address in addresses]}]
        resources["clusters"] = [
            {"name": "picked", "load_assignment": {"cluster_name": "picked", "endpoints": endpoints}}
        ]
    else:
        filters[1]["typed_config"]["processing_mode"]["response_body_mode"] = response_mode
    command = [envoy_binary(), *arguments_for(config)]
    envoy = Program(command, port, f"http://{HOST}:{port}/health", is_gateway=response_mode is not None)
    if response_mode is None:
        return [envoy]
    (picker,) = _ours(stubs, folder, picker_port)
    return [picker, envoy._replace(admin_url=picker.admin_url)]


def _with_sidecar(stubs: Stubs, folder: Path) -> list[Program]:
    behind = sidecar(stubs, folder)
    endpoint = {"url": f"http://{HOST}:{behind.port}", "engine": "adp-router", "cache": {"url": behind.admin_url}}
    return [behind, serve(folder, [endpoint], TOKENIZER)]


def rust_peer(name: str, urls: Sequence[str], flags: Sequence[str] = ()) -> Program:
    port, metrics_port = free_ports(2)
    command = [
        *(tool(name), *_PEER_ARGUMENTS[name], "--policy", "cache_aware", *flags, "--host", HOST),
        *("--port", str(port), "--prometheus-host", HOST, "--prometheus-port", str(metrics_port)),
        *("--worker-urls", *urls),
    ]
    return Program(command, port, f"http://{HOST}:{port}/readiness")


def _rust_peer(name: str, stubs: Stubs, _folder: Path) -> list[Program]:
    return [rust_peer(name, stubs.urls)]


def _nginx(stubs: Stubs, folder: Path) -> list[Program]:
    (port,) = free_ports(1)
    servers = " ".join(f"server {HOST}:{one};" for one in stubs.ports)
    (folder / "nginx.conf").write_text(_NGINX_CONF.format(servers=servers, listen=f"{HOST}:{port}"))
    command = [find_nginx() or "nginx", "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]
    return [Program(command, port, f"http://{HOST}:{port}/health")]


ROUTERS: dict[str, Callable[[Stubs, Path], list[Program]]] = {
    OURS: _ours,
    WITH_SIDECAR: _with_sidecar,
    "smg": partial(_rust_peer, "smg"),
    "vllm-router": partial(_rust_peer, "vllm-router"),
    "nginx": _nginx,
    **{name: partial(_envoy, mode) for name, mode in PICKERS.items()},
    ENVOY: partial(_envoy, None),
}
"""The programs of each, in the order in which they start. Clients talk to the last."""
