"""Sharing what SGLang's radix cache holds, for as long as it does.

A page or a state in that cache is not written until it has gone back to its allocator. So a prefix
is shared when a request leaves it there, and whatever an allocator takes back is evicted.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from kvferry.client.errors import Error
from kvferry.client.layout import PoolLayout
from kvferry.client.rank import Rank
from kvferry.client.tokens import Tokens
from kvferry.sglang.blocks import SPARE_BLOCK, BlockLists
from kvferry.sglang.epochs import Epochs, stamp_of
from kvferry.sglang.manager import Fence
from kvferry.sglang.rooms import context_of

#: The method through which all that each allocator takes back goes, by its exact class.
_FREES = {
    "PagedTokenToKVPoolAllocator": "_release_page_ids",
    "TokenToKVPoolAllocator": "free",
    "MambaSlotAllocator": "free",
}
_REMEDY = "remove --enable-unified-cache-external-linker"


class Named(NamedTuple):
    tokens: Tokens
    context: bytes
    epoch: int


def pages_of(indices: Any, page_size: int) -> list[int]:
    return [] if indices is None else list((indices[::page_size] // page_size).tolist())


class Reuse:
    #: The request whose prefetch is beginning. SGLang tells its linker only hashes.
    asking: Any = None

    def __init__(
        self,
        rank: Rank,
        layout: PoolLayout,
        cache: Any,
        epochs: Epochs,
        fence: Callable[[], Fence],
        min_tokens: int,
    ) -> None:
        """``cache`` is the scheduler's radix cache."""
        self.rank, self.fence, self.min_tokens = rank, fence, max(1, min_tokens)
        self.lists, self.page_size = BlockLists.for_layout(layout), int(cache.page_size)
        self._cache, self._epochs, self._names = cache, epochs, itertools.count()
        self._allocator = allocator = cache.token_to_kv_pool_allocator
        windows = {group.window_tokens for group in layout.groups if group.kind == "window"}
        self._window_pages = -(-max(windows, default=0) // self.page_size)
        self._state_slot = next((one for one in cache.components if one.name == "MAMBA"), None)
        self._check()
        allocators = {
            "full": getattr(allocator, "full_attn_allocator", allocator),
            "window": getattr(allocator, "swa_attn_allocator", None),
            "state": allocator.state_slots,
        }
        for kind in allocators.keys() & set(self.lists.kinds):
            self._evict_on_free(allocators[kind], self.lists.kinds.index(kind))

    def new_name(self) -> str:
        return f"prefetch#{next(self._names)}"

    def name(self, req: Any, count: int) -> Named | None:
        """Names the request's first pages, unless they must stay in this engine."""
        streams = req.session is not None and req.session.streaming
        if streams or req.bidir_prefix_len >= 0 or self._epochs.spans_a_change(req):
            return None
        ids, context = req.full_untruncated_fill_ids, context_of(req)
        # An EAGLE drafter's page at one position depends on the next token too.
        if ahead := int(self._cache.tree_core.is_eagle):
            context += json.dumps({"ahead": ids[0]}).encode()
        tokens = Tokens(ids[ahead : count + ahead])
        return Named(tokens, context, stamp_of(req).epoch) if len(tokens) == count else None

    def is_current(self, named: Named) -> bool:
        return named.epoch == self._epochs.now

    def share(self, req: Any) -> None:
        """Call once the request has put its prompt, or its answer too, into the cache."""
        if self._cache.disable or req.last_node is None:
            return
        indices, size = self._cache.path_device_indices(req.last_node), self.page_size
        if not len(indices) or (named := self.name(req, len(indices))) is None:
            return
        window, state = [], []
        if self._window_pages:
            tail = indices[-self._window_pages * size :]
            window = pages_of(self._allocator.translate_swa_indices_for_transfer(tail), size)
        if self._state_slot is not None:
            tree = self._cache.tree_core
            state = pages_of(tree.get_component_device_value(req.last_node, self._state_slot), 1)
        lists = self.lists.by_kind(
            pages_of(indices, size), window=[] if SPARE_BLOCK in window else window, state=state
        )
        self.rank.share(lists, named.tokens, named.context, written=self.fence())

    def _check(self) -> None:
        cache, size = self._cache, self.page_size
        if cache.linker.load_mode != "prefetch" or not cache.linker.prefetch_async_lookup:
            raise Error("kvferry's linker sets load_mode and prefetch_async_lookup; remove them")
        windows = [cache.components[slot].sliding_window_size for slot in cache.window_slots()]
        if not cache.disable and [-(-one // size) for one in windows] != (
            [self._window_pages] if self._window_pages else []
        ):
            raise Error(f"the radix cache keeps other windows than the pool has; {_REMEDY}")
        if self._state_slot is not None and self._allocator.state.ckpt_pool is not None:
            raise Error(f"the radix cache keeps states as int8, outside their pool; {_REMEDY}")

    def _evict_on_free(self, allocator: Any, group: int) -> None:
        if (method := _FREES.get(kind := type(allocator).__name__)) is None:
            raise Error(f"kvferry cannot tell when a {kind} frees its pages; {_REMEDY}")

        def free(original: Callable[..., None], *freed: Any, **options: Any) -> None:
            for ids in freed:
                self.rank.evict(ids.reshape(-1).clamp(min=0).cpu().numpy(), group)
            original(*freed, **options)

        setattr(allocator, method, partial(free, getattr(allocator, method)))
