"""Attaching a running SGLang scheduler, with its own KV memory, to the sidecar."""

from __future__ import annotations

import os
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.utils.network import NetworkAddress

from kvferry import tensors
from kvferry.client.errors import Error
from kvferry.client.rank import attach
from kvferry.sglang import directory, versions
from kvferry.sglang.auxiliary import Auxiliary
from kvferry.sglang.blocks import BlockLists
from kvferry.sglang.events import events_of
from kvferry.sglang.heads import read_heads, read_latents
from kvferry.sglang.layout import Shard, share_pool
from kvferry.sglang.loaded import Model
from kvferry.sglang.log import logger
from kvferry.sglang.manager import Manager
from kvferry.sglang.pools.deepseek import refuse_dspark
from kvferry.sglang.rooms import Rooms
from kvferry.sglang.settings import Settings
from kvferry.sglang.stages import Stages
from kvferry.sglang.updates import Updates

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def attach_queue(
    queue: Any, settings: Settings, models: Sequence[Model]
) -> tuple[Manager, Updates]:
    """Every rank of an engine calls this at the same point of its start.

    ``queue`` is the scheduler's first: prefill's for bootstrapping, or decode's for allocation.
    ``models`` are those that its process has loaded.
    """
    scheduler = queue.scheduler
    parallel, config = runtime_context.get_parallel(), scheduler.model_config
    mode, runner = scheduler.disaggregation_mode.value, scheduler.tp_worker.model_runner
    if config.is_encoder_decoder or not scheduler.is_generation:
        raise Error("kvferry hands prompts to a decode engine, so it needs a decoder-only model")
    auxiliary = Auxiliary(scheduler.disagg_metadata_buffers, config.vocab_size)
    pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
    refuse_dspark(versions.server_options(), pool)
    shard = _shard(scheduler, runner)
    states = getattr(scheduler.req_to_token_pool, "mamba_pool", None)
    draft = _draft(queue, pool)
    regions, layout = share_pool(pool, shard, states, draft)
    # A drafter with no cache of its own computes no page.
    drafters = scheduler.draft_worker._draft_model_runners() if draft else ()
    by_runner = {id(model.runner): model for model in models}
    counted = [by_runner[id(one)] for one in (runner, *drafters)]
    updates = Updates(scheduler, counted, versions.server_options(), settings, _gather)

    index, count = _place_of_replica(parallel)
    if index == layout.rank == 0:
        versions.warn_if_untested()
    world = parallel.world_group
    # A restarted engine has another id, so nothing that its predecessor left can meet it.
    start, bootstrap = world.broadcast_object((secrets.token_hex(6), _bootstrap_address()), src=0)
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
        timeout=settings.attach_timeout,
    )
    ranks = sorted(_gather(world.cpu_group, (index, layout.rank, rank.address)))
    replica = directory.Replica(engine_id, [address for of, _, address in ranks if of == index])
    if mode == "prefill" and layout.rank == 0:
        directory.register(bootstrap, replica, index, count, settings.attach_timeout)
    logger.info(
        "kvferry: attached rank %d of %d as %s for the model %r",
        layout.rank,
        layout.num_ranks,
        engine_id,
        model,
    )
    overlapped, pipelined = versions.overlaps(scheduler), shard.pp_size > 1
    # Only these two loops run their passes on a stream of their own.
    stream = runner.forward_stream if overlapped or pipelined else None
    if overlapped and pool.device == "cpu":
        # To send a cached prefix early, SGLang may record a CUDA event whatever the device.
        os.environ["SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX"] = "0"
    manager = Manager(
        rank=rank,
        page_size=pool.page_size,
        lists=BlockLists.for_layout(layout),
        rooms=Rooms(updates.epochs),
        auxiliary=auxiliary,
        fence=partial(tensors.fence, torch.device(pool.device), stream),
        gather=partial(_gather, parallel.attn_tp_group.cpu_group),
        replica=replica,
        replica_index=index,
        replica_count=count,
        pipelined=pipelined,
        stages=_stages(parallel) if pipelined and versions.FIRST_STAGE_DECIDES else None,
        overlapped=overlapped,
    )
    return manager, updates


def _shard(scheduler: Any, runner: Any) -> Shard:
    parallel = runtime_context.get_parallel()
    return Shard(
        layers=runner.model_config.num_attention_layers,
        heads=read_heads(runner.model),
        latents=read_latents(runner.model),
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
