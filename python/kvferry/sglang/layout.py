"""Sharing one of SGLang's KV pools, and describing it to the sidecar."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from kvferry import tensors
from kvferry.errors import Error
from kvferry.layout import Group, Layer, Part, PoolLayout
from kvferry.pool import Region


@dataclass(frozen=True)
class Shard:
    """The model's totals, and a rank's place among those that share one cache."""

    layers: int
    kv_heads: int
    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1


def share_pool(pool: Any, shard: Shard) -> tuple[list[Region], PoolLayout]:
    """A block is one of SGLang's pages, and has the same number."""
    latent = type(pool).__name__ == "MLATokenToKVPool"
    layers = _latent_layers(pool) if latent else _attention_layers(pool)
    heads = 1 if latent else shard.kv_heads
    blocks, held = layers[0][0].shape[:2]
    if held != max(1, heads // shard.tp_size) or max(heads, shard.tp_size) % min(
        heads, shard.tp_size
    ):
        raise Error(
            f"this rank holds {held} of {heads} KV heads, which is not an even share of "
            f"--tp-size {shard.tp_size}"
        )
    regions, places = tensors.share([part for layer in layers for part in layer])
    if layers[0][0].device.type == "cpu":
        _follow_move(pool, latent)
    parts = iter(Part(at.region, at.offset, at.shape[3], *at.strides[:3]) for at in places)
    group = Group(
        num_blocks=blocks,
        block_tokens=pool.page_size,
        heads=heads,
        first_head=shard.tp_rank * heads // shard.tp_size,
        local_heads=held,
        format=str(pool.dtype).removeprefix("torch.") + (" latent" if latent else ""),
        layers=[
            Layer(pool.start_layer + number, [next(parts) for _ in layer])
            for number, layer in enumerate(layers)
        ],
    )
    return regions, PoolLayout(
        layers=shard.layers,
        groups=[group],
        rank=shard.pp_rank * shard.tp_size + shard.tp_rank,
        num_ranks=shard.pp_size * shard.tp_size,
    )


def _latent_layers(pool: Any) -> list[list[torch.Tensor]]:
    if pool.use_dsa or pool.kv_scale_buffer is not None:
        raise Error("kvferry cannot move an MLA pool that has an indexer or scales of its own")
    return [[_paged(buffer, pool.page_size)] for buffer in pool.kv_buffer]


def _attention_layers(pool: Any) -> list[list[torch.Tensor]]:
    # Subclasses keep scales, states or page tables beside these buffers, so none is let through.
    if (kind := type(pool).__name__) != "MHATokenToKVPool":
        hint = "; pass --disable-hybrid-swa-memory" if kind == "SWAKVPool" else ""
        raise Error(f"kvferry moves SGLang's plain attention and MLA pools, not a {kind}{hint}")
    if pool.is_quantized_kv_cache:
        raise Error("kvferry cannot move a cache with block scales; change --kv-cache-dtype")
    if pool.post_capture_active:
        raise Error("this pool cannot be shared; unset SGLANG_ENABLE_POST_CAPTURE_KV_SIZING")
    pairs = zip(pool.k_buffer, pool.v_buffer, strict=True)
    if pool.kv_cache_layout == "hnd":
        return [list(pair) for pair in pairs]
    if pool.kv_cache_layout != "nhd":
        raise Error(f"kvferry cannot move a pool in the layout {pool.kv_cache_layout}")
    return [[_paged(buffer, pool.page_size) for buffer in pair] for pair in pairs]


def _paged(buffer: torch.Tensor, page_size: int) -> torch.Tensor:
    """A view ``[block, head, token, cell]`` of ``[slot, head, cell]``."""
    blocks = buffer.shape[0] // page_size
    return buffer[: blocks * page_size].unflatten(0, (blocks, page_size)).transpose(1, 2)


def _follow_move(pool: Any, latent: bool) -> None:
    """The pool keeps tables of its buffers' addresses, which sharing has changed."""
    if latent:
        pool.data_ptrs = pool.data_ptrs.new_tensor([each.data_ptr() for each in pool.kv_buffer])
    else:
        pool._init_data_ptrs_and_strides()
