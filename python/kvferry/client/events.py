"""An engine's KV events: having the sidecar relay them, and reading them from it."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict, dataclass

from kvferry.client.admin import SocketPath, replies
from kvferry.v1 import events_pb2, worker_pb2

#: The annotation of a request that decode should prefill itself.
BYPASS_REMOTE_PREFILL = "x-bypass-remote-prefill"


@dataclass(frozen=True)
class Events:
    """ZMQ endpoints, each ``tcp://HOST:PORT`` or ``ipc://PATH`` as the sidecar sees it."""

    #: The engine's publisher. Without one, send the batches with `Rank.publish_events`.
    source: str | None = None
    #: Where the sidecar binds the routers' publisher, and their replay socket. With ``>`` before
    #: its endpoint, the publisher connects to a router that binds.
    publish: str | None = None
    replay: str | None = None
    #: The engine's replay socket, from which gaps are mended.
    source_replay: str | None = None
    #: The topic of a worker's batches, and of the relay's own until the source has shown one.
    topic: str = ""

    def encode(self) -> worker_pb2.EventsConfig:
        return worker_pb2.EventsConfig(**asdict(self))


@dataclass(frozen=True)
class EventBatch:
    sequence: int
    topic: bytes
    #: msgpack ``[timestamp, events, dp_rank]``.
    payload: bytes
    #: The engine's logical block size.
    block_size: int
    #: Whether this clears the view and stores every block, in place of all earlier batches.
    snapshot: bool


def subscribe(
    socket: SocketPath,
    engine_id: str,
    from_sequence: int | None = None,
    timeout: float | None = None,
) -> Generator[EventBatch, None, None]:
    """An engine's batches as they come, from ``from_sequence`` on or else from a snapshot on.

    ``timeout`` bounds the whole subscription. Its end, like the sidecar's, raises `Error`.
    """
    request = events_pb2.Subscription(engine_id=engine_id, from_sequence=from_sequence)
    with closing(replies(socket, "Events/Subscribe", request, timeout)) as messages:
        for got in map(events_pb2.EventBatch.FromString, messages):
            yield EventBatch(got.sequence, got.topic, got.payload, got.block_size, got.snapshot)
