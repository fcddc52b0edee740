"""Sharing a rank's pools, and describing them to the sidecar."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kvferry import tensors
from kvferry.client.errors import Error
from kvferry.client.layout import Group, Layer, Part, PoolLayout
from kvferry.client.pool import Region
from kvferry.sglang.heads import Heads
from kvferry.sglang.pools import follow_move, paged_caches
from kvferry.sglang.pools.cache import RING, Cache, Shard
from kvferry.sglang.pools.states import state_caches

__all__ = ["Shard", "share_pool"]

# A drafter's caches are numbered from here, so that a stage without it counts the same layers.
_FIRST_DRAFT = 1000


def share_pool(
    pool: Any, shard: Shard, states: Any = None, draft: tuple[Any, Shard] | None = None
) -> tuple[list[Region], PoolLayout]:
    """A block is one of SGLang's pages, or a slot of the Mamba pool ``states``, by its own number.

    ``draft`` is the drafter's pool, which has the same page numbers, and the drafter's shard.
    """
    caches = list(paged_caches(pool, shard))
    if draft is not None:
        caches += _draft_caches(*draft, pool, shard.layers)
    if states is not None:
        caches += state_caches(states, shard)
    views = [part for cache in caches for part in cache.parts]
    before = [view.data_ptr() for view in views]
    regions, places = tensors.share(views)
    if views[0].device.type == "cpu":
        moved = {at: view.data_ptr() for at, view in zip(before, views, strict=True)}
        for one in (pool, draft[0]) if draft else (pool,):
            follow_move(one, moved)

    parts = iter(Part(at.region, at.offset, at.shape[3], *at.strides[:3]) for at in places)
    groups: dict[Group, list[Layer]] = {}
    for cache in caches:
        layer = Layer(cache.layer, [next(parts) for _ in cache.parts], int(cache.number))
        groups.setdefault(_group_of(cache, shard), []).append(layer)
    return regions, PoolLayout(
        layers=shard.layers,
        groups=[replace(group, layers=layers) for group, layers in groups.items()],
        rank=shard.pp_rank * shard.tp_size + shard.tp_rank,
        num_ranks=shard.pp_size * shard.tp_size,
    )


def _draft_caches(pool: Any, shard: Shard, target: Any, layers: int) -> Iterator[Cache]:
    for cache in paged_caches(pool, shard):
        pages, tokens = len(cache.parts[0]), cache.block_tokens
        is_short = cache.kind == "full" and pages * tokens < target.size
        if is_short or (tokens != target.page_size and cache.kind != "state"):
            raise Error("kvferry cannot move a drafter that has other pages than its target")
        if cache.kind == "window":
            slots = getattr(target, "full_to_swa_index_mapping", None)
            if slots is None or slots is not pool.full_to_swa_index_mapping:
                raise Error("kvferry cannot move a drafter whose windows have pages of their own")
        lap, layer = divmod(cache.layer, layers)
        number = _FIRST_DRAFT * (1 + lap) + cache.number
        yield replace(cache, layer=layer, number=number, format=f"{cache.format} draft")


def _group_of(cache: Cache, shard: Shard) -> Group:
    """The group that a cache belongs in, with no layers yet."""
    (blocks, held), heads, named = cache.parts[0].shape[:2], cache.heads, cache.format
    if heads is None or heads.held != held:
        # Each rank's are then taken to be its own, so that only the same rank can load them.
        heads = Heads(held * shard.tp_size, held * shard.tp_rank, held)
        named += f" at TP {shard.tp_size}"
    return Group(
        kind=cache.kind,
        num_blocks=blocks,
        block_tokens=cache.block_tokens,
        tokens_per_cell=cache.tokens_per_cell,
        window_tokens=shard.window_tokens if cache.kind == "window" else 0,
        heads=heads.total,
        first_head=heads.first,
        local_heads=held,
        format=named,
        packing=cache.packing,
        # A ring holds only what does not yet fill a page.
        reused=not cache.format.startswith(RING),
        id_space=("full", "window", "state").index(cache.kind),
        layers=(),
    )
