"""Reading a running worker's place in its engine, and what its layers hold."""

from __future__ import annotations

from typing import Any

import torch
from vllm.distributed import parallel_state
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from kvferry.vllm.layout import Shard
from kvferry.vllm.origin import drafter_of


def read_shard(vllm_config: Any, num_blocks: int, device: torch.device, names: list[str]) -> Shard:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    modules = vllm_config.compilation_config.static_forward_context
    drafter, pcp_size = drafter_of(vllm_config), parallel.prefill_context_parallel_size
    sharded = parallel.decode_context_parallel_size > 1
    text = model.hf_text_config
    return Shard(
        device=device.type,
        num_blocks=num_blocks,
        layers=model.get_total_num_hidden_layers(),
        draft_layers=drafter.get_total_num_hidden_layers() if drafter else 0,
        kv_heads=model.get_total_num_kv_heads(),
        head_size=model.get_head_size(),
        cache_dtype=vllm_config.cache_config.cache_dtype,
        tp_rank=parallel_state.get_tp_group().rank_in_group,
        tp_size=parallel.tensor_parallel_size,
        pp_rank=parallel_state.get_pp_group().rank_in_group,
        pp_size=parallel.pipeline_parallel_size,
        pcp_rank=parallel_state.get_pcp_group().rank_in_group if pcp_size > 1 else 0,
        pcp_size=pcp_size,
        dcp_rank=parallel_state.get_dcp_group().rank_in_group if sharded else 0,
        dcp_interleave=parallel.cp_kv_cache_interleave_size,
        kernels={name: _kernel(modules[name]) for name in names},
        channels_first=is_conv_state_dim_first(),
        mamba_groups=getattr(text, "n_groups", None) or getattr(text, "mamba_n_groups", None),
    )


def _kernel(module: Any) -> str:
    """Names the code that packs a layer's pages. On CPU that depends on the instruction set."""
    backend = module.get_attn_backend().get_name()
    return f"{backend} {module.isa}" if backend == "CPU_ATTN" else str(backend)
