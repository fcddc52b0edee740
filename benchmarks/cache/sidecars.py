"""Sidecars on loopback that name each other in --reuse-from."""

from __future__ import annotations

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import kvferry

BINARY = Path(__file__).resolve().parents[2] / "target/release/kvferry"


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"waited two minutes for {what}")
        time.sleep(0.002)


class Sidecar:
    def __init__(self, stack: ExitStack, address: str, flags: list[str]) -> None:
        self._stack, self.address = stack, address
        self.socket = f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='kvf-'))}/sock"
        command = [str(BINARY), "serve", "--socket", self.socket, "--listen", address, *flags]
        env = os.environ | {
            "KVFERRY_LOG": "error",
            "UCX_NET_DEVICES": "lo",
            "KVFERRY_TRUST_SWAP": "1",
        }
        self.process = stack.enter_context(subprocess.Popen(command, env=env))
        stack.callback(self.process.kill)

    def attach(self, role: str, layout: kvferry.Layout, blocks: int) -> kvferry.Rank:
        """The engine's id is the sidecar's address."""
        rank = kvferry.attach(
            self.socket,
            engine_id=self.address,
            role=role,
            model="cache",
            layout=layout,
            num_blocks=blocks,
            reuse=True,
        )
        # It goes before the rank, whose detaching would wait for a sidecar that is frozen.
        self._stack.enter_context(rank)
        self._stack.callback(self.process.kill)
        return rank

    def cache(self) -> dict[str, Any]:
        return dict(kvferry.status(self.socket)["cache"])

    def answering(self) -> int | None:
        with suppress(kvferry.Error):
            return sum(one["answers"] for one in kvferry.status(self.socket)["reuse_from"])
        return None

    def wait_kept(self, rank: kvferry.Rank) -> None:
        # Its answer comes after the sidecar has read the rank's shares.
        rank.lookup([0]).result()
        wait_for(lambda: not self.cache()["waiting_blocks"], "the copies")

    def anonymous_bytes(self) -> int:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))


def start(stack: ExitStack, count: int, cache_bytes: int, *flags: str) -> list[Sidecar]:
    with ExitStack() as ports:
        bound = [ports.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        addresses = [f"127.0.0.1:{one.getsockname()[1]}" for one in bound]
    given = [f"--cache-size={cache_bytes}", f"--reuse-from={','.join(addresses)}", *flags]
    if not any(flag.startswith("--transport") for flag in flags):
        given.append("--transport=tcp")
    sidecars = [Sidecar(stack, address, given) for address in addresses]
    wait_for(lambda: all(one.answering() == count - 1 for one in sidecars), "the sidecars to meet")
    return sidecars
