"""From a document to a checked `Config`, following the files that it names."""

import os.path
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from adp_policies.settings import Location, explain
from adp_policies.spec import preset_names
from adp_router.config.document import ConfigError, Document, Problem
from adp_router.config.schema import Config
from adp_router.config.tls import EndpointTls, ListenerTls, TlsError, files_of

_PATH_KEYS = (
    "tls.*",
    "admin.tls.*",
    "extproc.tls.*",
    *(f"pools.*.endpoints.*.{key}" for key in ("tls.ca", "tls.cert", "tls.key", "discover.kubeconfig")),
    "snapshots.folder",
    "state.folder",
    "record.file",
)
_OF_EXTPROC = ("grpc", "grpc_health", "envoy")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?")


def load_config(document: Document) -> Config:
    """Raises `ConfigError` with every problem found. Paths count from the document's folder."""
    data = document.data
    problems: list[Problem] = []
    policy_files: dict[Location, Document] = {}
    if isinstance(data, dict) and isinstance(data.get("pools"), list):
        pools = [
            _follow_paths(pool, ("pools", at), document, policy_files, problems) if isinstance(pool, dict) else pool
            for at, pool in enumerate(data["pools"])
        ]
        data = {**data, "pools": pools}
    for pattern in _PATH_KEYS:
        data = _resolve(data, pattern.split("."), document)
    try:
        config = Config.model_validate(data)
    except ValidationError as error:
        found = list(explain(error, Config))
        for location, advice in found:
            if _follows_from_another(location, advice, found):
                continue
            key = next((key for key in policy_files if location[: len(key)] == key), ())
            problems.append(policy_files.get(key, document).problem(location[len(key) :], advice))
    else:
        problems += _check_certificates(config, document)
        problems += _check_discovery(config, document)
        if config.extproc is not None and not all(map(find_spec, _OF_EXTPROC)):
            problems.append(document.problem(("extproc",), "this needs gRPC; run pip install 'adp-router[extproc]'"))
    if problems:
        raise ConfigError(*sorted(problems, key=lambda problem: (problem.file, problem.line or 0)))
    return config


def _resolve(data: Any, keys: list[str], document: Document) -> Any:
    """A copy in which the paths that `keys` lead to count from the document's folder. `*` is every key or item."""
    if not keys:
        return str(_path(data, document)) if isinstance(data, str) and data else data
    if isinstance(data, list) and keys[0] == "*":
        return [_resolve(item, keys[1:], document) for item in data]
    if isinstance(data, dict):
        return {
            key: _resolve(item, keys[1:], document) if keys[0] in (key, "*") else item for key, item in data.items()
        }
    return data


def _path(name: str, document: Document) -> Path:
    try:
        return document.folder / Path(name).expanduser()
    except (RuntimeError, ValueError):  # there is no such user
        return document.folder / name


def _check_certificates(config: Config, document: Document) -> Iterator[Problem]:
    sections: dict[ListenerTls | EndpointTls | None, Location] = {
        config.extproc.tls if config.extproc else None: ("extproc", "tls"),
        config.admin.tls: ("admin", "tls"),
        config.tls: ("tls",),
    }
    for at, pool in enumerate(config.pools):
        for number, endpoint in enumerate(pool.endpoints):
            sections.setdefault(endpoint.tls, ("pools", at, "endpoints", number, "tls"))
    for tls, location in sections.items():
        if tls is not None:
            for path in files_of(tls):
                document.follow(path)
            try:
                tls.context()
            except TlsError as error:
                yield document.problem(location, str(error))


def _check_discovery(config: Config, document: Document) -> Iterator[Problem]:
    for at, pool in enumerate(config.pools):
        for number, endpoint in enumerate(pool.endpoints):
            discover, location = endpoint.discover, ("pools", at, "endpoints", number, "discover")
            if discover is None or discover.source != "pods":
                continue
            if find_spec("kubernetes_asyncio") is None:
                fix = "run pip install 'adp-router[kubernetes]'"
                yield document.problem(location, f"finding pods needs the Kubernetes client; {fix}")
            if discover.kubeconfig is not None and not _is_file(Path(discover.kubeconfig)):
                fix = "correct the path, or remove this key to use the pod's service account"
                yield document.problem((*location, "kubeconfig"), f"there is no file {discover.kubeconfig}; {fix}")


def _follows_from_another(location: Location, advice: str, found: list[tuple[Location, str]]) -> bool:
    """Pydantic also calls a list too short when its only entry is wrong."""
    return advice.startswith("too few") and any(at != location and at[: len(location)] == location for at, _ in found)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # the name is too long, or a folder above it is closed to us
        return False


def _follow_paths(
    pool: dict[str, Any],
    location: Location,
    document: Document,
    policy_files: dict[Location, Document],
    problems: list[Problem],
) -> dict[str, Any]:
    pool = dict(pool)

    def path_of(key: str) -> Path | None:
        value = pool.get(key)
        return _path(value, document) if isinstance(value, str) and value else None

    def refuse(key: str, advice: str) -> None:
        problems.append(document.problem((*location, key), advice))

    def read_policy(section: dict[str, Any], *keys: int | str) -> dict[str, Any]:
        """A copy of the section in which a policy's file, under the last of `keys`, has given way to its contents."""
        key, name = str(keys[-1]), section.get(str(keys[-1]))
        if not isinstance(name, str) or not name or name in preset_names():
            return section
        document.follow(path := _path(name, document))
        if _is_file(path):
            policy_files[(*location, *keys)] = policy_file = Document.read(path)
            return {**section, key: policy_file.data}
        if not path.suffix and "/" not in name:
            return section
        advice = f"there is no file {path}; correct the path, or name a preset"
        problems.append(document.problem((*location, *keys), advice))
        return {other: value for other, value in section.items() if other != key}

    pool = read_policy(read_policy(pool, "policy"), "shadow")
    if isinstance(arms := pool.get("arms"), list):
        pool["arms"] = [
            read_policy(arm, "arms", at, "policy") if isinstance(arm, dict) else arm for at, arm in enumerate(arms)
        ]
    if path := path_of("tokenizer"):
        if _is_file(path / "tokenizer.json"):
            pool["tokenizer"] = str(path.resolve())
        elif os.path.lexists(path) or not _HUB_NAME.fullmatch(pool["tokenizer"]):
            refuse("tokenizer", f"{path} holds no tokenizer.json; give the model's folder, or its name on the hub")
    if path := path_of("chat_template"):
        pool["chat_template"] = str(path)
        document.follow(path)
        if not _is_file(path):
            refuse("chat_template", f"there is no file {path}; give the path of the engine's Jinja template")
    return pool
