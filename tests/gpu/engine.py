"""An engine process: it owns pools, and does what the test at the other end of a socket says."""

import functools
import gc
import importlib
import os
import resource
import signal
import statistics
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import numpy as np

from gpu.devices import Gpu, Host, timed
from gpu.embedded_nixl import Agent

DEVICE = os.environ.get("TEST_KVFERRY_DEVICE", "cuda")


@functools.cache
def device(name):
    if name == "host":
        return Host()
    if DEVICE == "stand-in":
        from cuda_stand_in.rehearsal import StandIn

        return StandIn(name)
    return Gpu(name)


class Pool:
    """Large pools are checked where they are, by one stamp for each page."""

    def __init__(self, name, *arguments, **options):
        self.device = device(name)
        self.rank, self.layers, self.chunked = self.device.attach(*arguments, **options)
        self.futures, self.fence, self.agents = {}, None, []

    def address(self):
        return self.rank.address

    def is_attached(self):
        return self.rank.attached

    def client(self, method, *arguments, **options):
        return getattr(self.rank, method)(*arguments, **options)

    def load(self, request_id, **options):
        self.futures[request_id] = self.rank.load(request_id, **options)

    def result(self, request_id, timeout):
        return self.futures.pop(request_id).result(timeout)

    def timed_load(self, **options):
        start = time.perf_counter()
        outcome = self.rank.load(**options).result(60)
        return outcome, time.perf_counter() - start

    def lookup(self, *arguments):
        return self.rank.lookup(*arguments).result(30)

    def fetch(self, request_id, *arguments):
        self.futures[request_id] = self.rank.fetch(request_id, *arguments)

    def start_nixl(self, *arguments):
        """Registers this pool with a new agent, and returns what a reader must know of that."""
        self.agents.append(Agent(self.device, self.layers, *arguments))
        return self.agents[-1].introduction()

    def nixl(self, method, *arguments):
        return getattr(self.agents[-1], method)(*arguments)

    def chunk_count(self):
        return sum(len(memory.chunks) for memory in self.chunked)

    def sleep(self):
        self.rank.sleep()
        for memory in self.chunked:
            memory.unmap()

    def wake(self):
        for memory in self.chunked:
            memory.map(granules=(4,))
        return self.rank.wake(60)

    def close(self):
        self.rank.close()
        for memory in self.chunked:
            memory.free()

    def shape(self, layer):
        return tuple(self.layers[layer].shape)

    def read(self, layer, blocks):
        return self.device.get(self.layers[layer][blocks])

    def write(self, layer, blocks, value):
        self.layers[layer][blocks] = value if isinstance(value, int) else self.device.put(value)
        self.device.finish()

    def fill(self, value):
        self._fill(value)
        self.device.finish()

    def is_all(self, value):
        return all(bool((layer == value).all()) for layer in self.layers)

    def has_any(self, value):
        return any(bool((layer == value).any()) for layer in self.layers)

    def stamp(self):
        for index, layer in enumerate(self.layers):
            layer[:] = self._stamps(index, np.arange(len(layer)))
        self.device.finish()

    def has_stamps(self, blocks, of_blocks):
        """Whether these blocks hold the stamps of those."""
        at = self.device.put(np.array(blocks, np.int64))
        layers = enumerate(self.layers)
        return all(bool((one[at] == self._stamps(n, of_blocks)).all()) for n, one in layers)

    def fill_later(self, seconds, value):
        """Queues the write, and returns at once with what the fence says then."""
        self.fence = self.device.later(seconds, lambda: self._fill(value))
        return self.fence()

    def is_written(self):
        return self.fence()

    def load_and_fill(self, value, **options):
        """Takes the pages back in the very moment that the client allows."""
        outcome = self.rank.load(**options).result(60)
        self.fill(value)
        return outcome

    def has_landed(self, canary, block, end):
        """Whether the block's first byte has, if ``end`` is 0, or its last, if that is -1.

        Reading one byte needs no kernel, and so no turn on a busy GPU.
        """
        return int(self.layers[end][int(block), end, end, end]) != canary

    def share_landed(self, canary):
        return float(np.mean([self.device.get(one[:, 0, 0, 0]) != canary for one in self.layers]))

    def wait_landed(self, canary, marks, future):
        """Returns once any of these bytes has landed. Each is a block and an end."""
        while True:
            has_ended = future.done()
            if any(self.has_landed(canary, *mark) for mark in marks):
                return
            assert not has_ended, f"it ended before a page had landed: {future.result()}"
            time.sleep(5e-5)

    def interrupted_load(self, canary, marks, fault, **options):
        """Starts a load, and interrupts it as soon as one of ``marks`` lands.

        ``fault`` is a process and a signal, or None for a cancel. The pages are taken back in the
        very moment that the client allows. Returns the outcome, and whether another mark was still
        to land once the fault had been dealt.
        """
        future = self.rank.load(**options)
        self.wait_landed(canary, marks, future)
        assert not future.done(), f"it ended before it was interrupted: {future.result()}"
        if fault:
            os.kill(*fault)
        else:
            self.rank.cancel(options["request_id"])
        was_copying = not all(self.has_landed(canary, *mark) for mark in marks)
        outcome = future.result(60)
        self.fill(canary)
        return outcome, was_copying

    def _fill(self, value):
        # From the end, where a late copy would land.
        for layer in reversed(self.layers):
            layer[:] = value

    def _stamps(self, layer, blocks):
        stamps = (np.array(blocks, np.int64) * 7 + layer) % 199 + 1
        return self.device.put(stamps.astype(np.uint8).reshape(-1, 1, 1, 1))


