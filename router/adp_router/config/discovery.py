"""The `discover` section, which makes an entry of `endpoints` the template for all that a search finds."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from adp_policies.settings import Settings, invalid
from adp_router.config.values import Text, Timeout

_KEY = r"(?:[a-z0-9][a-z0-9.-]*/)?[A-Za-z0-9][\w.-]*"
_VALUE = r"(?:[A-Za-z0-9][\w.-]* *)?"
_REQUIREMENT = (
    rf" *(?:! *{_KEY} *|{_KEY} *(?:(?:==?|!=) *{_VALUE})?|{_KEY} +(?:in|notin) *\( *{_VALUE}(?:, *{_VALUE})*\) *)"
)
_SOURCE_OF_KEY = {
    "selector": "pods",
    "namespace": "pods",
    "kubeconfig": "pods",
    "replica_label": "pods",
    "index_label": "pods",
    "role_label": "pods",
    "leader_only": "pods",
    "interval": "dns",
}


def _join_labels(selector: Any) -> Any:
    if isinstance(selector, dict) and all(isinstance(value, str) for value in selector.values()):
        return ",".join(f"{key}={value}" for key, value in selector.items())
    return selector


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


_Selector = Annotated[
    str,
    BeforeValidator(_join_labels, json_schema_input_type=str | dict[str, str]),
    _matching(f"{_REQUIREMENT}(?:,{_REQUIREMENT})*", "expected a label selector; write it like app=vllm,tier!=canary"),
]
_Label = Annotated[str, _matching(_KEY, "expected a label's key; write it like example.com/replica")]
_Namespace = Annotated[str, _matching("[a-z0-9][a-z0-9-]*", "expected a namespace; use a-z, digits and - only")]


class DiscoverConfig(Settings):
    source: Literal["pods", "dns"] = "pods"
    selector: _Selector | None = None
    namespace: _Namespace | None = None
    kubeconfig: Text | None = None
    replica_label: _Label | None = None
    index_label: _Label | None = None
    role_label: _Label | None = None
    leader_only: bool = False
    interval: Timeout = 5.0
    max_endpoints: int = Field(256, ge=1, le=4096)

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.source == "pods" and self.selector is None:
            raise invalid(((), "it does not say what to find; write {selector: app=vllm} for pods, or {source: dns}"))
        for key, source in _SOURCE_OF_KEY.items():
            if key in self.model_fields_set and source != self.source:
                raise invalid(((key,), f"this key is for another source; remove it, or set source: {source}"))
        if self.leader_only and not (self.replica_label and self.index_label):
            raise invalid((("leader_only",), "a replica's pods are unknown; add replica_label and index_label"))
        return self
