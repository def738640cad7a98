"""A router process follows each rank on its own node. replica.py is the scenario."""

import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tests.support.slow import slow_but

UNSHARE = ["unshare", "--net", "--mount", "--map-root-user"]
NEEDS = "ip link add br0 type bridge && ip link add type veth && mount --bind /etc/hosts /etc/hosts && nsenter -V"


@pytest.fixture(scope="module", autouse=True)
def _namespaces():
    try:
        subprocess.run([*UNSHARE, "sh", "-c", NEEDS], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"this needs user namespaces, util-linux and iproute2: {getattr(error, 'stderr', error)}")


@pytest.mark.parametrize("way", slow_but(["announced"], ["announced", "names", "pods", "unknown"]))
def test_a_replica_on_two_nodes(way, tmp_path):
    command = [*UNSHARE, sys.executable, "-m", "tests.nodes.replica", way, tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
