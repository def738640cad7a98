"""The engines by their name in the configuration."""

from adp_router.engines.base import Engine
from adp_router.engines.llamacpp import LlamaCpp
from adp_router.engines.sglang import Sglang
from adp_router.engines.trtllm import TrtLlm
from adp_router.engines.vllm import Vllm

ENGINES: dict[str, type[Engine]] = {
    "vllm": Vllm,
    "sglang": Sglang,
    "trtllm": TrtLlm,
    "llamacpp": LlamaCpp,
    "openai": Engine,
    "adp-router": Engine,
}
