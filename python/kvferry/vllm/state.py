"""Cutting a recurrent layer's page into pieces that tensor parallelism shares out by head.

A page is the layer's states one after another: first the convolution's last few rows, then the
recurrent state. A row is several projections side by side, and each is sharded on its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# Mamba1 shards by channel. Its channels move in this many runs, which bounds the TP size.
_MAMBA1_RUNS = 64


@dataclass(frozen=True)
class Piece:
    """From each of ``starts`` in the page, ``local_heads`` runs of ``head_bytes``."""

    format: str
    starts: Sequence[int]
    local_heads: int
    head_bytes: int
    #: How many ranks hold different heads.
    shards: int


def state_pieces(
    spec: Any, tp_size: int, channels_first: bool, mamba_groups: int | None
) -> list[Piece]:
    dtypes = [str(dtype).removeprefix("torch.") for dtype in spec.dtypes]
    order = "channels first" if channels_first else "rows first"
    shards = 1 if spec.tp_replicated else tp_size
    projections = _projections(spec, shards, channels_first, mamba_groups)
    if projections is None:
        form = f"{spec.mamba_type.name} {'+'.join(dtypes)}, {order}, {shards} shards"
        return [Piece(form, [0], 1, spec.state_content_size_bytes, shards)]

    conv, recurrent = spec.shapes
    channels, rows = conv if channels_first else reversed(conv)
    item = spec.dtypes[0].itemsize
    pieces, before = [], 0
    for heads, width, distinct in projections:
        if channels_first:
            starts, head_bytes = [before * rows * item], width * rows * item
        else:
            starts = [(row * channels + before) * item for row in range(rows)]
            head_bytes = width * item
        pieces.append(Piece(f"{dtypes[0]} conv, {order}", starts, heads, head_bytes, distinct))
        before += heads * width

    alignment = getattr(spec, "state_alignment", 1)
    start = -(-channels * rows * item // alignment) * alignment
    heads = recurrent[0] if len(recurrent) == 3 else projections[0][0]
    head_bytes = math.prod(recurrent) * spec.dtypes[1].itemsize // heads
    return [*pieces, Piece(f"{dtypes[1]} state", [start], heads, head_bytes, shards)]


def _projections(
    spec: Any, shards: int, channels_first: bool, mamba_groups: int | None
) -> list[tuple[int, int, int]] | None:
    """(local heads, channels a head, distinct shards) for each, or None if they are not known."""
    if len(spec.shapes) != 2 or len(spec.shapes[0]) != 2:
        return None
    conv, recurrent = spec.shapes
    channels = conv[0] if channels_first else conv[1]
    kind = spec.mamba_type.name
    if kind == "MAMBA1" and len(recurrent) == 2 and recurrent[0] == channels:
        runs, uneven = divmod(math.gcd(channels * shards, _MAMBA1_RUNS), shards)
        return None if uneven else [(runs, channels // runs, shards)]
    if kind not in ("MAMBA2", "GDN_ATTN") or len(recurrent) != 3:
        return None
    heads, value_width, key_width = recurrent
    keys, uneven = divmod(channels - heads * value_width, 2 * key_width)
    if uneven or keys < 1:
        return None
    values = (heads, value_width, shards)
    if kind == "GDN_ATTN":
        return [(keys, key_width, shards), (keys, key_width, shards), values]
    # With a single group, every rank holds a copy of B and of C.
    group = (keys, key_width, 1 if mamba_groups == 1 else shards)
    return [values, group, group]
