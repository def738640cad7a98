import os

import pytest

from adp_router.discovery import cluster, searches, watch
from tests.support.apiserver import ApiServer
from tests.support.discovering import engines_on_one_port, leave_any_cluster


@pytest.fixture(autouse=True)
def _quick_and_outside_any_cluster(monkeypatch, tmp_path):
    leave_any_cluster(monkeypatch)
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)  # with no authority named, each call would load the system's
    monkeypatch.setattr(cluster, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setattr(searches, "_FIRST_RETRY_S", 0.01)
    monkeypatch.setattr(searches, "_LONGEST_RETRY_S", 0.05)
    monkeypatch.setattr(watch, "_MIN_WATCH_S", 0.01)


@pytest.fixture
async def api(tmp_path):
    async with ApiServer(tmp_path) as server:
        yield server


@pytest.fixture
async def engines():
    async with engines_on_one_port() as stubs:
        yield stubs
