"""Certificates for the listeners and for connections to endpoints."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import model_validator

from adp_policies.settings import Settings, invalid
from adp_router.config.values import Name, Text


class TlsError(Exception):
    """A certificate or key cannot be used. The text reads "what is wrong; how to fix it"."""


class PemFiles(NamedTuple):
    cert: bytes
    key: bytes
    client_ca: bytes | None


class ListenerTls(Settings):
    cert: Text
    key: Text
    client_ca: Text | None = None

    def context(self) -> ssl.SSLContext:
        """Blocks, and raises `TlsError`."""
        with _explained():
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.cert, self.key, password="")
            if self.client_ca is not None:
                context.load_verify_locations(self.client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        return context

    def pem(self) -> PemFiles:
        """For gRPC, which has a TLS library of its own. Blocks, and raises `TlsError`."""
        self.context()
        with _explained():
            client_ca = None if self.client_ca is None else Path(self.client_ca).read_bytes()
            return PemFiles(Path(self.cert).read_bytes(), Path(self.key).read_bytes(), client_ca)


class _NamingContext(ssl.SSLContext):
    """Asks for one name and expects it in the certificate, whichever address is called."""

    server_name: str

    def wrap_bio(
        self,
        incoming: ssl.MemoryBIO,
        outgoing: ssl.MemoryBIO,
        server_side: bool = False,
        server_hostname: Any = None,
        session: ssl.SSLSession | None = None,
    ) -> ssl.SSLObject:
        return super().wrap_bio(incoming, outgoing, server_side, self.server_name, session)


class EndpointTls(Settings):
    ca: Text | None = None
    cert: Text | None = None
    key: Text | None = None
    server_name: Name | None = None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (self.cert is None) != (self.key is None):
            raise invalid((("cert" if self.key else "key",), "a certificate and its key go together; add this key"))
        return self

    def context(self) -> ssl.SSLContext:
        """Blocks, and raises `TlsError`."""
        with _explained():
            context = ssl.create_default_context(cafile=self.ca)
            if self.server_name is not None:
                context.__class__ = _NamingContext  # a new one would lack this Python's defaults
                vars(context)["server_name"] = self.server_name
            if self.cert is not None:
                context.load_cert_chain(self.cert, self.key, password="")
        return context


def files_of(tls: ListenerTls | EndpointTls) -> list[Path]:
    return [Path(name) for name in tls.model_dump(exclude={"server_name"}).values() if name is not None]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        fix = "give PEM files, with a key that belongs to the certificate and has no password"
        raise TlsError(f"these files cannot be used ({error.reason or 'not PEM'}); {fix}") from None
    except (OSError, ValueError) as error:
        raise TlsError(f"a file cannot be read ({error}); check the paths") from None
