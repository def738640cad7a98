"""The adapter over real sockets."""

import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import pytest

from adp_router.embed import ProbeHandler, ProbeServer
from tests.embed.managers import ReuseScope, V1Manager, V2Manager, matches, probe_body
from tests.support.paths import ROOT

PROMPT = list(range(100, 110))
ECHO = ProbeHandler([lambda tokens, task, salt: len(tokens)], salt="string")


@pytest.fixture
def serve(capsys):
    with ExitStack() as stack:
        yield lambda handler=ECHO, **options: stack.enter_context(ProbeServer(handler, port=0, **options))
    assert not capsys.readouterr().err


def connect(server):
    return closing(HTTPConnection("127.0.0.1", server.port, timeout=10))


def post(client, body, headers=None, method="POST", path="/v1/probe"):
    client.request(method, path, body, headers or {})
    response = client.getresponse()
    return response.status, response.read()


def raw_socket(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=10)


def v1(manager):
    return manager.probe_prefix_match_length


def v2(manager):
    return lambda tokens, lora_id, salt: manager.probe_reuse(ReuseScope(lora_id, salt), tokens)


@pytest.mark.parametrize(
    ("build", "probe_of", "form", "hit"),
    [
        (V1Manager, v1, "sha256", 8),
        (lambda: V1Manager(lambda salt: salt), v1, "string", 8),
        (V2Manager, v2, "sha256", 10),
    ],
    ids=["v1-salt-id", "v1-salt-string", "v2"],
)
def test_a_request_is_probed_in_the_namespace_that_it_is_stored_in(serve, build, probe_of, form, hit):
    adapters = {"adapter-a": 7}
    scopes = [(adapter, salt) for adapter in (None, "adapter-a") for salt in (None, "", "tenant-a", "tenant-b")]
    managers = [build() for _ in scopes]
    for manager, (adapter, salt) in zip(managers, scopes, strict=True):
        manager.serve(PROMPT, adapters.get(adapter), salt)
    with connect(serve(ProbeHandler([probe_of(each) for each in managers], salt=form, adapters=adapters))) as client:
        for adapter, salt in [*scopes, ("unknown", None), ("unknown", "tenant-a"), ("", None), (None, "tenant-c")]:
            reply = post(client, probe_body([*PROMPT, 1, 2, 3], adapter=adapter, cache_salt=salt))
            assert matches(reply) == [hit if scope == (adapter, salt) else 0 for scope in scopes]


def test_one_connection_outlives_a_malformed_probe_and_a_failed_one(serve):
    with connect(serve(ProbeHandler([lambda tokens, *_: 1 // tokens[0]], salt="string"))) as client:
        client.connect()
        first = client.sock
        assert [post(client, body)[0] for body in (b"{", probe_body([0]), probe_body([1]))] == [422, 500, 200]
        assert client.sock is first


def test_concurrent_clients_get_their_own_answers(serve):
    server = serve()

    def ask(length):
        with connect(server) as client:
            return {matches(post(client, probe_body([1] * length)))[0] for _ in range(10)}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [{length} for length in range(8)]


@pytest.mark.parametrize(
    ("header", "status"),
    [("Bearer old", 200), ("bearer new", 200), (None, 401), ("Bearer ne", 401), ("Basic new", 401), ("Bearer é", 401)],
)
def test_tokens(serve, header, status):
    with connect(serve(tokens=["old", "new\n"])) as client:
        assert post(client, probe_body([1]), {"Authorization": header} if header else {})[0] == status


@pytest.mark.parametrize(
    "options",
    [{"host": "0.0.0.0"}, {"host": ""}, {"tokens": [""]}, {"tokens": "secret"}, {"timeout_s": 0}, {"port": 65536}],
)
def test_unsafe_options_are_refused_before_listening(options):
    with pytest.raises((ValueError, TypeError), match=r"token|timeout_s|port"):
        ProbeServer(ECHO, **{"port": 0} | options)


@pytest.mark.parametrize(("options", "status"), [({"max_body_bytes": 1000}, 413), ({"tokens": ["t"]}, 401)])
def test_a_refusal_reaches_a_client_that_is_still_sending(serve, options, status):
    with connect(serve(**options)) as client:
        assert post(client, bytes(8 * 2**20))[0] == status


@pytest.mark.parametrize(
    ("method", "path", "status"), [("GET", "/v1/probe", 405), ("GET", "/", 404), ("POST", "/", 404)]
)
def test_nothing_else_is_served(serve, method, path, status):
    with connect(serve()) as client:
        assert post(client, None, method=method, path=path)[0] == status


@pytest.mark.parametrize(
    "headers",
    ["", "Content-Length: -1\r\n", "Content-Length: 1\r\n" * 2, "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n"],
)
def test_a_body_needs_one_plain_length(serve, headers):
    with raw_socket(serve()) as client:
        client.sendall(f"POST /v1/probe HTTP/1.1\r\n{headers}\r\n".encode())
        assert client.recv(1000).startswith(b"HTTP/1.1 411 ")


@pytest.mark.parametrize("sent", [b"", b"POST /v1/pro", b"POST /v1/probe HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"])
def test_a_silent_client_is_dropped(serve, sent):
    with raw_socket(serve(timeout_s=0.1)) as client:
        client.sendall(sent)
        assert client.recv(1000) == b""


def test_a_client_that_drips_bytes_is_dropped(serve):
    drops_left = 1000
    with raw_socket(serve(timeout_s=0.2)) as client, suppress(ConnectionError):
        while drops_left and not select.select([client], [], [], 0.01)[0]:
            client.sendall(b"P")
            drops_left -= 1
    assert drops_left


def test_connections_are_limited_and_their_places_come_back(serve):
    server = serve(max_connections=1)
    others = set(threading.enumerate())
    with connect(server) as first:
        assert matches(post(first, probe_body([1]))) == [1]
        (thread,) = (each for each in set(threading.enumerate()) - others if each.name == "adp-probe")
        with raw_socket(server) as second:
            assert second.recv(1000).startswith(b"HTTP/1.1 503 ")
    thread.join(10)
    with connect(server) as third:
        assert matches(post(third, probe_body([1]))) == [1]


def test_closing_ends_open_connections_and_may_be_repeated(serve):
    server = serve()
    with connect(server) as client:
        assert matches(post(client, probe_body([1]))) == [1]
        server.close()
        assert client.sock.recv(1) == b""
    server.close()


def test_the_manuals_example_runs():
    page = (ROOT / "docs/reference/probe.md").read_text(encoding="utf-8")
    example = page.partition("```python\n")[2].partition("```")[0]
    names = {"managers": [V1Manager(stored_as=str), V1Manager(stored_as=str)], "token": "t"}
    names["managers"][1].serve(PROMPT, 1, "tenant-a")
    exec(example.replace("port=8001", "port=0"), names)
    with names["server"] as server, connect(server) as client:
        body = probe_body(PROMPT, adapter="adapter-a", cache_salt="tenant-a")
        assert matches(post(client, body, {"Authorization": "Bearer t"})) == [0, 8]
