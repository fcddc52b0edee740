"""Following a worker through sleep mode, which unmaps its memory and later maps new memory.

A sidecar that stayed attached would keep the old pages allocated, and go on copying from and to
them. vLLM tells a connector of its pages from 0.35 on, and of the weights not at all.
"""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from kvferry.client.rank import Rank
from kvferry.vllm.patches import Patch, Watch
from kvferry.vllm.worker.identity import Follower
from kvferry.vllm.worker.shares import Shares

logger = logging.getLogger("vllm.kvferry")


class Sleeper:
    def __init__(
        self, rank: Rank, timeout: float, follower: Follower, shares: Shares | None
    ) -> None:
        self._rank = rank
        self._timeout = timeout
        self._follower = follower
        self._shares = shares
        self._stands_in_for_hooks = False

    def follow(self, watch: Watch, pages_go: bool) -> None:
        """``pages_go`` is false on CPU, where a worker that sleeps keeps its memory."""
        has_hooks = hasattr(KVConnectorBase_V1, "unregister_kv_caches")
        self._stands_in_for_hooks = pages_go and not has_hooks
        watch.before(Patch.SLEEP, self._sleeps)
        watch.around(Patch.WAKE_WORKER, self._wakes)
        if self._stands_in_for_hooks:
            watch.before(Patch.DISCARD, self._discards)

    def lose_pages(self) -> None:
        if self._shares is not None:
            self._shares.evict_all()
        self._rank.sleep()

    def regain_pages(self) -> None:
        if not self._rank.wake(self._timeout):
            logger.warning(
                "kvferry: not attached %g s after waking; handoffs fail until it is", self._timeout
            )

    def _sleeps(self, *_: object, **__: object) -> None:
        self._follower.lose_weights()
        if self._stands_in_for_hooks:
            self.lose_pages()

    def _discards(self, _worker: object, tags: Collection[str]) -> None:
        if "kv_cache" in tags:
            self.lose_pages()

    def _wakes(self, wake_up: Any, worker: object, tags: Collection[str] | None = None) -> None:
        wake_up(worker, tags)
        if tags is None or "weights" in tags:
            self._follower.regain_weights()
        if self._stands_in_for_hooks and (tags is None or "kv_cache" in tags):
            self.regain_pages()
