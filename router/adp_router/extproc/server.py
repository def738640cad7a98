"""The picker's gRPC server: its limits, its certificates and its health service."""

from collections.abc import Callable

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from adp_router.config.schema import Config
from adp_router.config.tls import PemFiles
from adp_router.config.values import HostPort
from adp_router.extproc.messages import Message
from adp_router.extproc.picker import Picker
from adp_router.request.reception import Reception
from adp_router.telemetry.tasks import Tasks

_PROCESSOR = "envoy.service.ext_proc.v3.ExternalProcessor"
_READINESS = ("", "readiness", "inference-extension", _PROCESSOR)
_AROUND_BODY_BYTES = 2**20
_LAST_WORDS_S = 0.5


class PickerServer:
    def __init__(self, config: Config, reception: Reception, pem: Callable[[], PemFiles | None]) -> None:
        """`pem` gives the present certificates, and is called from another thread."""
        assert config.extproc is not None
        self._reception = reception
        self._pem = pem
        self._served: PemFiles | None = None
        self._picker = Picker(reception, config.extproc.max_streams)
        self._tasks = Tasks()
        most = 2 * config.extproc.max_streams + 64  # so that the first streams too many can still be told why
        options = {
            "grpc.so_reuseport": int(config.workers > 1),
            "grpc.max_receive_message_length": min(config.limits.body + _AROUND_BODY_BYTES, 2**31 - 1),
            "grpc.server.max_pending_requests": most,
            "grpc.server.max_pending_requests_hard_limit": most,
            "grpc.server_handshake_timeout_ms": (patience_ms := min(int(config.timeouts.client * 1000) + 1000, 2**30)),
            # A gateway that has vanished is found by pings, and its own pings are welcome at any rate.
            "grpc.keepalive_time_ms": patience_ms,
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.max_pings_without_data": 0,
            "grpc.http2.max_ping_strikes": 0,
        }
        check = grpc.unary_unary_rpc_method_handler(
            self._check, HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
        )
        process: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(self._picker.process)
        handlers = [
            grpc.method_handlers_generic_handler(_PROCESSOR, {"Process": process}),
            grpc.method_handlers_generic_handler("grpc.health.v1.Health", {"Check": check}),
        ]
        self._server = grpc.aio.server(None, handlers, None, list(options.items()), most)

    async def start(self, address: HostPort) -> None:
        """Raises `RuntimeError` if it cannot listen there."""
        if (pem := self._pem()) is None:
            self._server.add_insecure_port(str(address))
        else:
            self._served = pem
            credentials = grpc.dynamic_ssl_server_credentials(
                _configuration(pem),
                self._rotated,  # type: ignore[arg-type]  # None keeps the certificates
                require_client_authentication=pem.client_ca is not None,
            )
            self._server.add_secure_port(str(address), credentials)
        await self._server.start()
        self._tasks.keep(self._picker.keep_reviewing)

    def stop_accepting(self, grace_s: float) -> None:
        """Gateways are told to open no more streams. Those that are open go on."""
        self._tasks.start(self._server.stop(grace_s + 10 * _LAST_WORDS_S))

    async def close(self) -> None:
        await self._server.stop(_LAST_WORDS_S)
        await self._tasks.close()

    async def _check(self, request: Message, call: grpc.aio.ServicerContext[Message, Message]) -> Message:
        is_ready = self._reception.scheduler.catalog.is_ready and not self._reception.is_draining
        if request.service != "liveness" and request.service not in _READINESS:
            await call.abort(grpc.StatusCode.NOT_FOUND, f"ask for liveness, readiness or {_PROCESSOR}")
        return HealthCheckResponse(status="SERVING" if is_ready or request.service == "liveness" else "NOT_SERVING")

    def _rotated(self) -> grpc.ServerCertificateConfiguration | None:
        pem, was = self._pem(), self._served
        self._served = pem
        return None if pem is None or pem == was else _configuration(pem)


def _configuration(pem: PemFiles) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(pem.key, pem.cert)], pem.client_ca)
