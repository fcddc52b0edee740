"""Reading, from the modules that the engine built, which heads of a cache this rank holds.

A cache's spec counts only this rank's heads, and the model's configuration need not describe every
layer. So the answer comes from the projection that feeds the cache, or from a class of vLLM's whose
way of sharing is listed here. For any other layer there is no answer.
"""

from __future__ import annotations

import math
from typing import Any

from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import ColumnParallelLinear, QKVParallelLinear

from kvferry.vllm.worker.layout import WHOLE, Share
from kvferry.vllm.worker.state import Projection

# These compute the whole cache on every rank, and in some versions their specs do not say so.
_WHOLE = {
    "CompressorStateCache",
    "DeepseekV4Attention",
    "DeepseekV4IndexerCache",
    "Glm5NextTailCache",
    "MiniMaxM3IndexerCache",
    "QSACompressedKeyCache",
    "QSAKeyStateCache",
    "QSARawKeyCache",
    "Step3TextAttention",
    "ZayaAttention",
}
# These fuse K and V with other things, and deal the heads out in order of rank.
_IN_ORDER = {
    "BeamAttention",
    "HrmTextAttention",
    "Inkling2Attention",
    "Inkling2AttentionPassCache",
    "InklingAttention",
    "InklingConvState",
    "K2HorizonMoVAAttention",
    "MiMoV2Attention",
    "MuseSparkAttention",
    "OpenPanguSinkAttention",
    "Qwen4ExpQSAAttention",
    "RicursiveAttention",
    "Step5Attention",
}
# Projections whose output is in order of head. Latent attention has the second where it caches
# whole heads, and the third has Q, K and V of one head and then those of the next.
_PLAIN_PROJECTIONS = ("k_proj", "kv_b_proj", "query_key_value")
_DELTA_NETS = {"OlmoHybridGatedDeltaNetAttention", "QwenGatedDeltaNetAttention"}
_KIMI_DELTA_NETS = {
    "BailingMoeV3KimiDeltaAttention",
    "Glm5NextLinearAttention",
    "KimiGatedDeltaNetAttention",
    "KimiK3DeltaAttention",
}
# Mamba1 shards by channel. Its channels move in this many runs, which bounds the TP size.
_MAMBA1_RUNS = 64


def read_share(layer: Any, parent: Any, tp_rank: int, tp_size: int) -> Share | None:
    """This rank's share of a layer's KV heads. ``parent`` is the module that holds the layer."""
    try:
        return _read_share(layer, parent, tp_rank, tp_size)
    except AttributeError:
        # The layer is not built as those known here are.
        return None


def read_projections(layer: Any) -> list[Projection]:
    """What a row of a recurrent layer's convolution holds, in order. Empty if it is not known."""
    try:
        return _read_projections(layer)
    except AttributeError:
        return []


def _read_share(layer: Any, parent: Any, tp_rank: int, tp_size: int) -> Share | None:
    # vLLM's plain layer is handed its K and V. Any other computes what it caches.
    owner = parent if isinstance(layer, Attention) else layer
    if _classes(owner) & _WHOLE:
        return WHOLE
    if shares := _shares_of_projections(owner, layer):
        return shares.pop() if len(shares) == 1 else None
    if _classes(owner) & _IN_ORDER:
        # Those that keep no total do not replicate heads.
        total = getattr(owner, "total_num_kv_heads", layer.num_kv_heads * tp_size)
        count = min(total, tp_size)
        if count * layer.num_kv_heads == total:
            return Share(tp_rank * count // tp_size, count)
    return None


def _shares_of_projections(owner: Any, layer: Any) -> set[Share | None]:
    """What the weight loader of each projection of K picks. None is for one that does not fit."""
    shares: set[Share | None] = set()
    plain = _PLAIN_PROJECTIONS if isinstance(layer, Attention) else ()
    for name, child in owner.named_children():
        # LoRA wraps a projection.
        linear = getattr(child, "base_layer", child)
        if isinstance(linear, QKVParallelLinear):
            size = layer.head_size if isinstance(layer, Attention) else layer.head_dim
            fits = (linear.num_kv_heads, linear.head_size) == (layer.num_kv_heads, size)
            copies = linear.num_kv_head_replicas
        elif name in plain and type(linear) is ColumnParallelLinear:
            fits, copies = linear.output_size_per_partition % layer.num_kv_heads == 0, 1
        else:
            continue
        share = Share(linear.tp_rank // copies, linear.tp_size // copies)
        shares.add(share if fits and not linear.gather_output else None)
    return shares


def _read_projections(layer: Any) -> list[Projection]:
    classes = _classes(layer)
    if "MambaMixer" in classes:
        runs = math.gcd(layer.intermediate_size, _MAMBA1_RUNS)
        return [Projection(runs, layer.intermediate_size // runs)]
    if "MambaMixer2" in classes:
        # The layer's own count of groups includes the copies that it makes of a single one.
        groups = layer.norm.n_groups
        group = Projection(groups, layer.ssm_state_size, replicated=groups == 1)
        return [Projection(layer.num_heads, layer.head_dim), group, group]
    if classes & _DELTA_NETS:
        keys = Projection(layer.num_k_heads, layer.head_k_dim)
        return [keys, keys, Projection(layer.num_v_heads, layer.head_v_dim)]
    if classes & _KIMI_DELTA_NETS:
        return [Projection(layer.num_heads, layer.head_dim)] * 3
    return []


def _classes(module: Any) -> set[str]:
    """A plugin's class may share heads out as it likes, whatever it is named or derived from."""
    kind = type(module)
    return {one.__name__ for one in kind.__mro__} if kind.__module__.startswith("vllm.") else set()
