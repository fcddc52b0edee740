"""What the connector reports through vLLM's connector statistics: its log line and ``/metrics``.

Each worker counts its own loads and leases, and vLLM sums them. Unlike the sidecar's metrics, these
include what a lost sidecar cost.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import prometheus_client
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvferry.client.outcome import Outcome
from kvferry.client.ticket import ticket_tokens
from kvferry.vllm.commands import Fetch, Load

# Each counter's help and labels. In the data, a series is its counter and values joined by "/".
_COUNTERS = {
    "loads": ("Loads that have ended, on each worker.", ["status", "reason"]),
    "fetches": ("Fetches that have ended, on each worker.", ["status", "reason"]),
    "tokens": ("Uncached tokens of loads and fetches by their fate, on each worker.", ["fate"]),
    "leases": ("Leases that have ended, on each worker.", ["cause"]),
}
_BUCKETS = [0.00025 * 2**step for step in range(18)]
_MAX_TIMES = 65_536


@dataclass
class Stats(KVConnectorStats):  # type: ignore[misc]
    """``data`` has a count for each series, and under "seconds" the times of whole loads."""

    data: dict[str, Any] = field(default_factory=dict)

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def add(self, key: str, value: int | list[float]) -> None:
        if isinstance(value, list):
            times = self.data.setdefault(key, [])
            times.extend(value[: _MAX_TIMES - len(times)])
        elif value > 0:
            self.data[key] = self.data.get(key, 0) + value

    def aggregate(self, other: KVConnectorStats) -> Stats:
        for key, value in other.data.items():
            self.add(key, value)
        return self

    def reduce(self) -> dict[str, int | float]:
        summary = {key.removesuffix("/none"): value for key, value in sorted(self.data.items())}
        if times := sorted(summary.pop("seconds", [])):
            summary["median load ms"] = round(times[len(times) // 2] * 1e3, 2)
            summary["slowest load ms"] = round(times[-1] * 1e3, 2)
        return summary


class Recorder:
    def __init__(self) -> None:
        self._stats = Stats()

    def load_ended(self, load: Load, outcome: Outcome) -> None:
        add, valid = self._stats.add, max(outcome.valid_tokens, load.cached_tokens)
        add(f"loads/{outcome.status}/{outcome.reason or 'none'}", 1)
        add("tokens/loaded", valid - load.cached_tokens)
        if outcome.status == "loaded":
            # A guess is loaded while prefill is at work, which is not the transfer's time.
            prefill = outcome.seconds["wait_for_offer"] if load.guessed else 0
            add("seconds", [sum(outcome.seconds.values()) - prefill])
        else:
            tokens = ticket_tokens(load.ticket) or len(load.prompt.token_ids)
            add(f"tokens/{outcome.status}", tokens - valid)

    def fetch_ended(self, fetch: Fetch, outcome: Outcome) -> None:
        add = self._stats.add
        add(f"fetches/{outcome.status}/{outcome.reason or 'none'}", 1)
        add("tokens/fetched", outcome.valid_tokens - fetch.cached_tokens)
        add("tokens/cut_short", len(fetch.prompt.token_ids) - outcome.valid_tokens)

    def unused(self, tokens: int) -> None:
        self._stats.add("tokens/unused", tokens)

    def lease_ended(self, cause: str) -> None:
        self._stats.add(f"leases/{cause}", 1)

    def take(self) -> Stats | None:
        """What has happened since the last call, if anything."""
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, Stats()
        return stats


class PromMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(
        self,
        vllm_config: Any,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._counters = {
            name: metric_types[prometheus_client.Counter](
                name=f"vllm:kvferry_{name}", documentation=text, labelnames=labelnames + labels
            )
            for name, (text, labels) in _COUNTERS.items()
        }
        self._seconds = metric_types[prometheus_client.Histogram](
            name="vllm:kvferry_load_seconds",
            documentation="Time of loads that ended as loaded, on each worker.",
            labelnames=labelnames,
            buckets=_BUCKETS,
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for key, value in transfer_stats_data.items():
            name, *labels = key.split("/")
            if name == "seconds":
                for seconds in value:
                    self._seconds.labels(*engine).observe(seconds)
            else:
                self._counters[name].labels(*engine, *labels).inc(value)
