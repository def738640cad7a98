"""Writes a model of each architecture that the tests need, with four layers, random weights and SmolLM2's tokenizer.

`install` runs this in vLLM's environment, which has transformers.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "max_position_embeddings": 8192}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
VOCABULARY = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, "tie_word_embeddings": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
STATES = {f"linear_num_{part}_heads": 2 for part in ("key", "value")} | {
    f"linear_{part}_head_dim": 64 for part in ("key", "value")
}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen3"},
    "moe": {"model_type": "qwen3_moe", **EXPERTS},
    "linear": {
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "shared_expert_intermediate_size": 256,
        **EXPERTS,
        **STATES,
    },
    "window": {
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 128,
        "query_pre_attn_scalar": 64,
    },
}


def main(models: Path) -> None:
    for name, architecture in ARCHITECTURES.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(**architecture, **SIZE, **HEADS, **VOCABULARY, initializer_range=0.1)
        folder = models / f"tiny-{name}"
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for file in ("special_tokens_map.json", "tokenizer_config.json", "tokenizer.json"):
            shutil.copy(models / "SmolLM2-135M-Instruct" / file, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
