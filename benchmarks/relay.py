"""What the event relay adds to the delay of a batch, and whether it loses any under load.

A publisher on libzmq, as in the engines, sends batches at a steady rate. A subscriber in another
process reads them from the publisher itself, or through a sidecar, in alternating rounds. Each
batch stores four blocks of 16 tokens and removes four older ones. Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
import zmq

import kvferry

BINARY = Path(__file__).resolve().parents[1] / "target/release/kvferry"
BLOCKS, BLOCK_TOKENS, STORED_BATCHES = 4, 16, 5000
MAX_RATIO, LOAD_RATE = 3.0, 10_000
#: vLLM's default. A subscriber is given the same.
HIGH_WATER_MARK = 100_000


def free_endpoint() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def subscribe(endpoint: str, count: int, results: Connection) -> None:
    """Sends back the delay of each batch that came in order."""
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber:
        subscriber.rcvhwm, subscriber.rcvtimeo = HIGH_WATER_MARK, 10_000
        subscriber.subscribe(b"")
        subscriber.connect(endpoint)
        delays: list[float] = []
        last = -1
        while len(delays) < count and subscriber.poll(10_000):
            _, sequence, payload = subscriber.recv_multipart()
            arrived = time.monotonic()
            sent, events, _ = msgspec.msgpack.decode(payload)
            if last < 0:
                results.send("subscribed")
            elif len(events) == 2 and int.from_bytes(sequence, "big") == last + 1:
                delays.append(arrived - sent)
            last = int.from_bytes(sequence, "big")
        results.send(delays)


class Publisher:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]]) -> None:
        self.endpoint = free_endpoint()
        self._socket = context.socket(zmq.PUB)
        self._socket.sndhwm, self._socket.linger = HIGH_WATER_MARK, 0
        self._socket.bind(self.endpoint)
        self._sequence = 0

    def send(self, events: list[dict[str, object]]) -> None:
        payload = msgspec.msgpack.encode([time.monotonic(), events, 0])
        self._socket.send_multipart([b"", self._sequence.to_bytes(8, "big"), payload])
        self._sequence += 1

    def events(self) -> list[dict[str, object]]:
        def hashes(batch: int) -> list[int]:
            return [(batch * BLOCKS + n) * 0x9E3779B97F4A7C15 % 2**64 for n in range(BLOCKS)]

        stored = {"type": "BlockStored", "block_hashes": hashes(self._sequence)}
        rest = {"parent_block_hash": None, "block_size": BLOCK_TOKENS, "medium": "GPU"}
        tokens = {"token_ids": list(range(1000, 1000 + BLOCKS * BLOCK_TOKENS))}
        removed = {"type": "BlockRemoved", "block_hashes": hashes(self._sequence - STORED_BATCHES)}
        return [{**stored, **rest, **tokens}, {**removed, "medium": "GPU"}]

    def measure(self, endpoint: str, count: int, rate: float) -> tuple[list[float], float]:
        """The delays seen at ``endpoint``, and the rate that was reached."""
        server = multiprocessing.get_context("forkserver")
        results, theirs = server.Pipe()
        subscriber = server.Process(target=subscribe, args=(endpoint, count, theirs), daemon=True)
        subscriber.start()
        theirs.close()
        while not results.poll(0.01):
            self.send([])
        results.recv()
        start = time.monotonic()
        for n in range(count):
            events = self.events()
            if (early := start + n / rate - time.monotonic()) > 0:
                time.sleep(early)
            self.send(events)
        reached = count / (time.monotonic() - start)
        delays = results.recv()
        subscriber.join()
        return delays, reached


@contextmanager
def relay(source: str) -> Iterator[str]:
    """A sidecar that follows ``source``. Gives the endpoint that it publishes on."""
    with tempfile.TemporaryDirectory() as folder:
        path, publish = f"{folder}/kvferry.sock", free_endpoint()
        command = [str(BINARY), "serve", "--socket", path, "--listen", "127.0.0.1:0"]
        sidecar = subprocess.Popen([*command, "--transport", "tcp"], stderr=subprocess.DEVNULL)
        try:
            with kvferry.attach(
                path,
                engine_id="decode",
                role="kv_consumer",
                model="benchmark",
                layout=kvferry.Layout(1, 1, BLOCK_TOKENS, 64, "bfloat16"),
                num_blocks=1,
                events=kvferry.Events(source, publish),
                timeout=60,
            ):
                yield publish
        finally:
            sidecar.kill()
            sidecar.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of 1,000 batches on each path")
    parser.add_argument("--rate", type=float, default=1000, help="batches a second in a round")
    parser.add_argument("--seconds", type=int, default=10, help="of the run under load")
    args = parser.parse_args()
    if min(args.rounds, args.rate, args.seconds) <= 0:
        parser.error("--rounds, --rate and --seconds must be above 0")

    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}, TCP on loopback")
    with zmq.Context() as context:
        # Each path has its own publisher, so that the relay takes no time from the direct one.
        direct, relayed = Publisher(context), Publisher(context)
        with relay(relayed.endpoint) as endpoint:
            paths = {"direct": (direct, direct.endpoint), "relay": (relayed, endpoint)}
            delays: dict[str, list[float]] = {name: [] for name in paths}
            for _ in range(args.rounds):
                for name, (publisher, at) in paths.items():
                    delays[name] += publisher.measure(at, 1000, args.rate)[0]
            sent = LOAD_RATE * args.seconds
            # A little over, so that the rate reached is not below the target.
            received, reached = relayed.measure(endpoint, sent, LOAD_RATE * 1.05)
        context.destroy()

    for name, values in delays.items():
        median, p99 = statistics.median(values), statistics.quantiles(values, n=100)[98]
        print(f"{name:6}  median {median * 1e6:6.0f} us  99th percentile {p99 * 1e6:6.0f} us")
    ratio = statistics.median(delays["relay"]) / statistics.median(delays["direct"])
    print(f"ratio of medians: {ratio:.2f} (target: at most {MAX_RATIO:g})")
    print(f"at {reached:,.0f} batches a second: {sent - len(received)} of {sent:,} lost")
    return int(ratio > MAX_RATIO or len(received) < sent or reached < LOAD_RATE)


if __name__ == "__main__":
    sys.exit(main())
