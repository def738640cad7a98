"""A wrong configuration gets file, line, key and a fix, and never a traceback or a secret."""

import pytest

from adp_router.config.document import ConfigError, Document

BASE = "pools:\n  - endpoints:\n      - url: http://127.0.0.1:8000\n"
# What is added as line 4, the key that is blamed, and a part of the fix.
TOP = [
    ("lissen: 127.0.0.1:80", "lissen", "did you mean listen?"),
    ("listen: 8080", "listen", "like 127.0.0.1:8080"),
    ("listen: 127.0.0.1:65536", "listen", "like 127.0.0.1:8080"),
    ("listen: 127.0.0.1:8081", "listen", "its own port"),
    ("admin: {listen: '0.0.0.0:81'}", "admin.listen", "add admin.tokens"),
    ("admin: {tokens: {read: abc}}", "admin.tokens.read", "like [a, b]"),
    ("admin: {tokens: {read: [123]}}", "admin.tokens.read[0]", "in quotes"),
    ("admin: yes please", "admin", "listen, tokens"),
    ("workers: many", "workers", "digits"),
    ("trust_client_pins: perhaps", "trust_client_pins", "true or false"),
    ("forward_routes: [tokenize]", "forward_routes[0]", "like /tokenize"),
    ("timeouts: {connect: 5}", "timeouts.connect", "like 25ms"),
    ("timeouts: {connect: 0s}", "timeouts.connect", "more than 0"),
    ("limits: {body: 5 parsecs}", "limits.body", "like 256MiB"),
    (f"limits: {{body: {'9' * 400}GiB}}", "limits.body", "like 256MiB"),
    ("log: {level: inof}", "log.level", "did you mean info?"),
    ("tenants: {secret: abc}", "tenants.keys", "add one like"),
    ("lmcache: {listen: '127.0.0.1:8081'}", "lmcache.listen", "its own port"),
    ("listen: ${LISTEN:-127.0.0.1:80}", "listen", "like ${NAME}"),
    ("listen: ${ADP_TEST_UNSET}", "listen", "set that variable"),
]
POOL = [
    ("model: ''", "model", "give it a value"),
    ("policy: defualt", "policy.preset", "did you mean default?"),
    ("policy: absent.yaml", "policy", "correct the path"),
    ("policy:", "policy", "name a preset"),
    ("policy: {match_gate: 2}", "policy.match_gate", "at most 1"),
    ("policy: {costs: {kv_usge: {}}}", "policy.costs.kv_usge", "did you mean kv_usage?"),
    ("policy: {costs: {kv_usage: {wieght: 1}}}", "policy.costs.kv_usage.wieght", "did you mean weight?"),
    ("policy: {costs: {kv_usage: {weight: .nan}}}", "policy.costs.kv_usage.weight", "like 1.5"),
    ("policy: {costs: {kv_usage: 2}}", "policy.costs.kv_usage", "weight"),
    ("policy: {costs: [kv_usage]}", "policy.costs", "write it like"),
    ("policy: {costs: {fair_share: {}}}", "policy.costs.fair_share", "its own section"),
    ("policy: {picker: {lowest: {}, softmax: {}}}", "policy.picker", "at most 1"),
    ("policy: {picker: {lowest: {ties: [randon]}}}", "policy.picker.lowest.ties[0]", "did you mean random?"),
    ("tokenizer: ./absent", "tokenizer", "the model's folder"),
    ("tokenizer: ~adp-no-such-user/model", "tokenizer", "the model's folder"),
    (f"tokenizer: ./{'x' * 300}", "tokenizer", "the model's folder"),
    ("tokenizer: a/b\n    chat_template: absent.jinja", "chat_template", "Jinja template"),
]
ENDPOINT = [
    ("engine: vlm", "engine", "did you mean vllm?"),
    ("ranks: 0", "ranks", "at least 1"),
    ("name: a/0", "name", "letters, digits"),
    ("cache: {source: events, bind: true}", "cache", "address: tcp://"),
    ("cache: {address: '127.0.0.1:5557'}", "cache.address", "like tcp://"),
    ("cache: {nodes: ['10.0.0.2:5557']}", "cache.nodes[0]", "no port"),
    ("cache: {source: learned, nodes: [a]}", "cache.nodes", "remove"),
    ("cache: {address: 'tcp://*:5557', bind: true, nodes: [a]}", "cache.nodes", "remove"),
    ("discover: {selector: a=b, leader_only: true}", "discover.leader_only", "replica_label and index_label"),
    ("discover: {selector: a=b}\n        cache: {nodes: [a]}", "cache.nodes", "discover.leader_only"),
    ("cache: {source: learned, url: 'http://127.0.0.1:1'}", "cache.url", "source: probe"),
]
CASES = [
    *TOP,
    *((f"    {text}", f"pools[0].{key}", fix) for text, key, fix in POOL),
    *((f"        {text}", f"pools[0].endpoints[0].{key}", fix) for text, key, fix in ENDPOINT),
]


@pytest.mark.parametrize(("text", "key", "fix"), CASES, ids=[text.strip()[:50] for text, _, _ in CASES])
def test_a_wrong_value(refusal, text, key, fix):
    what, how = refusal(BASE + text).split("\n")
    assert what.startswith(f"router.yaml:{4 + text.count(chr(10))}: {key}: ")
    assert how.startswith("  fix: ")
    assert fix in how


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "ftp://a", "http://", "http://a:x", "http://a?b", "http://[a"])
def test_a_wrong_url_is_one_problem(refusal, url):
    assert refusal(f"pools:\n  - endpoints:\n      - url: '{url}'") == (
        "router.yaml:3: pools[0].endpoints[0].url: expected an HTTP URL\n  fix: write it like http://127.0.0.1:8000"
    )


