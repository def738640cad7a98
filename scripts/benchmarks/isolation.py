"""A network namespace with loopback alone, for programs whose sockets bind every address."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from .calls import BenchError

_ISOLATED = str(Path(__file__).parents[1] / "engines/isolated")


def is_isolated() -> bool:
    return [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]


def isolate() -> None:
    """Unless this program is in such a namespace, run it anew in one and exit. Nothing can be downloaded there."""
    if is_isolated():
        return
    trial = subprocess.run([_ISOLATED, "true"], capture_output=True, text=True, check=False)
    if trial.returncode:
        raise BenchError(f"a network namespace cannot be made ({trial.stderr.strip()})")
    outer = psutil.Popen([_ISOLATED, sys.executable, *sys.orig_argv[1:]], env=os.environ | {"HF_HUB_OFFLINE": "1"})

    def pass_on(number: int, _frame: object) -> None:
        """Neither `unshare` nor the shell that it starts would."""
        with suppress(psutil.NoSuchProcess):
            for shell in outer.children():
                for program in shell.children():
                    program.send_signal(number)

    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(signal.SIGHUP, pass_on)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the whole group
    sys.exit(outer.wait())
