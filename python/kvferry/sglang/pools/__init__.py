"""What SGLang's pool classes hold.

A class that is not named here is refused, and so is a subclass: those keep scales, rings or page
tables beside the buffers that they inherit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvferry.client.errors import Error
from kvferry.sglang.pools import attention, deepseek, latent, sparse
from kvferry.sglang.pools.cache import Cache, Shard

_Reader = Callable[[Any, Sequence[int], Shard], Iterator[Cache]]

_PLAIN: dict[str, _Reader] = {
    "MHATokenToKVPool": attention.attention_caches,
    "MHATokenToKVPoolMXFP8": attention.attention_caches,
    "MLATokenToKVPool": latent.latent_caches,
    "MLATokenToKVPoolFP4": latent.latent_caches,
    "DSATokenToKVPool": latent.indexed_caches,
    "MiniMaxM3Nvfp4MainKVPool": sparse.packed_caches,
}
_INDEXERS: dict[str, _Reader] = {
    "MHATokenToKVPool": sparse.minimax_index_caches,
    "MHATokenToKOnlyPool": sparse.minimax_index_caches,
    "MiniMaxM3Nvfp4IndexKPool": sparse.packed_index_caches,
}
_INNER_POOLS = ("full_kv_pool", "swa_kv_pool", "main_pool", "index_kv_pool", "index_k_pool")


def paged_caches(pool: Any, shard: Shard) -> Iterator[Cache]:
    """The caches that a request has pages of, and the rings that go with them."""
    match kind := type(pool).__name__:
        case "HybridLinearKVPool" | "QSATokenToKVPool":
            layers = list(pool.full_attention_layer_id_mapping)
            yield from _read(_PLAIN, pool.full_kv_pool, layers, shard)
            if kind == "QSATokenToKVPool":
                yield from sparse.qwen_index_caches(pool, layers, shard)
        case "SWAKVPool":
            yield from _windowed_caches(pool, shard)
        case "MiniMaxSparseKVPool" | "MiniMaxM3Nvfp4KVPool":
            yield from paged_caches(pool.main_pool, shard)
            for name in ("index_kv", "index_k"):
                if layers := list(getattr(pool, f"{name}_layer_id_mapping")):
                    yield from _read(_INDEXERS, getattr(pool, f"{name}_pool"), layers, shard)
        case "DeepSeekV4TokenToKVPool":
            yield from deepseek.deepseek_caches(pool, shard)
        case _:
            first, count = getattr(pool, "start_layer", 0), getattr(pool, "layer_num", 0)
            yield from _read(_PLAIN, pool, range(first, first + count), shard)


def _windowed_caches(pool: Any, shard: Shard) -> Iterator[Cache]:
    full, window = (
        [layer for layer, (_, slides) in pool.layers_mapping.items() if slides == wanted]
        for wanted in (False, True)
    )
    yield from _read(_PLAIN, pool.full_kv_pool, full, shard)
    for cache in _read(_PLAIN, pool.swa_kv_pool, window, shard):
        # With larger pages than prefill's, decode could cache a page that it got only part of.
        named = f"{cache.format} in pages of {pool.page_size}"
        yield replace(cache, kind="window", format=named) if cache.kind == "full" else cache


def _read(
    readers: Mapping[str, _Reader], pool: Any, layers: Sequence[int], shard: Shard
) -> Iterator[Cache]:
    if (kind := type(pool).__name__) not in readers:
        raise Error(
            "kvferry moves SGLang's pools for attention, MLA, sparse attention and DeepSeek V4, "
            f"and their hybrids with windows or Mamba, but not a {kind}"
        )
    if getattr(pool, "post_capture_active", False):
        raise Error("this pool cannot be shared; unset SGLANG_ENABLE_POST_CAPTURE_KV_SIZING")
    return readers[kind](pool, layers, shard)


def follow_move(pool: Any, moved: Mapping[int, int]) -> None:
    """A pool keeps tables of its buffers' addresses, which sharing a CPU pool has changed."""
    for name in ("data_ptrs", "k_data_ptrs", "v_data_ptrs"):
        if (table := vars(pool).get(name)) is not None:
            setattr(pool, name, table.new_tensor([moved.get(at, at) for at in table.tolist()]))
    for name in _INNER_POOLS:
        if (inner := getattr(pool, name, None)) is not None:
            follow_move(inner, moved)
