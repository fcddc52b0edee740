"""The ``events`` setting: switches on an engine's KV events, and feeds them to the relay.

The scheduler publishes on a private socket beside the sidecar's, and the first worker has the
sidecar follow it. A publisher from ``--kv-events-config`` still gets every event as before.
"""

from __future__ import annotations

import logging
import time
from typing import Any

from kvferry.client.errors import Error
from kvferry.client.events import Events
from kvferry.vllm import patches
from kvferry.vllm.patches import Patch, Watch

logger = logging.getLogger("vllm.kvferry")


class Tap:
    """Copies the events that the scheduler takes from its cache manager after each step."""

    def __init__(self, manager: Any, events: Events, dp_rank: int, watch: Watch) -> None:
        import zmq

        patches.require(patches.Need.EVENTS)
        _check_internals(manager)
        from vllm.distributed.kv_events import KVEventBatch, ZmqEventPublisher

        try:
            # Rank 0 leaves the endpoints as they are. Each batch names the true rank.
            self._publisher = ZmqEventPublisher(
                0, endpoint=events.source, replay_endpoint=events.source_replay, topic=events.topic
            )
        except zmq.ZMQError as error:
            raise Error(
                f"cannot publish KV events at {events.source}: {error}; the engine must be able to "
                "write to the folder of the sidecar's socket"
            ) from None

        def publish(taken: Any) -> None:
            if taken:
                self._publisher.publish(KVEventBatch(time.time(), list(taken), dp_rank))

        watch.after(Patch.TAKE_EVENTS, publish, on=manager)
        manager.enable_kv_cache_events = manager.block_pool.enable_kv_cache_events = True
        logger.info("kvferry: the sidecar publishes this engine's KV events at %s", events.publish)

    def close(self) -> None:
        self._publisher.shutdown()


def _check_internals(manager: Any) -> None:
    """vLLM reads its event settings before it builds a connector, so its internals are needed."""
    from vllm.distributed import kv_events
    from vllm.v1.core.sched import scheduler

    pool = getattr(manager, "block_pool", None)
    needed = {
        "KVCacheManager.enable_kv_cache_events": hasattr(manager, "enable_kv_cache_events"),
        "BlockPool.enable_kv_cache_events": hasattr(pool, "enable_kv_cache_events"),
        "BlockPool.kv_event_queue": hasattr(pool, "kv_event_queue"),
        "KVEventBatch": hasattr(kv_events, "KVEventBatch"),
        "ZmqEventPublisher": hasattr(kv_events, "ZmqEventPublisher"),
        "a Scheduler that calls take_events": any(
            {"kv_cache_manager", "take_events"} <= set(method.__code__.co_names)
            for method in vars(scheduler.Scheduler).values()
            if hasattr(method, "__code__")
        ),
    }
    if missing := [name for name, found in needed.items() if not found]:
        raise Error(
            f'"events" needs {", ".join(missing)}, which this vLLM lacks; drop "events", and '
            "publish with --kv-events-config instead"
        )
