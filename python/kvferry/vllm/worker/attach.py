"""Attaching a running vLLM worker, with its own KV memory, to the sidecar."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.distributed import parallel_state

from kvferry import tensors
from kvferry.client.errors import Error
from kvferry.client.rank import Rank, attach
from kvferry.vllm.groups import CacheGroup, Caches
from kvferry.vllm.messages import Attached
from kvferry.vllm.settings import Settings
from kvferry.vllm.worker.identity import Follower
from kvferry.vllm.worker.layout import Shard, describe
from kvferry.vllm.worker.origin import made_with
from kvferry.vllm.worker.shard import read_shard

logger = logging.getLogger("vllm.kvferry")


@dataclass(frozen=True)
class Attachment:
    rank: Rank
    #: The vLLM group behind each group of the rank's layout.
    sources: list[CacheGroup]
    device: torch.device
    #: True on one worker of each engine.
    is_first: bool
    handshake: Attached


def attach_worker(
    vllm_config: Any,
    kv_cache_config: Any,
    settings: Settings,
    caches: Caches,
    kv_caches: Mapping[str, torch.Tensor],
    follower: Follower,
) -> Attachment:
    # A layer that borrows another's cache is in `kv_caches` too, but has no allocation.
    allocated = {name for tensor in kv_cache_config.kv_cache_tensors for name in tensor.layers}
    names = [name for group in caches.groups for name in group.specs if name in allocated]
    if not names:
        raise Error("this pipeline stage has no layer with a KV cache; use fewer stages")
    device = kv_caches[names[0]].device
    regions, places = tensors.share([kv_caches[name] for name in names])
    shard = read_shard(vllm_config, kv_cache_config.num_blocks, device, names)
    layout, sources = describe(caches, dict(zip(names, places, strict=True)), shard)
    packings = [
        group.packing or source.kind
        for group, source in zip(layout.groups, sources, strict=True)
        if group.packing or source.kind == "ring"
    ]
    layout = replace(layout, made_with=made_with(settings, packings))
    # vLLM agrees on a random id across TP and PP only.
    engine_id = _of_pcp_peers(vllm_config.kv_transfer_config.engine_id, shard)[0]
    identity = follower.begin(_of_all_workers(follower.part()))
    logger.info("kvferry: attaching to the sidecar at %s", settings.socket)
    rank = attach(
        settings.socket,
        engine_id=engine_id,
        role=settings.role,
        model=identity.model,
        settings=identity.settings,
        layout=layout,
        regions=regions,
        on_load_failure=settings.on_load_failure,
        events=settings.events if layout.rank == 0 else None,
        reuse=settings.reuse,
        timeout=settings.attach_timeout,
    )
    logger.info(
        "kvferry: attached rank %d of %d as %s with the weights %r; tickets name %s; reuse is %s",
        layout.rank,
        layout.num_ranks,
        settings.role,
        identity.model,
        rank.address,
        "on" if settings.reuse else "off",
    )
    addresses = dict(_of_pcp_peers((layout.rank, rank.address), shard))
    return Attachment(rank, sources, device, layout.rank == 0, Attached(engine_id, addresses))


def _of_pcp_peers(value: Any, shard: Shard) -> list[Any]:
    """The value from each worker that differs from this one only in its PCP rank."""
    return _gather(value, parallel_state.get_pcp_group()) if shard.pcp_size > 1 else [value]


def _of_all_workers(value: Any) -> list[Any]:
    """The value from each of the engine's workers, in the order of their ranks."""
    values = [value]
    for group in ("tp", "pcp", "pp"):
        gathered = _gather(values, getattr(parallel_state, f"get_{group}_group")())
        values = [one for some in gathered for one in some]
    return values


def _gather(value: Any, group: Any) -> list[Any]:
    values = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group.cpu_group)
    return values
