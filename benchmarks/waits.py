"""What a load waits for besides its bytes: round trips, first contact, and other loads.

Run it as `.venv/bin/python benchmarks/waits.py`, after scripts/setup.
"""

from __future__ import annotations

import argparse
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from statistics import median

import kvferry
from compare.delay import Delay
from compare.ferry import Ferry
from compare.workload import BLOCK_TOKENS, LAYERS, Workload

PAGE = 4096
BLOCK = LAYERS * PAGE
ROUND_TRIP = 0.05
ROUNDS = 7
ENV = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}

Figures = dict[str, float]


def workload(page_bytes: int, load_bytes: int, pool_bytes: int) -> Workload:
    source, target = (kvferry.HostRegion.allocate(pool_bytes) for _ in range(2))
    return Workload(page_bytes, load_bytes, source, target)


@contextmanager
def far_apart(work: Workload) -> Iterator[Ferry]:
    with (
        closing(Ferry("tcp", work, ENV)) as pair,
        closing(Delay(pair.address, ROUND_TRIP)) as delay,
    ):
        pair.address = delay.address
        yield pair


def round_trips() -> Figures:
    work, first, warm = workload(PAGE, BLOCK, 64 * BLOCK), [], []
    for _ in range(3):
        with far_apart(work) as pair:
            first.append(pair.time(0))
            warm += [pair.time(seed) for seed in range(3)]
    return {
        "One block at a 50 ms round trip, in round trips: warm": median(warm) / ROUND_TRIP,
        "The same, as the first load from a peer": median(first) / ROUND_TRIP,
    }


@contextmanager
def plain_socket(size: int) -> Iterator[Callable[[], float]]:
    """A kept connection that answers one byte with ``size`` contiguous ones."""
    answer, received = os.urandom(size), bytearray(size)

    def serve() -> None:
        with listener.accept()[0] as connection:
            while connection.recv(1):
                connection.sendall(answer)

    def ask() -> float:
        started = time.perf_counter()
        client.sendall(b"?")
        if client.recv_into(received, size, socket.MSG_WAITALL) != size:
            raise RuntimeError("the plain socket's answer was cut short")
        return time.perf_counter() - started

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(Delay(f"127.0.0.1:{listener.getsockname()[1]}", ROUND_TRIP)) as delay,
        socket.create_connection(("127.0.0.1", int(delay.address.split(":")[1]))) as client,
    ):
        threading.Thread(target=serve, daemon=True).start()
        yield ask


def long_link() -> Figures:
    size = 64 << 20
    with far_apart(workload(32 << 10, size, 4 * size)) as pair, plain_socket(size) as ask:
        # The first rounds make the connections, and let the window find its size.
        ratios = [pair.time(seed) / ask() for seed in range(3 + ROUNDS)][3:]
    return {"64 MiB at a 50 ms round trip, against a plain socket": median(ratios)}


def first_contact() -> Figures:
    work, figures = workload(PAGE, BLOCK, 64 * BLOCK), {}
    for transport in ("nixl", "tcp"):
        ratios = []
        for _ in range(ROUNDS):
            with closing(Ferry(transport, work, ENV)) as pair:
                # Every load queues alike, so that all of them find the sidecars equally idle.
                first, *warm = [pair.time(seed, held_for=0.1) for seed in range(4)]
                ratios.append(first / median(warm))
        name = f"The first load of one block after a `hold`, against a warm one: `{transport}`"
        figures[name] = median(ratios)
    return figures


def beside_a_large_load() -> Figures:
    size = 1 << 30
    pools, figures = workload(PAGE, BLOCK, size + 64 * BLOCK), {}
    blocks = list(range(64, 64 + size // BLOCK))
    tokens = list(range(len(blocks) * BLOCK_TOKENS))
    for transport in ("tcp", "nixl"):
        alone: list[float] = []
        beside: list[float] = []
        with closing(Ferry(transport, pools, ENV)) as pair:
            # The small loads keep to the blocks that the large one leaves.
            pair.work = replace(pools, source=replace(pools.source, size=64 * BLOCK))
            for _ in range(ROUNDS):
                alone += [pair.time(seed) for seed in range(30)]
                ticket = kvferry.new_ticket("kv_producer", [pair.address], len(tokens))
                pair.producer.offer("large", ticket, blocks, tokens)
                large = pair.consumer.load("large", ticket, blocks, tokens)
                time.sleep(0.02)
                while (seconds := pair.time(len(beside))) and not large.done():
                    beside.append(seconds)
                if large.result().status != "loaded":
                    raise RuntimeError(large.result())
                time.sleep(0.02)
                pair.producer.poll_released()
        name = f"One block beside a 1 GiB load, against alone: `{transport}`"
        figures[name] = median(beside) / median(alone)
    return figures


CASES = {
    case.__name__: case for case in (round_trips, long_link, first_contact, beside_a_large_load)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, action="append", help="run only this case")
    args = parser.parse_args()
    print("| Case | Ratio |\n|---|---|")
    for case in args.only or CASES:
        for name, figure in CASES[case]().items():
            print(f"| {name} | {figure:.2f} |", flush=True)


if __name__ == "__main__":
    main()
