"""Describing a worker's KV cache to the sidecar, from its real strides and cache groups.

vLLM gives each layer a view ``[block, head, token, cell]``. Where it is unsure whether bytes can be
rearranged, the description makes unequal engines `incompatible` rather than wrong.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvferry.client.errors import Error
from kvferry.client.layout import Group, Layer, Part, PoolLayout
from kvferry.tensors import Placement
from kvferry.vllm.groups import CacheGroup, Caches
from kvferry.vllm.worker.state import Projection, state_pieces

_INDEX = re.compile(r"(?:^|\.)([0-9]+)(?=\.|$)")


@dataclass(frozen=True)
class Share:
    """Which of ``count`` equal runs of a layer's heads a rank holds."""

    index: int
    count: int


WHOLE = Share(0, 1)


@dataclass(frozen=True, kw_only=True)
class Built:
    """What the engine built for one cache, and its spec leaves out."""

    #: The name of the attention kernel.
    kernel: str
    #: The layer's own ``--kv-cache-dtype``, if it has one.
    cache_dtype: str = ""
    #: None if it could not be established.
    share: Share | None = None
    #: Those of a recurrent layer, if they could be established.
    projections: Sequence[Projection] = ()
    #: The layer's path among its model's modules, or None if no known model holds it.
    path: str | None = None
    #: Whether that model is the speculative drafter.
    drafts: bool = False


@dataclass(frozen=True, kw_only=True)
class Shard:
    """One worker's place in its engine, and what the cache specs leave out about the model."""

    device: str
    num_blocks: int
    #: Of the target model, and of its speculative drafter.
    layers: int
    draft_layers: int = 0
    #: By the cache's name.
    built: Mapping[str, Built]
    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    #: PCP ranks hold copies of each other's pages, unless DCP shares the tokens out among them.
    pcp_rank: int = 0
    pcp_size: int = 1
    dcp_rank: int = 0
    dcp_interleave: int = 1
    #: Whether a convolution state is (channel, row) rather than (row, channel).
    channels_first: bool = False


def describe(
    caches: Caches, places: Mapping[str, Placement], shard: Shard
) -> tuple[PoolLayout, list[CacheGroup]]:
    """The layout of the layers in ``places``, and the vLLM group behind each of its groups."""
    groups: list[Group] = []
    sources: list[CacheGroup] = []
    names: dict[tuple[int, int], str] = {}
    for source in caches.groups:
        alike: dict[Group, list[Layer]] = {}
        for name, spec in source.specs.items():
            if name not in places:
                continue
            index, cache = _identify(name, shard)
            if (other := names.setdefault((index, cache), name)) != name:
                raise Error(f"kvferry cannot tell the caches {other!r} and {name!r} apart")
            if source.kind == "state":
                pieces = _state(name, spec, places[name], shard)
            elif source.kind == "ring":
                pieces = [_ring(source, name, spec, places[name], shard)]
            else:
                pieces = [_attention(source, name, spec, places[name], shard)]
            for number, (group, parts) in enumerate(pieces):
                alike.setdefault(group, []).append(Layer(index, parts, cache + number))
        groups += [
            replace(group, layers=layers, reused=source.is_reused)
            for group, layers in alike.items()
        ]
        sources += [source] * len(alike)
    layout = PoolLayout(
        layers=shard.layers + shard.draft_layers,
        groups=groups,
        rank=(shard.pp_rank * shard.pcp_size + shard.pcp_rank) * shard.tp_size + shard.tp_rank,
        num_ranks=shard.pp_size * shard.pcp_size * shard.tp_size,
    )
    return layout, sources


def _identify(name: str, shard: Shard) -> tuple[int, int]:
    """A layer's index and first cache number, which are the same under any split into stages.

    Caches of two stages that got the same pair would be taken for copies of each other. vLLM's name
    alone does not rule that out: 0.32 numbers a drafter's layers on from the size of the last
    stage. The number in a module's path does, since the checkpoint's names must match it.
    """
    built, number = shard.built[name], _number(name)
    if built.path is None:
        label = name if shard.pp_size == 1 else f"{name} in {shard.pp_rank} of {shard.pp_size}"
    elif built.drafts:
        label = f"drafter's {_INDEX.sub('.#', name, count=1)} at {_number(built.path)}"
        number = shard.layers + _number(built.path) % max(1, shard.draft_layers)
    else:
        label = name if _number(built.path) == number else f"{name} at {_number(built.path)}"
    # A model that loops over its layers has more caches than layers.
    index = number % (shard.layers + shard.draft_layers)
    if label == f"model.layers.{index}.self_attn.attn":
        return index, 0
    # The last four bits count a state's pieces.
    return index, zlib.crc32(label.encode()) & 0xFFFFFFF0 or 0x10


def _number(name: str) -> int:
    found = _INDEX.search(name)
    return int(found[1]) if found else 0


