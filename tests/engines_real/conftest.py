import json
import subprocess

import pytest


@pytest.fixture(scope="session", autouse=True)
def _only_loopback():
    """Engines with several ranks bind some sockets to every address."""
    if [
        link["ifname"] for link in json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"])) if link
    ] != ["lo"]:
        pytest.exit("Run these tests by scripts/check --engines, which takes them off the network.", 2)


@pytest.fixture
def report(request, capsys):
    """Prints a measured figure, also when the test passes."""

    def write(text):
        with capsys.disabled():
            print(f"\n{request.node.name}: {text}")

    return write
