"""The top level of a body that Python's `json` takes and strict JSON does not.

Engines parse with that module, so they accept NaN, half a surrogate pair, a byte order mark, UTF-16 and UTF-32.
"""

import json
import re
from collections.abc import Mapping

import msgspec

_MAX_MEMBERS = 4096  # each costs a round of Python on the event loop
_OPENING, _COLON, _COMMA, _CLOSING = (
    re.compile(rf"[ \t\r\n]*{mark}[ \t\r\n]*") for mark in (r"\{", ":", ",", r"\}[ \t\r\n]*\Z")
)
_read_value = json.JSONDecoder().raw_decode


def split_leniently(body: bytes) -> dict[str, msgspec.Raw] | None:
    """Each member's value as it was written, but in UTF-8. None unless the body is an object that has members."""
    members = {}
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        mark = _OPENING.match(text)
        for _ in range(_MAX_MEMBERS):
            if mark is None:
                break
            key, end = _read_value(text, mark.end())
            if not isinstance(key, str) or (colon := _COLON.match(text, end)) is None:
                break
            end = _read_value(text, colon.end())[1]
            members[key] = msgspec.Raw(text[colon.end() : end].encode(errors="surrogatepass"))
            if (mark := _COMMA.match(text, end)) is None and _CLOSING.match(text, end):
                return members
    except (ValueError, RecursionError):
        pass
    return None


def join_members(members: Mapping[str, object]) -> bytes:
    """An object in UTF-8. A `Raw` value keeps its bytes."""
    try:
        return msgspec.json.encode(members)
    except UnicodeEncodeError:
        return b"{%b}" % b",".join([b"%b:%b" % (_written(key), _written(value)) for key, value in members.items()])


def _written(value: object) -> bytes:
    return bytes(value) if isinstance(value, msgspec.Raw) else json.dumps(value).encode()
