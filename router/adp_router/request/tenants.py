"""Who is calling, and the names that keep one tenant's caches, conversations and responses from another's."""

import hashlib
import hmac
import re
from collections.abc import Sequence
from typing import NamedTuple

from adp_router.config.tenants import Allowance, TenantsConfig
from adp_router.config.values import ip_of
from adp_router.messages.errors import RefusedError
from adp_router.request.headers import RawHeaders, bearer_token, values_of

FAIRNESS_IDS = (b"x-llm-d-inference-fairness-id", b"x-gateway-inference-fairness-id")
OBJECTIVES = (b"x-llm-d-inference-objective", b"x-gateway-inference-objective")
_NAME = re.compile(rb"[!-+\--~]{1,128}")  # no comma, with which proxies join repeated headers
_ABSENT = b"\xff" * 8
_SEAL_CHARS = 24


class Origin(NamedTuple):
    """Who has connected to the router: the client, or a gateway."""

    address: str | None
    is_ext_proc: bool = False


class Tenant(NamedTuple):
    name: str
    allowance: Allowance
    adapters: frozenset[str]
    secrets: tuple[bytes, ...]
    """The first is in use. The others only open what was sealed before a rotation."""

    def derive(self, purpose: str, *parts: str | None, secret: bytes | None = None) -> str:
        """64 hex digits that only the holder of the secret can compute. Each part carries its length."""
        message = b""
        for part in (purpose, self.name, *parts):
            text = None if part is None else part.encode(errors="surrogatepass")
            message += _ABSENT if text is None else len(text).to_bytes(8) + text
        return hmac.digest(secret or self.secrets[0], message, "sha256").hex()

    def seal(self, response_id: str, secret: bytes | None = None) -> str:
        return f"{response_id}_{self.derive('response', response_id, secret=secret)[:_SEAL_CHARS]}"

    def unseal(self, sealed: str) -> str | None:
        """The engine's id, if this tenant was given `sealed`."""
        response_id = sealed.rpartition("_")[0]
        seals = (self.seal(response_id, secret) for secret in self.secrets)
        return response_id if sealed.isascii() and any(hmac.compare_digest(sealed, own) for own in seals) else None


class Tenants:
    def __init__(self, config: TenantsConfig) -> None:
        self._config = config
        self._secrets = tuple(secret.encode() for secret in config.secret)
        self._listed = {
            entry.name: Tenant(entry.name, config.allowance_of(entry), frozenset(entry.adapters), self._secrets)
            for entry in config.keys
        }
        # By digest, so that the time of a look-up tells nothing of a key.
        self._of_key = {
            _digest(key.encode()): self._listed[entry.name] for entry in config.keys for key in entry.api_key
        }
        self._gateway_tokens = {_digest(token.encode()) for token in (config.gateway.tokens if config.gateway else ())}
        self._private_adapters = {adapter for entry in config.keys for adapter in entry.adapters}

    def identify(self, headers: RawHeaders, origin: Origin) -> Tenant:
        """Raises `RefusedError`."""
        gateway = self._config.gateway
        keys = [_digest(key) for key in (bearer_token(headers), *values_of(headers, b"x-api-key")[:1]) if key]
        if gateway is None or not self._is_gateway(origin.address, keys):
            return self._holder_of(keys)
        is_open_to_llm_d = origin.is_ext_proc and "header" not in gateway.model_fields_set
        name = _one_name(headers, (gateway.header.encode(), *(FAIRNESS_IDS if is_open_to_llm_d else ())))
        tenant = self._holder_of(keys) if name is None else self.named(name)
        if (
            gateway.objectives
            and (priority := gateway.objectives.get(_one_name(headers, OBJECTIVES) or "")) is not None
        ):
            return tenant._replace(allowance=tenant.allowance.model_copy(update={"priority": priority}))
        return tenant

    def named(self, name: str) -> Tenant:
        return self._listed.get(name) or Tenant(name, self._config.defaults, frozenset(), self._secrets)

    def may_use(self, tenant: Tenant, model: str | None) -> bool:
        """An adapter that some tenant lists is for those that list it."""
        return model not in self._private_adapters or model in tenant.adapters

    def _holder_of(self, keys: list[bytes]) -> Tenant:
        for key in keys:
            if key in self._of_key:
                return self._of_key[key]
        raise RefusedError(401, "invalid_api_key", "The request has no valid API key.")

    def _is_gateway(self, remote: str | None, keys: list[bytes]) -> bool:
        """By every proof that is configured."""
        gateway = self._config.gateway
        assert gateway is not None
        if gateway.tokens and self._gateway_tokens.isdisjoint(keys):
            return False
        if not gateway.networks:
            return True
        address = ip_of(remote or "")
        return address is not None and any(address in network for network in gateway.networks)


def _one_name(headers: RawHeaders, in_order: Sequence[bytes]) -> str | None:
    """In the first of these headers that is there."""
    for header in in_order:
        if names := values_of(headers, header):
            if len(names) > 1 or not _NAME.fullmatch(names[0]):
                raise RefusedError(400, "invalid_tenant", f"The header {header.decode()} does not hold one name.")
            return names[0].decode()
    return None


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
