"""The shipped manifests agree with the router configurations inside them."""

import json

import pytest
from ruamel.yaml import YAML

from adp_router.config.document import Document
from adp_router.config.load import load_config
from adp_router.discovery.found import Found, Port, endpoint_of
from adp_router.engines.parts import Part, of_vllm
from adp_router.fleet.sources import event_sources
from tests.support.paths import ROOT

FOLDER = ROOT / "configs" / "kubernetes"
REPLICAS = ["replica", "split/prefill", "split/decode", "gateway/replica"]


@pytest.fixture
def deployed(monkeypatch):
    """A deployment's pod, and the configuration that its router loads with the variables that the pod sets."""

    def deployed(name):
        yaml, folder = YAML(typ="safe"), (FOLDER / name).parent
        (deployment,) = (one for one in yaml.load_all(FOLDER / f"{name}.yaml") if one["kind"] == "Deployment")
        pod = deployment["spec"]["template"]
        for variable in pod["spec"]["containers"][0]["env"]:
            monkeypatch.setenv(variable["name"], variable["valueFrom"]["secretKeyRef"]["key"])
        files = {one["name"]: one["files"][0] for one in yaml.load(folder / "kustomization.yaml")["configMapGenerator"]}
        (mounted,) = (volume["configMap"]["name"] for volume in pod["spec"]["volumes"] if "configMap" in volume)
        return pod, load_config(Document.read(folder / files[mounted].removeprefix("router.yaml=")))

    return deployed


