"""What the connector's two halves send each other through vLLM."""

from __future__ import annotations

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvferry.vllm.commands import Changes, Command


@dataclass
class Attached(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """From each worker, once."""

    engine_id: str
    #: By rank: this worker's, and those of the workers whose handshakes vLLM takes for the same.
    addresses: dict[int, str]


@dataclass
class Step(KVConnectorMetadata):  # type: ignore[misc]
    """To every worker, with each step."""

    commands: list[Command]
    #: Those that the engine has accepted and not finished.
    requests: int = 0
    #: Counts an engine's steps, if it makes offers.
    number: int | None = None
    changes: Changes | None = None


@dataclass
class Report(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """What workers tell the scheduler's half after a step, beside what they tell vLLM."""

    #: These two are as in `Ends`.
    grown: list[str] = field(default_factory=list)
    kept: list[tuple[str, int]] = field(default_factory=list)
    shares_wait: bool = False
    #: Whether a worker has loaded weights or an adapter, and must be asked what it has.
    has_news: bool = False

    def aggregate(self, other: Report) -> Report:
        return Report(
            self.grown + other.grown,
            self.kept + other.kept,
            self.shares_wait or other.shares_wait,
            self.has_news or other.has_news,
        )
