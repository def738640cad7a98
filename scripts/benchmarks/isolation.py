"""A network namespace with loopback alone, for programs whose sockets bind every address."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

from .calls import BenchError

_ISOLATED = str(Path(__file__).parents[1] / "engines/isolated")


def is_isolated() -> bool:
    return [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]


def isolate() -> None:
    """Start this program anew in such a namespace, unless it is in one. What it needs must be downloaded by now."""
    if is_isolated():
        return
    trial = subprocess.run([_ISOLATED, "true"], capture_output=True, text=True, check=False)
    if trial.returncode:
        raise BenchError(f"a network namespace cannot be made ({trial.stderr.strip()})")
    os.execve(_ISOLATED, [_ISOLATED, sys.executable, *sys.orig_argv[1:]], os.environ | {"HF_HUB_OFFLINE": "1"})
