"""The JSON Schema agrees with the loader on what a user may write."""

import json
from importlib.resources import files

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML
from typer.testing import CliRunner

from adp_policies.spec import preset_names
from adp_router.cli.main import app
from adp_router.config.document import ConfigError, Document
from adp_router.config.load import load_config
from adp_router.config.schema import Config
from tests.support.paths import ROOT

POOLS = "pools: [{endpoints: ['http://127.0.0.1:8000']}]\n"
read_yaml = YAML(typ="safe").load


def pool(keys):
    return f"pools: [{{endpoints: ['http://127.0.0.1:8000'], {keys}}}]"


def endpoint(keys):
    return f"pools: [{{endpoints: [{{url: 'http://127.0.0.1:8000', {keys}}}]}}]"


RIGHT = [
    POOLS,
    POOLS + "listen: ':80'\nadmin: {listen: '[::1]:81', tokens: {read: ['${SECRET}']}}",
    POOLS + "timeouts: {queue: 1.5 m, connect: 500us, drain: .5h}\nhealth: {slow_start: 0}",
    POOLS + "limits: {body: 1MB, token_cache: 0, mirror_memory: 1.5GiB}",
    POOLS + "limits:\nlog:\n",
    POOLS + "workers: ${NUMBER}\ntimeouts: {queue: '${NUMBER}s'}\nlisten: '127.0.0.1:${NUMBER}'",
    POOLS + "tenants: {secret: '${SECRET}', keys: [{name: a, api_key: [one, two], max_rate: 600/m}]}",
    POOLS + "tenants: {secret: ['${SECRET}'], gateway: {tokens: one, networks: [10.0.0.0/8]}}",
    POOLS + "forward_routes: [/tokenize]",
    endpoint("name: a, ranks: 4, lockstep: true, cache: {source: events, address: 'tcp://127.0.0.1:5557'}"),
    endpoint("discover: {selector: {app: vllm}}").replace("127.0.0.1", "pod"),
    pool("dialect: sglang, probe_timeout: 25ms, policy: trtllm"),
    pool("policy: {preset: default, max_hold: 1s, filters: {load_bound: false}, picker: lowest}"),
    pool("policy: {costs: {active_requests: , uncached_tokens: {weight: 2}}, filters: , conversations: {}}"),
]
WRONG = [
    "",
    "pools: []",
    POOLS + "lisen: 127.0.0.1:80",
    POOLS + "listen: 8080",
    POOLS + "listen: localhost",
    POOLS + "workers: 0",
    POOLS + "workers: many",
    POOLS + "timeouts: {queue: 5}",
    POOLS + "timeouts: {queue: 5MB}",
    POOLS + "limits: {body: 1024}",
    POOLS + "limits: {body: 1s}",
    POOLS + "log: {level: loud}",
    POOLS + "forward_routes: [tokenize]",
    POOLS + "tenants: {keys: [{name: a, api_key: one}]}",
    POOLS + "tenants: {secret: '${SECRET}', keys: [{name: a, api_key: one, max_rate: 10}]}",
    "pools: [{endpoints: ['127.0.0.1:8000']}]",
    endpoint("name: a b"),
    endpoint("engine: vlm"),
    endpoint("cache: {address: '127.0.0.1:5557'}"),
    pool("policy: {preset: defualt}"),
    pool("policy: {max_hold: 2}"),
    pool("policy: {costs: {lowest: {}}}"),
    pool("policy: {costs: {active_requests: {wieght: 1}}}"),
    pool("policy: {picker: highest}"),
]


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(CliRunner().invoke(app, ["schema"]).stdout)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "s" * 32)
    monkeypatch.setenv("NUMBER", "2")

    def load(text):
        (path := tmp_path / "router.yaml").write_text(text)
        return load_config(Document.read(path))

    return load


@pytest.mark.parametrize("text", RIGHT)
def test_both_take(validator, load, text):
    load(text)
    validator.validate(read_yaml(text))


@pytest.mark.parametrize("text", WRONG)
def test_both_refuse(validator, load, text):
    with pytest.raises(ConfigError):
        load(text)
    assert not validator.is_valid(read_yaml(text))


def test_the_presets_and_the_example_configurations_are_valid(validator):
    for name in preset_names():
        policy = read_yaml((files("adp_policies") / f"presets/{name}.yaml").read_text())
        validator.validate({"pools": [{"endpoints": ["http://127.0.0.1:8000"], "policy": policy}]})
    for path in (ROOT / "configs").rglob("*.yaml"):
        if "\npools:" in f"\n{path.read_text()}":
            validator.validate(read_yaml(path.read_text()))


def test_writing_out_the_defaults_changes_nothing(validator, load):
    def defaults(section):
        return {key: value["default"] for key, value in section["properties"].items() if "default" in value}

    data = defaults(validator.schema) | read_yaml(POOLS)
    for key in ("admin", "timeouts", "health", "retry", "limits", "log"):
        data[key] = defaults(validator.schema["$defs"][Config.model_fields[key].annotation.__name__])
    assert (data["listen"], data["limits"]["body"], data["timeouts"]["connect"]) == ("127.0.0.1:8080", "64MiB", "5s")
    validator.validate(data)
    assert load(json.dumps(data)).model_dump(exclude={"pools"}) == load(POOLS).model_dump(exclude={"pools"})
