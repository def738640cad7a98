import pytest

from tests.kubernetes.control_plane import PROGRAMS, ControlPlane
from tests.support.discovering import leave_any_cluster
from tests.support.paths import ROOT


@pytest.fixture(autouse=True)
def _outside_any_other_cluster(monkeypatch):
    leave_any_cluster(monkeypatch)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """With the shipped manifests applied."""
    assert PROGRAMS.is_dir(), "run scripts/kubernetes/install"
    plane = ControlPlane(tmp_path_factory.mktemp("cluster"))
    try:
        plane.start_etcd()
        plane.start_api_server()
        plane.kubectl("apply", "-k", ROOT / "configs" / "kubernetes")
        yield plane
    finally:
        plane.stop()
