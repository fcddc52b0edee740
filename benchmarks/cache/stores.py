"""A kept prefix comes back from kvferry, LMCache's server and Mooncake's Store, in turns.

scripts/compare-caches installs the other two and runs this. Each brings the same pages into
scattered blocks of an engine's pool, which is cleared before each turn and checked after it.
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from cache import sidecars
from cache.costs import LAYOUT
from compare.peers import MOONCAKE, UCX_TUNING
from compare.workload import BLOCK_TOKENS, LAYERS, SPREAD, Indices
from reuse import PAGE_BYTES, header, prompt, row

#: A pool's layers, each as ``[block, byte]``.
Layers = list[npt.NDArray[np.uint8]]
#: A pool, and what brings the prefix into some of its blocks.
Contender = tuple[Layers, Callable[[Indices], object]]

LMCACHE = sys.executable, "-m", "lmcache.cli.main"
_ports = itertools.count(20_000)


class Prefix:
    def __init__(self, mebibytes: int) -> None:
        self.bytes = mebibytes << 20
        self.blocks = self.bytes // (LAYERS * PAGE_BYTES)
        self.tokens = prompt(self.blocks * BLOCK_TOKENS, 0)
        shape = LAYERS, self.blocks, PAGE_BYTES
        self.pages = np.random.default_rng(0).integers(0, 256, shape, np.uint8)

    def write(self, layers: Layers) -> Indices:
        for layer, pages in zip(layers, self.pages, strict=True):
            layer[:] = 1
            layer[: self.blocks] = pages
        return np.arange(self.blocks)

    def time(self, contender: Contender, seed: int) -> float:
        layers, bring = contender
        blocks = np.random.default_rng(seed).permutation(self.blocks * SPREAD)[: self.blocks]
        for layer in layers:
            layer[blocks] = 0
        began = time.perf_counter()
        bring(blocks)
        seconds = time.perf_counter() - began
        if not all(map(np.array_equal, (layer[blocks] for layer in layers), self.pages)):
            raise RuntimeError("the prefix came back wrong")
        return seconds


def serve(stack: ExitStack, *command: str) -> None:
    log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))

    def stop() -> None:
        if process.poll() is not None:
            log.seek(0)
            sys.stderr.buffer.write(log.read()[-4000:])
        process.terminate()

    stack.callback(stop)


def ferry(stack: ExitStack, prefix: Prefix, transport: str | None) -> Contender:
    flags = f"--transport={transport or 'tcp'}", "--lookup-timeout=2s"
    fleet = sidecars.start(stack, 2 if transport else 1, 2 * prefix.bytes, *flags)
    first = fleet[0].attach("kv_consumer", LAYOUT, prefix.blocks)
    layers = [first.layer(index).reshape(prefix.blocks, -1) for index in range(LAYERS)]
    first.share(prefix.write(layers), prefix.tokens)
    fleet[0].wait_kept(first)
    first.close()
    rank = fleet[-1].attach("kv_consumer", LAYOUT, prefix.blocks * SPREAD)
    layers = [rank.layer(index).reshape(-1, PAGE_BYTES) for index in range(LAYERS)]
    prefix.write(layers)
    return layers, lambda blocks: rank.fetch("r", blocks, prefix.tokens).result()


def lmcache_server(stack: ExitStack, prefix: Prefix, *flags: str) -> str:
    port = next(_ports)
    size = f"--l1-size-gb={max(1, 4 * prefix.bytes >> 30)}"
    ports = f"--port={port}", f"--http-port={next(_ports)}", f"--prometheus-port={next(_ports)}"
    others = "--host=127.0.0.1", "--eviction-policy=LRU", "--no-l1-use-lazy"
    # Without a segment's name, an engine that copies for itself gets its bytes through a socket.
    fast = "--supported-transfer-mode=auto", f"--shm-name=kvferry-compare-{os.getpid()}-{port}"
    serve(stack, *LMCACHE, "server", size, *ports, *others, *fast, *flags)
    return f"tcp://127.0.0.1:{port}"


class LmcacheEngine:
    """It calls LMCache's two adapters as its connector for vLLM does."""

    def __init__(self, stack: ExitStack, prefix: Prefix, url: str, mode: str) -> None:
        torch, zmq = map(importlib.import_module, ("torch", "zmq"))
        self._api = importlib.import_module("lmcache.integration.vllm.vllm_multi_process_adapter")
        codec = importlib.import_module("lmcache.v1.multiprocess.token_codec")
        self._prefix, self._tokens = prefix, codec.pack_token_ids(prefix.tokens)
        self._names = map(str, itertools.count())
        common = zmq.Context.instance(), "cache", BLOCK_TOKENS
        alone = self._api.ParallelStrategy(False, 1, 0, 1, 1, 1)
        config = {"extra_config": {"lmcache.mp.mp_transfer_mode": mode}}
        self._scheduler = self._api.LMCacheMPSchedulerAdapter([url], *common, alone, **config)
        self._worker = self._api.LMCacheMPWorkerAdapter(url, *common, alone, **config)
        stack.callback(self._scheduler.shutdown)
        stack.callback(self._worker.shutdown)
        # One tensor with no heads for each layer, as under MLA, so that a page is one stretch.
        shape = prefix.blocks * SPREAD, BLOCK_TOKENS, PAGE_BYTES // BLOCK_TOKENS // 2
        caches = {f"layer.{n}": torch.zeros(shape, dtype=torch.bfloat16) for n in range(LAYERS)}
        self._worker.register_kv_caches(caches, layout_hints={})
        views = (one.view(torch.uint8).numpy() for one in caches.values())
        self.layers = [view.reshape(-1, PAGE_BYTES) for view in views]
        prefix.write(self.layers)

    def store(self) -> None:
        name, worker = next(self._names), self._worker
        operation = self._operation(np.arange(self._prefix.blocks))
        worker.submit_store_request(name, operation, worker.create_recorded_event())
        sidecars.wait_for(lambda: worker.get_finished({name})[0], "LMCache to store")

    def look_up(self, name: str) -> int:
        self._scheduler.maybe_submit_lookup_request(name, self._tokens)
        while (found := self._scheduler.check_lookup_result(name)) is None:
            time.sleep(1e-4)
        self._scheduler.cleanup_lookup_result(name)
        return int(found)

    def has_all(self) -> bool:
        time.sleep(1)
        with suppress(LookupError):
            self.bring(np.arange(self._prefix.blocks))
            return True
        return False

    def bring(self, blocks: Indices) -> None:
        name, worker = next(self._names), self._worker
        if self.look_up(name) != len(self._prefix.tokens):
            raise LookupError("LMCache does not find the prefix")
        worker.submit_retrieve_request(
            name, self._operation(blocks), worker.create_recorded_event()
        )
        while not worker.get_finished(set())[1]:
            time.sleep(1e-4)
        self._scheduler.end_session(name)

    def _operation(self, blocks: Indices) -> Any:
        return self._api.LoadStoreOp(self._tokens, [blocks.tolist()], 0, len(self._prefix.tokens))


