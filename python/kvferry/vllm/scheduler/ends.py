"""Finding a request's *end points*: the blocks that its windows and states have where a block ends.

Only the end of a prompt, the places where vLLM has seen prompts part, and the end of an answer are
shared. An answer's end is known too late, when vLLM may have freed its blocks, and a freed block is
the next to be overwritten unless it is in the prefix cache. So each block that an answer passes is
put there, and taken out again once a later end point makes it needless. Nothing is pinned.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kvferry.vllm.groups import CacheGroup, Caches

if TYPE_CHECKING:
    from vllm.v1.request import Request


@dataclass
class End:
    tokens: int
    #: By vLLM's group: its first block's place, and each block with the hash that it must keep.
    blocks: dict[int, tuple[int, list[tuple[Any, Any]]]]

    def ids(self, group: CacheGroup) -> list[int]:
        first, blocks = self.blocks.get(group.index, (0, []))
        return [0] * first + [block.block_id for block, _ in blocks]

    def all_blocks(self) -> Iterator[tuple[Any, Any]]:
        return (pair for _, blocks in self.blocks.values() for pair in blocks)

    def stands(self) -> bool:
        """vLLM takes a block's hash away before it hands the block out again."""
        return all(block.block_hash == name for block, name in self.all_blocks())


@dataclass
class Trail:
    """One request's end points that are not shared yet."""

    #: vLLM's snapshots, by their tokens and then by group. Their steps may not have run yet.
    snapshots: dict[int, dict[int, Any]] = field(default_factory=dict)
    #: The last block's end that has been looked at.
    passed: int = 0
    due: list[End] = field(default_factory=list)
    latest: End | None = None
    #: The blocks that were cached for `latest` alone, by id.
    cached: dict[int, tuple[Any, Any]] = field(default_factory=dict)


class Ends:
    def __init__(self, caches: Caches, manager: Any) -> None:
        """``manager`` is vLLM's KVCacheManager."""
        self._groups, self._span = caches.end_groups, caches.reused_span
        self._left = max(1, caches.lookahead_tokens)
        self._manager, self._pool = manager, manager.block_pool
        # From vLLM 0.35 on, a block is taken to be unwritten unless it is told otherwise.
        known = inspect.signature(self._pool.cache_full_blocks).parameters
        self._written = {"materialized": True} if "materialized" in known else {}

    def snapped(self, trail: Trail, snapshots: Iterable[tuple[int, int, int]]) -> None:
        for group, block_id, tokens in snapshots:
            if tokens % self._span == 0:
                trail.snapshots.setdefault(tokens, {})[group] = self._pool.blocks[block_id]

    def advance(self, trail: Trail, request: Request, written: int, settled: int) -> None:
        """Call before vLLM frees what is behind ``written``. Pages are final up to ``settled``."""
        last = self._whole(settled)
        if last <= trail.passed and not trail.snapshots:
            return
        for group in self._groups:
            # vLLM must have decided on a block first, since it would not expect a hash there.
            decided = self._manager.coordinator.single_type_managers[group.index].num_cached_block
            last = min(last, self._whole(decided.get(request.request_id, 0) * group.span))
        # The prompt is asked for again with its last token, or as the beginning of a longer one.
        prompt = request.num_prompt_tokens
        wanted = {self._whole(prompt - self._left), self._whole(prompt)}
        wanted.add(self._whole(request.shared_prefix_boundary or 0))
        places = {tokens for tokens in (*wanted, last) if trail.passed < tokens <= last}
        places |= {tokens for tokens in trail.snapshots if tokens <= last}
        for tokens in sorted(places):
            snapshots = trail.snapshots.pop(tokens, {})
            is_due = tokens in wanted or (bool(snapshots) and tokens <= prompt)
            if (is_due or tokens > prompt) and (
                end := self._find(trail, request, tokens, snapshots, written)
            ):
                self._keep(trail, end, is_due)
        trail.passed = max(last, trail.passed)

    def _whole(self, tokens: int) -> int:
        return tokens - tokens % self._span

    def _find(
        self, trail: Trail, request: Request, tokens: int, snapshots: dict[int, Any], written: int
    ) -> End | None:
        if tokens > len(request.block_hashes) * self._pool.hash_block_size:
            return None
        tables, found = self._manager.get_blocks(request.request_id).blocks, {}
        for group in self._groups:
            table, end = tables[group.index], tokens // group.span
            first = max(0, tokens - group.window_tokens) // group.span
            if group.kind == "window":
                blocks = list(table[first:end])
            elif (snapshot := snapshots.get(group.index)) is not None:
                first, blocks = 0, [snapshot] if self._is_at(snapshot, request, tokens) else []
            else:
                # A block that decoding fills is left with the state at its end, drafts or not.
                # In a prefill, only the running state is known by its place.
                is_decoded = tokens > request.num_prompt_tokens and not request.num_preemptions
                is_running = written == tokens and not group.scratch_blocks
                first, blocks = 0, list(table[end - 1 : end]) if is_decoded or is_running else []
            if not blocks or any(block.is_null for block in blocks):
                return None
            found[group.index] = first, blocks
        for group in self._groups:
            self._cache(trail, request, group, tokens, found[group.index][1], tables[group.index])
        named = {
            index: (first, [(block, block.block_hash) for block in blocks])
            for index, (first, blocks) in found.items()
        }
        return End(tokens, named)

    def _is_at(self, snapshot: Any, request: Request, tokens: int) -> bool:
        """A snapshot may have been freed, and taken for another, since vLLM named it."""
        name = request.block_hashes[tokens // self._pool.hash_block_size - 1]
        return bool(snapshot.block_hash) and bytes(snapshot.block_hash).startswith(name)

    def _cache(
        self,
        trail: Trail,
        request: Request,
        group: CacheGroup,
        tokens: int,
        blocks: list[Any],
        table: Any,
    ) -> None:
        for at, block in enumerate(blocks, tokens // group.span - len(blocks)):
            if block.block_hash is None:
                self._pool.cache_full_blocks(
                    request, table, at, at + 1, group.span, group.index, **self._written
                )
                trail.cached[block.block_id] = block, block.block_hash

    def _keep(self, trail: Trail, end: End, is_due: bool) -> None:
        needed = {block.block_id for block, _ in end.all_blocks()}
        needless = [trail.cached.pop(one) for one in trail.cached.keys() - needed]
        if blocks := [block for block, name in needless if block.block_hash == name]:
            self._pool.evict_blocks({block.block_id for block in blocks})
            # The free ones go back to the front of the queue, so no cached block goes for them.
            self._pool.touch(blocks)
            self._pool.free_blocks(blocks)
        trail.latest = None if is_due else end
        if is_due:
            trail.due.append(end)
            trail.cached.clear()
