"""What a real API server says to the shipped manifests."""

import pytest
from ruamel.yaml import YAML

from tests.kubernetes.control_plane import NAMESPACE
from tests.support.paths import ROOT

pytestmark = pytest.mark.kubernetes


@pytest.mark.parametrize("part", ["", "split"])
def test_the_manifests_pass_a_strict_dry_run(cluster, part):
    folder = ROOT / "configs" / "kubernetes" / part
    lines = cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-k", folder).splitlines()
    assert len(lines) == cluster.kubectl("kustomize", folder).count("\nkind: ")


@pytest.mark.parametrize("deployment", ["front", "replica"])
def test_the_pods_are_admitted_as_restricted(cluster, deployment):
    pod = cluster.pod_of(deployment, "trial")
    assert "created" in cluster.kubectl("create", "--dry-run=server", "-f-", given=pod)
    del pod["spec"]["securityContext"]
    assert "violates PodSecurity" in cluster.try_kubectl("create", "--dry-run=server", "-f-", given=pod).stderr


@pytest.mark.parametrize("role", ["leaderTemplate", "workerTemplate"])
def test_the_pods_of_a_leader_worker_set_are_admitted(cluster, role):
    built = YAML(typ="safe").load_all(cluster.kubectl("kustomize", ROOT / "configs" / "kubernetes" / "lws"))
    (group,) = (one for one in built if one["kind"] == "LeaderWorkerSet")
    template = group["spec"]["leaderWorkerTemplate"][role]
    pod = {"apiVersion": "v1", "kind": "Pod", **template, "metadata": {**template["metadata"], "name": "trial"}}
    assert "created" in cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", given=pod)
    containers = [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]
    assert all(":" in container["image"] for container in containers), "kustomize has set the tags"


def test_a_front_may_list_and_watch_its_namespaces_pods_and_a_replica_nothing(cluster):
    def rights(account, namespace):
        listed = cluster.kubectl(
            "auth", "can-i", "--list", f"--as=system:serviceaccount:{NAMESPACE}:{account}", f"--namespace={namespace}"
        )
        return {" ".join(line.split()) for line in listed.splitlines()}

    anyones = rights("stranger", NAMESPACE)
    assert rights("front", NAMESPACE) - anyones == {"pods [] [] [list watch]"}
    assert rights("front", "default") == rights("replica", NAMESPACE) == anyones
