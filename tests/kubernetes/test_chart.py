"""What Helm makes of the chart, and what a real API server and `adp-router check` say to that."""

import json
import os
import re
import subprocess
import sys

import pytest
import trustme
from ruamel.yaml import YAML

from scripts.kubernetes.manifests import CHART, helm, plain_manifests, render
from tests.kubernetes.control_plane import NAMESPACE
from tests.manual.pages import page, section

pytestmark = pytest.mark.kubernetes

PICKER = {"front": {"enabled": False}, "picker": {"enabled": True}}
OWN_ENGINES = {"replica": {"enabled": False}, "engines": {"labels": {"app": "vllm", "version": "1"}}}
APART = {"topologyKey": "rack", "labelSelector": {"matchLabels": {"app": "other"}}}
PLACED = {
    "replicas": None,
    "podAnnotations": {"example.com/team": "llm"},
    "nodeSelector": {"pool": "a"},
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
    "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}},
}
TUNED = {
    "config": {"tenants": {"secret": "${SALT}", "keys": [{"name": "a", "api_key": "${ADMIN_TOKEN}-a"}]}},
    "pool": {"policy": "throughput"},
    "env": [
        {"name": "SALT", "valueFrom": {"secretKeyRef": {"name": "salt", "key": "secret"}}},
        {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "ours", "key": "hub"}}},
        {"name": "READ_TOKEN", "valueFrom": {"secretKeyRef": {"name": "ours", "key": "read"}}},
    ],
}
MODES = {
    "front": {},
    "picker": PICKER,
    "manual": YAML(typ="safe").load(
        section(page("guides/kubernetes.md"), "Install with Helm").split("```yaml")[1].partition("```")[0]
    ),
    "sidecars alone": {"front": {"enabled": False}, "networkPolicy": {"enabled": False}},
    "front of own engines": OWN_ENGINES,
    "picker of own engines": {
        **PICKER,
        "replica": {"enabled": False},
        "engines": {
            "labels": {"app": "vllm"},
            "ports": [8000, 8001],
            "endpoint": {"cache": {"address": "tcp://pod:5557"}, "discover": {"max_endpoints": 512}},
        },
        "gateway": {"route": False, "peers": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]},
    },
    "everything": {
        "model": "org/model",
        "tokenizer": "org/tokenizer",
        "drainSeconds": 30,
        "ipv6": True,
        "imagePullSecrets": [{"name": "registry"}],
        "secrets": {"tokens": "our-tokens", "hub": "our-hub"},
        "front": {**PLACED, **TUNED, "service": {"type": "LoadBalancer", "port": 8000}},
        "picker": {**PLACED, **TUNED, "enabled": True, "tlsSecret": "certificate"},
        "gateway": {"namespace": "gateways"},
        "replica": {
            **PLACED,
            "ranks": 8,
            "lockstep": False,
            "engine": {
                "args": ['--hf-overrides={"a": 1}'],
                "env": [{"name": name, "value": "1"} for name in ("A", "HOME", "USER", "HF_TOKEN")],
                "cacheVolume": {"persistentVolumeClaim": {"claimName": "models"}},
            },
            "sidecar": {"config": {"snapshots": {"interval": "1m"}}, "pool": {"request_usage": True}},
        },
    },
}
each_mode = pytest.mark.parametrize("values", MODES.values(), ids=MODES)


def objects_of(values, kind=None, release="llm"):
    return [one for one in YAML(typ="safe").load_all(render(values, release)) if kind in (None, one["kind"])]


def configurations(values):
    return {one["metadata"]["name"]: one["data"]["router.yaml"] for one in objects_of(values, "ConfigMap")}


def test_the_plain_manifests_are_current():
    stale = [path for path, text in plain_manifests().items() if path.read_text() != text]
    assert stale == [], "run python -m scripts.kubernetes.manifests"


