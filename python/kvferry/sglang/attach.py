"""Attaching a running SGLang scheduler, with its own KV memory, to the sidecar."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.utils.network import NetworkAddress

from kvferry import tensors
from kvferry.client.errors import Error
from kvferry.client.layout import PoolLayout
from kvferry.client.rank import Rank, attach
from kvferry.sglang import directory, versions
from kvferry.sglang.auxiliary import Auxiliary
from kvferry.sglang.blocks import BlockLists
from kvferry.sglang.events import events_of
from kvferry.sglang.heads import read_heads, read_latents, read_sections
from kvferry.sglang.layout import Shard, share_pool
from kvferry.sglang.loaded import Model
from kvferry.sglang.log import logger
from kvferry.sglang.manager import Fence, Manager
from kvferry.sglang.pools.deepseek import refuse_dspark
from kvferry.sglang.rooms import Rooms
from kvferry.sglang.settings import Settings, reuses
from kvferry.sglang.stages import Stages
from kvferry.sglang.updates import Updates

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Attached:
    rank: Rank
    layout: PoolLayout
    engine_id: str
    updates: Updates
    #: Covers the forward passes that have been launched.
    fence: Callable[[], Fence]


def attach_plain(scheduler: Any, settings: Settings, models: Sequence[Model]) -> Attached:
    """For an engine that only reuses. Every rank calls this at the same point of its start."""
    worker = scheduler.draft_worker
    drafter = SimpleNamespace(
        scheduler=scheduler,
        draft_token_to_kv_pool=worker and worker.primary_draft_kv_pool,
        corrector_on_wire=getattr(worker, "has_corrector", False),
    )
    return _attach(drafter, settings, models)


def _attach(queue: Any, settings: Settings, models: Sequence[Model]) -> Attached:
    scheduler, options = queue.scheduler, versions.server_options()
    parallel, config = runtime_context.get_parallel(), scheduler.model_config
    mode, runner = scheduler.disaggregation_mode.value, scheduler.tp_worker.model_runner
    if config.is_encoder_decoder or not scheduler.is_generation:
        raise Error("kvferry hands prompts to a decode engine, so it needs a decoder-only model")
    pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
    refuse_dspark(options, pool)
    states = getattr(scheduler.req_to_token_pool, "mamba_pool", None)
    draft = _draft(queue, pool)
    regions, layout = share_pool(pool, _shard(scheduler, runner), states, draft)
    # A drafter with no cache of its own computes no page.
    drafters = scheduler.draft_worker._draft_model_runners() if draft else ()
    by_runner = {id(model.runner): model for model in models}
    counted = [by_runner[id(one)] for one in (runner, *drafters)]
    updates = Updates(scheduler, counted, options, settings, _gather)

    index, _ = _place_of_replica(parallel)
    if index == layout.rank == 0:
        versions.warn_if_untested()
    # A restarted engine has another id, so nothing that its predecessor left can meet it.
    start = parallel.world_group.broadcast_object(secrets.token_hex(6), src=0)
    engine_id, model = f"sglang-{mode}-{start}-{index}", updates.identity.model
    logger.info("kvferry: attaching to the sidecar at %s", settings.socket)
    updates.rank = rank = attach(
        settings.socket,
        engine_id=engine_id,
        role="kv_producer" if mode == "prefill" else "kv_consumer",
        model=model,
        settings=updates.identity.settings,
        layout=layout,
        regions=regions,
        events=events_of(scheduler),
        reuse=reuses(options),
        timeout=settings.attach_timeout,
    )
    logger.info(
        "kvferry: attached rank %d of %d as %s for the model %r",
        layout.rank,
        layout.num_ranks,
        engine_id,
        model,
    )
    # Only these two loops run their passes on a stream of their own.
    has_stream = versions.overlaps(scheduler) or parallel.pp_size > 1
    stream = runner.forward_stream if has_stream else None
    fence = partial(tensors.fence, torch.device(pool.device), stream)
    return Attached(rank, layout, engine_id, updates, fence)


def attach_queue(
    queue: Any, settings: Settings, models: Sequence[Model]
) -> tuple[Attached, Manager]:
    """Every rank of an engine calls this at the same point of its start.

    ``queue`` is the scheduler's first: prefill's for bootstrapping, or decode's for allocation.
    ``models`` are those that its process has loaded.
    """
    scheduler, parallel = queue.scheduler, runtime_context.get_parallel()
    attached = _attach(queue, settings, models)
    rank, layout, world = attached.rank, attached.layout, parallel.world_group
    auxiliary = Auxiliary(scheduler.disagg_metadata_buffers, scheduler.model_config.vocab_size)
    pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
    index, count = _place_of_replica(parallel)
    bootstrap = world.broadcast_object(_bootstrap_address(), src=0)
    ranks = sorted(_gather(world.cpu_group, (index, layout.rank, rank.address)))
    addresses = [address for of, _, address in ranks if of == index]
    replica = directory.Replica(attached.engine_id, addresses)
    if scheduler.disaggregation_mode.value == "prefill" and layout.rank == 0:
        directory.register(bootstrap, replica, index, count, settings.attach_timeout)
    overlapped, pipelined = versions.overlaps(scheduler), parallel.pp_size > 1
    if overlapped and pool.device == "cpu":
        # To send a cached prefix early, SGLang may record a CUDA event whatever the device.
        os.environ["SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX"] = "0"
    manager = Manager(
        rank=rank,
        page_size=pool.page_size,
        lists=BlockLists.for_layout(layout),
        rooms=Rooms(attached.updates.epochs),
        auxiliary=auxiliary,
        fence=attached.fence,
        gather=partial(_gather, parallel.attn_tp_group.cpu_group),
        replica=replica,
        replica_index=index,
        replica_count=count,
        pipelined=pipelined,
        stages=_stages(parallel) if pipelined and versions.FIRST_STAGE_DECIDES else None,
        overlapped=overlapped,
    )
    return attached, manager


def _shard(scheduler: Any, runner: Any) -> Shard:
    parallel = runtime_context.get_parallel()
    return Shard(
        layers=runner.model_config.num_attention_layers,
        heads=read_heads(runner.model),
        latents=read_latents(runner.model),
        sections=read_sections(runner.model),
        tp_rank=parallel.attn_tp_rank,
        tp_size=parallel.attn_tp_size,
        pp_rank=parallel.pp_rank,
        pp_size=parallel.pp_size,
        window_tokens=versions.window_tokens(scheduler),
    )


def _draft(queue: Any, target: Any) -> tuple[Any, Shard] | None:
    """None unless this rank has a drafter with a cache of its own."""
    if versions.drafts_in_rings(queue):
        raise Error(
            "kvferry moves a drafter's pages, but not a ring for each request; remove "
            "--speculative-dflash-draft-kv-ring, and choose a drafter with no corrector"
        )
    pool = queue.draft_token_to_kv_pool
    if pool is None or pool is target:
        return None
    runner = queue.scheduler.draft_worker._draft_model_runners()[0]
    return pool, _shard(queue.scheduler, runner)


def _stages(parallel: Any) -> Stages:
    from sglang.srt.disaggregation.pp_consensus_store import PPConsensusStore

    return Stages(PPConsensusStore(parallel.pp_size, parallel.pp_rank, parallel.pp_group))


def _place_of_replica(parallel: Any) -> tuple[int, int]:
    if parallel.attn_dp_size > 1:
        return parallel.attn_dp_rank, parallel.attn_dp_size
    return parallel.dp_rank or 0, parallel.dp_size


def _bootstrap_address() -> str:
    """Where this engine's ranks reach its bootstrap port, which is on its first machine."""
    host, first = runtime_context.get_serving().host, runtime_context.get_parallel().dist_init_addr
    if host in _LOOPBACK:
        host = NetworkAddress.parse(first).host if first else _LOOPBACK[host]
    port = runtime_context.get_disagg().disaggregation_bootstrap_port
    return str(NetworkAddress(host, port).to_host_port_str())


def _gather(group: Any, value: Any) -> list[Any]:
    values = [value] * torch.distributed.get_world_size(group)
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value, group=group)
    return values
