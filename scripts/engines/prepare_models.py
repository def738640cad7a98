"""Fetches SmolLM2-135M-Instruct into a folder, and adds a random LoRA adapter and a GGUF of the same weights.

`install` runs this in vLLM's environment, which has gguf and torch.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["*config.json", "merges.txt", "model.safetensors", "special_tokens_map.json", "tokenizer.json", "vocab.json"]
LORA_RANK = 8


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


def write_adapter(config: dict[str, Any], folder: Path) -> None:
    """It has learned nothing. The tests need only blocks that are cached under an adapter's name."""
    torch.manual_seed(0)
    width, weights = config["hidden_size"], {}
    for layer in range(config["num_hidden_layers"]):
        module = f"base_model.model.model.layers.{layer}.self_attn.q_proj"
        weights[f"{module}.lora_A.weight"] = torch.randn(LORA_RANK, width) / 100
        weights[f"{module}.lora_B.weight"] = torch.randn(width, LORA_RANK) / 100
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": LORA_RANK, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    for add, key in (
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_bos_token_id, "bos_token_id"),
        (writer.add_eos_token_id, "eos_token_id"),
    ):
        add(config[key])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def add_tokenizer(writer: gguf.GGUFWriter, model: Path) -> None:
    tokenizer = read_json(model / "tokenizer.json")
    text_of = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(text_of)
    for token in tokenizer["added_tokens"]:
        if token["special"]:
            kinds[token["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list([text_of[number] for number in range(len(text_of))])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) if type(pair) is list else pair for pair in tokenizer["model"]["merges"]])
    writer.add_chat_template(read_json(model / "tokenizer_config.json")["chat_template"])


def add_weights(writer: gguf.GGUFWriter, model: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, weight in load_file(model / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Transformers rotates a head's first half against its second, and llama.cpp rotates neighbours.
            rows = torch.arange(len(weight)).reshape(-1, 2, head_size // 2).mT.flatten()
            weight = weight[rows]
        values = weight.half() if weight.ndim > 1 else weight.float()
        writer.add_tensor(f"{names.get_name(name.removesuffix('.weight'))}.weight", values.numpy())


def main(folder: Path) -> None:
    model = Path(snapshot_download(MODEL, local_dir=folder / MODEL.partition("/")[2], allow_patterns=FILES))
    config = read_json(model / "config.json")
    write_adapter(config, folder / "lora-test")
    writer = gguf.GGUFWriter(folder / "smol-f16.gguf", "llama")
    add_shape(writer, config)
    add_tokenizer(writer, model)
    add_weights(writer, model, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
