"""Binds the ids of stored responses to their tenant: seals them in replies, and opens them in requests."""

import re
from contextlib import suppress
from urllib.parse import unquote

import msgspec

from adp_router.messages.errors import RefusedError
from adp_router.request.tenants import Tenant

_FIRST_ID = re.compile(rb'"id" ?: ?"([\w.:-]{1,200})"')
_LONGEST_ID_BYTES = 512
_MAX_LINE_BYTES = 4 * 2**20
_PARAMETERS = frozenset(
    {"after", "before", "include", "include[]", "include_obfuscation", "limit", "order", "starting_after", "stream"}
)


def id_in(target: str) -> str:
    """Of a request for /v1/responses/{id}, or for a route under that."""
    return target.partition("?")[0].split("/")[3]


def opened(sealed: str, tenant: Tenant) -> str:
    """The engine's id. Raises `RefusedError` unless this tenant was given `sealed`."""
    if not (response_id := tenant.unseal(sealed)):
        raise RefusedError(404, "previous_response_not_found", "There is no response with this id.")
    return response_id


def confined_target(path: str, target: str, tenant: Tenant) -> str:
    """`path` with the engine's id for its `{id}`, and with those parameters of `target` that the API defines."""
    query = "&".join(one for one in target.partition("?")[2].split("&") if unquote(one.split("=")[0]) in _PARAMETERS)
    return path.format(id=opened(id_in(target), tenant)) + (query and f"?{query}")


class Sealer:
    """Puts the tenant's seal on the ids in the reply that makes a response, wherever its pieces are cut."""

    def __init__(self, tenant: Tenant, previous_id: str | None, previous_sealed: str | None) -> None:
        self._tenant = tenant
        self._seals = {previous_id: previous_sealed} if previous_id and previous_sealed else {}
        self._has_own_id = False
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        data = self._held + data
        # The first id alone: a later one may be the client's own text, which it must not get sealed.
        if not self._has_own_id and (found := _FIRST_ID.search(data)):
            self._has_own_id = True
            self._seals.setdefault(found[1].decode(), self._tenant.seal(found[1].decode()))
        data = _sealed(data, self._seals)
        end = max(data.rfind(b"\n") + 1, len(data) - _LONGEST_ID_BYTES)
        self._held = data[end:]
        return data[:end]

    def rest(self) -> bytes:
        return self._held


class _Response(msgspec.Struct):
    previous_response_id: str | None = None


class _ResponseOrEvent(_Response):
    response: _Response | None = None


class StoredSealer:
    """Seals the id that was asked for, and that of the response before it.

    Only the reply tells of that one. A client may have written any id into `metadata`, so each line is parsed whole.
    """

    def __init__(self, tenant: Tenant, response_id: str, sealed: str) -> None:
        self._tenant = tenant
        self._seals = {response_id: sealed}
        self._held = bytearray()
        self._is_seeking = True

    def feed(self, data: bytes) -> bytes:
        self._held += data
        if b"\n" in data:
            return self._release(self._held.rindex(b"\n") + 1)
        if len(self._held) > _MAX_LINE_BYTES:
            self._is_seeking = False  # a piece of a line could be the client's own JSON
            return self._release(len(self._held) - _LONGEST_ID_BYTES)
        return b""

    def rest(self) -> bytes:
        return self._release(len(self._held))

    def _release(self, end: int) -> bytes:
        data = bytes(self._held[:end])
        del self._held[:end]
        for line in data.split(b"\n"):
            if self._is_seeking and b'"previous_response_id"' in line:
                self._is_seeking = False
                with suppress(msgspec.DecodeError, ValueError, RecursionError):
                    found = msgspec.json.decode(line.removeprefix(b"data:"), type=_ResponseOrEvent)
                    if previous := (found.response or found).previous_response_id:
                        self._seals[previous] = self._tenant.seal(previous)
        return _sealed(data, self._seals)


def _sealed(data: bytes, seals: dict[str, str]) -> bytes:
    for plain, sealed in seals.items():
        data = data.replace(b'"%b"' % plain.encode(), b'"%b"' % sealed.encode())
    return data