class Engine:
    def __init__(self):
        self.pools, self.ballast, self.devices = [], None, set()
        self.step, self.matmuls, self.stopping = None, None, threading.Event()

    def attach(self, name, *arguments, **options):
        self.devices.add(name)
        self.pools.append(Pool(name, *arguments, **options))
        return len(self.pools) - 1

    def pool(self, index, method, /, *arguments, **options):
        return getattr(self.pools[index], method)(*arguments, **options)

    def evict_under_fetch(self, source, asker, pid, evicted, foreign, canary, blocks, *arguments):
        """Starts a fetch. As its first block lands, stops the source's sidecar and overwrites.

        One process does it all, so that gathers which the GPU has queued race the overwriting.
        """
        source, asker = self.pools[source], self.pools[asker]
        at = source.device.put(evicted)
        asker.fetch("fetch", blocks, *arguments)
        asker.wait_landed(canary, [(blocks[0], 0)], asker.futures["fetch"])
        os.kill(pid, signal.SIGSTOP)
        source.rank.evict(evicted)
        for layer in source.layers:
            layer[at] = foreign
        source.device.finish()

    def reset(self):
        if self.matmuls:
            self.stop_matmuls()
        self.ballast = self.step = None
        while self.pools:
            self.pools.pop().close()
        gc.collect()
        for name in self.devices:
            device(name).release()

    def free_bytes(self, name):
        device(name).release()
        return device(name).free_bytes()

    def occupy(self, name, leave):
        self.devices.add(name)
        self.ballast = device(name).zeroes(self.free_bytes(name) - leave)

    def plain_copy_seconds(self, name, size):
        copy = device(name).plain_copy(size)
        return statistics.median(timed(device(name), copy) for _ in range(7))

    def matmul_rate(self, name, seconds):
        """Rounds a second, after a warm-up."""
        work, times = device(name).matmuls(), []
        timed(device(name), work)
        while sum(times) < seconds:
            times.append(timed(device(name), work))
        return len(times) / sum(times)

    def start_matmuls(self, name):
        """Keeps the GPU busy from before it returns until `stop_matmuls`."""
        work = device(name).matmuls()
        timed(device(name), work)

        def loop():
            while not self.stopping.is_set():
                timed(device(name), work)

        self.stopping.clear()
        self.matmuls = ThreadPoolExecutor(1).submit(loop)

    def stop_matmuls(self):
        matmuls, self.matmuls = self.matmuls, None
        self.stopping.set()
        matmuls.result()

    def step_seconds(self, name, count):
        """The time of each step, by the host's clock, which counts its wait for the GPU too."""
        self.devices.add(name)
        self.step = self.step or device(name).decode_step()
        return [timed(device(name), self.step) for _ in range(count)]


def main():
    # A driver may keep a descriptor for each chunk that it makes.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if DEVICE == "cuda":
        # This takes seconds, which pass while the case starts its sidecars.
        importlib.import_module("torch")
    connection, engine = Connection(int(sys.argv[1])), Engine()
    while True:
        try:
            method, arguments, options = connection.recv()
        except EOFError:
            engine.stopping.set()
            return
        try:
            connection.send((None, getattr(engine, method)(*arguments, **options)))
        except Exception:
            connection.send((traceback.format_exc(), None))


if __name__ == "__main__":
    main()