def lmcache(stack: ExitStack, prefix: Prefix, mode: str) -> Contender:
    engine = LmcacheEngine(stack, prefix, lmcache_server(stack, prefix), mode)
    engine.store()
    return engine.layers, engine.bring


def lmcache_from_peer(stack: ExitStack, prefix: Prefix, mode: str) -> Contender:
    port = next(_ports)
    serve(stack, *LMCACHE, "coordinator", "--host=127.0.0.1", f"--port={port}")
    joins = f"--coordinator-url=http://127.0.0.1:{port}", "--coordinator-advertise-ip=127.0.0.1"
    own = (f"--p2p-advertise-url=127.0.0.1:{next(_ports)}" for _ in range(2))
    urls = [lmcache_server(stack, prefix, *joins, flag) for flag in own]
    far, near = (LmcacheEngine(stack, prefix, url, mode) for url in urls)
    far.store()
    sidecars.wait_for(near.has_all, "LMCache's servers to meet")
    return near.layers, near.bring


def mooncake(stack: ExitStack, prefix: Prefix, is_local: bool) -> Contender:
    """One object for each block, read straight into its pages, as vLLM's connector does it."""
    api = importlib.import_module("mooncake.store")
    folder, master = Path(str(api.__file__)).parent, next(_ports)
    flags = f"--rpc_port={master}", f"--metrics_port={next(_ports)}"
    serve(stack, str(folder / "mooncake_master"), *flags)
    store, segment = api.MooncakeDistributedStore(), 2 * prefix.bytes
    stack.callback(store.close)

    def arguments(size: int) -> tuple[object, ...]:
        name = f"127.0.0.1:{next(_ports)}"
        return name, "P2PHANDSHAKE", size, 16 << 20, "tcp", "", f"127.0.0.1:{master}"

    if not is_local:
        script = "from mooncake.store import *; import signal; s = MooncakeDistributedStore(); "
        serve(stack, sys.executable, "-c", f"{script}s.setup{arguments(segment)}; signal.pause()")
    # Its own segment is then read with memcpy, and not over TCP.
    os.environ["MC_STORE_MEMCPY"] = "1"
    pool = np.empty((LAYERS, prefix.blocks * SPREAD, PAGE_BYTES), np.uint8)
    if store.setup(*arguments(segment * is_local)) or store.register_buffer(
        pool.ctypes.data, pool.nbytes
    ):
        raise RuntimeError("Mooncake's Store did not start")
    keys = [f"block {number}" for number in range(prefix.blocks)]
    sizes = [[PAGE_BYTES] * LAYERS] * prefix.blocks

    def places(blocks: Indices) -> Any:
        starts = pool.ctypes.data + np.arange(LAYERS) * pool.strides[0]
        return (blocks[:, None] * PAGE_BYTES + starts).tolist()

    first = places(prefix.write(list(pool)))

    def put() -> bool:
        """It fails until the peer has lent its segment."""
        time.sleep(1)
        return not any(store.batch_put_from_multi_buffers(keys, first, sizes))

    sidecars.wait_for(put, "Mooncake to store")

    def bring(blocks: Indices) -> None:
        if min(store.batch_get_into_multi_buffers(keys, places(blocks), sizes)) < 0:
            raise RuntimeError("a read of Mooncake's Store failed")

    return list(pool), bring


