"""The `discover` section, which makes an entry of `endpoints` the template for all that a search finds."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from adp_policies.settings import Settings, invalid
from adp_router.config.values import Text, Timeout

LABEL_KEY = r"(?:[a-z0-9][a-z0-9.-]*/)?[A-Za-z0-9][\w.-]*"
LABEL_VALUE = r"[A-Za-z0-9][\w.-]*"
_VALUE = rf"(?:{LABEL_VALUE} *)?"
_REQUIREMENT = (
    rf" *(?:! *{LABEL_KEY} *|{LABEL_KEY} *(?:(?:==?|!=) *{_VALUE})?"
    rf"|{LABEL_KEY} +(?:in|notin) *\( *{_VALUE}(?:, *{_VALUE})*\) *)"
)
_SOURCE_OF_KEY = {
    "selector": "pods",
    "inference_pool": "pods",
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
_Label = Annotated[str, _matching(LABEL_KEY, "expected a label's key; write it like example.com/replica")]
_Namespace = Annotated[str, _matching("[a-z0-9][a-z0-9-]*", "expected a namespace; use a-z, digits and - only")]
_PoolName = Annotated[
    str,
    _matching("[a-z0-9][a-z0-9.-]{0,252}", "expected an object's name; use a-z, digits, - and . only"),
]


class DiscoverConfig(Settings):
    source: Literal["pods", "dns"] = "pods"
    selector: _Selector | None = None
    inference_pool: _PoolName | None = None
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
        if self.source == "pods" and self.selector is None and self.inference_pool is None:
            fix = "write {selector: app=vllm} or {inference_pool: vllm} for pods, or {source: dns}"
            raise invalid(((), f"it does not say what to find; {fix}"))
        for key, source in _SOURCE_OF_KEY.items():
            if key in self.model_fields_set and source != self.source:
                raise invalid(((key,), f"this key is for another source; remove it, or set source: {source}"))
        if self.inference_pool and self.selector:
            raise invalid((("selector",), "the InferencePool selects the pods; remove this key, or inference_pool"))
        if self.inference_pool and self.leader_only:
            fix = "remove this key, and let the pool select the leaders alone"
            raise invalid((("leader_only",), f"every pod of an InferencePool serves the API; {fix}"))
        if self.leader_only and not (self.replica_label and self.index_label):
            raise invalid((("leader_only",), "a replica's pods are unknown; add replica_label and index_label"))
        return self
