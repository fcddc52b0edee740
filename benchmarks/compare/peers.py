"""The other ways to move pages. Each end runs in a process of its own, as in a deployment."""

from __future__ import annotations

import ctypes
import importlib
import multiprocessing
import os
import socket
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from compare.workload import Indices, Memory, Workload

#: Moves these source pages to these target pages.
Move = Callable[[Indices, Indices], None]
#: One end of a peer. It talks to the other over the pipe; the reading end returns its `Move`.
End = Callable[[Workload, Connection, bool], Move | None]

UCX_TUNING = {"UCX_TCP_TX_SEG_SIZE": "512k", "UCX_TCP_RX_SEG_SIZE": "512k"}
MOONCAKE = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_TCP_ADMISSION_TIMEOUT_MS": "60000",
    "MC_LOG_LEVEL": "ERROR",
}
_kept: list[object] = []


def nixl(work: Workload, other: Connection, reading: bool, write: bool = False) -> Move | None:
    """NIXL as engines embed it: its Python bindings, and prepared lists of every page.

    With ``write``, the end that is timed has the source, and writes it to the other.
    """
    api = importlib.import_module("nixl_cu12._bindings")

    config = api.nixlAgentConfig()
    # The default, 0, makes the thread spin, which takes a core from the transfer.
    config.useProgThread, config.pthrDelay = True, 100_000
    agent = api.nixlAgent("reader" if reading else "source", config)
    backend = agent.createBackend("UCX", {})
    memory = Memory(work.target if reading != write else work.source)
    agent.registerMem(api.nixlRegDList(api.DRAM_SEG, [(memory.address, memory.size, 0, "")]), [])
    _kept.extend((agent, memory))
    if not reading:
        other.send((agent.getLocalMD(), memory.address))
        return None
    metadata, remote = other.recv()
    agent.loadRemoteMD(metadata)

    def prepare(name: str, base: int) -> Any:
        pages = np.zeros((memory.size // work.page_bytes, 3), np.uint64)
        pages[:, 0], pages[:, 1] = (
            np.arange(base, base + memory.size, work.page_bytes),
            work.page_bytes,
        )
        return agent.prepXferDlist(name, api.nixlXferDList(api.DRAM_SEG, pages), [backend])

    ours, theirs = prepare("", memory.address), prepare("source", remote)

    def move(source: Indices, target: Indices) -> None:
        here, there = (source, target) if write else (target, source)
        request = agent.makeXferReq(
            api.NIXL_WRITE if write else api.NIXL_READ,
            ours,
            here.astype(np.int32),
            theirs,
            there.astype(np.int32),
            "",
            [],
            False,
        )
        status = agent.postXferReq(request, "")
        while status == api.NIXL_IN_PROG:
            # Faster than a tight loop, which fights the progress thread for UCX's lock.
            time.sleep(1e-4)
            status = agent.getXferStatus(request)
        agent.releaseXferReq(request)

    return move


def mooncake(work: Workload, other: Connection, reading: bool) -> Move | None:
    from mooncake.engine import TransferEngine

    engine, memory = TransferEngine(), Memory(work.target if reading else work.source)
    _kept.extend((engine, memory))
    if engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") or engine.register_memory(
        memory.address, memory.size
    ):
        raise RuntimeError("Mooncake did not start")
    if not reading:
        other.send((f"127.0.0.1:{engine.get_rpc_port()}", memory.address))
        return None
    name, remote = other.recv()

    def move(source: Indices, target: Indices) -> None:
        ours, theirs = memory.address + target * work.page_bytes, remote + source * work.page_bytes
        sizes = [work.page_bytes] * len(source)
        if engine.batch_transfer_sync_read(name, ours.tolist(), theirs.tolist(), sizes):
            raise RuntimeError("a Mooncake read failed")

    return move


def _baseline(name: str, *arguments: int | Indices) -> int:
    library = ctypes.CDLL(os.environ["COMPARE_BASELINES"])
    words = [a if isinstance(a, int) else a.ctypes.data for a in arguments]
    return int(getattr(library, name)(*map(ctypes.c_size_t, words)))


def plain_socket(work: Workload, other: Connection, reading: bool) -> Move | None:
    """One connection, with vectored calls on the pages themselves."""
    memory = Memory(work.target if reading else work.source)

    def stream(pages: Indices) -> None:
        at = memory.address + pages * work.page_bytes
        if _baseline("stream_pages", link.fileno(), not reading, at, len(at), work.page_bytes):
            raise RuntimeError("the socket broke")

    if reading:
        link = socket.create_connection(other.recv())
    else:
        listener = socket.create_server(("127.0.0.1", 0))
        other.send(listener.getsockname())
        link, _ = listener.accept()
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not reading:
        while request := link.recv(8 * work.load_bytes // work.page_bytes, socket.MSG_WAITALL):
            stream(np.frombuffer(request, np.int64))
        return None

    def move(source: Indices, target: Indices) -> None:
        link.sendall(source.tobytes())
        stream(target)

    return move


def memcpy(work: Workload, _: Connection, reading: bool) -> Move | None:
    if not reading:
        return None
    theirs, ours = Memory(work.source), Memory(work.target)

    def move(source: Indices, target: Indices) -> None:
        size = work.page_bytes
        to, at = ours.address + target * size, theirs.address + source * size
        _baseline("copy_pages", to, at, len(at), size)

    return move


def _run(
    end: End,
    work: Workload,
    env: dict[str, str],
    other: Connection,
    reading: bool,
    boss: Connection,
) -> None:
    os.environ.update(env)
    move = end(work, other, reading)
    while move is None:
        boss.recv()
    while True:
        source, target = work.pages(boss.recv())
        started = time.perf_counter()
        move(source, target)
        boss.send(time.perf_counter() - started)


class Peer:
    """Start these before any gRPC: they fork, so that they inherit the pools."""

    def __init__(self, end: End, work: Workload, env: dict[str, str]) -> None:
        context = multiprocessing.get_context("fork")
        self._processes = []
        for reading, other in zip((False, True), context.Pipe(), strict=True):
            self._pipe, boss = context.Pipe()
            _kept.append(self._pipe)
            arguments = (end, work, env, other, reading, boss)
            self._processes.append(context.Process(target=_run, args=arguments, daemon=True))
            self._processes[-1].start()
            boss.close()

    def time(self, seed: int) -> float:
        self._pipe.send(seed)
        if not self._pipe.poll(120):
            raise TimeoutError("a peer took over two minutes")
        return float(self._pipe.recv())

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
