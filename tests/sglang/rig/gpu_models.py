"""Configurations, in small, of models whose kernels need a GPU."""

import json

from rig.seeded import VOCABULARY

_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 4}
_COMMON |= {"intermediate_size": 128, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6}
_COMMON |= {"num_experts_per_tok": 2, "hidden_act": "silu", "dtype": "bfloat16"}

DEEPSEEK = _COMMON | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "compress_ratios": [128, 4, 128, 4],
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "sliding_window": 128,
    "index_n_heads": 8,
    "index_head_dim": 128,
    "index_topk": 512,
    "o_groups": 8,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "compress_rope_theta": 40000,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "n_routed_experts": 8,
    "moe_intermediate_size": 128,
    "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024},
}
MINIMAX = _COMMON | {
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "model_type": "llama",
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "rotary_dim": 64,
    "qk_norm_type": "per_head",
    "moe_layer_freq": [0, 0, 0, 0],
    "dense_intermediate_size": 128,
    "num_local_experts": 4,
    "sparse_attention_config": {
        "use_sparse_attention": True,
        "sparse_attention_freq": [0, 1, 1, 1],
        "sparse_disable_index_value": [0, 1, 1, 1],
        "sparse_num_index_heads": 4,
        "sparse_index_dim": 128,
        "sparse_block_size": 128,
        "sparse_topk_blocks": 4,
    },
}
_QWEN_TEXT = _COMMON | {
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    **{f"linear_num_{half}_heads": 4 for half in ("key", "value")},
    **{f"linear_{half}_head_dim": 16 for half in ("key", "value")},
    "num_experts": 4,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "hc_lowrank": 16,
    "ple_layer_ids": [1],
    "ngram_vocab_size_base": 512,
    "eos_token_id": 1,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
QWEN = {
    "architectures": ["Qwen4ExpForConditionalGeneration"],
    "model_type": "qwen4_exp",
    "text_config": _QWEN_TEXT,
    "vision_config": {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 4},
}

LATENTS = _COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 4,
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 4),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"), 32),
    "q_lora_rank": None,
    "moe_layer_freq": 1,
    # On a CPU, SGLang has only this kind of position table for it.
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
}

MAMBA = _COMMON | {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*M*",
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32},
    **{"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2},
    "mamba_n_groups": 2,
    "chunk_size": 64,
}


def save_config(config, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
