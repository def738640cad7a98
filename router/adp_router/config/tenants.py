"""The `tenants` section: who may call, and with what priority and limits."""

from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from adp_policies.settings import Settings, invalid
from adp_policies.units import parse_quantity
from adp_router.config.values import Name, Secret, Text, refuse_repeats

_PER_SECOND = {"s": 1.0, "m": 1 / 60, "h": 1 / 3600}


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _parse_rate(value: object) -> float:
    count, slash, unit = value.partition("/") if isinstance(value, str) else ("", "", "")
    try:
        return parse_quantity(count + unit if slash else None, _PER_SECOND, "")
    except ValueError:
        raise ValueError("expected requests for a unit of time; write it like 10/s, 600/m or 5000/h") from None


def _parse_network(value: object) -> IPv4Network | IPv6Network:
    try:
        return ip_network(str(value), strict=False)
    except ValueError:
        raise ValueError("expected an address or a network; write it like 10.0.0.0/8") from None


_Secrets = Annotated[tuple[Secret, ...], BeforeValidator(_as_list)]
_Priority = Annotated[int, Field(ge=-100, le=100)]
_Rate = Annotated[float, BeforeValidator(_parse_rate), Field(gt=0)]
_Network = Annotated[IPv4Network | IPv6Network, PlainValidator(_parse_network, json_schema_input_type=str)]


class Allowance(Settings):
    priority: _Priority = 0
    share: float = Field(1.0, gt=0, le=1e6)
    max_concurrent: int | None = Field(None, ge=1)
    max_rate: _Rate | None = None
    burst: int | None = Field(None, ge=1)


class TenantConfig(Allowance):
    name: Name
    api_key: _Secrets = Field((), repr=False)
    adapters: tuple[Text, ...] = ()


class GatewayConfig(Settings):
    header: Annotated[Name, AfterValidator(str.lower)] = "x-tenant"
    tokens: _Secrets = Field((), repr=False)
    networks: tuple[_Network, ...] = ()
    objectives: dict[Name, _Priority] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _require_proof(self) -> Self:
        if not self.tokens and not self.networks:
            raise invalid(((), "anyone could send the header; add the gateway's tokens or networks"))
        return self


class TenantsConfig(Settings):
    secret: _Secrets = Field(min_length=1, repr=False)
    keys: tuple[TenantConfig, ...] = ()
    gateway: GatewayConfig | None = None
    defaults: Allowance = Allowance()
    allow_unsalted: tuple[Text, ...] = ()

    def allowance_of(self, tenant: TenantConfig) -> Allowance:
        """The defaults, with what the tenant sets itself laid over them."""
        own = tenant.model_fields_set & Allowance.model_fields.keys()
        return self.defaults.model_copy(update={key: getattr(tenant, key) for key in own})

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if not self.keys and self.gateway is None:
            raise invalid((("keys",), 'nobody could call; add one like [{name: acme, api_key: "${ACME_KEY}"}]'))
        for at, tenant in enumerate(self.keys):
            if not tenant.api_key and self.gateway is None:
                raise invalid((("keys", at, "api_key"), "this tenant could not call; add its key"))
        refuse_repeats(
            ((("keys", at, "name"), tenant.name) for at, tenant in enumerate(self.keys)),
            "an earlier tenant has this name; to give a tenant several keys, make its api_key a list",
        )
        keys = [(("keys", at, "api_key"), key) for at, tenant in enumerate(self.keys) for key in tenant.api_key]
        tokens = [(("gateway", "tokens"), token) for token in (self.gateway.tokens if self.gateway else ())]
        refuse_repeats([*keys, *tokens], "this key is given twice; give each tenant its own")
        return self
