"""Pools of keys and values by head, with the scales of their blocks if they have any."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from kvferry.client.errors import Error
from kvferry.sglang.pools.cache import Cache, Number, Shard, by_head, name_of, one_cell, paged

_RECIPES = ("cpu_fp8_e4m3", "fp4_e4m3_block16", "fp4_mx_block16", "nvfp4")


def attention_caches(pool: Any, layers: Sequence[int], shard: Shard) -> Iterator[Cache]:
    if pool.kv_cache_layout not in ("nhd", "hnd"):
        raise Error(f"kvferry cannot move a pool in the layout {pool.kv_cache_layout}")
    named = _format(pool)
    linear, native = (_pairs(pool, f"{kind}{{}}_scale_buffer") for kind in ("", "native_"))
    for at, (layer, pair) in enumerate(zip(layers, _pairs(pool, "{}_buffer"), strict=True)):
        parts = [by_head(buffer, pool.page_size) for buffer in pair]
        yield (cache := Cache(layer, Number.MAIN, parts, shard.heads.get(layer), named))
        scales = replace(cache, format=f"{named} scales")
        if getattr(pool, "mxfp8_sf_interleaved", False):
            yield _opaque(scales, linear[at], "interleaved for FA4")
        elif linear:
            # Some recipes keep all heads' scales in one row, a head after another.
            rows = (one.view(len(one), pool.head_num, -1) for one in linear[at])
            parts = [paged(one, pool.page_size) for one in rows]
            yield replace(scales, number=Number.SCALES, parts=parts)
        if native:
            yield _opaque(scales, native[at], "swizzled for TRT-LLM")


def _pairs(pool: Any, name: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each layer's buffers for keys and for values."""
    keys, values = (getattr(pool, name.format(half), None) or () for half in "kv")
    return list(zip(keys, values, strict=True))


def _format(pool: Any) -> str:
    if hasattr(pool, "mxfp8_sf_interleaved"):
        return "mxfp8"
    if not pool.is_quantized_kv_cache:
        return name_of(pool.dtype)
    recipe = pool.quant_method
    if recipe.name not in _RECIPES:
        raise Error(f"kvferry cannot move a cache of {recipe.name}; change --kv-cache-dtype")
    # This is set on SM100, where SGLang also multiplies the checkpoint's scales by six.
    is_rescaled = getattr(recipe, "use_trtllm_gen_native_scale_layout", False)
    return str(recipe.name) + (" for SM100" if is_rescaled else "")


def _opaque(scales: Cache, buffers: Sequence[torch.Tensor], packing: str) -> Cache:
    pages = replace(scales, number=Number.PAGED_SCALES, parts=[one_cell(one) for one in buffers])
    return pages.opaque(packing, scales.block_tokens)
