"""The table, shared with one run of a sidecar, that says when a block was last overwritten.

The sidecar sends a shared block only if its generation is still the one that it was shared with.
Nothing here waits for the sidecar, or for a thread that does.
"""

from __future__ import annotations

import itertools
import mmap
import threading

import numpy as np
import numpy.typing as npt

from kvferry.client.ids import Blocks


class Generations:
    def __init__(self, fd: int, blocks: int) -> None:
        # It is unmapped with its last reference, so another thread's eviction never faults.
        self._table = np.frombuffer(mmap.mmap(fd, 8 * blocks), "<u8")
        self._evictions = itertools.count(1)

    def read(self, ids: Blocks) -> npt.NDArray[np.uint64]:
        return self._table.take(ids)

    def evict(self, ids: Blocks | slice) -> None:
        # The sidecar counts its own evictions in the lower half. A store of a new value, unlike an
        # increment, cannot be undone by one of those.
        self._table[ids] = (next(self._evictions) & 0xFFFF_FFFF) << 32
        _barrier()


def _barrier() -> None:
    """Makes earlier stores visible before later ones, on Arm too: a release, then an acquire."""
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()