@pytest.mark.parametrize("name", ["front", "split/front", "gateway/picker", *REPLICAS])
def test_a_router_has_its_ports_its_folders_and_time_to_drain(deployed, name):
    pod, config = deployed(name)
    (router,) = pod["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in router["ports"]}
    served = {"extproc": config.extproc.listen.port} if config.extproc else {"http": config.listen.port}
    assert ports == {**served, "admin": config.admin.listen.port}
    writable = {mount["mountPath"] for mount in router["volumeMounts"] if not mount.get("readOnly")}
    assert writable == {"/tmp", *([config.snapshots.folder] if config.snapshots else [])}
    stopping_s = router["lifecycle"]["preStop"]["sleep"]["seconds"] + config.timeouts.drain
    assert stopping_s < pod["spec"]["terminationGracePeriodSeconds"]


@pytest.mark.parametrize("name", ["replica", "split/prefill", "split/decode"])
def test_the_front_finds_the_sidecars_and_is_their_peer(deployed, name):
    (own_pod, front), (pod, sidecar) = deployed("front" if name == "replica" else "split/front"), deployed(name)
    (entry,) = front.pools[0].endpoints
    wanted = {tuple(label.split("=")) for label in entry.discover.selector.split(",")}
    assert wanted <= pod["metadata"]["labels"].items()
    assert not wanted <= own_pod["metadata"]["labels"].items()
    found = endpoint_of(entry, Found("a", "0.0.0.0"))
    assert (found.url, found.probe_url) == (f"http://{sidecar.listen}", f"http://{sidecar.admin.listen}")
    assert found.probe_token in sidecar.admin.tokens.peer
    assert front.pools[0].model == sidecar.pools[0].model


@pytest.mark.parametrize("name", REPLICAS)
def test_the_sidecar_matches_its_engine_which_stops_last(deployed, name):
    pod, sidecar = deployed(name)
    (engine,), (endpoint,) = pod["spec"]["initContainers"], sidecar.pools[0].endpoints
    flags = dict(argument.partition("=")[::2] for argument in engine["args"])
    events = json.loads(flags["--kv-events-config"])
    assert engine["restartPolicy"] == "Always"
    assert engine["args"][0] == sidecar.pools[0].model
    assert endpoint.url == f"http://{flags['--host']}:{flags['--port']}"
    assert endpoint.ranks == int(flags["--data-parallel-size"])
    assert (endpoint.cache.address, endpoint.cache.replay) == (events["endpoint"], events["replay_endpoint"])


def engine_of(pod):
    """Its flags and its variables."""
    (engine,) = pod["spec"]["initContainers"]
    flags = dict(argument.partition("=")[::2] for argument in engine["args"])
    return flags, {variable["name"]: variable.get("value") or variable["valueFrom"] for variable in engine["env"]}


def open_ports(source, target, part="split"):
    """Those of one pod that another may reach."""

    def selects(rule, pod):
        return "podSelector" in rule and rule["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()

    policies = [one["spec"] for one in YAML(typ="safe").load_all(FOLDER / part / "network.yaml")]
    rules = [rule for policy in policies if selects(policy, target) for rule in policy["ingress"]]
    rules = [rule for rule in rules if "from" not in rule or any(selects(peer, source) for peer in rule["from"])]
    spans = [(span["port"], span.get("endPort", span["port"])) for rule in rules for span in rule["ports"]]
    return {port for first, last in spans for port in range(first, last + 1)}


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_pods_label_is_the_role_of_its_engine(deployed, role):
    (pod, _), (pool,) = deployed(f"split/{role}"), deployed("split/front")[1].pools
    flags, variables = engine_of(pod)
    told = of_vllm({"vllm_config": {"kv_transfer_config": json.loads(flags["--kv-transfer-config"])}})
    assert told == Part(role, pool.transfer.protocol)
    assert pod["metadata"]["labels"][pool.endpoints[0].discover.role_label] == role
    assert variables["VLLM_NIXL_SIDE_CHANNEL_HOST"] == {"fieldRef": {"fieldPath": "status.podIP"}}


def test_only_decode_pods_reach_the_side_channels_whose_ports_are_free(deployed):
    (front, _), (prefill, sidecar), (decode, _) = (deployed(f"split/{name}") for name in ("front", "prefill", "decode"))
    (endpoint,), (_, variables) = sidecar.pools[0].endpoints, engine_of(prefill)
    channels = {int(variables["VLLM_NIXL_SIDE_CHANNEL_PORT"]) + rank for rank in range(endpoint.ranks)}
    first, last = map(int, variables["UCX_TCP_PORT_RANGE"].split("-"))
    assert open_ports(decode, prefill) - channels == open_ports(prefill, decode) == set(range(first, last + 1))
    assert channels <= open_ports(decode, prefill)
    assert open_ports(front, prefill) == open_ports(front, decode) == {sidecar.listen.port, sidecar.admin.listen.port}
    addresses = [address for source in event_sources(endpoint, endpoint.ranks, ()) for address in source[:2]]
    assert channels.isdisjoint(int(address.rpartition(":")[2]) for address in addresses)


@pytest.mark.parametrize(
    "name", ["split/namespace.yaml", "split/front.yaml", "split/routers/sidecar.yaml", "gateway/namespace.yaml"]
)
def test_what_a_folder_has_to_copy_is_the_same(name):
    """Kustomize reads no file above its folder."""
    assert (FOLDER / name).read_text() == (FOLDER / name.partition("/")[2]).read_text()


def of_the_gateway(file):
    return {one["kind"]: one for one in YAML(typ="safe").load_all(FOLDER / "gateway" / file)}


def test_the_route_leads_to_the_pool_and_that_to_the_picker_and_the_sidecars(deployed):
    (own_pod, picker), (pod, sidecar) = deployed("gateway/picker"), deployed("gateway/replica")
    objects = of_the_gateway("pool.yaml") | of_the_gateway("picker.yaml")
    (entry,), pool, service = picker.pools[0].endpoints, objects["InferencePool"], objects["Service"]
    (backend,), (port,) = objects["HTTPRoute"]["spec"]["rules"][0]["backendRefs"], service["spec"]["ports"]
    assert backend["name"] == pool["metadata"]["name"] == entry.discover.inference_pool
    assert pool["spec"]["endpointPickerRef"] == {
        "name": service["metadata"]["name"],
        "port": {"number": port["port"]},
        "failureMode": "FailClose",
    }
    assert (service["spec"]["selector"], port["targetPort"]) == (own_pod["metadata"]["labels"], "extproc")
    assert pool["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    (target,) = pool["spec"]["targetPorts"]
    found = endpoint_of(entry, Found("a", "0.0.0.0", port=Port(target["number"], 0, 1, False)))
    assert (found.url, found.probe_url) == (f"http://{sidecar.listen}", f"http://{sidecar.admin.listen}")
    assert found.probe_token in sidecar.admin.tokens.peer


def test_only_the_gateway_reaches_the_picker_and_both_reach_the_sidecars(deployed):
    (picker, config), (replica, sidecar) = deployed("gateway/picker"), deployed("gateway/replica")
    (parent,) = of_the_gateway("pool.yaml")["HTTPRoute"]["spec"]["parentRefs"]
    gateway = {"metadata": {"labels": {"gateway.networking.k8s.io/gateway-name": parent["name"]}}}
    assert open_ports(gateway, picker, "gateway") == {config.extproc.listen.port}
    assert open_ports(gateway, replica, "gateway") == {sidecar.listen.port}
    assert open_ports(picker, replica, "gateway") == {sidecar.listen.port, sidecar.admin.listen.port}
    assert open_ports(replica, picker, "gateway") == open_ports(replica, replica, "gateway") == set()


def test_the_sidecar_of_a_leader_seeks_each_rank_in_the_pod_that_runs_it(deployed, monkeypatch):
    (_, front), (_, single) = deployed("front"), deployed("replica")
    _, group = YAML(typ="safe").load_all(FOLDER / "lws" / "group.yaml")
    pods = group["spec"]["leaderWorkerTemplate"]
    leader, worker = pods["leaderTemplate"], pods["workerTemplate"]
    assert "POD_NAME" in [variable["name"] for variable in leader["spec"]["containers"][0]["env"]]
    monkeypatch.setenv("POD_NAME", "leader")
    sidecar = load_config(Document.read(FOLDER / "lws" / "sidecar.yaml"))
    (endpoint,) = sidecar.pools[0].endpoints
    engines = {
        "127.0.0.1": leader["spec"]["initContainers"][0],
        f"leader-1.{group['metadata']['name']}": worker["spec"]["containers"][0],
    }
    published = []
    for host, engine in engines.items():
        flags = dict(argument.partition("=")[::2] for argument in engine["args"])
        first, events = int(flags.get("--data-parallel-start-rank", 0)), json.loads(flags["--kv-events-config"])
        ports = [int(events[key].removeprefix("tcp://*:")) for key in ("endpoint", "replay_endpoint")]
        ranks = range(first, first + int(flags["--data-parallel-size-local"]))
        published += [tuple(f"tcp://{host}:{port + rank}" for port in ports) for rank in ranks]
    assert [source[:2] for source in event_sources(endpoint, endpoint.ranks, ())] == published
    assert pods["size"] == len(engines)
    wanted = {tuple(label.split("=")) for label in front.pools[0].endpoints[0].discover.selector.split(",")}
    assert [wanted <= pod["metadata"]["labels"].items() for pod in (leader, worker)] == [True, False]
    assert (sidecar.listen, sidecar.admin, sidecar.pools[0].model) == (
        single.listen,
        single.admin,
        front.pools[0].model,
    )
