"""Sets up OpenTelemetry's SDK as its standard variables say. Unless they ask for spans, none of it is imported."""

import logging
import os
import threading
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_log = logging.getLogger(__name__)

_EXPORTER_OF_PROTOCOL = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_FLUSH_S = 2.0
_REINSTALL = (
    "xds-protos has overwritten OpenTelemetry's files; pip install --force-reinstall --no-deps opentelemetry-proto"
)


def open_provider() -> "TracerProvider | None":
    """Blocks. A cluster may give these variables to all its pods, so a fault in them never stops the router."""
    try:
        names = _exporter_names()
        return _provider(names) if names else None
    except ImportError as error:
        fix = _REINSTALL if (error.name or "").startswith("opentelemetry.proto.") else "pip install 'adp-router[otel]'"
        _log.error("The OTEL_* variables ask for spans, but none are sent: %s.", fix)
    except Exception as error:  # noqa: BLE001 - an exporter is another's code
        _log.error("The OTEL_* variables ask for spans, but none are sent: %s", error)
    return None


def close_provider(provider: "TracerProvider") -> None:
    """Blocks for a moment at most. The SDK itself would wait half a minute for a collector that is down."""
    flushing = threading.Thread(target=provider.shutdown, name="adp-spans", daemon=True)
    flushing.start()
    flushing.join(_FLUSH_S)


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def _of_otlp(name: str) -> str:
    return _variable(f"EXPORTER_OTLP_TRACES_{name}") or _variable(f"EXPORTER_OTLP_{name}")


def _exporter_names() -> list[str]:
    listed = _variable("TRACES_EXPORTER") or ("otlp" if _of_otlp("ENDPOINT") else "none")
    if listed == "none" or _variable("SDK_DISABLED") == "true":
        return []
    names, protocol = [name.strip() for name in listed.split(",")], _of_otlp("PROTOCOL") or "http/protobuf"
    if "otlp" in names and protocol not in _EXPORTER_OF_PROTOCOL:
        raise ValueError(f"the OTLP protocol is {protocol}; choose {' or '.join(_EXPORTER_OF_PROTOCOL)}.")
    return [_EXPORTER_OF_PROTOCOL[protocol] if name == "otlp" else name for name in names]


def _provider(names: list[str]) -> "TracerProvider":
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    installed = entry_points(group="opentelemetry_traces_exporter")
    for name in set(names) - installed.names:
        if name in _EXPORTER_OF_PROTOCOL.values():
            raise ImportError(name)
        raise ValueError(f"OTEL_TRACES_EXPORTER names {name}; choose from {', '.join(sorted(installed.names))}.")
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: "adp-router"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for name in names:
        provider.add_span_processor(BatchSpanProcessor(installed[name].load()()))
    return provider