NODE: dict[str, tuple[Callable[..., Contender], object]] = {
    "kvferry": (ferry, None),
    "LMCache, copied by the engine": (lmcache, "engine_driven"),
    "LMCache, copied by its server": (lmcache, "lmcache_driven"),
    "Mooncake's Store": (mooncake, True),
}
PEER: dict[str, tuple[Callable[..., Contender], object]] = {
    "kvferry `tcp`": (ferry, "tcp"),
    "kvferry `nixl`, TCP": (ferry, "nixl"),
    "LMCache, over NIXL": (lmcache_from_peer, "lmcache_driven"),
    "Mooncake's Store": (mooncake, False),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/compare-caches", description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=256, help="a multiple of 16")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    os.environ |= MOONCAKE | UCX_TUNING | {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    prefix = Prefix(args.mebibytes)
    for where, makers in (("on the node", NODE), ("from a peer", PEER)):
        with ExitStack() as stack:
            made = {name: make(stack, prefix, how) for name, (make, how) in makers.items()}
            # The first rounds make connections and touch buffers.
            rounds = range(args.rounds + 2)
            times = [[prefix.time(one, seed) for one in made.values()] for seed in rounds][2:]
        medians = [statistics.median(each) for each in zip(*times, strict=True)]
        header(f"{args.mebibytes} MiB {where}", "Median, ms", "GB/s", "Time against the first")
        for name, seconds in zip(made, medians, strict=True):
            speed = prefix.bytes / seconds / 1e9
            row(name, f"{seconds * 1e3:.0f}", f"{speed:.2f}", f"{seconds / medians[0]:.2f}")


if __name__ == "__main__":
    main()
