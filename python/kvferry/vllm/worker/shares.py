"""A worker's half of sharing: it evicts before vLLM writes, and shares after the device has."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Sequence

from kvferry.client.errors import Error
from kvferry.client.rank import Rank
from kvferry.vllm.commands import Changes, Epoch, Share
from kvferry.vllm.groups import CacheGroup
from kvferry.vllm.worker.fences import Fence

logger = logging.getLogger("vllm.kvferry")

_in_process: weakref.WeakSet[Shares] = weakref.WeakSet()


def unshare_all(_worker: object, clears_cache: bool) -> None:
    """For vLLM's ``collective_rpc``, which calls it in each worker's process."""
    for shares in list(_in_process):
        shares.evict_all(clears_cache)


class Shares:
    def __init__(
        self,
        rank: Rank,
        sources: Sequence[CacheGroup],
        fence: Callable[[], Fence],
        computed: Callable[[Epoch], bool],
    ) -> None:
        """``sources`` has the vLLM group behind each group of the rank's layout.

        ``computed`` tells whether pages are what the scheduler takes them for.
        """
        self._computed = computed
        self._rank = rank
        self._sources = sources
        self._fence = fence
        #: Whether the engine must keep stepping, for shares that wait for the device.
        self.busy = False
        self._last: Changes | None = None
        _in_process.add(self)

    def apply(self, changes: Changes | None) -> None:
        """Call before a step writes anything. A second call for the same step does nothing."""
        if changes is None or changes is self._last:
            return
        self._last = changes
        if changes.evicts_all:
            self.evict_all(changes.clears_cache)
        if changes.shares:
            fence = self._fence()
            for share in changes.shares:
                self._share(share, fence)
        if changes.evicted:
            self._rank.evict(changes.evicted)

    def run_ready(self) -> None:
        self.busy = self.busy and self._rank.send_shares()

    def evict_all(self, clears_cache: bool = False) -> None:
        if clears_cache:
            self._rank.clear_cache()
        else:
            self._rank.evict_all()

    def _share(self, share: Share, fence: Fence) -> None:
        if not self._computed(share.prompt.epoch):
            return
        self.busy = True
        try:
            self._rank.share(
                [share.blocks[source.index] for source in self._sources],
                share.prompt.token_ids,
                share.prompt.context,
                request_id=share.name,
                first_token=share.first_token,
                block_hashes=share.hashes,
                written=fence,
            )
        except Error as error:
            logger.error("kvferry: cannot share a prefix: %s", error)
