"""Calls to the Kubernetes API. The client library is slow to import and optional, so it is imported on first use."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from adp_router.config.discovery import DiscoverConfig
from adp_router.discovery.found import DiscoveryError

if TYPE_CHECKING:
    from kubernetes_asyncio.client import Configuration

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_CONNECT_TIMEOUT_S = 10.0
_LOGIN_TIMEOUT_S = 30.0


class Subject(NamedTuple):
    """The objects that a call asks for."""

    plural: str
    selectors: Mapping[str, str]
    chosen_by: str
    """What an operator changes to select others."""
    custom_api: tuple[str, str] | None = None
    """The group and version of a custom resource. None for pods."""


class ExpiredError(DiscoveryError):
    """The API server no longer has the history that was asked for."""


def failure(status: int, subject: Subject, namespace: str = "") -> DiscoveryError:
    advice = {
        400: f"check {subject.chosen_by}",
        401: "check the service account's token, or the kubeconfig's user",
        403: f"give the router's account a Role that may list and watch {subject.plural} there",
    }
    if subject.custom_api:
        advice[404] = f"install the CustomResourceDefinition of {subject.plural} in {'/'.join(subject.custom_api)}"
    where = f" for the {subject.plural} of namespace {namespace}" if namespace else ""
    kind = ExpiredError if status == 410 else DiscoveryError
    return kind(f"the API server answers {status}{where}; {advice.get(status, 'check its health')}")


@asynccontextmanager
async def ask(
    config: DiscoverConfig, subject: Subject, timeout_s: float, **query: Any
) -> AsyncIterator[aiohttp.StreamReader]:
    """Gives the body of a list or a watch. Credentials are read for each call, since they rotate."""
    access, own_namespace = await asyncio.to_thread(_log_in, config.kubeconfig)
    from kubernetes_asyncio.client import ApiClient, CoreV1Api, CustomObjectsApi

    namespace = config.namespace or own_namespace
    try:
        async with ApiClient(access) as client:
            call: Any = CoreV1Api(client).list_namespaced_pod
            path = [namespace]
            if subject.custom_api:
                call = CustomObjectsApi(client).list_namespaced_custom_object
                path = [*subject.custom_api, namespace, subject.plural]
            # The library's own models take milliseconds for each pod, on the event loop.
            response = await call(
                *path,
                **subject.selectors,
                _preload_content=False,
                _request_timeout=aiohttp.ClientTimeout(total=timeout_s, connect=_CONNECT_TIMEOUT_S),
                **query,
            )
            async with response:
                if response.status != 200:
                    raise failure(response.status, subject, namespace)
                yield response.content
    except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError) as error:
        # Other errors may quote a header or a part of a pod, and so a secret.
        reason = str(error) if isinstance(error, OSError) and str(error) else type(error).__name__
        raise DiscoveryError(f"the call to the API server failed ({reason}); check that it can be reached") from None


def _log_in(kubeconfig: str | None) -> tuple["Configuration", str]:
    """Blocks. Gives the way to the API server, and the namespace that is meant where none is named."""
    from kubernetes_asyncio.client import Configuration

    access = Configuration()
    access.trust_env = False  # a proxy that is set for the model hub is not the way to the API server
    namespace = _as_this_pod(access) if kubeconfig is None else _by_kubeconfig(access, kubeconfig)
    access.api_key = {name: key.strip() for name, key in access.api_key.items()}
    return access, namespace


def _as_this_pod(access: "Configuration") -> str:
    from kubernetes_asyncio.config import ConfigException, load_incluster_config

    files = {"token_filename": str(SERVICE_ACCOUNT / "token"), "cert_filename": str(SERVICE_ACCOUNT / "ca.crt")}
    try:
        load_incluster_config(access, try_refresh_token=False, **files)
        return (SERVICE_ACCOUNT / "namespace").read_text().strip()
    except (ConfigException, OSError) as error:
        fix = "run in a pod that mounts its token, or set discover.kubeconfig"
        raise DiscoveryError(f"there is no service account ({str(error).rstrip('.')}); {fix}") from None


def _by_kubeconfig(access: "Configuration", path: str) -> str:
    from kubernetes_asyncio.config import load_kube_config

    try:
        loading = load_kube_config(path, client_configuration=access, persist_config=False)
        context: Any = asyncio.run(asyncio.wait_for(loading, _LOGIN_TIMEOUT_S)).current_context
        return str(context["context"].get("namespace") or "default")
    except Exception as error:  # noqa: BLE001 - the library raises all kinds, and their texts quote the credentials
        fix = f"try it with kubectl --kubeconfig {path} get pods"
        raise DiscoveryError(f"the kubeconfig cannot be used ({type(error).__name__}); {fix}") from None
