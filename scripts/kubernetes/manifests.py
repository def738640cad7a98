"""Writes those of the plain manifests that come from the Helm chart: python -m scripts.kubernetes.manifests"""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

PROGRAMS = Path(os.environ.get("ADP_KUBERNETES") or Path.home() / ".cache" / "adp-kubernetes") / "programs" / "bin"
_CONFIGS = Path(__file__).resolve().parents[2] / "configs"
CHART = _CONFIGS / "helm" / "adp-router"
_FOLDER = _CONFIGS / "kubernetes"
_NOTICE = "# Written from the Helm chart by scripts/kubernetes/manifests.py.\n"

# Kustomize gives the images their tags.
_PLAIN = {"instance": "", "image": {"tag": ""}, "replica": {"lockstep": True, "engine": {"image": {"tag": ""}}}}
_GATEWAY = {**_PLAIN, "front": {"enabled": False}, "picker": {"enabled": True}}
_SPLIT_FILES = ("front.yaml", "routers/sidecar.yaml")


def helm(*arguments: str | Path, values: Mapping[str, Any] | None = None) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as home:  # nothing there leads to a cluster
        command = [PROGRAMS / "helm", *arguments, *(["--values=-"] if values else [])]
        given = json.dumps(values)
        return subprocess.run(command, input=given, env={"HOME": home}, capture_output=True, text=True, timeout=120)


def render(values: Mapping[str, Any], release: str = "llm") -> str:
    done = helm("template", release, CHART, "--namespace=adp-router", values=values)
    if done.returncode:
        raise ValueError(done.stderr)
    return done.stdout


def plain_manifests() -> dict[Path, str]:
    """Kustomize reads no file above its folder, so each folder has all that it needs."""
    plain = dict(_files(_PLAIN))
    folders = {
        _FOLDER: plain,
        _FOLDER / "split": {name: plain[name] for name in _SPLIT_FILES},
        _FOLDER / "gateway": dict(_files(_GATEWAY)),
    }
    return {folder / name: _NOTICE + text for folder, files in folders.items() for name, text in files.items()}


def _files(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """One for each template, but a ConfigMap becomes the file that kustomize makes it of."""
    documents: dict[str, list[str]] = {}
    for document in f"\n{render(values)}".split("\n---\n# Source: ")[1:]:
        source, _, text = document.partition("\n")
        documents.setdefault(Path(source).name, []).append(text.strip() + "\n")
    for config in map(YAML(typ="safe").load, documents.pop("routers.yaml")):
        yield f"routers/{config['metadata']['name']}.yaml", config["data"]["router.yaml"]
    for name, texts in documents.items():
        yield name, "---\n".join(texts)


if __name__ == "__main__":
    for path, content in plain_manifests().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
