"""What kvferry costs when there is little to move, beside an empty gRPC call in the same run.

Run it as `.venv/bin/python benchmarks/latency.py`, after scripts/setup.
"""

from __future__ import annotations

import os
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from typing import Any

import kvferry
from compare.ferry import Ferry
from compare.workload import BLOCK_TOKENS, LAYERS, Workload
from kvferry.admin import open_channel

ROUNDS = 300
BURST = 30
IDLE_SECONDS = 10


def ferry(stack: ExitStack, transport: str, page_bytes: int, blocks: int) -> Ferry:
    """Ranks with pools of ``blocks`` blocks, set to load one."""
    source, target = (kvferry.HostRegion.allocate(blocks * LAYERS * page_bytes) for _ in range(2))
    work = Workload(page_bytes, LAYERS * page_bytes, source, target)
    return stack.enter_context(closing(Ferry(transport, work, {"UCX_TLS": "tcp"})))


def engine_thread(pair: Ferry, tokens: int) -> tuple[float, float]:
    """The time that the caller spends in `offer`, and in `load`."""
    token_ids, blocks = list(range(1000, 1000 + tokens)), list(range(tokens // BLOCK_TOKENS))
    ticket = kvferry.new_ticket("kv_producer", [pair.producer.address], tokens)
    started = time.perf_counter()
    pair.producer.offer("request", ticket, blocks, token_ids)
    offered = time.perf_counter() - started
    time.sleep(0.001)
    started = time.perf_counter()
    future = pair.consumer.load("request", ticket, blocks, token_ids)
    submitted = time.perf_counter() - started
    if future.result().status != "loaded":
        raise RuntimeError(future.result())
    while not pair.producer.poll_released():
        time.sleep(0.0005)
    return offered, submitted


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


def engine_thread_burst(pair: Ferry, tokens: int) -> tuple[list[float], list[float]]:
    """The same as `engine_thread`, for calls that follow each other with no pause."""
    token_ids, span = list(range(1000, 1000 + tokens)), tokens // BLOCK_TOKENS
    tickets = [
        kvferry.new_ticket("kv_producer", [pair.producer.address], tokens) for _ in range(BURST)
    ]
    times: tuple[list[float], list[float]] = [], []
    futures = []
    calls: list[Any] = [pair.producer.offer, pair.consumer.load]
    for call, spent in zip(calls, times, strict=True):
        for n, ticket in enumerate(tickets):
            blocks = list(range(n * span, (n + 1) * span))
            started = time.perf_counter()
            futures.append(call(str(n), ticket, blocks, token_ids))
            spent.append(time.perf_counter() - started)
    if any(future.result().status != "loaded" for future in futures if future):
        raise RuntimeError("a load failed")
    wait_released(pair)
    return times


def wait_released(pair: Ferry) -> None:
    released = 0
    while (released := released + len(pair.producer.poll_released())) < BURST:
        time.sleep(0.0005)


def cpu_seconds(pid: int) -> float:
    """From the clock that clock_getcpuclockid(3) gives for a process."""
    return time.clock_gettime(~pid << 3 | 2)


def main() -> None:
    times: dict[str, list[float]] = defaultdict(list)
    bursts: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as stack:
        pairs = {name: ferry(stack, name, 4096, 64) for name in ("tcp", "nixl", "local")}
        tiny_cells = ferry(stack, "tcp", BLOCK_TOKENS, 128_000 // BLOCK_TOKENS)
        channel = stack.enter_context(open_channel(pairs["tcp"].sockets[1]))
        ping: Any = channel.unary_unary("/kvferry.v1.Admin/Ping")
        for seed in range(ROUNDS):
            # Like each load, it starts from an idle sidecar.
            time.sleep(0.002)
            started = time.perf_counter()
            ping(b"")
            times["an empty gRPC call"].append(time.perf_counter() - started)
            for name, pair in pairs.items():
                times[f"a load of one block (128 KiB), {name}"].append(pair.time(seed))
            for tokens in (4096, 128_000) if seed % 10 == 0 else (4096,):
                for call, spent in zip(
                    ("offer", "load"), engine_thread(tiny_cells, tokens), strict=True
                ):
                    times[f"the caller's time in {call}, {tokens:,} tokens"].append(spent)
        for _ in range(ROUNDS // BURST):
            for _ in range(BURST):
                started = time.perf_counter()
                ping(b"")
                bursts["an empty gRPC call"].append(time.perf_counter() - started)
            for name, pair in pairs.items():
                bursts[f"a load of one block (128 KiB), {name}"] += burst(pair)
            for call, each in zip(
                ("offer", "load"), engine_thread_burst(tiny_cells, 4096), strict=True
            ):
                bursts[f"the caller's time in {call}, 4,096 tokens"] += each

        sidecar = pairs["nixl"].sidecars[1].pid
        before = cpu_seconds(sidecar)
        time.sleep(IDLE_SECONDS)
        idle = (cpu_seconds(sidecar) - before) / IDLE_SECONDS

    for title, table in (("After 2 ms idle", times), ("Back to back", bursts)):
        empty = statistics.median(table["an empty gRPC call"])
        print(f"\n| {title} | Median, microseconds | Empty calls |\n|---|---|---|")
        for name, samples in table.items():
            median = statistics.median(samples)
            print(f"| {name} | {median * 1e6:.0f} | {median / empty:.2f} |")
    print(f"\nAn idle sidecar with NIXL and a rank attached uses {idle:.3%} of a core.")


if __name__ == "__main__":
    os.environ["UCX_NET_DEVICES"] = "lo"
    main()
