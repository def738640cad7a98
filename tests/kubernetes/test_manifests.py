"""What a real API server says to the shipped manifests."""

import pytest
from ruamel.yaml import YAML

from scripts.figures.demand import TARGET
from tests.kubernetes.control_plane import NAMESPACE
from tests.support.paths import ROOT

pytestmark = pytest.mark.kubernetes


@pytest.mark.parametrize("part", ["", "split", "gateway"])
def test_the_manifests_pass_a_strict_dry_run(cluster, part):
    folder = ROOT / "configs" / "kubernetes" / part
    lines = cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-k", folder).splitlines()
    assert len(lines) == cluster.kubectl("kustomize", folder).count("\nkind: ")


@pytest.mark.parametrize("deployment", ["front", "picker", "replica"])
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


def test_a_front_may_follow_its_namespaces_pods_a_picker_also_its_pool_and_a_replica_nothing(cluster):
    def rights(account, namespace):
        listed = cluster.kubectl(
            "auth", "can-i", "--list", f"--as=system:serviceaccount:{NAMESPACE}:{account}", f"--namespace={namespace}"
        )
        return {" ".join(line.split()) for line in listed.splitlines()}

    anyones = rights("stranger", NAMESPACE)
    assert rights("front", NAMESPACE) - anyones == {"pods [] [] [list watch]"}
    assert rights("picker", NAMESPACE) - anyones == {
        "pods [] [] [list watch]",
        "inferencepools.inference.networking.k8s.io [] [replicas] [list watch]",
    }
    assert rights("front", "default") == rights("picker", "default") == rights("replica", NAMESPACE) == anyones


def built(cluster, part, kind):
    objects = YAML(typ="safe").load_all(cluster.kubectl("kustomize", ROOT / "configs" / "kubernetes" / part))
    return {one["metadata"]["name"]: one for one in objects if one["kind"] == kind}


@pytest.mark.parametrize("part", ["", "split", "gateway"])
def test_the_monitor_has_each_routers_port_and_read_token_and_a_way_through(cluster, part):
    monitor = built(cluster, "monitoring", "PodMonitor")["routers"]
    (scrape,), selected = monitor["spec"]["podMetricsEndpoints"], monitor["spec"]["selector"]["matchLabels"]
    policy = built(cluster, part, "NetworkPolicy")["monitoring-reaches-admin"]["spec"]
    assert policy["podSelector"]["matchLabels"] == selected
    for deployment in built(cluster, part, "Deployment").values():
        pod = deployment["spec"]["template"]
        (router,) = pod["spec"]["containers"]
        assert deployment["metadata"]["namespace"] == monitor["metadata"]["namespace"]
        assert selected.items() <= pod["metadata"]["labels"].items()
        assert {"name": scrape["port"], "containerPort": policy["ingress"][0]["ports"][0]["port"]} in router["ports"]
        token = {"name": "READ_TOKEN", "valueFrom": {"secretKeyRef": scrape["authorization"]["credentials"]}}
        assert token in router["env"]


@pytest.mark.parametrize("part", ["", "split"])
def test_each_kind_of_replica_has_a_scaler_for_its_model_role_and_ranks(cluster, part):
    scalers = YAML(typ="safe").load_all(ROOT / f"configs/kubernetes/autoscaling/{part or 'replica'}.yaml")
    triggers = {one["spec"]["scaleTargetRef"]["name"]: one["spec"]["triggers"][0]["metadata"] for one in scalers}
    deployments = built(cluster, part, "Deployment")
    assert triggers.keys() == deployments.keys() - {"front"}
    for name, trigger in triggers.items():
        pod = deployments[name]["spec"]["template"]
        model, *flags = pod["spec"]["initContainers"][0]["args"]
        assert f'pool="{model}", role="{pod["metadata"]["labels"].get("llm-d.ai/role", "both")}"' in trigger["query"]
        assert f"--data-parallel-size={float(trigger['threshold']) / TARGET:g}" in flags
