"""The ``events`` setting: switches on an engine's KV events, and feeds them to the relay.

The scheduler publishes on a private socket beside the sidecar's, and the first worker has the
sidecar follow it. A publisher from ``--kv-events-config`` still gets every event as before.
"""

from __future__ import annotations

import logging
import time
from typing import Any

from kvferry.adapters import relayed_events
from kvferry.errors import Error
from kvferry.events import Events

logger = logging.getLogger("vllm.kvferry")

_KEYS = {"publish", "replay", "topic"}


def read_events(vllm_config: Any, setting: object, socket: str) -> Events | None:
    """What the first worker attaches with. None if events were not asked for, or cannot flow."""
    if setting is None:
        return None
    chosen = {"publish": setting} if isinstance(setting, str) else setting
    if (
        not isinstance(chosen, dict)
        or not {"publish"} <= set(chosen) <= _KEYS
        or not all(isinstance(value, str) for value in chosen.values())
    ):
        raise Error(
            f'"events" in kv_connector_extra_config is {setting!r}; it must be a ZMQ endpoint, or '
            '{"publish": ENDPOINT} with an optional "replay" and "topic"'
        )
    own = vllm_config.kv_events_config
    if not vllm_config.cache_config.enable_prefix_caching:
        logger.warning(
            "kvferry: no KV events will flow, because prefix caching is off; routers will take "
            'this engine to have nothing cached. Pass --enable-prefix-caching, or drop "events"'
        )
        return None
    if own is not None and not own.enable_kv_cache_events:
        logger.warning(
            "kvferry: no KV events will flow, because --kv-events-config has "
            'enable_kv_cache_events off. Turn it on, remove that option, or drop "events"'
        )
        return None
    taken = (own.endpoint, own.replay_endpoint) if own and own.publisher != "null" else ()
    for endpoint in (chosen["publish"], chosen.get("replay")):
        if endpoint and endpoint in taken:
            raise Error(f'"events" and --kv-events-config both name {endpoint}; change one of them')

    dp_rank = vllm_config.parallel_config.data_parallel_index
    topic = chosen.get("topic", own.topic if own else "")
    return relayed_events(socket, chosen["publish"], chosen.get("replay"), topic, dp_rank)


class Tap:
    """Copies the events that the scheduler takes from its cache manager after each step."""

    def __init__(self, manager: Any, events: Events, dp_rank: int) -> None:
        import zmq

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
        take_events = manager.take_events

        def take_and_publish() -> Any:
            taken = take_events()
            if taken:
                self._publisher.publish(KVEventBatch(time.time(), list(taken), dp_rank))
            return taken

        manager.take_events = take_and_publish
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
        "KVCacheManager.take_events": hasattr(manager, "take_events"),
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