@pytest.mark.parametrize(
    ("content", "start", "fix"),
    [
        ("", "router.yaml:1: pools: ", "add it"),
        ("- a", "router.yaml:1: ", "key: value"),
        ("pools: []", "router.yaml:1: pools: ", "at least 1"),
        ("pools:\n  - endpoints:\n      - name: a", "router.yaml:3: pools[0].endpoints[0].url: ", "add it"),
        (BASE + "      - url: http://127.0.0.1:8000/", "router.yaml:4: pools[0].endpoints[1].name: ", "own name"),
        (BASE + "workers: 1\nworkers: 1", 'router.yaml:5: duplicate key "workers"', "keep only one"),
        (BASE + "admin:\n\tlisten: a", "router.yaml:5: this is not valid YAML", "tabs"),
        (BASE + "log:\n  level:\xa0info", "router.yaml:4: log", "line 5 has a no-break space"),
        (BASE + "log:\n\xa0\xa0level: info", "router.yaml:5: ", "line 5 has a no-break space"),
        (
            BASE + "log:\n  level:\xa0info\n  requests: true",
            "router.yaml:6: this is not",
            "line 5 has a no-break space",
        ),
        (BASE + "log: {level: ${LEVEL}}", "router.yaml:4: this is not valid YAML", "in quotes"),
        (BASE + "---\n" + BASE, "router.yaml:4: this is not valid YAML", "check"),
        (BASE + "log: \x07", "router.yaml:4: ", "remove"),
        (BASE + "log: 2026-13-45", "router.yaml:4: ", "in quotes"),
        (BASE + "log: !!bool perhaps", "router.yaml:4: ", "in quotes"),
        (BASE + "log: !!python/name:os.getcwd ''", "router.yaml:4: ", "in quotes"),
        ("%YAML 1.9\n---\n" + BASE, "router.yaml: this is not valid YAML", "in quotes"),
        (BASE + "log: &loop [*loop]", "router.yaml", "aliases"),
        (BASE.encode() + b"# caf\xe9", "router.yaml:4: this is not UTF-8", "save the file as UTF-8"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_wrong_file(refusal, content, start, fix):
    what, how = refusal(content).split("\n")
    assert what.startswith(start)
    assert fix in how


def test_aliases_cannot_expand_without_bound(refusal):
    levels = [f"k{level}: &k{level} [{', '.join([f'*k{level - 1}'] * 10)}]" for level in range(1, 10)]
    assert "aliases expand too far" in refusal("\n".join(["k0: &k0 0", *levels]))


@pytest.mark.parametrize("name", ["absent.yaml", "."])
def test_a_file_that_cannot_be_read(tmp_path, name):
    with pytest.raises(ConfigError, match=r"cannot be read .*\n  fix: check the path"):
        Document.read(tmp_path / name)


def test_every_problem_is_listed_in_the_order_of_the_file(refusal):
    problems = refusal("workers: x\n" + BASE + "        ranks: 0\nlissen: 1").split("\n")[::2]
    assert [problem.split(":")[1] for problem in problems] == ["1", "5", "6"]


def test_a_merged_key_is_blamed_where_it_is_written(refusal):
    text = refusal("""\
        pools:
          - endpoints:
              - &first
                url: http://127.0.0.1:8000
                ranks: 0
              - {<<: *first, name: b}
    """)
    assert "router.yaml:5: pools[0].endpoints[1].ranks: " in text


def test_a_problem_in_a_policy_file_names_that_file(refusal, tmp_path):
    (tmp_path / "mine.yaml").write_text("preset: default\ncosts:\n  kv_usage: {weight: heavy}\n")
    assert refusal(BASE + "    policy: mine.yaml").startswith("mine.yaml:3: costs.kv_usage.weight: ")


@pytest.mark.parametrize(
    "text",
    [
        *(f"admin: {{tokens: {{read: [{token}]}}}}" for token in ("hunter2 x", "'${SPACED}'", "[hunter2]", "'hunter2")),
        *(f"admin: {{tokens: {{read: [{mark}hunter2 ]}}}}" for mark in ("*", "!", "!!", "@", "!!int ", "!!bool ")),
        "admin: {tokens: {read: [!hunter2!x y]}}",
        "admin: {tokens: {read: ['${UNSET:-hunter2}']}}",
        "admin: {tokens: {read: hunter2}}",
        "admin: {tokens: hunter2}",
        "admin: {tokens: {read: [hunter2], read: [hunter2]}}",
        "tenants: {secret: hunter2}",
        "      - url: http://user:hunter2@127.0.0.1:8000",
        "      - url: http://127.0.0.1:8000?key=hunter2",
        "        cache: {source: learned, token: hunter2}",
    ],
)
def test_a_secret_is_never_in_an_error(refusal, monkeypatch, text):
    monkeypatch.setenv("SPACED", "hunter2 x")
    assert "hunter2" not in refusal(BASE + text)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("tenants: {secret: s, keys: [{name: a, api_key:hunter2}]}", "keys[0].api_key:...: unknown key"),
        (
            "admin: {tokens: {peer: [hunter2]}}\ntenants: {secret: s, keys: [{name: a, api_key: hunter2}]}",
            "also a peer",
        ),
        ("admin: {listen: '0.0.0.0:8080', tokens: {admin: [hunter2]}}", "the same address"),
        ("tenants:", "tenants.secret: this key is required"),
        ("forward_routes: [/generate]\ntenants: {secret: s, keys: [{name: a, api_key: k}]}", "allow_unsalted"),
    ],
)
def test_an_unsafe_setting_is_refused_without_its_secret(refusal, text, said):
    problem = refusal(BASE + text)
    assert said in problem
    assert "hunter2" not in problem
