"""NIXL as engines embed it: its Python bindings, and prepared lists of a pool's own pages."""

import contextlib
import importlib
import sys
import time
import uuid

import numpy as np

from gpu.vmm import on

#: A read that hangs must leave the run time for its other cases.
READ_SECONDS = 20


class Agent:
    """``folder`` holds NIXL's wheel, which an engine's own environment may lack."""

    def __init__(self, device, layers, folder, threads):
        if folder not in sys.path:
            sys.path.append(folder)
        self.api = api = importlib.import_module("nixl_cu12._bindings")
        self.gpu, self.blocks = device.ordinal, len(layers[0])
        self.segment = api.DRAM_SEG if self.gpu is None else api.VRAM_SEG
        self.page_bytes = int(np.prod(layers[0].shape[1:]))
        self.starts = [device.address(layer) for layer in layers]
        config = api.nixlAgentConfig()
        # The default, 0, makes the thread spin, which takes a core from both sides of a race.
        config.useProgThread, config.pthrDelay = True, 100_000
        size = self.blocks * self.page_bytes
        regions = [(start, size, self.gpu or 0, "") for start in self.starts]
        with self._context():
            self.agent = api.nixlAgent(str(uuid.uuid4()), config)
            options = {"num_threads": str(threads)} if threads else {}
            self.backends = [self.agent.createBackend("UCX", options)]
            self.agent.registerMem(api.nixlRegDList(self.segment, regions), self.backends)

    def introduction(self):
        return self.agent.getLocalMD(), self.starts, self.gpu

    def meet(self, metadata, starts, gpu):
        """Prepares to read from the agent of that introduction, whose pool has this one's shape."""
        with self._context():
            name = self.agent.loadRemoteMD(metadata)
            self.ours = self._prepare("", self.starts, self.gpu)
            self.theirs = self._prepare(name, starts, gpu)

    def read(self, source, target):
        """Reads every layer of those blocks into these, and returns the seconds that it took."""
        api, agent = self.api, self.agent
        with self._context():
            start = time.perf_counter()
            ours, theirs = self._pages(target), self._pages(source)
            request = agent.makeXferReq(
                api.NIXL_READ, self.ours, ours, self.theirs, theirs, "", [], False
            )
            status = agent.postXferReq(request, "")
            while status == api.NIXL_IN_PROG:
                assert time.perf_counter() < start + READ_SECONDS, "NIXL's read has hung"
                # This is faster than a tight loop, which fights NIXL's thread for UCX's lock.
                time.sleep(1e-4)
                status = agent.getXferStatus(request)
            seconds = time.perf_counter() - start
            agent.releaseXferReq(request)
        assert status == api.NIXL_SUCCESS, status
        return seconds

    def _context(self):
        return contextlib.nullcontext() if self.gpu is None else on(self.gpu)

    def _prepare(self, name, starts, gpu):
        addresses = np.add.outer(starts, np.arange(self.blocks) * self.page_bytes).ravel()
        pages = np.empty((len(addresses), 3), np.uint64)
        pages[:, 0], pages[:, 1], pages[:, 2] = addresses, self.page_bytes, gpu or 0
        descriptors = self.api.nixlXferDList(self.segment, pages)
        return self.agent.prepXferDlist(name, descriptors, self.backends)

    def _pages(self, blocks):
        firsts = np.arange(len(self.starts)) * self.blocks
        return np.add.outer(firsts, blocks).ravel().astype(np.int32)
