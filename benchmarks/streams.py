"""The Python client's own gRPC stream against grpcio's, on real sidecars.

Run it as `.venv/bin/python benchmarks/streams.py`, after scripts/setup.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import kvferry
from caller import IDLE_SECONDS, tiny_cells
from compare.ferry import Ferry
from compare.workload import BLOCK_TOKENS
from kvferry.v1 import worker_pb2 as pb

ROUNDS, BURST = 10, 30
FORKS = 20
QUIET_SECONDS = 5
#: Each contender's class, and the library that only it needs.
CONTENDERS = {
    "kvferry": ("kvferry.client.stream", "Stream", "h2.connection"),
    "grpcio": ("compare.grpcio_stream", "GrpcioStream", "grpc"),
}
# A sidecar answers a lookup for an unknown engine at once.
_LOOKUP = [pb.Lookup(id=1, engine_id="nobody").SerializeToString()]


def stream_class(name: str) -> Any:
    module, kind, _ = CONTENDERS[name]
    return getattr(__import__(module, fromlist=[kind]), kind)


def open_stream(name: str, socket: str) -> Any:
    return stream_class(name)(socket, "/kvferry.v1.Worker/Lookups", 5)


def round_trip(stream: Any) -> None:
    stream.send(_LOOKUP)
    if stream.receive() is None:
        raise RuntimeError(f"the stream ended: {stream.details}")


def timed(call: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    call(*arguments)
    return (time.perf_counter() - started) * 1e6


def loads(pair: Ferry, pause: float) -> tuple[list[float], list[float]]:
    """The microseconds of each one-block load, and those that its caller spent in the call."""
    tokens, address = list(range(BLOCK_TOKENS)), pair.producer.address
    tickets = [kvferry.new_ticket("kv_producer", [address], BLOCK_TOKENS) for _ in range(BURST)]
    for n, ticket in enumerate(tickets):
        pair.producer.offer(str(n), ticket, [n], tokens)
    time.sleep(0.01)
    whole, in_call = [], []
    for n, ticket in enumerate(tickets):
        if pause:
            time.sleep(pause)
        started = time.perf_counter()
        future = pair.consumer.load(str(n), ticket, [n], tokens)
        in_call.append((time.perf_counter() - started) * 1e6)
        if future.result().status != "loaded":
            raise RuntimeError(future.result())
        whole.append((time.perf_counter() - started) * 1e6)
    released = 0
    while (released := released + len(pair.producer.poll_released())) < BURST:
        time.sleep(0.0005)
    return whole, in_call


def race(pair: Ferry, stream: Any, times: dict[str, list[float]]) -> None:
    times["A message and its answer, back to back, µs"] += [
        timed(round_trip, stream) for _ in range(BURST)
    ]
    for when, pause in (("back to back", 0), ("from idle", IDLE_SECONDS)):
        whole, in_call = loads(pair, pause)
        times[f"A load of one block, {when}, µs"] += whole
        times[f"The caller's time in it, {when}, µs"] += in_call


def child_works(name: str, socket: str) -> bool:
    """Whether a forked child can open a stream of its own, and be answered within a second."""
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(1)
            round_trip(open_stream(name, socket))
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def alone(name: str, socket: str) -> None:
    """What needs a process in which the other contender has never run. Prints a line for each."""

    def report(row: str, value: object) -> None:
        print(json.dumps([row, value]), flush=True)

    def threads() -> int:
        return len(os.listdir("/proc/self/task"))

    before = threads()
    stream = open_stream(name, socket)
    round_trip(stream)
    report("Threads besides the reader", threads() - before)

    def keep_asking() -> None:
        stream.receive()
        with contextlib.suppress(RuntimeError):
            while not stop.wait(0.001):
                round_trip(stream)
            survived.set()

    stop, survived = threading.Event(), threading.Event()
    reader = threading.Thread(target=keep_asking, daemon=True)
    reader.start()
    started = time.process_time()
    time.sleep(QUIET_SECONDS)
    report("Idle CPU, of a core", f"{(time.process_time() - started) / QUIET_SECONDS:.3%}")

    stream.send(_LOOKUP)
    worked = sum(child_works(name, socket) for _ in range(FORKS))
    report(f"Forked children whose own stream works, of {FORKS}", worked)
    stop.set()
    report("The parent's stream outlives the forks", "yes" if survived.wait(2) else "no")
    os._exit(0)


def run_alone(name: str, socket: str) -> dict[str, object]:
    command = [sys.executable, __file__, name, socket]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            output, _ = process.communicate(timeout=QUIET_SECONDS + FORKS + 15)
        except subprocess.TimeoutExpired:
            process.kill()
            output, _ = process.communicate()
    return dict(map(json.loads, output.splitlines()))


def import_ms(module: str) -> float:
    """On top of the libraries that either would need."""
    code = (
        "import time, logging, concurrent.futures, numpy, google.protobuf.descriptor_pool; "
        f"t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    )
    runs = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    return statistics.median(runs) * 1e3


def main() -> None:
    columns: dict[str, dict[str, object]] = {}
    with ExitStack() as stack:
        racers = []
        for name in CONTENDERS:
            with mock.patch("kvferry.client.link.Stream", stream_class(name)):
                pair = tiny_cells(stack, BURST * BLOCK_TOKENS)
            stream = stack.enter_context(contextlib.closing(open_stream(name, pair.sockets[0])))
            racers.append((name, pair, stream, defaultdict[str, list[float]](list)))
        # They take turns at going first, so that neither always finds the caches warm.
        for turn in range(ROUNDS):
            for _, pair, stream, times in racers[:: 1 if turn % 2 else -1]:
                race(pair, stream, times)
        for name, pair, _, times in racers:
            columns[name] = {row: round(statistics.median(each)) for row, each in times.items()}
            columns[name]["Importing its library, ms"] = round(import_ms(CONTENDERS[name][2]))
            columns[name] |= run_alone(name, pair.sockets[0])

    print(f"| Medians | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for row in columns["kvferry"]:
        cells = (str(column.get(row, "it hung or crashed")) for column in columns.values())
        print(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        alone(*sys.argv[1:])
    else:
        main()
