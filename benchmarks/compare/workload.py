"""The pages that every contender moves."""

from __future__ import annotations

import mmap
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt

import kvferry

LAYERS = 32
BLOCK_TOKENS = 16
#: A pool is this many times the size of a load, so that its pages are scattered.
SPREAD = 4

Indices = npt.NDArray[np.int64]


class Memory:
    """A mapping of one of the two pools."""

    def __init__(self, region: kvferry.HostRegion) -> None:
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        self.bytes = np.frombuffer(mmap.mmap(region.fd, region.size, flags), np.uint8)
        self.address: int = self.bytes.ctypes.data
        self.size = region.size


@dataclass(frozen=True)
class Workload:
    page_bytes: int
    load_bytes: int
    source: kvferry.HostRegion
    target: kvferry.HostRegion

    @cached_property
    def layout(self) -> kvferry.Layout:
        return kvferry.Layout(LAYERS, 1, BLOCK_TOKENS, self.page_bytes // BLOCK_TOKENS, "bfloat16")

    @property
    def num_blocks(self) -> int:
        return self.source.size // self.page_bytes // LAYERS

    def blocks(self, seed: int) -> tuple[Indices, Indices]:
        """The source's and the target's block ids."""
        rng, count = np.random.default_rng(seed), self.load_bytes // self.page_bytes // LAYERS
        return rng.permutation(self.num_blocks)[:count], rng.permutation(self.num_blocks)[:count]

    def pages(self, seed: int) -> tuple[Indices, Indices]:
        """The same, as page numbers in each pool."""
        layers = np.arange(LAYERS)[:, None] * self.num_blocks
        source, target = self.blocks(seed)
        return (layers + source).ravel(), (layers + target).ravel()
