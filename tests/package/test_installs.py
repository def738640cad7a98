"""The package as a user gets it: installed by pip into a clean environment, and run away from the checkout."""

import os
import re
import stat
import subprocess
import sys
import zipfile

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.package

_TIMEOUT_S = 900
_LEAKS = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME")


def run(*command, cwd, **variables):
    env = {name: value for name, value in os.environ.items() if name not in _LEAKS} | variables
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=_TIMEOUT_S)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, folder):
    venv = folder / "venv"
    run(sys.executable, "-m", "venv", venv, cwd=folder)
    pins = ROOT / "scripts" / "constraints.txt"
    run(venv / "bin" / "python", "-m", "pip", "install", "--no-compile", "-c", pins, requirement, cwd=folder)
    return venv


def assert_demo_runs(venv, **variables):
    output = run(venv / "bin" / "adp-router", "demo", "--chats", "4", cwd=venv.parent, COLUMNS="120", **variables)
    for policy in ("default", "round-robin"):
        assert re.search(rf"{policy}\W+\d+\.\d%", output), output


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("from-wheel"))


def test_the_wheel_holds_every_file_of_the_packages_and_the_licence(wheel):
    tracked = run("git", "ls-files", "router", "policies", cwd=ROOT).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {path.split("/", 1)[1] for path in tracked} <= names
    assert any(name.endswith("/LICENSE") for name in names)


def test_the_wheel_runs_the_demo(from_wheel):
    assert_demo_runs(from_wheel)


def test_an_install_from_a_git_url_runs_the_demo(tmp_path):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    assert_demo_runs(install(f"git+{ROOT.as_uri()}@{commit}", tmp_path))


def test_the_picker_and_spans_work_together_after_the_step_that_the_router_names(wheel, tmp_path):
    python = install(f"{wheel}[extproc,otel]", tmp_path) / "bin" / "python"
    program = """import logging, sys; logging.basicConfig(stream=sys.stdout); import adp_router.extproc.server
from adp_router.telemetry.tracing import open_provider; print(open_provider())"""
    variables = {"cwd": tmp_path, "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}
    if step := re.search(r"pip install .*opentelemetry-proto", run(python, "-c", program, **variables)):
        run(python, "-m", *step[0].split(), "-c", ROOT / "scripts" / "constraints.txt", cwd=tmp_path)
    assert "TracerProvider" in run(python, "-c", program, **variables)


def test_the_demo_runs_where_neither_the_package_nor_the_home_can_be_written(from_wheel, tmp_path):
    packages = list(from_wheel.glob("lib/*/site-packages/adp_[rp]*[rs]"))
    folders = [path for package in packages for path in package.rglob("") if path.name != "__pycache__"]
    assert len(packages) == 2
    # Root ignores permissions, but cannot make a folder where a file is.
    home = tmp_path / "home"
    home.touch()
    for number, folder in enumerate(folders):
        if (folder / "__pycache__").exists():
            (folder / "__pycache__").rename(tmp_path / f"cache-{number}")
        (folder / "__pycache__").touch()
        folder.chmod(stat.S_IRUSR | stat.S_IXUSR)
    try:
        assert_demo_runs(from_wheel, HOME=str(home))
        assert not [path for package in packages for path in package.rglob("*.nbi")]
    finally:
        for folder in folders:
            folder.chmod(stat.S_IRWXU)
            (folder / "__pycache__").unlink()
