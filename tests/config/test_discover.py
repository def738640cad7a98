"""Entries of `endpoints` that are templates."""

import sys

import pytest


def entry(keys):
    return f"pools:\n  - endpoints:\n      - {{url: 'http://pod:8000', {keys}}}\n"


@pytest.mark.parametrize("selector", ["app", "!canary", "a.io/b == c, d!=", "tier in (a, b),app notin (c)"])
def test_selectors_as_kubectl_takes_them(load, selector):
    assert load(entry(f"discover: {{selector: '{selector}'}}")).pools[0].endpoints[0].discover.selector == selector


def test_labels_as_a_mapping_and_a_kubeconfig_beside_the_file(load, tmp_path):
    (tmp_path / "access").touch()
    discover = load(entry("discover: {selector: {a: b, c: d}, kubeconfig: access}")).pools[0].endpoints[0].discover
    assert (discover.selector, discover.kubeconfig) == ("a=b,c=d", str(tmp_path / "access"))


@pytest.mark.parametrize(
    ("keys", "key", "advice"),
    [
        ("discover: ", "discover", "{source: dns}"),
        ("discover: {selector: ''}", "discover.selector", "app=vllm"),
        ("discover: {selector: {}}", "discover.selector", "app=vllm"),
        ("discover: {selector: 'app: vllm'}", "discover.selector", "app=vllm"),
        ("discover: {selector: a, namespace: ../b}", "discover.namespace", "a-z"),
        ("discover: {inference_pool: llm/a}", "discover.inference_pool", "a-z"),
        ("discover: {inference_pool: a, selector: b}", "discover.selector", "the InferencePool selects"),
        ("discover: {inference_pool: a, source: dns}", "discover.inference_pool", "source: pods"),
        ("discover: {inference_pool: a, leader_only: true}", "discover.leader_only", "select the leaders alone"),
        ("discover: {selector: a, interval: 1s}", "discover.interval", "source: dns"),
        ("discover: {source: dns, selector: a}", "discover.selector", "source: pods"),
        ("discover: {selector: a, kubeconfig: absent}", "discover.kubeconfig", "no file absent"),
        ("discover: {selector: a, index_label: i}", "discover.index_label", "add the key ranks"),
        ("discover: {selector: a, replica_label: g}, replica: r", "replica", "remove one"),
        ("discover: {source: dns}, cache: {url: 'http://other:1'}", "cache.url", "write pod here"),
        ("discover: {source: dns}, cache: {address: 'tcp://*:1', bind: true}", "cache.bind", "each engine bind"),
    ],
)
def test_a_wrong_template_names_its_key_and_fix(refusal, keys, key, advice):
    text = refusal(entry(keys))
    assert text.startswith(f"router.yaml:3: pools[0].endpoints[0].{key}: ")
    assert advice in text


def test_only_pods_need_the_kubernetes_client(load, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes_asyncio", None)
    assert "pip install 'adp-router[kubernetes]'" in refusal(entry("discover: {selector: a}"))
    assert "pip install 'adp-router[kubernetes]'" in refusal(entry("discover: {inference_pool: a}"))
    assert load(entry("discover: {source: dns}")).pools[0].endpoints[0].discover.interval == 5
