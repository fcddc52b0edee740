"""Tiny models with seeded random weights, large enough in scale that every head matters."""

from __future__ import annotations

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


def save(kind: str, folder: Path) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, settings = _MODELS[kind]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **_COMMON, **settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
