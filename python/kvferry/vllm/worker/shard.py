"""Reading a running worker's place in its engine, and what its layers hold."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from vllm.distributed import parallel_state
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from kvferry.vllm.worker.heads import read_projections, read_share
from kvferry.vllm.worker.layout import Built, Shard
from kvferry.vllm.worker.loaded import models
from kvferry.vllm.worker.origin import drafter_of


def read_shard(vllm_config: Any, num_blocks: int, device: torch.device, names: list[str]) -> Shard:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    modules = vllm_config.compilation_config.static_forward_context
    drafter, pcp_size = drafter_of(vllm_config), parallel.prefill_context_parallel_size
    sharded = parallel.decode_context_parallel_size > 1
    tp_rank, tp_size = parallel_state.get_tp_group().rank_in_group, parallel.tensor_parallel_size
    found: dict[int, tuple[str | None, Any, bool]] = {}
    for number, root in enumerate(models()):
        for at, module, parent in _walk(root, "", None):
            found.setdefault(id(module), (at, parent, number > 0))
    built = {}
    for name in names:
        layer = modules[name]
        path, parent, drafts = found.get(id(layer), (None, None, False))
        built[name] = Built(
            kernel=_kernel(layer),
            cache_dtype=getattr(layer, "kv_cache_dtype", ""),
            share=read_share(layer, parent, tp_rank, tp_size),
            projections=read_projections(layer),
            path=path,
            drafts=drafts,
        )
    return Shard(
        device=device.type,
        num_blocks=num_blocks,
        layers=model.get_total_num_hidden_layers(),
        draft_layers=drafter.get_total_num_hidden_layers() if drafter else 0,
        built=built,
        tp_rank=tp_rank,
        tp_size=tp_size,
        pp_rank=parallel_state.get_pp_group().rank_in_group,
        pp_size=parallel.pipeline_parallel_size,
        pcp_rank=parallel_state.get_pcp_group().rank_in_group if pcp_size > 1 else 0,
        pcp_size=pcp_size,
        dcp_rank=parallel_state.get_dcp_group().rank_in_group if sharded else 0,
        dcp_interleave=parallel.cp_kv_cache_interleave_size,
        channels_first=is_conv_state_dim_first(),
    )


def _walk(module: Any, path: str, parent: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each module with its path, and the nearest module above it that is more than a container."""
    yield path, module, parent
    contains = isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)
    for name, child in module.named_children():
        yield from _walk(child, f"{path}.{name}", parent if contains else module)


def _kernel(module: Any) -> str:
    """Names the code that packs a layer's pages. On CPU that depends on the instruction set."""
    backend = module.get_attn_backend().get_name()
    return f"{backend} {module.isa}" if backend == "CPU_ATTN" else str(backend)
