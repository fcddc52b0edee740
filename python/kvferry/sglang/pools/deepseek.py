"""DeepSeek V4's pool: a window for each layer, and for some a compressed cache and an indexer.

Its kernels arrange the bytes of a page themselves, so every page is one opaque cell.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from kvferry.client.errors import Error
from kvferry.sglang.pools.cache import Cache, Number, Shard, joined, name_of, ring

#: Ways to keep the window that are not pages of the allocator's, and what turns each on.
_OTHER_WINDOWS = {
    "request_window": "--enable-encoder-swa-bounded-replay",
    "unified_kv_pool": "the unified pool of ROCm",
    "swa_req_ring_size": "a drafter with a ring",
}


def refuse_dspark(options: Mapping[str, Any], pool: Any) -> None:
    """Its drafter keeps a floor for each request's window, which no page holds."""
    is_dspark = str(options["speculative_algorithm"]).upper() == "DSPARK"
    if is_dspark and type(pool).__name__ == "DeepSeekV4TokenToKVPool":
        raise Error("kvferry moves DeepSeek V4's windows as pages, but not with a DSpark drafter")


def deepseek_caches(pool: Any, shard: Shard) -> Iterator[Cache]:
    for name, cause in _OTHER_WINDOWS.items():
        if getattr(pool, name, None) is not None:
            raise Error(f"kvferry moves DeepSeek V4's windows as pages, but not with {cause}")

    def pages(layer: int, number: int, buffer: torch.Tensor, rows: int, named: str) -> Cache:
        cache = Cache(layer, number, [joined(buffer, rows)], shard.latent(layer), named)
        return cache.opaque("DeepSeek V4's pages", pool.page_size)

    def rows(inner: Any, ratio: int) -> int:
        """An inner pool's own pages may be smaller than the allocator's."""
        return int(pool.page_size // ratio // inner.page_size)

    window, layers = pool.swa_kv_pool, range(pool._stage_start, pool._stage_end)
    for layer, buffer in zip(layers, window.kv_buffer, strict=True):
        cache = pages(layer, Number.MAIN, buffer, rows(window, 1), _format(window))
        yield replace(cache, kind="window")

    for ratio, compressed in pool.kv_pools.items():
        # At the low ratios, a layer may read the cache of an earlier one.
        owners = pool.sources_by_ratio.get(ratio, ())
        named = f"{_format(compressed)} by {ratio}"
        for layer, buffer in zip(owners, compressed.kv_buffer, strict=True):
            yield pages(layer, Number.COMPRESSED, buffer, rows(compressed, ratio), named)
        if (index := pool.index_pools.get(ratio)) is not None:
            named = f"indexer by {ratio} in pages of {index.page_size}"
            for layer, buffer in zip(owners, index.index_k_with_scale_buffer, strict=True):
                yield pages(layer, Number.INDEXER, buffer, rows(index, ratio), named)

    pending = {
        Number.PENDING: pool.compress_state_pools,
        Number.INDEXER_PENDING: pool.indexer_compress_state_pools,
    }
    for number, states in pending.items():
        for layer, state in enumerate(states):
            if state is None:
                continue
            buffer, size = state.kv_score_buffer.kv_score, state.ring_size
            named = f"{name_of(buffer.dtype)} pending by {state.ratio}"
            if state.request_scoped:
                yield ring(layer, number, [joined(buffer, size)], shard, named)
            else:
                # There is a ring for each page of the window.
                yield replace(pages(layer, number, buffer, size, named), kind="window")


def _format(inner: Any) -> str:
    is_uniform = type(inner).__name__ == "DeepSeekV4UniformFP8KVPool"
    return f"{'uniform fp8' if is_uniform else inner.kv_layout.value} in pages of {inner.page_size}"
