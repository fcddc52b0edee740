"""The KV event publisher named ``kvferry``, whose endpoints the sidecar binds.

The scheduler publishes on a private socket beside the sidecar's, which the relay follows.
"""

from __future__ import annotations

from typing import Any

from sglang.srt.disaggregation.kv_events import ZmqEventPublisher

from kvferry.adapters import relayed_events
from kvferry.client.events import Events
from kvferry.sglang import versions
from kvferry.sglang.log import logger


class Publisher:
    def __init__(
        self,
        socket: str,
        *,
        attn_dp_rank: int,
        endpoint: str,
        replay_endpoint: str | None,
        topic: str,
        bind: bool | None = None,
        **limits: int,
    ) -> None:
        self.events = relayed_events(socket, endpoint, replay_endpoint, topic, attn_dp_rank)
        self._dp_rank = attn_dp_rank
        # Rank 0 leaves the endpoints as they are. Each batch names the true rank.
        self._source = ZmqEventPublisher(
            0, self.events.source, self.events.source_replay, topic=topic, **limits
        )

    def publish(self, batch: Any) -> None:
        batch.attn_dp_rank = self._dp_rank
        self._source.publish(batch)

    def shutdown(self) -> None:
        self._source.shutdown()

    def describe_local_source(self, block_size: int) -> None:
        return None


def events_of(scheduler: Any) -> Events | None:
    """What this rank attaches with. SGLang gives only a cache's first rank a publisher."""
    publisher = versions.event_publisher(scheduler)
    if not isinstance(publisher, Publisher):
        return None
    if versions.shares_prefixes(scheduler.tree_cache):
        logger.info("kvferry: the sidecar publishes KV events at %s", publisher.events.publish)
    else:
        logger.warning(
            "kvferry: no KV events will flow, because the radix cache is off; a decode engine "
            "needs --disaggregation-decode-enable-radix-cache"
        )
    return publisher.events


def flush(scheduler: Any) -> None:
    """While it decodes, SGLang does this only with its periodic log line."""
    scheduler.kv_events_publisher.publish_kv_events()
