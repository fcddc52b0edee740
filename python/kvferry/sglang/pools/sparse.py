"""The indexers of MiniMax's and Qwen's sparse attention, and MiniMax's pools of NVFP4 pages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from kvferry.sglang.pools.cache import (
    Cache,
    Number,
    Shard,
    by_head,
    joined,
    name_of,
    one_cell,
    paged,
    ring,
)

_PACKED = "MiniMax's page rows"


def minimax_index_caches(pool: Any, layers: Sequence[int], shard: Shard) -> Iterator[Cache]:
    """An indexer has one head, with keys alone or with values too."""
    halves = [pool.k_buffer, *filter(None, [getattr(pool, "v_buffer", None)])]
    for layer, *buffers in zip(layers, *halves, strict=True):
        parts = [by_head(one, pool.page_size) for one in buffers]
        named = f"{name_of(pool.dtype)} indexer"
        yield Cache(layer, Number.INDEXER, parts, shard.latent(layer), named)


def packed_caches(pool: Any, layers: Sequence[int], shard: Shard) -> Iterator[Cache]:
    pieces = (pool.k_buffer, pool.k_scale_buffer, pool.v_buffer, pool.v_scale_buffer)
    for layer, *buffers in zip(layers, *pieces, strict=True):
        parts = [one_cell(one) for one in buffers]
        cache = Cache(layer, Number.MAIN, parts, shard.heads.get(layer), "nvfp4")
        yield cache.opaque(_PACKED, pool.page_size)


def packed_index_caches(pool: Any, layers: Sequence[int], shard: Shard) -> Iterator[Cache]:
    for layer, rows in zip(layers, pool.rows, strict=True):
        cache = Cache(layer, Number.INDEXER, [joined(rows)], shard.latent(layer), "nvfp4 indexer")
        yield cache.opaque(_PACKED, pool.page_size)


def qwen_index_caches(pool: Any, layers: Sequence[int], shard: Shard) -> Iterator[Cache]:
    """A key stands for several tokens. Those that do not yet fill one wait in a ring."""
    ratio = pool.qsa_compress_ratio
    rows = getattr(pool, "qsa_ring_size", ratio)
    buffers = (pool.qsa_compressed_k_buffer_pool, pool.qsa_key_state_buffer_pool)
    for layer, keys, pending in zip(layers, *buffers, strict=True):
        parts = [paged(keys.view(len(keys), 1, -1), pool.page_size // ratio)]
        named = f"{name_of(keys.dtype)} indexer"
        yield Cache(layer, Number.INDEXER, parts, shard.latent(layer), named, tokens_per_cell=ratio)
        parts = [joined(pending, rows)]
        yield ring(layer, Number.INDEXER_PENDING, parts, shard, name_of(pending.dtype))
    if layers:
        # All layers share these, so each stage that has any layer has a copy, under one name.
        parts = [joined(pool.qsa_rope_position_buffer, rows)]
        yield replace(ring(layers[0], Number.POSITIONS, parts, shard, "positions"), layer=0)
