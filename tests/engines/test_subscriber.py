"""The subscriber's side of ZMTP: at every split of its bytes, against libzmq, and with peers that misbehave."""

import asyncio
import socket
import struct
import threading
from contextlib import ExitStack, asynccontextmanager, closing, suppress

import pytest
import uvloop
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from adp_router.engines import zmq_subscriber
from adp_router.engines.zmq_subscriber import READ_BYTES, Subscriber
from adp_router.engines.zmtp import MAX_BATCH_BYTES, UNNUMBERED, Batches, Link, ProtocolError, Session
from tests.engines.raw_publisher import GREETING, RawPublisher, frame, message, ready
from tests.support.ports import free_ports
from tests.support.waiting import PATIENCE_S, until

HANDSHAKE = GREETING + ready()
PING = frame(4, b"\x04PING\x00\x09context")


def numbered(seq, payload=b"batch"):
    return message(b"kv", seq.to_bytes(8), payload)


def flat(news):
    return list(enumerate(news.payloads, news.seq)) if isinstance(news, Batches) else [news]


def heard(*pieces):
    sent, all_news = [], []
    session = Session(sent.append)
    for piece in filter(None, pieces):
        session.feed(piece)
        for news in iter(session.read, None):
            all_news += flat(news)
    return all_news, sent


def test_messages_are_the_same_at_every_split():
    stream = HANDSHAKE + numbered(0) + numbered(1, b"x" * 300) + PING + numbered(2, b"") + numbered(7)
    stream += frame(1, b"kv") + PING + frame(1, (8).to_bytes(8)) + PING + frame(0, b"amid heartbeats")
    stream += message(b"alone") + message(b"kv", b"short", b"a") + numbered(2**63) + numbered(0)
    stream += message((1).to_bytes(8), b"no topic") + numbered(2**63 - 1) + numbered(2**63)
    expected = [Link.UP, (0, b"batch"), (1, b"x" * 300), (2, b""), (7, b"batch"), (8, b"amid heartbeats")]
    expected += [(UNNUMBERED, payload) for payload in (b"alone", b"a", b"batch")]
    expected += [(0, b"batch"), (1, b"no topic"), (2**63 - 1, b"batch"), (UNNUMBERED, b"batch")]
    splits = [(stream[:cut], stream[cut:]) for cut in range(len(stream))] + [[bytes([byte]) for byte in stream]]
    for pieces in splits:
        news, sent = heard(*pieces)
        assert (news, sent[-1]) == (expected, frame(4, b"\x04PONGcontext"))


def test_a_long_backlog_comes_in_parts():
    session = Session([].append)
    session.feed(HANDSHAKE + b"".join(map(numbered, range(300))))
    _, *parts = iter(session.read, None)
    assert [(part.seq, len(part.payloads)) for part in parts] == [(0, 128), (128, 128), (256, 44)]


REFUSED = {
    "another protocol": b"HTTP/1.1 400 Bad Request\r\n".ljust(64),
    "a password": GREETING.replace(b"NULL\x00", b"PLAIN"),
    "a replay socket": GREETING + ready(b"ROUTER"),
    "no handshake": GREETING + numbered(0),
    "a huge batch": HANDSHAKE + b"\x02" + (MAX_BATCH_BYTES + 1).to_bytes(8),
    "the largest size": HANDSHAKE + b"\x02" + b"\xff" * 8,
    "a huge command": HANDSHAKE + b"\x06" + (2**20).to_bytes(8),
    "endless frames": HANDSHAKE + frame(1, b"") * 100,
    "a command amid a long message": HANDSHAKE + frame(1, bytes(2**16)) + PING,
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_no_publisher_sends_is_refused(case):
    with pytest.raises(ProtocolError):
        heard(REFUSED[case])


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.binary(max_size=12) | st.sampled_from([numbered(0), PING, b"\x01\x00", b"\x02" + bytes(7)])))
def test_any_bytes_are_read_alike_whole_and_in_pieces(pieces):
    def outcome(*pieces):
        with suppress(ProtocolError):
            return heard(HANDSHAKE, *pieces)

    assert outcome(*pieces) == outcome(b"".join(pieces))


@asynccontextmanager
async def subscribing(address, bind=False):
    with zmq.Context() as context, closing(Subscriber(address, context, bind=bind)) as subscriber:
        all_news = []

        async def follow():
            while True:
                for news in iter(subscriber.receive, None):
                    all_news.extend(flat(news))
                await subscriber.wait()

        task = asyncio.create_task(follow())
        try:
            yield context, all_news
        finally:
            task.cancel()
            await asyncio.wait([task])


