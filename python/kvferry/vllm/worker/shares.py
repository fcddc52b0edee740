"""A worker's half of sharing: it evicts before vLLM writes, and shares after the device has.

A share waits for a fence, and its blocks may be handed out again meanwhile. So an eviction also
cuts short each share that is still waiting.
"""

from __future__ import annotations

import itertools
import logging
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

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


@dataclass
class _Waiting:
    fence: Fence
    share: Share
    tokens: int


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
        self._span = math.lcm(*(source.span for source in sources))
        self._fence = fence
        self._waiting: deque[_Waiting] = deque()
        self._last: Changes | None = None
        _in_process.add(self)

    @property
    def busy(self) -> bool:
        """Whether the engine must keep stepping, for shares that wait for the device."""
        return bool(self._waiting)

    def apply(self, changes: Changes | None) -> None:
        """Call before a step writes anything. A second call for the same step does nothing."""
        if changes is None or changes is self._last:
            return
        self._last = changes
        if changes.evicts_all:
            self.evict_all(changes.clears_cache)
        if changes.shares:
            fence = self._fence()
            self._waiting += [_Waiting(fence, s, len(s.prompt.token_ids)) for s in changes.shares]
        if changes.evicted:
            self._rank.evict(changes.evicted)
            for waiting in self._waiting:
                self._cut(waiting, changes.evicted)

    def run_ready(self) -> None:
        while self._waiting and self._waiting[0].fence():
            waiting = self._waiting.popleft()
            share, tokens = waiting.share, waiting.tokens
            if not tokens or not self._computed(share.prompt.epoch):
                continue
            try:
                self._rank.share(
                    [share.blocks[one.index][: tokens // one.span] for one in self._sources],
                    share.prompt.token_ids[:tokens],
                    share.prompt.context,
                    request_id=share.name,
                    first_token=share.first_token,
                    block_hashes=share.hashes,
                )
            except Error as error:
                logger.error("kvferry: cannot share a prefix: %s", error)

    def evict_all(self, clears_cache: bool = False) -> None:
        self._waiting.clear()
        if clears_cache:
            self._rank.clear_cache()
        else:
            self._rank.evict_all()

    def _cut(self, waiting: _Waiting, evicted: Set[int]) -> None:
        for source in self._sources:
            blocks = waiting.share.blocks[source.index]
            if not evicted.isdisjoint(blocks):
                kept = itertools.takewhile(lambda block: block not in evicted, blocks)
                tokens = len(list(kept)) * source.span
                waiting.tokens = min(waiting.tokens, tokens - tokens % self._span)
