"""Tiny models with seeded random weights, large enough in scale that every head matters."""

from __future__ import annotations

import json
from pathlib import Path

VOCABULARY = 512
WINDOW = 96

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "dtype": "float32",
}
_MODELS = {
    "dense": (
        "llama",
        {"num_key_value_heads": 2, "num_hidden_layers": 2, "architectures": ["LlamaForCausalLM"]},
    ),
    "qwen2": ("qwen2", {"num_key_value_heads": 2, "num_hidden_layers": 3}),
    # Sliding-window and full-attention layers in turn.
    "window": (
        "gemma3_text",
        {
            "num_key_value_heads": 4,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": WINDOW,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
    # Mamba2 and attention layers in turn. Two ranks each hold a copy of the one KV head.
    "state": (
        "granitemoehybrid",
        {
            "num_key_value_heads": 1,
            "layer_types": ["mamba", "attention"] * 2,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 128,
            "position_embedding_type": "rope",
            "attention_multiplier": 32**-0.5,
            "mamba_n_heads": 8,
            "mamba_d_head": 32,
            "mamba_d_state": 16,
            "mamba_n_groups": 2,
            "mamba_chunk_size": 32,
        },
    ),
}


def save_config(kind: str, folder: Path) -> Path:
    from transformers import AutoConfig

    model_type, settings = _MODELS[kind]
    AutoConfig.for_model(model_type, **_COMMON | settings).save_pretrained(folder)
    return folder


def save(kind: str, folder: Path, seed: int = 0, shard: str = "1GB", **changes: object) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, settings = _MODELS[kind]
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **_COMMON | settings | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder, max_shard_size=shard)
    return folder


def save_eagle(target: Path, folder: Path) -> Path:
    """A one-layer EAGLE drafter for the dense model."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig

    AutoConfig.from_pretrained(target, num_hidden_layers=1).save_pretrained(folder)
    weights = {
        name.removeprefix("model."): weight
        for name, weight in load_file(target / "model.safetensors").items()
        if ".layers.0." in name and "input_layernorm" not in name
    }
    size = _COMMON["hidden_size"]
    weights["fc.weight"] = torch.randn(size, 2 * size, generator=torch.manual_seed(1)) / 10
    save_file(weights, folder / "model.safetensors")
    return folder


def save_lora(folder: Path, attention: str, seed: int = 2, alpha: int = 8, heads: int = 4) -> Path:
    """An adapter for the keys and values of one layer's ``attention`` module, of so many heads."""
    import torch
    from safetensors.torch import save_file

    folder.mkdir(exist_ok=True)
    size, generator, modules = _COMMON["hidden_size"], torch.manual_seed(seed), ["k_proj", "v_proj"]
    weights = {
        f"base_model.model.{attention}.{module}.lora_{side}.weight": torch.randn(
            shape, generator=generator
        )
        / 5
        for module in modules
        for side, shape in (("A", (8, size)), ("B", (32 * heads, 8)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": alpha, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def save_mtp(folder: Path) -> Path:
    """A MiMo of two layers, which is a Qwen2 with an MTP module in the same file."""
    import torch
    from safetensors.torch import load_file, save_file

    file, size = save("qwen2", folder) / "model.safetensors", _COMMON["hidden_size"]
    module = "model.mtp_layers.0."
    weights = {k.replace("model.layers.2.", module): v.clone() for k, v in load_file(file).items()}
    for name in ("token", "hidden", "final"):
        weights[f"{module}{name}_layernorm.weight"] = torch.ones(size)
    weights[f"{module}input_proj.weight"] = torch.randn(size, 2 * size) / 10
    save_file(weights, file)
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    config |= {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
