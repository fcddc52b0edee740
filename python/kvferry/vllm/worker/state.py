"""Cutting a recurrent layer's page into pieces that tensor parallelism shares out by head.

A page is the layer's states one after another: first the convolution's last few rows, then the
recurrent state. A row is several projections side by side, and each is sharded on its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Projection:
    """A part of a convolution's row: the layer's total of heads, and the channels of each."""

    heads: int
    width: int
    #: Whether every rank holds all of it. If not, the heads are dealt out in order of rank.
    replicated: bool = False


@dataclass(frozen=True)
class Piece:
    """From each of ``starts`` in the page, ``local_heads`` runs of ``head_bytes``."""

    format: str
    starts: Sequence[int]
    local_heads: int
    head_bytes: int
    #: How many ranks hold different heads, or None if that is not known.
    shards: int | None


def state_pieces(
    spec: Any, projections: Sequence[Projection], tp_size: int, channels_first: bool, device: str
) -> list[Piece]:
    dtypes = [str(dtype).removeprefix("torch.") for dtype in spec.dtypes]
    order = "channels first" if channels_first else "rows first"
    kind = spec.mamba_type.name
    # The CPU's kernel for gated delta nets keeps each head transposed, in a tensor of equal shape.
    kernel = "" if kind in ("MAMBA1", "MAMBA2") else f" on {device}"
    if not _fits(spec, projections, tp_size, channels_first):
        states = " + ".join(f"{d}{list(s)}" for d, s in zip(dtypes, spec.shapes, strict=True))
        form, size = f"{kind} {states}, {order}{kernel}", spec.state_content_size_bytes
        return [Piece(form, [0], 1, size, 1 if spec.tp_replicated else None)]

    conv, recurrent = spec.shapes
    channels, rows = conv if channels_first else reversed(conv)
    item = spec.dtypes[0].itemsize
    pieces, before = [], 0
    for projection in projections:
        shards = 1 if projection.replicated else tp_size
        heads, width = projection.heads // shards, projection.width
        if channels_first:
            starts, head_bytes = [before * rows * item], width * rows * item
        else:
            starts = [(row * channels + before) * item for row in range(rows)]
            head_bytes = width * item
        pieces.append(Piece(f"{dtypes[0]} conv, {order}", starts, heads, head_bytes, shards))
        before += heads * width

    alignment = getattr(spec, "state_alignment", 1)
    start = -(-channels * rows * item // alignment) * alignment
    heads = recurrent[0] if len(recurrent) == 3 else pieces[0].local_heads
    head_bytes = math.prod(recurrent) * spec.dtypes[1].itemsize // heads
    return [*pieces, Piece(f"{dtypes[1]} state{kernel}", [start], heads, head_bytes, tp_size)]


def _fits(spec: Any, projections: Sequence[Projection], tp_size: int, channels_first: bool) -> bool:
    """Whether the page is this rank's share of these projections and their state, and no more."""
    if spec.tp_replicated or len(spec.shapes) != 2 or len(spec.shapes[0]) != 2:
        return False
    conv, recurrent = spec.shapes
    split = [one for one in projections if not one.replicated]
    if not split or any(one.heads % tp_size for one in split):
        return False
    channels = sum(
        one.heads * one.width // (1 if one.replicated else tp_size) for one in projections
    )
    if channels != conv[0 if channels_first else 1]:
        return False
    if len(recurrent) == 3:
        return any(one.heads == recurrent[0] * tp_size for one in split)
    return len(projections) == 1 and recurrent[0] == channels
