"""The states of a Mamba pool, cut into heads so that unequal engines can meet."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from kvferry.client.errors import Error
from kvferry.sglang.heads import Heads
from kvferry.sglang.pools.cache import WHOLE, Cache, Number, Shard, joined, name_of

# A state is cut into as many heads as divide this, which every usual tensor-parallel size does.
_STATE_HEADS = 192


def state_caches(pool: Any, shard: Shard) -> Iterator[Cache]:
    """The caches of a Mamba pool, in which a request has one slot."""
    if (kind := type(pool).__name__) != "MambaPool":
        raise Error(f"kvferry moves the states of a MambaPool, but not of a {kind}")
    counts: Counter[int] = Counter()
    for field, states, axis, layer in pool._iter_transfer_state_entries():
        if field == "ple_ngram":
            # The last tokens belong to no layer, and each stage that reads them has a copy.
            yield Cache(0, Number.TOKEN_HISTORY, [joined(states)], WHOLE, field, "state")
            continue
        if not 0 <= layer < shard.layers:
            raise Error(f"kvferry cannot move the state {field}, which belongs to no layer")
        sections = (pool.conv_shard_groups or shard.sections) if field == "conv" else ()
        for cache in _cut_state(field, states, axis, sections, shard):
            yield replace(cache, layer=layer, number=Number.STATE + counts[layer])
            counts[layer] += 1


def _cut_state(
    field: str, states: torch.Tensor, axis: int | None, sections: Sequence[int], shard: Shard
) -> Iterator[Cache]:
    """Ranks share ``axis`` of each slot, and each of its ``sections`` by itself."""
    if axis is not None and states.dim() == 3 and states.stride(2) > states.stride(1):
        # CPUs with AMX keep a convolution's state transposed.
        states, axis = states.transpose(1, 2), 1 - axis
    if not states[0].is_contiguous():
        raise Error(f"kvferry cannot move the state {field} with the strides {states.stride()}")
    named, slots, tp_size = f"{name_of(states.dtype)} {field}", len(states), shard.tp_size
    if axis is None:
        yield Cache(0, 0, [joined(states)], WHOLE, named, "state")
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
