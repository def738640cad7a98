"""Release 0.1.0, from the repository's history."""

import os
import shutil
import subprocess

from tests.support.paths import ROOT

RELEASE = "8f088e7"


def first_release(folder):
    """The environment in which Python imports the release."""
    git, tar = shutil.which("git"), shutil.which("tar")
    archive = subprocess.run(
        [git, "archive", RELEASE, "router", "policies"], cwd=ROOT, capture_output=True, check=False
    )
    assert not archive.returncode, f"these tests need the repository's history: {archive.stderr.decode()}"
    subprocess.run([tar, "-x", "-C", folder], input=archive.stdout, check=True)
    return os.environ | {"PYTHONPATH": f"{folder / 'router'}:{folder / 'policies'}"}
