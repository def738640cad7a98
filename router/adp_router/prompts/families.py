"""The families of models that need more than a `tokenizer.json` and a Jinja template, and how each is recognised."""

import re
from typing import NamedTuple

from adp_router.prompts.apis import Api
from adp_router.prompts.bodies import Json

_CHATS = frozenset({Api.CHAT, Api.MESSAGES, Api.RESPONSES})
_NONE: frozenset[Api] = frozenset()


class Family(NamedTuple):
    name: str
    architectures: str
    """A pattern for the start of `model_type`, or of the first of `architectures`."""
    names: str
    """A pattern for a part of a model's name."""
    bypassed_by_vllm: frozenset[Api] = _NONE
    """The APIs that the engine renders with code of its own, whatever template the model has."""
    bypassed_by_sglang: frozenset[Api] = _NONE
    has_tokenizer_json: bool = True
    is_hybrid: bool = False

    def bypassed(self, dialect: str) -> frozenset[Api]:
        return {"vllm": self.bypassed_by_vllm, "sglang": self.bypassed_by_sglang}.get(dialect, _NONE)


GPT_OSS = Family("gpt-oss", "gpt_oss|GptOss", "gpt-oss", _CHATS, frozenset({Api.RESPONSES}))
KIMI_K3 = Family("Kimi K3", "kimi_k3|KimiK3", "kimi-k3", _CHATS, _CHATS, has_tokenizer_json=False)
_FAMILIES = (
    GPT_OSS,
    KIMI_K3,
    Family("Kimi K2", "kimi_k2|KimiK2", "kimi-k2", has_tokenizer_json=False),
    Family("DeepSeek V4", "deepseek_v4|DeepseekV4", "deepseek-v4", _CHATS, _CHATS),
    Family("DeepSeek V3.2", "deepseek_v32|DeepseekV32", r"deepseek-v3[._]2", _CHATS, _CHATS),
    # SGLang has a Python template for GLM-5.3, whose architecture is that of GLM-5.
    Family("GLM-5", "glm_moe_dsa|GlmMoeDsa|glm5|Glm5", "glm-5", bypassed_by_sglang=_CHATS),
    Family(
        "Qwen3.5 or Qwen3-Next",
        "qwen3_5|Qwen3_5|qwen3_next|Qwen3Next",
        r"qwen3[._]5|qwen3-(coder-)?next",
        is_hybrid=True,
    ),
    Family("Inkling", "inkling|Inkling", "inkling", _CHATS, _CHATS),
)


def family_of(config: Json | None, *names: str) -> Family | None:
    """By a model's `config.json` if there is one, and otherwise by its names. None for an ordinary model."""
    architectures = (config or {}).get("architectures")
    first = architectures[0] if isinstance(architectures, list) and architectures else None
    if kinds := [kind for kind in (first, (config or {}).get("model_type")) if isinstance(kind, str)]:
        return next((one for one in _FAMILIES if any(re.match(one.architectures, kind) for kind in kinds)), None)
    return next((one for one in _FAMILIES if any(re.search(one.names, name.lower()) for name in names)), None)
