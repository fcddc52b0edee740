"""What a load waits for besides its bytes: round trips, first contact, and other loads.

Run it as `.venv/bin/python benchmarks/waits.py`, after scripts/setup.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from multiprocessing.sharedctypes import Synchronized
from multiprocessing.synchronize import Event
from queue import SimpleQueue
from statistics import median

import kvferry
from compare.delay import Delay
from compare.ferry import Ferry, attach
from compare.workload import BLOCK_TOKENS, LAYERS, Workload

PAGE = 4096
BLOCK = LAYERS * PAGE
ROUND_TRIP = 0.05
ROUNDS = 7
#: Between small loads, both alone and beside others.
PAUSE = 0.005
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


def crowd(
    sockets: list[str], count: int, size: int, wanted: Event, running: Synchronized[int]
) -> None:
    """Keeps ``count`` loads of ``size`` bytes running for as long as they are ``wanted``.

    It has a process of its own, so that the timed loads do not wait for its interpreter.
    """
    work, blocks = workload(PAGE, size, count * size), size // BLOCK
    producer, consumer = attach(sockets, work, "crowd-")
    tokens = kvferry.Tokens(range(blocks * BLOCK_TOKENS))
    ended: SimpleQueue[tuple[int, kvferry.Outcome]] = SimpleQueue()
    names = map(str, itertools.count())

    def start(place: int) -> None:
        name, ids = next(names), list(range(place * blocks, (place + 1) * blocks))
        ticket = kvferry.new_ticket("crowd-kv_producer", [producer.address], len(tokens))
        producer.offer(name, ticket, ids, tokens)
        load = consumer.load(name, ticket, ids, tokens)
        load.add_done_callback(lambda load: ended.put((place, load.result())))

    while wanted.wait():
        for place in range(count):
            start(place)
        running.value = count
        while running.value:
            place, outcome = ended.get()
            if outcome.status != "loaded":
                raise RuntimeError(outcome)
            producer.poll_released()
            if wanted.is_set():
                start(place)
            else:
                running.value -= 1


def beside(transport: str, count: int, size: int) -> float:
    context = multiprocessing.get_context("spawn")
    wanted, running = context.Event(), context.Value("i", 0)
    times: dict[bool, list[float]] = {False: [], True: []}
    with closing(Ferry(transport, workload(PAGE, BLOCK, 64 * BLOCK), ENV)) as pair:
        others = context.Process(target=crowd, args=(pair.sockets, count, size, wanted, running))
        others.start()
        try:
            for is_busy in [True, False] * ROUNDS:
                wanted.set() if is_busy else wanted.clear()
                while running.value != count * is_busy:
                    if not others.is_alive():
                        raise RuntimeError("the other loads have failed")
                    time.sleep(PAUSE)
                times[is_busy] += [pair.time(seed, pause=PAUSE) for seed in range(40)]
        finally:
            others.kill()
    return median(times[True]) / median(times[False])


def beside_other_loads() -> Figures:
    crowds = {"a 1 GiB load": (1, 1 << 30), "64 loads of 4 MiB": (64, 4 << 20)}
    return {
        f"One block beside {name}, against alone: `{transport}`": beside(transport, *loads)
        for name, loads in crowds.items()
        for transport in ("tcp", "nixl")
    }


CASES = {
    case.__name__: case for case in (round_trips, long_link, first_contact, beside_other_loads)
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
