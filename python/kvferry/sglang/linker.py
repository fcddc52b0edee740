"""SGLang's external linker, through which a waiting request fetches its prefix.

SGLang allocates the pages, has its ranks agree on whether they arrived, and computes them if not.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ClassVar

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker

from kvferry.client.errors import Error
from kvferry.client.outcome import Outcome
from kvferry.sglang import SWITCH
from kvferry.sglang.blocks import SPARE_BLOCK
from kvferry.sglang.reuse import Named, Reuse, pages_of

_Submit = Callable[[list[Any]], "Future[bool]"]


class _Fetch(Future[bool]):
    """It begins once the device has left its pages alone. SGLang asks `done` in every round."""

    def __init__(self, reuse: Reuse, named: Named, lists: list[list[int]], cached: int) -> None:
        super().__init__()
        self._reuse, self._name = reuse, reuse.new_name()
        self._wanted, self._fence = (named, lists, cached), reuse.fence()
        self._outcome: Future[Outcome] | None = None

    def done(self) -> bool:
        named, lists, cached = self._wanted
        if not super().done() and self._outcome is None and self._fence():
            if not self._reuse.is_current(named):
                return self.cancel()
            self._outcome = self._reuse.rank.fetch(
                self._name, lists, named.tokens, None, named.context, cached, exact=True
            )
        if not super().done() and self._outcome is not None and self._outcome.done():
            is_whole = self._outcome.result().valid_tokens == len(named.tokens)
            self.set_result(is_whole and self._reuse.is_current(named))
        return super().done()

    def cancel(self) -> bool:
        """SGLang frees the pages once it is done, so one that has begun must end by itself."""
        if self._outcome is None:
            return super().cancel()
        self._reuse.rank.cancel(self._name)
        return False

    def stop(self) -> None:
        if not self.cancel() and self._outcome is not None:
            self._outcome.result()


class Linker(UnifiedCacheLinker):  # type: ignore[misc]
    load_mode = "prefetch"
    supported_load_modes = ("prefetch",)
    prefetch_async_lookup = True
    layer_done_counter = None
    #: SGLang leaves out the windows that are not named here.
    pools: ClassVar[dict[Any, None]] = {PoolName.KV: None, PoolName.SWA: None}
    #: The plugin sets it, since SGLang builds a linker before the rank attaches.
    reuse: ClassVar[Reuse | None] = None

    def __init__(self, *_: object, **__: object) -> None:
        self._fetches: list[_Fetch] = []

    def submit_lookup(self, rid: str, transfers: list[Any]) -> Future[Any] | None:
        if (reuse := self.reuse) is None:
            raise Error(f"kvferry's linker needs its plugin; set {SWITCH}")
        cached, pages = reuse.asking.prefix_len, len(_by_pool(transfers)[PoolName.KV].keys)
        if (named := reuse.name(reuse.asking, cached + pages * reuse.page_size)) is None:
            return None
        answer: Future[Any] = Future()
        # The ranks must all see it end, so it cannot be cancelled.
        answer.set_running_or_notify_cancel()
        found = reuse.rank.lookup(named.tokens, None, named.context)
        found.add_done_callback(lambda _: answer.set_result((named, cached, found.result())))
        return answer

    def select_prefetch_path(
        self, result: Any, num_pages: int, prefetch_size: object, reduce: Callable[..., None]
    ) -> tuple[int, _Submit]:
        """Every rank calls this together, some perhaps with an empty ``result``."""
        reuse, (named, cached, found) = self.reuse, result or (None, 0, 0)
        assert reuse is not None
        gain = found - cached if found - cached >= reuse.min_tokens else 0
        least = torch.tensor([gain // reuse.page_size], dtype=torch.int)
        reduce(least, torch.distributed.ReduceOp.MIN)
        size, count = reuse.page_size, int(least)

        def submit(transfers: list[Any]) -> Future[bool]:
            assert named is not None
            indices = {name: one.device_indices for name, one in _by_pool(transfers).items()}
            lists = reuse.lists.by_kind(
                [SPARE_BLOCK] * (cached // size) + pages_of(indices[PoolName.KV], size),
                window=pages_of(indices.get(PoolName.SWA), size),
                state=pages_of(indices.get(PoolName.MAMBA), 1),
            )
            prefix = named._replace(tokens=named.tokens[: cached + count * size])
            fetch = _Fetch(reuse, prefix, lists, cached)
            self._fetches = [*(one for one in self._fetches if not one.done()), fetch]
            fetch.done()
            return fetch

        return count, submit

    def reset(self) -> None:
        for fetch in self._fetches:
            fetch.stop()
        self._fetches.clear()
        if self.reuse is not None:
            self.reuse.rank.evict_all()

    def close(self) -> None:
        self.reset()

    # The rest is for stores that copy pages out and load them by layer, which kvferry does not.

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        return False

    def num_completed_offloads(self) -> int:
        return 0

    def pop_completed_offload(self) -> bool:
        return False

    def lookup(self, rid: str, transfers: list[Any]) -> list[int]:
        return []

    def load(self, rid: str, transfers: list[Any]) -> bool:
        return False

    def start_layer_wise_loading(self) -> int:
        return -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        return False


def _by_pool(transfers: list[Any]) -> dict[Any, Any]:
    return {transfer.name: transfer for transfer in transfers}