@pytest.mark.parametrize(("host", "bind"), [("127.0.0.1", False), ("localhost", False), ("127.0.0.1", True)])
async def test_libzmq_is_followed_with_its_heartbeats_and_a_batch_of_many_reads(host, bind):
    port, large = free_ports(1)[0], bytes(range(256)) * 5000
    async with subscribing(f"tcp://{host}:{port}", bind) as (context, news):
        with context.socket(zmq.XPUB) as engine:
            engine.linger, engine.heartbeat_ivl, engine.heartbeat_timeout = 0, 1, 1000 * int(PATIENCE_S)
            (engine.connect if bind else engine.bind)(f"tcp://127.0.0.1:{port}")
            await until(lambda: engine.poll(0))
            for seq, payload in enumerate([b"small", large, b""]):
                engine.send_multipart([b"any topic", seq.to_bytes(8), payload])
            await until(lambda: len(news) == 4)
        await until(lambda: len(news) == 5)
    assert news == [Link.UP, (0, b"small"), (1, large), (2, b""), Link.DOWN]


async def test_a_peer_that_breaks_the_protocol_keeps_its_earlier_batches_and_is_called_again():
    with closing(RawPublisher()) as engine:
        async with subscribing(engine.address) as (_, news):
            await engine.subscribed()
            await engine.send(numbered(0) + b"\x02" + b"\xff" * 8)
            await until(lambda: Link.DOWN in news)
            await engine.subscribed()
            assert news == [Link.UP, (0, b"batch"), Link.DOWN, Link.UP]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_reset_that_comes_behind_data_is_noticed(run):
    async def play():
        with closing(RawPublisher()) as engine:
            async with subscribing(engine.address) as (_, news):
                await engine.subscribed()
                engine.connection.sendall(numbered(0))
                engine.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                engine.connection.close()
                await engine.subscribed()
                return news

    assert run(play()) == [Link.UP, (0, b"batch"), Link.DOWN, Link.UP]


async def test_ranks_whose_host_is_slow_to_look_up_hold_up_no_other_lookup(monkeypatch):
    asked, may_answer, look_up = [], threading.Event(), socket.getaddrinfo

    def slowly(host, *rest, **keys):
        if host == "slow.invalid":
            asked.append(host)
            may_answer.wait(PATIENCE_S)
            raise socket.gaierror
        return look_up(host, *rest, **keys)

    monkeypatch.setattr(socket, "getaddrinfo", slowly)
    with ExitStack() as stack:
        stack.callback(may_answer.set)
        for rank in range(64):
            stack.enter_context(closing(Subscriber(f"tcp://slow.invalid:{5557 + rank}", None, bind=False)))
        await until(lambda: asked)
        assert await asyncio.get_running_loop().getaddrinfo("localhost", 80)
        assert len(asked) == 1
    await asyncio.wrap_future(zmq_subscriber._RESOLVER.submit(int))  # no lookup may outlast the patch


async def test_a_peer_that_stays_silent_is_left_and_called_again(monkeypatch):
    monkeypatch.setattr(zmq_subscriber, "_HANDSHAKE_TIMEOUT_S", 0)
    with closing(RawPublisher()) as engine:
        async with subscribing(engine.address) as (_, news):
            await engine.accept()
            with engine.connection.dup():  # so that it is not the peer who hangs up
                await engine.accept()
    assert news == []


async def test_idle_strangers_make_room_for_the_engine():
    port = free_ports(1)[0]
    async with subscribing(f"tcp://127.0.0.1:{port}", bind=True) as (context, news):
        with ExitStack() as stack:
            for _ in range(40):
                stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            engine = stack.enter_context(context.socket(zmq.PUB))
            engine.linger = 0
            engine.connect(f"tcp://127.0.0.1:{port}")
            await until(lambda: news)
            assert news == [Link.UP]


async def test_a_listener_takes_the_name_of_an_interface_as_zmq_does():
    port, (_, loopback) = free_ports(1)[0], socket.if_nameindex()[0]
    async with subscribing(f"tcp://{loopback}:{port}", bind=True) as (context, news):
        with context.socket(zmq.PUB) as engine:
            engine.linger = 0
            engine.connect(f"tcp://127.0.0.1:{port}")
            await until(lambda: news == [Link.UP])


async def test_a_subscriber_that_is_not_asked_reads_nothing_ahead_and_loses_nothing():
    payloads = [bytes([seq]) * 1000 for seq in range(200)]
    with closing(RawPublisher()) as engine, closing(Subscriber(engine.address, None, bind=False)) as subscriber:

        async def receive():
            while (news := subscriber.receive()) is None:
                await asyncio.wait_for(subscriber.wait(), PATIENCE_S)
            return news

        assert await asyncio.gather(engine.subscribed(), receive()) == [None, Link.UP]
        sending = asyncio.create_task(engine.send(b"".join(map(numbered, range(200), payloads))))
        taken = flat(await receive())
        for _ in range(20):
            await asyncio.sleep(0)
        (peer,) = subscriber._peers
        assert len(peer.session._data) + len(peer.session._unfinished) <= READ_BYTES
        while len(taken) < len(payloads):
            taken += flat(await receive())
        await sending
    assert taken == list(enumerate(payloads))
