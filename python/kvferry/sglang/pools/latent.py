"""Pools of MLA's latent cache, and of the indexer that sparse attention has beside it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from kvferry.client.errors import Error
from kvferry.sglang.pools.cache import Cache, Number, Shard, joined, name_of, paged, ring


def latent_caches(pool: Any, layers: Sequence[int], shard: Shard) -> Iterator[Cache]:
    named = f"{name_of(pool.dtype)} latent"
    named += " ue8m0" if getattr(pool, "kv_scale_ue8m0", False) else ""
    scales = getattr(pool, "kv_scale_buffer", None)
    for at, (layer, buffer) in enumerate(zip(layers, pool.kv_buffer, strict=True)):
        # A layer that borrows another's cache has an empty buffer.
        if len(buffer):
            buffers = [buffer, scales[at][:, None]] if scales else [buffer]
            parts = [paged(one, pool.page_size) for one in buffers]
            yield Cache(layer, Number.MAIN, parts, shard.latent(layer), named)


def indexed_caches(pool: Any, layers: Sequence[int], shard: Shard) -> Iterator[Cache]:
    yield from latent_caches(pool, layers, shard)
    if getattr(pool, "index_page_size", pool.page_size) * pool.index_kpool != pool.page_size:
        raise Error(
            "this SGLang's indexer pools its keys across pages, which kvferry cannot move; upgrade "
            "to SGLang 0.5.23 or later"
        )
    for at, (layer, buffer) in enumerate(zip(layers, pool.index_k_with_scale_buffer, strict=True)):
        if not len(buffer):
            continue
        keys = Cache(layer, Number.INDEXER, [joined(buffer)], shard.latent(layer), "indexer")
        yield keys.opaque("keys, then their scales", pool.page_size)
        if pool.kpool_use_compress:
            tails = [joined(one[at]) for one in (pool._compress_tail_k, pool._compress_tail_score)]
            yield ring(layer, Number.INDEXER_PENDING, tails, shard, "keys, then their scores")
