"""Which of a layer's KV heads this rank holds, read from the modules that SGLang has built.

A model's configuration does not say: its layers may differ from it, and from each other.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, ReplicatedLinear
from sglang.srt.layers.radix_attention import RadixAttention

from kvferry.sglang import versions

_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
# MiniMax's indexer has a projection of its own, whose heads are not the attention's.
_INDEXER = "index_qkv_proj"
# What computes DeepSeek V4's cache, and Qwen's indexer.
_SHARED_PROJECTIONS = ("wkv", "wqkv_a", "index_qk_proj")


@dataclass(frozen=True)
class Heads:
    """This rank has ``held`` of the ``total``, from ``first`` on."""

    total: int
    first: int
    held: int


def read_heads(model: torch.nn.Module) -> dict[int, Heads]:
    """By layer. A layer is left out unless all that write its cache are known to agree."""
    found: dict[int, set[Heads | None]] = {}
    for attention, beside in _attentions(model):
        others = (one for name, one in beside.items() if name != _INDEXER)
        fused = [one for one in others if isinstance(one, QKVParallelLinear)]
        shares = {_share(one, attention) for one in fused} or {None}
        found.setdefault(attention.layer_id, set()).update(shares)
    agreed = {layer: shares.pop() for layer, shares in found.items() if len(shares) == 1}
    return {layer: heads for layer, heads in agreed.items() if heads is not None}


def read_latents(model: torch.nn.Module) -> set[int]:
    """The layers whose latent cache or indexer every rank computes whole."""
    return {
        attention.layer_id
        for attention, beside in _attentions(model)
        if any(_is_whole(name, one) for name, one in beside.items())
    }


def read_sections(model: torch.nn.Module) -> tuple[int, ...]:
    """The channels of x, B and C in a Mamba2 convolution, if ranks share each by itself."""
    mixers = (dict(_members(one)) for one in model.modules() if type(one).__name__ == "MambaMixer2")
    # With fewer groups than ranks it is another kind of layer, in which B and C are copied.
    found = {
        tuple(conv.output_sizes)
        if isinstance(conv, MergedColumnParallelLinear) and not conv.use_presharded_weights
        else ()
        for conv in (members["conv1d"] for members in mixers)
    }
    return found.pop() if len(found) == 1 else ()


def _is_whole(name: str, module: Any) -> bool:
    if name == _INDEXER:
        return isinstance(module, QKVParallelLinear) and module.total_num_kv_heads == 1
    if name == "indexer":
        return any(_is_whole(*member) for member in _members(module))
    is_projection = "kv_a_proj" in name or name in _SHARED_PROJECTIONS
    return is_projection and isinstance(module, ReplicatedLinear)


def _share(projection: Any, attention: Any) -> Heads | None:
    held = projection.num_kv_heads
    # A checkpoint that is already cut up may have put any heads on this rank.
    if projection.use_presharded_weights or attention.tp_k_head_num != held:
        return None
    first = versions.kv_rank(projection) // projection.num_kv_head_replicas * held
    return Heads(projection.total_num_kv_heads, first, held)


def _attentions(model: torch.nn.Module) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each attention, and the other modules of its owner."""
    for owner in model.modules():
        if not isinstance(owner, _CONTAINERS):
            beside = dict(_members(owner))
            yield from ((one, beside) for one in beside.values() if isinstance(one, RadixAttention))


def _members(owner: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in owner.named_children():
        if isinstance(child, _CONTAINERS):
            yield from _members(child, f"{prefix}{name}.")
        else:
            # LoRA wraps the layers that it changes.
            yield prefix + name, getattr(child, "base_layer", child)