def _attention(
    source: CacheGroup, name: str, spec: Any, place: Placement, shard: Shard
) -> tuple[Group, list[Part]]:
    if len(place.shape) != 4 or place.shape[0] % shard.num_blocks or spec.tokens_per_state < 1:
        raise Error(f"the cache {name!r} of shape {place.shape} is not [block, head, token, cell]")
    kernel_blocks, heads, cells, cell_bytes = place.shape
    block_stride, head_stride, token_stride, _ = place.strides
    # A kernel may split each of the scheduler's blocks into several of its own. Unless its tokens
    # run on from one to the next, each becomes a part of one opaque page.
    split = kernel_blocks // shard.num_blocks
    plain = _has_plain_cells(spec, shard) and (
        split == 1 or block_stride == cells * token_stride != head_stride
    )
    pieces = 1 if plain else split
    share, limit = _share(source, name, spec, shard)

    packing = ""
    if not plain:
        packing = f"{shard.built[name].kernel}, {cells} cells a page"
        token_major = head_stride <= token_stride
        if token_major:
            heads, cell_bytes = 1, heads * cell_bytes
        if token_major or spec.num_head_slots is not None:
            # Heads cannot be told apart, so only a rank with the same share can use the page.
            packing += f", {share.count} shards"
        if source.dcp_size > 1 and shard.dcp_interleave != source.block_tokens:
            raise Error(
                f"the pages of {name!r} are packed and move whole, so decode context parallelism "
                f"needs --cp-kv-cache-interleave-size {source.block_tokens}"
            )

    group = Group(
        kind=source.kind,
        num_blocks=shard.num_blocks,
        block_tokens=source.block_tokens,
        heads=heads * share.count,
        first_head=heads * share.index,
        local_heads=heads,
        format=_format(source, spec, shard.built[name]) + limit,
        packing=packing,
        window_tokens=source.window_tokens,
        tokens_per_cell=int(spec.tokens_per_state) * pieces,
        dcp_size=source.dcp_size,
        dcp_rank=shard.dcp_rank if source.dcp_size > 1 else 0,
        dcp_interleave=shard.dcp_interleave if source.dcp_size > 1 else 1,
        layers=(),
    )
    strides = split * block_stride, head_stride, token_stride
    starts = range(place.offset, place.offset + pieces * block_stride, block_stride)
    return group, [Part(place.region, start, cell_bytes, *strides) for start in starts]


def _has_plain_cells(spec: Any, shard: Shard) -> bool:
    """Whether a cell is one token's K and V and nothing else, as the strides say."""
    mode = spec.kv_quant_mode.name
    return (
        shard.device == "cuda"
        and spec.num_head_slots is None
        and spec.state_content_bytes is None
        and (spec.dtype.is_floating_point if mode == "NONE" else mode == "FP8_PER_TENSOR")
    )


def _format(source: CacheGroup, spec: Any, built: Built) -> str:
    name = str(spec.dtype).removeprefix("torch.")
    # The tensor's type does not tell one quantization from another, and each layer has its own.
    stated = getattr(spec, "cache_dtype_str", None) or built.cache_dtype
    if spec.kv_quant_mode.name != "NONE":
        name = "fp8_e4m3" if stated == "fp8" else stated or f"{name} as {spec.kv_quant_mode.name}"
    elif stated and not spec.dtype.is_floating_point:
        name += f" as {stated}"
    if spec.head_size_v not in (0, spec.head_size):
        name += f" with K of {spec.head_size} and V of {spec.head_size_v}"
    if source.kind == "window":
        # Decode's first block would otherwise start before prefill's, and be cached half empty.
        name += f" in blocks of {source.block_tokens}"
    return name


def _share(source: CacheGroup, name: str, spec: Any, shard: Shard) -> tuple[Share, str]:
    """This rank's share of the heads, and an ending for the format that limits who may load it."""
    share = WHOLE if getattr(spec, "max_tp_shards", None) == 1 else shard.built[name].share
    if share is not None:
        return share, ""
    # The ranks among which DCP deals out the tokens attend as one, so they count as one.
    return _own_share(shard, max(1, source.dcp_size // shard.pcp_size))


def _own_share(shard: Shard, together: int = 1) -> tuple[Share, str]:
    """A share that only the equal rank of an engine with equal TP can load."""
    share = Share(shard.tp_rank // together, shard.tp_size // together)
    return share, f", which loads only at TP {shard.tp_size}"


def _ring(
    source: CacheGroup, name: str, spec: Any, place: Placement, shard: Shard
) -> tuple[Group, list[Part]]:
    """A ring is one block that holds a request's last few tokens, so it moves as a state does."""
    if len(place.shape) != 4 or place.shape[0] != shard.num_blocks or source.dcp_size > 1:
        raise Error(
            f"the ring buffer {name!r} of shape {place.shape} is not one block on each rank; "
            "remove --decode-context-parallel-size, if it is set"
        )
    _, heads, cells, cell_bytes = place.shape
    block_stride, head_stride, token_stride, _ = place.strides
    share, limit = _share(source, name, spec, shard)
    group = Group(
        kind="state",
        num_blocks=shard.num_blocks,
        block_tokens=1,
        heads=heads * share.count,
        first_head=heads * share.index,
        local_heads=heads,
        format=f"{_format(source, spec, shard.built[name])} ring of {cells}{limit}",
        layers=(),
    )
    runs, size = (1, cells * cell_bytes) if token_stride == cell_bytes else (cells, cell_bytes)
    starts = (place.offset + run * token_stride for run in range(runs))
    return group, [Part(place.region, at, size, block_stride, head_stride, size) for at in starts]


def _state(name: str, spec: Any, place: Placement, shard: Shard) -> list[tuple[Group, list[Part]]]:
    described, projections = [], shard.built[name].projections
    for piece in state_pieces(spec, projections, shard.tp_size, shard.channels_first, shard.device):
        if piece.shards is None:
            share, limit = _own_share(shard)
        else:
            share, limit = Share(shard.tp_rank * piece.shards // shard.tp_size, piece.shards), ""
        group = Group(
            kind="state",
            num_blocks=shard.num_blocks,
            block_tokens=1,
            heads=piece.local_heads * share.count,
            first_head=piece.local_heads * share.index,
            local_heads=piece.local_heads,
            format=piece.format + limit,
            layers=(),
        )
        size, block_stride = piece.head_bytes, place.strides[0]
        parts = [
            Part(place.region, place.offset + start, size, block_stride, size, size)
            for start in piece.starts
        ]
        described.append((group, parts))
    return described