@each_mode
def test_the_output_and_its_pods_pass_a_strict_dry_run(cluster, values):
    objects = objects_of(values)
    for deployment in [one for one in objects if one["kind"] == "Deployment"]:
        pod = deployment["spec"]["template"]
        spec = {**pod["spec"], "serviceAccountName": "replica"}  # a dry run has not made its own
        objects.append({"apiVersion": "v1", "kind": "Pod", "metadata": deployment["metadata"], "spec": spec})
    listed = {"apiVersion": "v1", "kind": "List", "items": objects}
    answer = cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", given=listed)
    assert answer.count("created (server dry run)") == len(objects)


@each_mode
def test_each_routers_configuration_passes_check_with_what_its_pod_has(values, tmp_path):
    certificate, texts = trustme.CA().issue_cert("picker"), configurations(values)
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    certificate.private_key_pem.write_to_path(tmp_path / "tls.key")
    for deployment in objects_of(values, "Deployment"):
        pod = deployment["spec"]["template"]["spec"]
        (router,), volumes = pod["containers"], {volume["name"]: volume for volume in pod["volumes"]}
        text = texts.pop(volumes["config"]["configMap"]["name"])
        for mount in router["volumeMounts"]:
            if "secret" in volumes[mount["name"]]:
                text = text.replace(mount["mountPath"], str(tmp_path))
        (tmp_path / "router.yaml").write_text(text)
        variables = {variable["name"]: variable["name"] * 8 for variable in router["env"]}
        command = [sys.executable, "-m", "adp_router", "check", tmp_path / "router.yaml"]
        environment = {**os.environ, **variables, "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
    assert texts == {}


def test_values_reach_the_routers_and_the_engine_alike():
    values = MODES["everything"]
    routers = {name: YAML(typ="safe").load(text) for name, text in configurations(values).items()}
    pods = {one["metadata"]["name"]: one["spec"]["template"]["spec"] for one in objects_of(values, "Deployment")}
    pools = {name: config["pools"][0] for name, config in routers.items()}
    assert {(pool["model"], pool["endpoints"][0]["lockstep"]) for pool in pools.values()} == {("org/model", False)}
    assert {config["timeouts"]["drain"] for config in routers.values()} == {"30s"}
    assert {pod["terminationGracePeriodSeconds"] for pod in pods.values()} == {50, 80}
    assert all(pod["nodeSelector"] == PLACED["nodeSelector"] and pod["imagePullSecrets"] for pod in pods.values())
    assert (pools["llm-front"]["policy"], routers["llm-picker"]["tenants"]) == (
        "throughput",
        TUNED["config"]["tenants"],
    )
    assert routers["llm-sidecar"]["snapshots"] == {"folder": "/var/lib/adp-router", "interval": "1m"}
    flags = {"org/model", f"--data-parallel-size={pools['llm-sidecar']['endpoints'][0]['ranks']}"}
    assert flags | set(values["replica"]["engine"]["args"]) < set(pods["llm-replica"]["initContainers"][0]["args"])


def test_given_variables_replace_the_charts_own(cluster):
    """Helm applies on the server, which refuses a name that comes twice."""
    deployments = objects_of(MODES["everything"], "Deployment")
    listed = {"apiVersion": "v1", "kind": "List", "items": deployments}
    cluster.kubectl("apply", "--server-side", "--dry-run=server", "-f-", given=listed)
    pods = {one["metadata"]["name"]: one["spec"]["template"]["spec"] for one in deployments}
    assert pods["llm-front"]["containers"][0]["env"][-3:] == TUNED["env"]
    assert pods["llm-replica"]["initContainers"][0]["env"] == MODES["everything"]["replica"]["engine"]["env"]


@pytest.mark.parametrize(
    ("engine", "limits"),
    [
        ({}, {"nvidia.com/gpu": 8}),
        ({"resources": {"limits": {"nvidia.com/gpu": 16}}}, {"nvidia.com/gpu": 16}),
        ({"gpuResource": "amd.com/gpu", "resources": {"limits": {"rdma/ib": 1}}}, {"amd.com/gpu": 8, "rdma/ib": 1}),
        ({"gpuResource": ""}, None),
        ({"resources": None}, {"nvidia.com/gpu": 8}),
    ],
)
def test_each_rank_has_a_gpu_unless_the_values_say_otherwise(engine, limits):
    (replica,) = objects_of({"front": {"enabled": False}, "replica": {"ranks": 8, "engine": engine}}, "Deployment")
    assert replica["spec"]["template"]["spec"]["initContainers"][0]["resources"].get("limits") == limits


def test_with_ipv6_every_port_that_a_pod_declares_listens_on_it():
    texts = configurations({"ipv6": True, "picker": {"enabled": True}})
    for name, config in ((name, YAML(typ="safe").load(text)) for name, text in texts.items()):
        served = config["extproc"] if name == "llm-picker" else config
        assert {section["listen"].rpartition(":")[0] for section in (served, config["admin"])} == {"[::]"}


@pytest.mark.parametrize("release", ["8b", "qwen2.5"])
def test_a_release_whose_name_no_service_may_have_needs_an_instance(release):
    with pytest.raises(ValueError, match="set instance"):
        render({}, release)
    assert objects_of({"instance": "qwen"}, "Service", release)[0]["metadata"]["name"] == "qwen-front"


def test_two_releases_share_no_name_and_select_none_of_each_others_pods():
    first, second = (objects_of({"picker": {"enabled": True}}, release=release) for release in ("one", "two"))
    assert {one["metadata"]["name"] for one in first}.isdisjoint(one["metadata"]["name"] for one in second)
    selections = re.findall(r"\{[^{}]*app\.kubernetes\.io/name[^{}]*\}", json.dumps(first))
    assert {json.loads(labels).get("app.kubernetes.io/instance") for labels in selections} == {"one"}
    assert "app.kubernetes.io/instance=llm" in configurations({})["llm-front"]


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"front": {"replica": 3}}, "'replica' not allowed"),
        ({"front": {"config": {"listen": "0.0.0.0:1"}}}, "/front/config/listen"),
        ({"replica": {"engine": {"args": ["--port=1"]}}}, "/replica/engine/args/0"),
        ({"replica": {"engine": {"args": ["--data_parallel_size", "2"]}}}, "/replica/engine/args/0"),
        ({"replica": {"engine": {"args": ["--served-model-name=other"]}}}, "/replica/engine/args/0"),
        ({"replica": {"engine": {"args": ["--no-enable-prefix-caching"]}}}, "/replica/engine/args/0"),
        ({"front": {"config": {"extproc": {"max_lease": "5s"}}}}, "/front/config/extproc"),
        ({"replica": {"sidecar": {"config": {"tls": {}}}}}, "/replica/sidecar/config/tls"),
        ({"engines": {"endpoint": {"api_key": "key"}}}, "set replica.enabled to false"),
        ({"engines": {"ports": [9000]}}, "set replica.enabled to false"),
        ({"engines": {"endpoint": {"discover": {"namespace": "other"}}}}, "/engines/endpoint/discover/namespace"),
        ({"engines": {"endpoint": {"discover": {"selector": "a=b"}}}}, "/engines/endpoint/discover/selector"),
        ({"replica": {"enabled": False}}, "give the labels of yours as engines.labels"),
        ({"engines": {"labels": {"app": "vllm"}}}, "set replica.enabled to false"),
        ({**OWN_ENGINES, "engines": {"labels": {"a": "b"}, "ports": [1, 2]}}, "give one in engines.ports"),
    ],
)
def test_values_that_cannot_work_are_refused(values, advice):
    with pytest.raises(ValueError, match=advice):
        render(values)


def test_helm_installs_upgrades_and_removes_a_release(cluster):
    def run(*arguments, values=None):
        done = helm(*arguments, f"--kubeconfig={cluster.admin_kubeconfig}", f"--namespace={NAMESPACE}", values=values)
        assert done.returncode == 0, done.stderr
        return {name for name in cluster.kubectl("get", "deployments", "-o=name").split() if "/trial-" in name}

    assert run("install", "trial", CHART) == {"deployment.apps/trial-front", "deployment.apps/trial-replica"}
    upgraded = run("upgrade", "trial", CHART, values=PICKER)
    assert upgraded == {"deployment.apps/trial-picker", "deployment.apps/trial-replica"}
    assert run("uninstall", "trial") == set()
