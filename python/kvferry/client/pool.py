"""A rank's memory, and the checks on block lists that point into it."""

from __future__ import annotations

import ctypes
import fcntl
import math
import mmap
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, cast, runtime_checkable

import numpy as np
import numpy.typing as npt

from kvferry.client.errors import Error
from kvferry.client.ids import Blocks, Integers, copy_blocks, has_repeats
from kvferry.client.layout import Group, PoolLayout
from kvferry.client.ticket import MAX_TOKENS
from kvferry.v1 import worker_pb2

# Python builds made against an old glibc, such as conda's, lack memfd_create and these names.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4

BlockIds = Integers | Sequence[Integers]


class Region(Protocol):
    """A piece of a pool that can be shared with the sidecar."""

    def share(self) -> tuple[worker_pb2.Region, int | None]:
        """Its description, and the file descriptor to send with it, if any."""


class Chunk(Protocol):
    def export(self) -> tuple[worker_pb2.Chunks.Chunk, int | None]:
        """Its description, and a file descriptor, if any, which the caller must close."""


@runtime_checkable
class ChunkedRegion(Protocol):
    """A region that may be made of VMM chunks, which follow its description."""

    def chunks(self) -> Sequence[Chunk]: ...


@dataclass(frozen=True)
class HostRegion:
    """A memfd, sealed against shrinking. Keep ``fd`` open for as long as the rank is attached."""

    fd: int
    size: int

    @classmethod
    def allocate(cls, size: int) -> HostRegion:
        """A new, zeroed region. The caller owns its ``fd``."""
        libc = ctypes.CDLL(None, use_errno=True)
        fd = libc.memfd_create(b"kvferry-pool", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
        if fd < 0:
            raise Error(f"cannot create a memfd for a pool: {os.strerror(ctypes.get_errno())}")
        try:
            os.ftruncate(fd, size)
            fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
        except (OSError, OverflowError) as error:
            os.close(fd)
            raise Error(f"cannot allocate a pool of {size} bytes: {error}") from None
        return cls(fd, size)

    def share(self) -> tuple[worker_pb2.Region, int | None]:
        return worker_pb2.Region(bytes=self.size, host=worker_pb2.Region.Host()), self.fd


class Pool:
    """A layout and its regions, which it allocates in host memory unless they are given."""

    def __init__(self, layout: PoolLayout, regions: Sequence[Region] | None) -> None:
        self.layout = layout
        self._maps: dict[int, mmap.mmap] = {}
        if regions is None:
            regions = []
            for size in layout.region_bytes():
                region = HostRegion.allocate(size)
                weakref.finalize(self, os.close, region.fd)
                regions.append(region)
        self.regions = list(regions)
        self._cell_tokens = math.lcm(*map(_cell_tokens, layout.groups))
        self._keeps_prefixes = all(group.kind == "full" for group in layout.groups)

    def untouched(self, cached_tokens: int) -> int:
        """How many cached tokens stay right whatever a load writes, by the sidecar's own rule.

        A cell that also has later tokens is written whole, and so is an opaque page or a state.
        """
        if not (rest := cached_tokens % self._cell_tokens):
            return cached_tokens
        return cached_tokens - rest if self._keeps_prefixes else 0

    def view(self, index: int, cache: int, part: int) -> npt.NDArray[np.uint8]:
        for group in self.layout.groups:
            for layer in group.layers:
                if (layer.index, layer.cache) == (index, cache) and 0 <= part < len(layer.parts):
                    at = layer.parts[part]
                    cells = group.block_tokens // group.tokens_per_cell
                    shape = (group.num_blocks, group.held_heads, cells, at.bytes)
                    if group.kind == "state":
                        shape = (*shape[:2], 1, at.bytes)
                    strides = (at.block_stride, at.head_stride, at.token_stride, 1)
                    return np.ndarray(shape, np.uint8, self._map(at.region), at.offset, strides)
        raise Error(f"this rank holds no layer {index} (cache {cache}, part {part})")

    def _map(self, index: int) -> mmap.mmap:
        region = self.regions[index]
        if not isinstance(region, HostRegion):
            raise Error("only host pools have NumPy views; use the tensors that were attached")
        if index not in self._maps:
            self._maps[index] = mmap.mmap(region.fd, region.size)
        return self._maps[index]

    def blocks(
        self, block_ids: BlockIds, tokens: int, *, final: bool, written_from: int | None = None
    ) -> list[Blocks]:
        """Checks that the lists hold ``tokens`` tokens, inside the pool, and copies them.

        Blocks that will be written, from the token ``written_from`` on, must also differ.
        """
        return [
            needed_blocks(group, ids, tokens if final or group.kind == "full" else 0, written_from)
            for group, ids in zip(self.layout.groups, self.lists(block_ids), strict=True)
        ]

    def lists(self, block_ids: BlockIds) -> Sequence[Integers]:
        """One for each group."""
        groups = self.layout.groups
        nested = len(block_ids) > 0 and hasattr(block_ids[0], "__len__")
        lists = cast(Sequence[Integers], block_ids if nested else [block_ids] * len(groups))
        if len(lists) != len(groups) or (len(groups) > 1 and len(block_ids) > 0 and not nested):
            raise Error(f"block_ids must be one list for each of the pool's {len(groups)} groups")
        return lists


def _cell_tokens(group: Group) -> int:
    if group.kind == "state":
        return MAX_TOKENS
    return group.block_tokens if group.packing else group.tokens_per_cell


def needed_blocks(group: Group, ids: Integers, tokens: int, written_from: int | None) -> Blocks:
    span = group.span
    needed = min(tokens, 1) if group.kind == "state" else -(-tokens // span)
    if len(ids) < needed:
        raise Error(f"{tokens} tokens need {needed} block ids, but {len(ids)} were given")
    blocks = copy_blocks(ids, group.num_blocks)
    written = written_from is not None and group.kind == "full"
    if written and has_repeats(blocks[(written_from or 0) // span : needed]):
        raise Error("a block id is given twice; each part of a prompt needs its own block")
    return blocks if group.kind == "state" else blocks[:needed]
