"""kvferry as a contender: real sidecars, timed from the Python `load` call to its outcome."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from pathlib import Path

import kvferry
from compare.workload import BLOCK_TOKENS, Workload

BINARY = Path(__file__).resolve().parents[2] / "target/release/kvferry"


def attach(sockets: list[str], work: Workload, prefix: str = "") -> list[kvferry.Rank]:
    """A producer at the first sidecar, and a consumer at the last."""
    return [
        kvferry.attach(
            socket,
            engine_id=prefix + role,
            role=role,
            model="compare",
            layout=work.layout,
            num_blocks=work.num_blocks,
            regions=[region],
        )
        for socket, role, region in (
            (sockets[0], "kv_producer", work.source),
            (sockets[-1], "kv_consumer", work.target),
        )
    ]


class Ferry:
    """A producer and a consumer, on two sidecars or, for ``local``, on one."""

    def __init__(self, transport: str, work: Workload, env: dict[str, str]) -> None:
        self._transport, self.work = transport, work
        self._folder = tempfile.TemporaryDirectory(prefix="kvf-")
        self.sockets = [f"{self._folder.name}/{n}" for n in range(1 if transport == "local" else 2)]
        flags = ["--listen", "127.0.0.1:0", "--transport", transport.replace("local", "tcp")]
        env = {**os.environ, "KVFERRY_LOG": "warn", **env}
        self.sidecars = [
            subprocess.Popen([BINARY, "serve", "--socket", socket, *flags], env=env)
            for socket in self.sockets
        ]
        self.producer, self.consumer = attach(self.sockets, work)
        #: What tickets name.
        self.address = self.producer.address

    def time(self, seed: int, held_for: float = 0, pause: float = 0.002) -> float:
        source, target = (blocks.tolist() for blocks in self.work.blocks(seed))
        tokens = list(range(len(source) * BLOCK_TOKENS))
        ticket = kvferry.new_ticket("kv_producer", [self.address], len(tokens))
        self.producer.offer("request", ticket, source, tokens)
        if held_for:
            self.consumer.hold("request", ticket, tokens)
            time.sleep(held_for)
        # In a deployment the offer has arrived while the ticket went through the router.
        time.sleep(pause)
        started = time.perf_counter()
        outcome = self.consumer.load("request", ticket, target, tokens).result()
        elapsed = time.perf_counter() - started
        if (outcome.status, outcome.transport) != ("loaded", self._transport):
            raise RuntimeError(f"kvferry did not load over {self._transport}: {outcome}")
        while all(one.request_id != "request" for one in self.producer.poll_released()):
            time.sleep(0.0005)
        return elapsed

    def close(self) -> None:
        for sidecar in self.sidecars:
            sidecar.terminate()
        self.producer.close()
        self.consumer.close()
        for sidecar in self.sidecars:
            sidecar.wait()
        self._folder.cleanup()
