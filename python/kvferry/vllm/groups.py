"""vLLM's cache groups, in one form for all of its supported versions.

Kinds are matched by exact class name: a subclass may free or use its blocks in another way, and
one that is not known here is refused rather than guessed at.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvferry.client.errors import Error

# vLLM 0.32 names a group's behaviour by its spec, and later versions by its manager.
_KINDS = {
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "RSWASpec": "full",
    "SinkFullAttentionSpec": "full",
    "SlidingWindowSpec": "window",
    "SlidingWindowMLASpec": "window",
    "MambaSpec": "state",
    "CircularBufferSpec": "ring",
    "FullAttentionManager": "full",
    "RSWAManager": "full",
    "SinkFullAttentionManager": "full",
    "SlidingWindowManager": "window",
    # It backs only a tail of each chunk, but the tails always cover the window.
    "DFlashSlidingWindowManager": "window",
    "MambaManager": "state",
    "CircularBufferManager": "ring",
}


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a block table."""

    #: Its place among vLLM's groups.
    index: int
    kind: str
    block_tokens: int
    dcp_size: int
    #: The spec of each of its layers on this pipeline stage, by name.
    specs: Mapping[str, Any]
    window_tokens: int = 0
    #: Blocks after the live state that speculative decoding scribbles on.
    scratch_blocks: int = 0
    #: The name of the class that tells its kind.
    vllm_kind: str = ""
    #: False if the prefix cache keeps none of it, and vLLM computes it again after a hit.
    is_cached: bool = True

    @property
    def span(self) -> int:
        """The tokens that one block id covers."""
        return self.block_tokens * self.dcp_size

    @property
    def is_reused(self) -> bool:
        """What vLLM's own prefix cache does without, a fetch does without too."""
        return self.is_cached and self.kind != "ring"

    def live_blocks(self, block_ids: Sequence[int]) -> Sequence[int]:
        if self.kind != "state":
            return block_ids
        return block_ids[: max(1, len(block_ids) - self.scratch_blocks)][-1:]


@dataclass(frozen=True)
class Caches:
    """The groups of an engine that take part in a handoff."""

    groups: Sequence[CacheGroup]
    #: How many groups the engine has, those that stay behind included.
    total_groups: int
    #: Trailing tokens whose pages a speculative drafter has yet to rewrite.
    unsettled_tokens: int = 0
    #: How many later tokens a drafter's pages at one position depend on.
    lookahead_tokens: int = 0
    #: A handoff ends on a multiple of this, if the prompt is that long.
    handoff_step: int = 1

    @property
    def keeps_every_token(self) -> bool:
        return all(group.kind == "full" for group in self.groups)

    @property
    def common_span(self) -> int:
        """The fewest tokens that fill whole blocks in every full-attention group."""
        return math.lcm(*(group.span for group in self.groups if group.kind == "full"))

    @property
    def reused_span(self) -> int:
        """The same for every group that takes part in reuse."""
        return math.lcm(*(group.span for group in self.groups if group.is_reused))

    @property
    def end_groups(self) -> list[CacheGroup]:
        """The windows and states that take part in reuse."""
        return [group for group in self.groups if group.is_reused and group.kind != "full"]

    @property
    def keeps_prefix(self) -> bool:
        """Whether vLLM can use the part of a load that arrived."""
        return self.total_groups == 1 and self.keeps_every_token

    def can_continue(self, cached_tokens: int, tokens: int) -> bool:
        """Whether loading the tokens after a hit in the prefix cache fills every window."""
        return not cached_tokens or all(
            group.is_cached or tokens - group.window_tokens >= cached_tokens
            for group in self.groups
            if group.kind == "window"
        )

    @property
    def tokens_left_to_decode(self) -> int:
        """How far short of the prompt's end a ticket must stop.

        Decode computes the last token itself, from the window or state as it was before that token.
        """
        return max(self.unsettled_tokens, 0 if self.keeps_every_token else 1)


def read_caches(vllm_config: Any, kv_cache_config: Any, at_checkpoint: bool = False) -> Caches:
    dcp_size = vllm_config.parallel_config.decode_context_parallel_size
    cached = kv_cache_config.prefix_cacheable_group_ids
    groups = [
        _read_group(index, kv_cache_config.kv_cache_groups[index], dcp_size, index in cached)
        for index in kv_cache_config.transfer_group_ids
    ]
    if not groups:
        raise Error("this model has no KV cache to transfer; remove --kv-transfer-config")
    lookahead = vllm_config.num_prefill_lookahead_tokens
    caches = Caches(groups, len(kv_cache_config.kv_cache_groups), max(0, lookahead - 1), lookahead)
    if at_checkpoint and any(group.kind == "state" for group in caches.end_groups):
        return replace(caches, handoff_step=caches.reused_span)
    return caches


def _read_group(index: int, group: Any, dcp_size: int, is_cached: bool) -> CacheGroup:
    if hasattr(group, "manager_config"):
        name, policy, shape = group.manager_cls.__name__, group.manager_config.params, group
        specs = group.kv_cache_specs
    else:
        shape = group.kv_cache_spec
        by_layer = getattr(shape, "kv_cache_specs", None)
        policy = next(iter(by_layer.values())) if by_layer else shape
        name = type(policy).__name__
        specs = {layer: by_layer[layer] if by_layer else shape for layer in group.layer_names}
    if name.startswith("ChunkedLocal"):
        raise Error(
            "kvferry cannot transfer chunked local attention as a cache group of its own; "
            "pass --disable-hybrid-kv-cache-manager"
        )
    if name not in _KINDS or group.host_resident:
        raise Error(f"kvferry cannot transfer this model's cache group {index}, a {name}")
    kind = _KINDS[name]
    window = 0
    if kind == "window":
        # A window counts the token being computed, which is not among those that move.
        window = max(1, policy.sliding_window - 1 + policy.extra_retained_tokens)
    return CacheGroup(
        index=index,
        kind=kind,
        block_tokens=shape.block_size,
        dcp_size=dcp_size if shape.dcp_sharded else 1,
        specs=specs,
        window_tokens=window,
        scratch_blocks=policy.num_speculative_blocks if kind == "state" else 0,
        vllm_kind=name,
        is_cached=is_cached,
    )
