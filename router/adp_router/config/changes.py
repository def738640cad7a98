"""What a running router can take from a changed configuration."""

from collections.abc import Iterator
from functools import reduce

from adp_policies.settings import Location
from adp_router.config.schema import Config
from adp_router.config.sections import ExtprocConfig
from adp_router.config.tls import ListenerTls

FIXED_KEYS = (
    "listen",
    "admin.listen",
    "lmcache",
    "chunks",
    "workers",
    "limits.mirror_memory",
    "limits.chunk_memory",
    "limits.layer_memory",
    "limits.layer_checkpoints",
    "limits.token_cache",
    "snapshots",
    "state",
    "record",
)


def keys_that_need_a_restart(running: Config, wanted: Config) -> Iterator[Location]:
    for key in FIXED_KEYS:
        path = tuple(key.split("."))
        if reduce(getattr, path, running) != reduce(getattr, path, wanted):
            yield path
    if _kind(running.tls) != _kind(wanted.tls):
        yield ("tls",)
    if _kind(running.admin.tls) != _kind(wanted.admin.tls):
        yield "admin", "tls"
    if _listener(running.extproc) != _listener(wanted.extproc):
        yield ("extproc",)
    elif running.extproc and wanted.limits.body != running.limits.body:  # it is also the limit of a gRPC message
        yield "limits", "body"


def _listener(picker: ExtprocConfig | None) -> object:
    return picker and (picker.listen, picker.max_streams, _kind(picker.tls))


def _kind(tls: ListenerTls | None) -> bool | None:
    """Certificates can rotate, but a listener cannot begin or cease to use them, or to ask for the client's."""
    return None if tls is None else tls.client_ca is not None
