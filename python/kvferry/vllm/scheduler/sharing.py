"""The scheduler's decisions on sharing: which blocks hold what, and which are about to change.

vLLM writes only to a block that it has just taken from the pool, or that a request has not yet
filled. Each step names all such blocks, and every worker evicts them before it does anything else.
A block is shared once the output of the step that filled it is back, so that its tokens have been
accepted and any load into it has succeeded.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kvferry.vllm.commands import Changes, Share
from kvferry.vllm.groups import Caches
from kvferry.vllm.patches import Patch, Watch
from kvferry.vllm.scheduler.ends import End, Ends, Trail
from kvferry.vllm.scheduler.prompts import name_of
from kvferry.vllm.scheduler.stamps import travels

if TYPE_CHECKING:
    from vllm.v1.request import Request


@dataclass
class _Run:
    """A request, from its admission to its end or its preemption."""

    name: str
    request: Request
    #: What it began with. Another request or connector may still have been writing those blocks.
    start: int
    shared: int = 0
    trail: Trail = field(default_factory=Trail)


class Sharing:
    def __init__(self, caches: Caches, manager: Any, watch: Watch, has_events: bool) -> None:
        """``manager`` is vLLM's KVCacheManager."""
        self._has_events = has_events
        self._caches = caches
        self._span = caches.reused_span
        self._manager = manager
        self._names = itertools.count()
        self._admitted: dict[str, tuple[Request, bool]] = {}
        self._runs: dict[str, _Run] = {}
        self._changes = Changes()
        self._ends = Ends(caches, manager) if caches.end_groups else None
        if self._ends is not None:
            watch.before(Patch.SCHEDULE, self._schedules)
        watch.after(Patch.ALLOCATE, self._allocated, on=manager.block_pool)
        watch.after(Patch.RESET_POOL, self._was_reset, on=manager.block_pool)

    @property
    def busy(self) -> bool:
        """Whether the engine must take a step, to tell its workers something."""
        return self._changes.evicts_all or bool(self._changes.shares)

    def admit(self, request: Request, shareable: bool) -> None:
        """Call whenever a waiting request is given blocks."""
        self._runs.pop(request.request_id, None)
        self._admitted[request.request_id] = (request, shareable)

    def finish(self, request: Request) -> None:
        """Call before vLLM frees the request's blocks."""
        if run := self._runs.pop(request.request_id, None):
            self._share(run, is_last=True)

    def evict(self, block_ids: Iterable[int]) -> None:
        self._changes.evicted.update(block_ids)

    def evict_all(self, clears_cache: bool = False) -> None:
        self._runs.clear()
        clears_cache |= self._changes.clears_cache
        self._changes = Changes(evicts_all=True, clears_cache=clears_cache)

    def take_reset(self) -> Changes | None:
        """The reset that workers have yet to make. The caller tells them, in place of a step."""
        changes = self._changes
        reset = Changes(True, changes.clears_cache) if changes.evicts_all else None
        changes.evicts_all = changes.clears_cache = False
        return reset

    def step(self, output: Any) -> Changes | None:
        """Call with each step, before the requests' counts of computed tokens include it."""
        scheduled = output.num_scheduled_tokens
        if self._ends is None:
            self._share_all()
        for request_id, (request, shareable) in self._admitted.items():
            if request_id in scheduled:
                self._begin(request, shareable)
        self._admitted.clear()
        if self._ends is not None:
            snapshots = output.kv_connector_block_state.boundary_state_offloads
            for request_id, found in snapshots.items():
                if run := self._runs.get(request_id):
                    self._ends.snapped(run.trail, found)
        if not (self.busy or self._changes.evicted):
            return None
        changes, self._changes = self._changes, Changes()
        return changes

    def _schedules(self, scheduler: Any, *_: object, **__: object) -> None:
        """Windows and states are freed while a step is scheduled, so they are shared before."""
        if scheduler.kv_cache_manager is self._manager:
            self._share_all()

    def _share_all(self) -> None:
        span = self._span
        for run in self._runs.values():
            seen = max(run.shared, run.trail.passed)
            if run.request.num_computed_tokens >= seen + span or run.trail.snapshots:
                self._share(run)

    def _allocated(self, blocks: Iterable[Any], *_: object) -> None:
        self.evict(block.block_id for block in blocks)

    def _was_reset(self, succeeded: bool, *_: object) -> None:
        if succeeded:
            self.evict_all()

    def _begin(self, request: Request, shareable: bool) -> None:
        start = request.num_computed_tokens
        tables = self._manager.get_blocks(request.request_id).blocks
        # A prompt that was loaded whole has its last token computed again, in a cached block.
        for group in self._caches.groups:
            self._allocated(tables[group.index][start // group.span :])
        if shareable:
            self._runs[request.request_id] = _Run(str(next(self._names)), request, start)

    def _share(self, run: _Run, is_last: bool = False) -> None:
        request, trail = run.request, run.trail
        # vLLM has taken rejected drafts off the first count by now. After a preemption it is 0.
        written = request.num_computed_tokens - request.num_in_flight_tokens
        lookahead = self._caches.lookahead_tokens
        settled = min(written - self._caches.unsettled_tokens, request.num_tokens - lookahead)
        if written <= run.start or not travels(request):
            return
        if self._ends is None:
            if (tokens := settled - settled % self._span) > run.shared:
                self._add(run, tokens, None)
            return
        # Attention past the last end point is of no use, so it waits for the next.
        self._ends.advance(trail, request, written, settled)
        ends, trail.due = [*trail.due, trail.latest if is_last else None], []
        for end in filter(None, ends):
            if end.stands():
                self._add(run, end.tokens, end)

    def _add(self, run: _Run, tokens: int, end: End | None) -> None:
        request, name, first = run.request, run.name, run.shared
        if tokens < first:
            # A share only goes forwards, so an earlier end point needs one of its own.
            name, first = str(next(self._names)), 0
        tables = self._manager.get_blocks(request.request_id).blocks
        blocks: list[list[int]] = []
        for group in self._caches.groups:
            if group.kind == "full":
                filled = tables[group.index][first // group.span : tokens // group.span]
                blocks.append([block.block_id for block in filled])
            else:
                blocks.append(end.ids(group) if end else [])
        prompt = name_of(request, first, tokens, self._caches.lookahead_tokens)
        hashes = self._hashes(request, first, tokens) if self._has_events else []
        self._changes.shares.append(Share(name, prompt, blocks, first, hashes))
        run.shared = max(tokens, run.shared)

    def _hashes(self, request: Request, start: int, end: int) -> list[bytes]:
        """vLLM may hash shorter stretches than blocks. A block then has the hash of its last."""
        size = self._manager.block_pool.hash_block_size
        step = self._span // size
        return list(request.block_hashes[start // size + step - 1 : end // size : step])
