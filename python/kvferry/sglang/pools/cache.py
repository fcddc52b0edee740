"""One cache of one layer, as views ``[block, head, cell, bytes]`` of SGLang's own memory."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch

from kvferry.sglang.heads import Heads

WHOLE = Heads(1, 0, 1)
#: Begins the format of a state that lies in its request's row, and not in a slot of the Mamba pool.
RING = "ring of "


class Number(IntEnum):
    """Tells a layer's caches apart."""

    MAIN = 0
    INDEXER = 1
    SCALES = 2
    PAGED_SCALES = 3
    COMPRESSED = 4
    #: What a compressor has of the tokens that do not yet fill a cell.
    PENDING = 5
    INDEXER_PENDING = 6
    POSITIONS = 7
    TOKEN_HISTORY = 8
    #: The states of a Mamba layer follow from here.
    STATE = 16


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
    #: The layers whose latent cache or indexer is known to be the same on every rank.
    latents: Container[int] = ()
    window_tokens: int = 0
    #: Those of its convolutions, for a pool that does not name them.
    sections: Sequence[int] = ()

    def latent(self, layer: int) -> Heads | None:
        return WHOLE if layer in self.latents else None


@dataclass(frozen=True)
class Cache:
    layer: int
    number: int
    parts: Sequence[torch.Tensor]
    #: None if nothing says which they are.
    heads: Heads | None
    format: str
    kind: str = "full"
    packing: str = ""
    tokens_per_cell: int = 1

    @property
    def block_tokens(self) -> int:
        return int(self.parts[0].shape[2]) * self.tokens_per_cell

    def opaque(self, packing: str, page_tokens: int) -> Cache:
        """A kernel arranges the bytes of a page itself, so each head's page is one cell."""
        return replace(self, packing=packing, tokens_per_cell=page_tokens)


def paged(buffer: torch.Tensor, cells: int) -> torch.Tensor:
    """From ``[slot, head, bytes]``, with so many slots to a page."""
    blocks = buffer.shape[0] // cells
    return buffer[: blocks * cells].unflatten(0, (blocks, cells)).transpose(1, 2)


def by_head(buffer: torch.Tensor, cells: int) -> torch.Tensor:
    """From either of a pool's layouts. A quantized cache is by slot, whichever its pool names."""
    return buffer if buffer.dim() == 4 else paged(buffer, cells)


def one_cell(buffer: torch.Tensor) -> torch.Tensor:
    """From ``[page, head, ...]``."""
    return buffer.view(*buffer.shape[:2], 1, -1)


def joined(buffer: torch.Tensor, rows: int = 1) -> torch.Tensor:
    """From ``[row, ...]``, with so many rows to a block, which is one cell of one head."""
    blocks = buffer.shape[0] // rows
    return buffer[: blocks * rows].view(blocks, 1, 1, -1)


def ring(
    layer: int, number: int, parts: Sequence[torch.Tensor], shard: Shard, contents: str
) -> Cache:
    """A request's ring moves whole, so decode has just what one engine would have."""
    return Cache(layer, number, parts, shard.latent(layer), RING + contents, "state")


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
