"""HTTP as bytes, for what a client library would not send."""

import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

from tests.support.waiting import PATIENCE_S

CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def post_head(length, *lines, path="/v1/completions"):
    framing = [] if length is None else [f"content-length: {length}"]
    return "\r\n".join([f"POST {path} HTTP/1.1", "host: x", "connection: close", *framing, *lines, "", ""]).encode()


@asynccontextmanager
async def connect(url):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    try:
        async with asyncio.timeout(PATIENCE_S):
            yield reader, writer
    finally:
        writer.transport.abort()


async def exchange(url, request):
    """All that the server sends until it closes."""
    answer = b""
    async with connect(url) as (reader, writer):
        writer.write(request)
        with suppress(ConnectionError):
            while piece := await reader.read(2**16):
                answer += piece
    return answer
