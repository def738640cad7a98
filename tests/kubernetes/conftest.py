import pytest

from adp_router.discovery import cluster as access
from scripts.kubernetes.manifests import PROGRAMS
from tests.kubernetes.control_plane import NAMESPACE, ControlPlane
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
        plane.define_gateway_kinds()
        plane.kubectl("apply", "-k", ROOT / "configs" / "kubernetes" / "gateway")
        plane.kubectl("apply", "-k", ROOT / "configs" / "kubernetes")
        yield plane
    finally:
        plane.stop()


@pytest.fixture
def act_as(cluster, monkeypatch, tmp_path, _outside_any_other_cluster):
    """Makes this process a pod of a service account. The test's pods are deleted after it."""

    def act_as(account):
        (tmp_path / "token").write_text(cluster.kubectl("create", "token", account))

    (tmp_path / "ca.crt").write_bytes((cluster.folder / "ca.crt").read_bytes())
    (tmp_path / "namespace").write_text(NAMESPACE)
    monkeypatch.setattr(access, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    yield act_as
    cluster.kubectl("delete", "pods", "--all", "--force", "--wait=false")
