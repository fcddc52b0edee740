"""SGLang's own pools, in small, for a model of four layers."""

import dataclasses

import torch
from sglang.srt.configs import mamba_utils
from sglang.srt.layers.quantization import fp4_kv_cache_quant_method as recipes
from sglang.srt.mem_cache import memory_pool, ple_state_pool
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_context, get_parallel

PAGE, PAGES, SLOTS = 64, 12, 6
COMMON = {"size": PAGE * PAGES, "page_size": PAGE, "dtype": torch.bfloat16, "device": "cpu"}
COMMON |= {"enable_memory_saver": False}


def in_pages_of(tokens):
    return {"size": tokens * PAGES, "page_size": tokens}


def attention(layers, heads=2, kind=memory_pool.MHATokenToKVPool, **options):
    return kind(head_num=heads, layer_num=layers, **COMMON | {"head_dim": 8} | options)


def sparse(layers, **options):
    sizes = {"kv_lora_rank": 128, "qk_rope_head_dim": 8, "kv_cache_dim": 136, "index_head_dim": 128}
    with get_parallel().override(attn_dcp_size=1):
        return memory_pool.DSATokenToKVPool(layer_num=layers, **COMMON | sizes | options)


def windowed(**options):
    layers = {"swa_attention_layer_ids": [0, 1, 3], "full_attention_layer_ids": [2]}
    return SWAKVPool(
        size_swa=PAGE * SLOTS, head_num=2, **layers, **COMMON | {"head_dim": 8} | options
    )


def gated_delta(tp=1, sections=(32, 32, 64)):
    sizes = {"intermediate_size": 64, "n_groups": 4, "num_heads": 8, "head_dim": 8, "state_size": 8}
    shape = mamba_utils.Mamba2StateShape.create(tp_world_size=tp, conv_kernel=4, **sizes)
    shape = dataclasses.replace(shape, conv_shard_groups=sections and list(sections))
    return mamba_utils.Mamba2CacheParams(shape=shape, layers=[0, 1, 3])


def kimi(tp=1):
    shape = mamba_utils.KimiLinearStateShape.create(tp_world_size=tp, num_heads=4, head_dim=8)
    return mamba_utils.KimiLinearCacheParams(shape=shape, layers=[0, 1, 3])


def recurrent(params, tp=1, kind=memory_pool.HybridLinearKVPool, **options):
    states = memory_pool.MambaPool(
        size=SLOTS, spec_state_size=1, cache_params=params, mamba_layer_ids=[0, 1, 3], device="cpu"
    )
    options |= {"head_num": max(1, 2 // tp), "head_dim": 8, "full_attention_layer_ids": [2]}
    return kind(mamba_pool=states, **COMMON, **options)


def quantized(name, heads=2, prefill="flashinfer", decode="trtllm_mha", **recipe):
    """The attention backends decide which scales a recipe keeps."""
    method = recipes.KV_CACHE_QUANT_REGISTRY[name](
        num_layers=4, device="cpu", page_size=PAGE, **recipe
    )
    method.configure_attention_backends(prefill, decode)
    return attention(4, heads, head_dim=64, dtype=torch.float4_e2m1fn_x2, quant_method=method)


def mxfp8(page, heads=2):
    options = {"head_dim": 128, "dtype": torch.float8_e4m3fn, **in_pages_of(page)}
    return attention(4, heads, memory_pool.MHATokenToKVPoolMXFP8, **options)


def minimax(kind=memory_pool.MiniMaxSparseKVPool, heads=2, **options):
    sizes = {"head_num": heads, "head_dim": 128, "idx_head_dim": 128, **in_pages_of(128)}
    layers = {"dense_layer_ids": [0], "sparse_layer_ids": [1, 2, 3], "start_layer": 0}
    layers |= {"end_layer": 4, "disable_value_sparse_layer_ids": [1, 2, 3]}
    return kind(**COMMON | sizes | layers | options)


def qwen():
    index = {"index_kv_heads": 1, "index_head_dim": 16, "compress_ratio": 4, "token_topk": 8}
    index = {f"qsa_{name}": value for name, value in index.items()}
    pool = recurrent(gated_delta(), kind=QSATokenToKVPool, num_request_slots=SLOTS, **index)
    history = ple_state_pool.NGramPool(size=SLOTS, context_len=2, eos_token_id=0, device="cpu")
    pool.mamba_pool.register_slot_state(history)
    return pool


def deepseek(ratios=(0, 4, 128, 4), flags=(), **options):
    page = 256
    sizes = {"max_num_reqs": SLOTS, "swa_size": page * SLOTS, "full_size": page * PAGES}
    sizes |= {f"c{ratio}_size": page * PAGES // ratio for ratio in (4, 128)}
    sizes |= {"c4_state_pool_size": 8 * SLOTS, "c128_state_pool_size": 0}
    sizes |= {"qk_nope_head_dim": 448, "qk_rope_head_dim": 64, "indexer_head_dim": 128}
    with get_context().override_server_args(device="cpu", **dict(flags)):
        pool = DeepSeekV4TokenToKVPool(
            page_size=page,
            swa_page_size=page,
            dtype=torch.float8_e4m3fn,
            c4_state_dtype=torch.float32,
            c128_state_dtype=torch.float32,
            layer_num=len(ratios),
            compression_ratios=list(ratios),
            device="cpu",
            enable_memory_saver=False,
            **sizes | options,
        )
    pool.full_to_swa_index_mapping = _WINDOW_SLOTS
    return pool


_WINDOW_SLOTS = torch.zeros(1)
