"""How long a load still takes after its prompt's last chunk is ready, beside a whole load.

Run it as `.venv/bin/python benchmarks/overlap.py`, after scripts/setup. A sleep stands for the
computing of each chunk, and lasts twice as long as that chunk's share of a whole load.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from contextlib import closing

import numpy as np

import kvferry
from compare.ferry import Ferry
from compare.workload import BLOCK_TOKENS, Memory, Workload

PAGE_BYTES = 32 << 10


def after_last_chunk(pair: Ferry, work: Workload, seed: int, chunks: int, pause: float) -> float:
    source, target = (blocks.tolist() for blocks in work.blocks(seed))
    tokens = list(range(len(source) * BLOCK_TOKENS))
    ticket = kvferry.new_ticket("kv_producer", [pair.producer.address], len(tokens))
    future = pair.consumer.load("request", ticket, target, tokens)
    pair.producer.offer("request", ticket, [], tokens, ready_tokens=0)
    for chunk in range(1, chunks + 1):
        time.sleep(pause)
        started = time.perf_counter()
        pair.producer.extend("request", source, len(tokens) * chunk // chunks)
    outcome = future.result()
    elapsed = time.perf_counter() - started
    if outcome.status != "loaded":
        raise RuntimeError(outcome)
    while not pair.producer.poll_released():
        time.sleep(0.0005)
    return elapsed


def measure(transport: str, work: Workload, chunks: int, rounds: int) -> list[tuple[float, float]]:
    """Each round's whole load, and its wait after the last chunk. Every byte is checked."""
    source, target = (
        Memory(region).bytes.view(np.uint64).reshape(-1, PAGE_BYTES // 8)
        for region in (work.source, work.target)
    )

    def check_and_clear(seed: int) -> None:
        for offered, wanted in zip(*work.pages(seed), strict=True):
            if not np.array_equal(source[offered], target[wanted]):
                raise RuntimeError(f"{transport} moved the wrong bytes")
            target[wanted] = 0

    times = []
    with closing(Ferry(transport, work, {"UCX_TLS": "tcp"})) as pair:
        for seed in range(1 + rounds):
            whole = pair.time(seed)
            check_and_clear(seed)
            times.append((whole, after_last_chunk(pair, work, seed, chunks, 2 * whole / chunks)))
            check_and_clear(seed)
    return times[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--load-mib", type=int, default=512)
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if min(args.load_mib, args.chunks, args.rounds) < 1:
        parser.error("each number must be at least 1")
    os.environ["UCX_NET_DEVICES"] = "lo"

    load_bytes = args.load_mib << 20
    source, target = (kvferry.HostRegion.allocate(2 * load_bytes) for _ in range(2))
    Memory(source).bytes[:] = np.frombuffer(np.random.default_rng(0).bytes(source.size), np.uint8)
    work = Workload(PAGE_BYTES, load_bytes, source, target)
    print("| Transport | A whole load, ms | After the last chunk, ms | Ratio |\n|---|---|---|---|")
    for transport in ("local", "tcp", "nixl"):
        times = measure(transport, work, args.chunks, args.rounds)
        whole, after = (statistics.median(column) * 1e3 for column in zip(*times, strict=True))
        ratio = statistics.median(after / whole for whole, after in times)
        print(f"| `{transport}` | {whole:.1f} | {after:.1f} | {ratio:.1%} |")


if __name__ == "__main__":
    main()
