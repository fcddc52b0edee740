"""The model families whose configurations ship with vLLM or Transformers, cut to a few layers."""

import copy
import re

from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto
from vllm.model_executor.models import registry
from vllm.transformers_utils.config import _CONFIG_REGISTRY

_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_LFM2 = {"block_dim": 2560, "conv_dim": 2560, "layer_types": ["conv", "full_attention"] * 16}
_DEEPSEEK_V4 = {
    **{"num_hidden_layers": 4, "hidden_size": 1024, "vocab_size": 1024, "hidden_act": "silu"},
    **{"num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512, "rms_norm_eps": 1e-6},
    **{"q_lora_rank": 256, "qk_rope_head_dim": 64, "o_groups": 8, "o_lora_rank": 256},
    **{"index_head_dim": 128, "index_n_heads": 64, "index_topk": 512, "sliding_window": 128},
    **{"hc_eps": 1e-6, "hc_mult": 4, "hc_sinkhorn_iters": 20, "compress_rope_theta": 160000},
    **{"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 512, "norm_topk_prob": True, "num_hash_layers": 0},
    **{"swiglu_limit": 10.0, "compress_ratios": [4, 128, 4, 128], "rope_parameters": _ROPE},
}
# What a real checkpoint's configuration has, and the shipped defaults lack.
_SETTINGS = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "bailing_moe_v3_vl": {"text_config": {"no_kda_lora": True}},
    "chatglm": {
        **{"original_rope": True, "tie_word_embeddings": False, "ffn_hidden_size": 512},
        **{"multi_query_attention": True, "multi_query_group_num": 2},
    },
    "glm4v_moe": {"text_config": {"head_dim": 128, "use_qk_norm": True}},
    "glm5_next": {
        "text_config": {
            "mhc": False,
            "mla_use_nope": True,
            "indexer_rope_interleave": True,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "num_nextn_predict_layers": 0,
        }
    },
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid"},
    "minimax_m3_vl": {
        "text_config": {},
        "vision_config": {
            **{"img_token_compression_config": {}, "hidden_size": 128, "intermediate_size": 128},
            **{
                "num_attention_heads": 8,
                "num_hidden_layers": 1,
                "patch_size": 14,
                "num_channels": 3,
            },
            **{"layer_norm_eps": 1e-5, "hidden_act": "gelu"},
        },
    },
    "inkling_mm_model": {
        "text_config": {
            "n_shared_experts": 2,
            "shared_expert_sink": True,
            "num_key_value_heads": 8,
            "num_attention_heads": 16,
        }
    },
    "kimi_linear": {
        **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        "mla_use_nope": True,
        "linear_attn_config": {
            **{"kda_layers": [1], "full_attn_layers": [2], "short_conv_kernel_size": 4},
            **{"head_dim": 128, "num_heads": 32},
        },
    },
    "olmo_hybrid": {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "ministral": {"head_dim": 128},
    "phi4_multimodal": {
        "audio_config": {"num_blocks": 1},
        "vision_config": {"num_hidden_layers": 2},
    },
    "step3_text": {"moe_layers_enum": "1"},
    "nemotron_h": {"layers_block_type": ["mamba", "attention"]},
    "qwen3_vl_moe": {"text_config": {"norm_topk_prob": True}},
    "qwen4_exp": {"text_config": {"output_gate_type": "silu"}},
    "qwen4_exp_text": {"output_gate_type": "silu"},
    "step3p5": {"max_position_embeddings": 4096},
    "deepseek_v32": {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64},
    "deepseek_v4": _DEEPSEEK_V4,
    "deepseek_v41": {
        "text_config": _DEEPSEEK_V4
        | {"compress_ratios": [2, 2, 1, 1], "kv_source_layer_ids": [0, 2]}
        | {"index_source_layer_ids": [0, 2], "max_position_embeddings": 4096}
    },
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 512, "route_norm": True},
    "lfm2": _LFM2,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16, "num_dense_layers": 0},
    "lfm2_vl": {"text_config": _LFM2 | {"model_type": "lfm2"}},
    "longcat_flash": {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_type": "identity",
    },
    "mimo_v2_flash": {
        **{"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128},
        **{"swa_num_attention_heads": 64, "swa_num_key_value_heads": 8},
        **{"swa_head_dim": 192, "swa_v_head_dim": 128, "sliding_window_size": 128},
        **{"hybrid_layer_pattern": [0, 1] * 24, "moe_layer_freq": [0] * 48},
        **{"layernorm_epsilon": 1e-5, "attention_bias": False},
    },
}
# Their later layers borrow from earlier ones, by rules that need them all.
_ALL_LAYERS = {"gemma3n_text", "gemma4", "gemma4_text", "gemma4_unified", "zamba2"}
_ALL_LAYERS |= {"bailing_moe_v3_vl", "gemma4_unified_text", "nemotron_h"}


def families():
    """The architecture of each model type that generates text."""
    known = {*registry._TEXT_GENERATION_MODELS, *registry._MULTIMODAL_MODELS}
    known |= {*registry._TRANSFORMERS_SUPPORTED_MODELS}
    found = {}
    for kind in sorted({*CONFIG_MAPPING.keys(), *_CONFIG_REGISTRY}):
        names = [
            modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind),
            modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind),
        ]
        if kind in _CONFIG_REGISTRY or not kind.endswith("_text"):
            # The names are read without importing each configuration.
            name = _CONFIG_REGISTRY.get(kind) or CONFIG_MAPPING._mapping.get(kind, "")
            stem = getattr(name, "__name__", name).removesuffix("Config")
            stems = stem, re.sub(r"(Text|MM|Model)$", "", stem)
            ends = "ForConditionalGeneration", "ForCausalLM", "Model", ""
            names += [stem + end for stem in stems for end in ends]
        # vLLM runs the rest, if it can, with the modules of Transformers itself.
        if name := next((one for one in names if one in known), names[1]):
            found.setdefault(name, kind)
    return {kind: name for name, kind in found.items()}


def config_of(kind, architecture, layers=8, regrouped=False, **settings):
    """``regrouped`` gives it 4 KV heads, which TP 2 splits and TP 8 replicates."""
    shipped = _CONFIG_REGISTRY if kind in _CONFIG_REGISTRY else CONFIG_MAPPING
    config = shipped[kind](**copy.deepcopy(_SETTINGS.get(kind, {})) | settings)
    config.architectures = [architecture]
    text = config.get_text_config()
    if getattr(text, "max_position_embeddings", 0) > 4096:
        text.max_position_embeddings = 4096
    for name in {"intermediate_size", "moe_intermediate_size"} & vars(text).keys():
        if isinstance(getattr(text, name), int) and "mamba" not in kind:
            setattr(text, name, 512)
    for tower in vars(config).values():
        # An encoder that TP 8 cannot split would keep the language model from being built.
        if tower is not text and getattr(tower, "num_attention_heads", 0) == 12:
            tower.num_attention_heads = 16
    count = getattr(text, "num_hidden_layers", 0)
    if count > layers and kind not in _ALL_LAYERS:
        for name, value in vars(text).items():
            if isinstance(value, list) and len(value) == count:
                setattr(text, name, value[:layers])
        text.num_hidden_layers = layers
    if regrouped and not getattr(text, "kv_lora_rank", None):
        if hasattr(text, "num_key_value_heads") and not hasattr(text, "multi_query"):
            text.num_key_value_heads = 4
        if getattr(text, "num_attention_heads", 0) % 8:
            text.hidden_size = text.hidden_size // text.num_attention_heads * 16
            text.num_attention_heads = 16
    return config
