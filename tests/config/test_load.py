"""Configurations that are right, in the many ways that people write them."""

import pytest

from adp_policies.spec import PolicySpec

MINIMAL = "pools:\n  - endpoints:\n      - url: http://127.0.0.1:8000\n"
FULL = """\
listen: 127.0.0.1:8080
admin:
  listen: 127.0.0.1:8081
  tokens:
    peer: ["${PEER_TOKEN}"]
    read: ["${READ_TOKEN}"]
    admin: ["${ADMIN_TOKEN}"]
workers: 1
pools:
  - model: smol
    adapters: [adapter-a]
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
    policy: default
    probe_timeout: 25ms
    endpoints:
      - name: a
        url: http://127.0.0.1:8000
        engine: vllm
        ranks: 4
        replica: r1
        lockstep: true
        cache: {source: probe, url: "http://127.0.0.1:8001", token: "${PEER_TOKEN}"}
      - {name: b, url: "http://127.0.0.1:8010", engine: vllm,
         cache: {source: events, address: "tcp://127.0.0.1:5557", replay: "tcp://127.0.0.1:5600", bind: false}}
      - {name: c, url: "http://127.0.0.1:8020", engine: llamacpp, cache: {source: learned}}
"""


def test_a_full_example(load, monkeypatch):
    for role in ("PEER", "READ", "ADMIN"):
        monkeypatch.setenv(f"{role}_TOKEN", f"hunter2-{role}\n")
    config = load(FULL)
    (pool,) = config.pools
    a, b, _ = pool.endpoints
    assert (config.listen, config.admin.tokens.read) == (("127.0.0.1", 8080), ("hunter2-READ",))
    assert (pool.model, pool.adapters, pool.probe_timeout) == ("smol", ("adapter-a",), 0.025)
    assert pool.tokenizer == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert [endpoint.source for endpoint in pool.endpoints] == ["probe", "events", "learned"]
    assert (a.ranks, a.replica, a.lockstep) == (4, "r1", True)
    assert (a.probe_url, a.cache.token) == ("http://127.0.0.1:8001", "hunter2-PEER")
    assert (b.cache.address, b.cache.replay) == ("tcp://127.0.0.1:5557", "tcp://127.0.0.1:5600")
    assert "hunter2" not in repr(config) + str(config)


def test_only_a_url_is_required(load):
    config = load(MINIMAL)
    assert config.listen.is_loopback
    assert config.admin.listen.is_loopback
    assert not config.trust_client_pins
    assert config.pools[0].policy.preset == "default"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_from_any_editor(load, refusal, encoding, newline):
    assert load(MINIMAL.replace("\n", newline).encode(encoding)) == load(MINIMAL)
    assert refusal(f"{MINIMAL}lissen: 1\n".replace("\n", newline).encode(encoding)).startswith("router.yaml:4: lissen")


def test_a_section_whose_keys_are_commented_out(load):
    assert load(MINIMAL + "admin:\n  # listen: 127.0.0.1:9\n") == load(MINIMAL)


@pytest.mark.parametrize(
    ("written", "url"),
    [
        *((f"http://127.0.0.1:8000{end}", "http://127.0.0.1:8000") for end in ("/", "/v1", "/v1/", " ")),
        ("https://engine.example/llm/v1", "https://engine.example/llm"),
        ("http://v1", "http://v1"),
        ("http://[::1]:8000/", "http://[::1]:8000"),
    ],
)
def test_a_url_loses_what_an_sdk_would_add(load, written, url):
    assert load(f'pools: [{{endpoints: ["{written}"]}}]').pools[0].endpoints[0].url == url


def test_anchors_and_merges(load):
    config = load("""
        pools:
          - endpoints:
              - &first {name: a, url: "http://127.0.0.1:8000", ranks: 4}
              - {<<: *first, name: b}
    """)
    assert [(endpoint.name, endpoint.ranks) for endpoint in config.pools[0].endpoints] == [("a", 4), ("b", 4)]


def test_an_anchor_may_be_defined_again(load):
    config = load(MINIMAL + "timeouts: {connect: &t 1s, queue: &t 2s, drain: *t}")
    assert config.timeouts.drain == 2


def test_variables_fill_values_of_any_type_and_are_not_read_as_yaml(load, monkeypatch):
    for name, value in {"PORT": "8123", "RANKS": "4", "LOCKSTEP": "true", "MODEL": "a: [${PORT} #"}.items():
        monkeypatch.setenv(name, value)
    (pool,) = load("""
        # ${NOT_SET} in a comment
        pools:
          - model: ${MODEL}
            adapters: ["$${PORT}", $PORT]
            endpoints:
              - url: http://127.0.0.1:${PORT}
                ranks: ${RANKS}
                lockstep: ${LOCKSTEP}
    """).pools
    (endpoint,) = pool.endpoints
    assert (pool.model, pool.adapters) == ("a: [${PORT} #", ("${PORT}", "$PORT"))
    assert (endpoint.url, endpoint.ranks, endpoint.lockstep) == ("http://127.0.0.1:8123", 4, True)


@pytest.mark.parametrize(("written", "seconds"), [("250us", 0.00025), ("1.5 s", 1.5), ("2m", 120), ("1h", 3600)])
def test_durations(load, written, seconds):
    assert load(f"{MINIMAL}timeouts: {{connect: {written}}}").timeouts.connect == pytest.approx(seconds)


@pytest.mark.parametrize(("written", "size"), [("0", 0), ("10B", 10), ("2MB", 2_000_000), ("1.5KiB", 1536)])
def test_sizes(load, written, size):
    assert load(f"{MINIMAL}limits: {{token_cache: {written}}}").limits.token_cache == size


@pytest.mark.parametrize(
    ("written", "host", "loopback"),
    [(":80", "0.0.0.0", False), ("[::1]:80", "::1", True), ("localhost:80", "localhost", True)],
)
def test_listen_addresses(load, written, host, loopback):
    listen = load(f'{MINIMAL}listen: "{written}"').listen
    assert (listen.host, listen.port, listen.is_loopback) == (host, 80, loopback)


def test_a_policy_by_preset_mapping_or_file(load, tmp_path):
    def policy(written):
        return load(f"{MINIMAL}    policy: {written}").pools[0].policy

    (tmp_path / "mine.yaml").write_text("preset: trtllm\nmax_hold: 1s\n")
    preset = policy("trtllm")
    assert preset == PolicySpec.model_validate("trtllm")
    assert policy("{preset: trtllm, max_hold: 1s}") == policy("mine.yaml") == preset.model_copy(update={"max_hold": 1})


def test_paths_count_from_the_folder_of_the_file(load, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "tokenizer.json").touch()
    (tmp_path / "chat.jinja").touch()
    (pool,) = load(MINIMAL + "    tokenizer: model\n    chat_template: chat.jinja").pools
    assert (pool.tokenizer, pool.chat_template) == (str(tmp_path.resolve() / "model"), str(tmp_path / "chat.jinja"))
