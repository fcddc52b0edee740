"""Leaving the sidecar its room beside an extensible cache, which takes what is free after warm-up.

The sidecar has its share from before vLLM plans the warm-up until it has measured. vLLM then caps
torch's allocator, so the share stays free for a sidecar that restarts. A worker's connector is made
only after all that, so the plugin starts this.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from kvferry.client.errors import Error
from kvferry.client.room import hold_room
from kvferry.vllm.patches import Patch, Watch
from kvferry.vllm.settings import read_sidecar
from kvferry.vllm.siblings import own_extra_config

logger = logging.getLogger("vllm.kvferry")


def leave_room() -> None:
    Watch().before(Patch.PLAN_CACHE, _planning)


def _planning(wrapper: Any, *_: object, **__: object) -> None:
    from vllm.platforms import current_platform

    config, worker = wrapper.vllm_config, wrapper.worker
    extra = own_extra_config(config.kv_transfer_config)
    if extra is None or not getattr(config.cache_config, "enable_extensible_kv_cache", False):
        return
    socket, timeout = read_sidecar(extra)
    logger.info("kvferry: asking the sidecar at %s to take its share of the GPU", socket)
    free, held = current_platform.free_device_memory(worker.device), contextlib.ExitStack()
    rank = held.enter_context(hold_room(socket, worker.device.index, timeout))
    # vLLM would charge the share to --gpu-memory-utilization, but only at a sidecar's first engine.
    worker.init_free_memory -= max(0, free - current_platform.free_device_memory(worker.device))

    def warming_up(warm_up: Callable[[], object]) -> object:
        with held:
            measured = warm_up()
            if not rank.attached:
                raise Error(
                    f"the sidecar at {socket} was down when vLLM measured the free memory, so the "
                    "KV cache would leave it no room; start the engine again once it is up"
                )
        return measured

    watch = Watch()
    held.callback(watch.close)
    watch.around(Patch.WARM_UP, warming_up, on=worker)
