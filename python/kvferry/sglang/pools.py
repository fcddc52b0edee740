"""What SGLang's pool classes hold, as views ``[block, head, token, cell]`` of their own memory.

A class that is not named here is refused, and so is a subclass: those keep scales, rings or page
tables beside the buffers that they inherit.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kvferry.client.errors import Error
from kvferry.sglang.heads import Heads

# A layer's caches are numbered: its keys and values, its indexer, and then its states.
_INDEXER, _FIRST_STATE = 1, 2
# A state is cut into as many heads as divide this, which every usual tensor-parallel size does.
_STATE_HEADS = 192
_WHOLE = Heads(1, 0, 1)


@dataclass(frozen=True)
class Shard:
    """What a rank has built, and its place among those that share one cache."""

    layers: int
    #: By layer, where they are known.
    heads: Mapping[int, Heads]
    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    #: The layers whose latent cache is known to be the same on every rank.
    latents: Container[int] = ()
    window_tokens: int = 0


@dataclass(frozen=True)
class Cache:
    """One cache of one layer."""

    layer: int
    number: int
    parts: Sequence[torch.Tensor]
    #: None if nothing says which they are.
    heads: Heads | None
    format: str
    kind: str = "full"
    packing: str = ""


def paged_caches(pool: Any, shard: Shard) -> Iterator[Cache]:
    """The caches that a request has pages of."""
    kind = type(pool).__name__
    if kind == "HybridLinearKVPool":
        ids = list(pool.full_attention_layer_id_mapping)
        yield from _plain_caches(pool.full_kv_pool, ids, shard)
    elif kind == "SWAKVPool":
        full, window = (
            [layer for layer, (_, slides) in pool.layers_mapping.items() if slides == wanted]
            for wanted in (False, True)
        )
        yield from _plain_caches(pool.full_kv_pool, full, shard)
        for cache in _plain_caches(pool.swa_kv_pool, window, shard):
            # With larger pages than prefill's, decode could cache a page that it got only part of.
            named = f"{cache.format} in pages of {pool.page_size}"
            yield replace(cache, kind="window", format=named)
    else:
        first, count = getattr(pool, "start_layer", 0), getattr(pool, "layer_num", 0)
        yield from _plain_caches(pool, range(first, first + count), shard)


def _plain_caches(pool: Any, layers: Sequence[int], shard: Shard) -> Iterator[Cache]:
    kind = type(pool).__name__
    if kind not in ("MHATokenToKVPool", "MLATokenToKVPool", "DSATokenToKVPool"):
        raise Error(
            "kvferry moves SGLang's attention, MLA and DSA pools, and their hybrids with windows "
            f"or Mamba, but not a {kind}"
        )
    if getattr(pool, "post_capture_active", False):
        raise Error("this pool cannot be shared; unset SGLANG_ENABLE_POST_CAPTURE_KV_SIZING")
    dtype = _name(pool.dtype)
    if kind == "MHATokenToKVPool":
        for layer, parts in zip(layers, _keys_and_values(pool), strict=True):
            yield Cache(layer, 0, parts, shard.heads.get(layer), dtype)
        return
    if getattr(pool, "kv_scale_buffer", None) is not None:
        raise Error("kvferry cannot move a cache with block scales; change --kv-cache-dtype")
    named = f"{dtype} latent" + (" ue8m0" if getattr(pool, "kv_scale_ue8m0", False) else "")
    # A layer that borrows another's cache has an empty buffer.
    for layer, buffer in zip(layers, pool.kv_buffer, strict=True):
        if len(buffer):
            yield Cache(layer, 0, [_paged(buffer, pool.page_size)], _latent(layer, shard), named)
    if kind == "DSATokenToKVPool":
        yield from _indexer_caches(pool, layers, shard)


def _keys_and_values(pool: Any) -> list[list[torch.Tensor]]:
    if pool.is_quantized_kv_cache:
        raise Error("kvferry cannot move a cache with block scales; change --kv-cache-dtype")
    pairs = zip(pool.k_buffer, pool.v_buffer, strict=True)
    if pool.kv_cache_layout == "hnd":
        return [list(pair) for pair in pairs]
    if pool.kv_cache_layout != "nhd":
        raise Error(f"kvferry cannot move a pool in the layout {pool.kv_cache_layout}")
    return [[_paged(buffer, pool.page_size) for buffer in pair] for pair in pairs]


def _indexer_caches(pool: Any, layers: Sequence[int], shard: Shard) -> Iterator[Cache]:
    if pool.index_kpool != 1:
        raise Error("kvferry cannot move an indexer that pools its keys, and keeps a ring of them")
    for layer, buffer in zip(layers, pool.index_k_with_scale_buffer, strict=True):
        if len(buffer):
            pages = buffer.unflatten(1, (1, pool.page_size, -1))
            heads, packing = _latent(layer, shard), "keys, then their scales"
            yield Cache(layer, _INDEXER, [pages], heads, "indexer", packing=packing)


def _latent(layer: int, shard: Shard) -> Heads | None:
    return _WHOLE if layer in shard.latents else None


def _paged(buffer: torch.Tensor, page_size: int) -> torch.Tensor:
    """From ``[slot, head, cell]``."""
    blocks = buffer.shape[0] // page_size
    return buffer[: blocks * page_size].unflatten(0, (blocks, page_size)).transpose(1, 2)


def state_caches(pool: Any, shard: Shard) -> Iterator[Cache]:
    """The caches of a Mamba pool, in which a request has one slot."""
    if (kind := type(pool).__name__) != "MambaPool":
        raise Error(f"kvferry moves the states of a MambaPool, but not of a {kind}")
    counts: Counter[int] = Counter()
    for field, states, axis, layer in pool._iter_transfer_state_entries():
        if not 0 <= layer < shard.layers:
            raise Error(f"kvferry cannot move the state {field}, which belongs to no layer")
        sections = pool.conv_shard_groups if field == "conv" else None
        for cache in _cut_state(field, states, axis, sections, shard):
            yield replace(cache, layer=layer, number=_FIRST_STATE + counts[layer])
            counts[layer] += 1


def _cut_state(
    field: str, states: torch.Tensor, axis: int | None, sections: list[int] | None, shard: Shard
) -> Iterator[Cache]:
    """Ranks share ``axis`` of each slot, and each of its ``sections`` by itself."""
    if axis is not None and states.dim() == 3 and states.stride(2) > states.stride(1):
        # CPUs with AMX keep a convolution's state transposed.
        states, axis = states.transpose(1, 2), 1 - axis
    if not states[0].is_contiguous():
        raise Error(f"kvferry cannot move the state {field} with the strides {states.stride()}")
    named, slots, tp_size = f"{_name(states.dtype)} {field}", len(states), shard.tp_size
    if axis is None:
        yield Cache(0, 0, [states.view(slots, 1, 1, -1)], _WHOLE, named, "state")
        return
    held = states.shape[1 + axis]
    rows = states.view(slots, math.prod(states.shape[1 : 1 + axis]), held, -1)
    named += f" by axis {axis}"
    if not sections or sum(sections) != held * tp_size or any(n % tp_size for n in sections):
        sections = [held * tp_size]
        if field != "temporal":
            # It may have sections that the pool does not name, so only equal shares can meet.
            named += f" at TP {tp_size}"
    for section, total in zip(
        rows.split([n // tp_size for n in sections], 2), sections, strict=True
    ):
        heads = math.gcd(total, math.lcm(_STATE_HEADS, tp_size))
        own = heads // tp_size
        parts = [row.view(slots, own, 1, -1) for row in section.unbind(1)]
        yield Cache(0, 0, parts, Heads(heads, shard.tp_rank * own, own), named, "state")


def follow_move(pool: Any) -> None:
    """A pool keeps tables of its buffers' addresses, which sharing a CPU pool has changed."""
    if hasattr(pool, "full_kv_pool"):
        for inner in (pool.full_kv_pool, getattr(pool, "swa_kv_pool", None)):
            if inner is not None:
                follow_move(inner)
    elif type(pool).__name__ == "MHATokenToKVPool":
        pool._init_data_ptrs_and_strides()
    else:
        pool.data_ptrs = pool.data_ptrs.new_tensor([each.data_ptr() for each in pool.kv_buffer])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
