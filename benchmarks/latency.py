"""What kvferry costs when there is little to move, beside an empty gRPC call in the same run.

Run it as `.venv/bin/python benchmarks/latency.py`, after scripts/setup.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from typing import Any

import kvferry
from compare.ferry import Ferry
from compare.grpcio_stream import open_channel
from compare.workload import BLOCK_TOKENS, LAYERS, Workload

ROUNDS = 300
BURST = 30
IDLE_SECONDS = 10
AFTER_IDLE, BACK_TO_BACK = "After 2 ms idle", "Back to back"
EMPTY_CALL = "an empty gRPC call"


def ferry(stack: ExitStack, transport: str, page_bytes: int, blocks: int) -> Ferry:
    """Ranks with pools of ``blocks`` blocks, set to load one."""
    source, target = (kvferry.HostRegion.allocate(blocks * LAYERS * page_bytes) for _ in range(2))
    work = Workload(page_bytes, LAYERS * page_bytes, source, target)
    return stack.enter_context(closing(Ferry(transport, work, {"UCX_TLS": "tcp"})))


def burst(pair: Ferry) -> list[float]:
    """The times of one-block loads that follow each other with no pause."""
    tokens, times = list(range(BLOCK_TOKENS)), []
    address = pair.producer.address
    tickets = [kvferry.new_ticket("kv_producer", [address], BLOCK_TOKENS) for _ in range(BURST)]
    for n, ticket in enumerate(tickets):
        pair.producer.offer(str(n), ticket, [n], tokens)
    time.sleep(0.01)
    for n, ticket in enumerate(tickets):
        started = time.perf_counter()
        outcome = pair.consumer.load(str(n), ticket, [n], tokens).result()
        times.append(time.perf_counter() - started)
        if outcome.status != "loaded":
            raise RuntimeError(outcome)
    wait_released(pair)
    return times


def wait_released(pair: Ferry) -> None:
    released = 0
    while (released := released + len(pair.producer.poll_released())) < BURST:
        time.sleep(0.0005)


def cpu_seconds(pid: int) -> float:
    """From the clock that clock_getcpuclockid(3) gives for a process."""
    return time.clock_gettime(~pid << 3 | 2)


class Sidecars:
    """A pair for each transport, and the times that they have taken."""

    def __init__(self, stack: ExitStack) -> None:
        self.pairs = {name: ferry(stack, name, 4096, 64) for name in ("tcp", "nixl", "local")}
        channel = stack.enter_context(open_channel(self.pairs["tcp"].sockets[1]))
        self._ping: Any = channel.unary_unary("/kvferry.v1.Admin/Ping")
        self.times: dict[str, dict[str, list[float]]] = {
            title: defaultdict(list) for title in (AFTER_IDLE, BACK_TO_BACK)
        }

    def _empty_call(self) -> float:
        started = time.perf_counter()
        self._ping(b"")
        return time.perf_counter() - started

    def after_idle(self, seed: int) -> None:
        times = self.times[AFTER_IDLE]
        # Like each load, it starts from an idle sidecar.
        time.sleep(0.002)
        times[EMPTY_CALL].append(self._empty_call())
        for name, pair in self.pairs.items():
            times[f"a load of one block (128 KiB), {name}"].append(pair.time(seed))

    def back_to_back(self) -> None:
        times = self.times[BACK_TO_BACK]
        times[EMPTY_CALL] += [self._empty_call() for _ in range(BURST)]
        for name, pair in self.pairs.items():
            times[f"a load of one block (128 KiB), {name}"] += burst(pair)


def show(title: str, times: dict[str, list[float]]) -> None:
    print(f"\n| {title} | Median, microseconds | Empty calls |\n|---|---|---|")
    empty = statistics.median(times[EMPTY_CALL])
    for name, samples in times.items():
        median = statistics.median(samples)
        print(f"| {name} | {median * 1e6:.0f} | {median / empty:.2f} |")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with ExitStack() as stack:
        sidecars = Sidecars(stack)
        for seed in range(ROUNDS):
            sidecars.after_idle(seed)
        for _ in range(ROUNDS // BURST):
            sidecars.back_to_back()

        pid = sidecars.pairs["nixl"].sidecars[1].pid
        before = cpu_seconds(pid)
        time.sleep(IDLE_SECONDS)
        idle = (cpu_seconds(pid) - before) / IDLE_SECONDS

    for title, times in sidecars.times.items():
        show(title, times)
    print(f"\nAn idle sidecar with NIXL and a rank attached uses {idle:.3%} of a core.")


if __name__ == "__main__":
    os.environ["UCX_NET_DEVICES"] = "lo"
    main()
