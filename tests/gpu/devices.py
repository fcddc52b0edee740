"""What an engine process does with memory: by torch on a GPU, or by NumPy on the host."""

import statistics
import threading
import time
from types import SimpleNamespace

import numpy as np

import kvferry
import kvferry.cuda
from gpu.vmm import Chunked

#: About what one step of decode takes.
STEP_SECONDS = 0.004


class Host:
    """For host pools, and for rehearsing the suite where there is no GPU."""

    ordinal = None

    def attach(self, socket, layout, num_blocks, misalign, memory, **options):
        rank = kvferry.attach(socket, layout=layout, num_blocks=num_blocks, **options)
        return rank, [rank.layer(index) for index in range(layout.layers)], []

    def address(self, layer):
        return layer.ctypes.data

    def put(self, array):
        return np.asarray(array)

    def get(self, array):
        return array

    def finish(self):
        pass

    def later(self, seconds, write):
        timer = threading.Timer(seconds, write)
        timer.start()
        return lambda: not timer.is_alive()

    def free_bytes(self):
        with open("/proc/meminfo") as lines:
            return next(int(one.split()[1]) << 10 for one in lines if "MemAvailable" in one)

    def plain_copy(self, size):
        source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
        return lambda: np.copyto(target, source)

    def matmuls(self):
        matrix = np.ones((256, 256), np.float32)
        return lambda: matrix @ matrix

    def decode_step(self):
        return self.plain_copy(4 << 20)

    def release(self):
        pass


class Gpu:
    def __init__(self, name):
        import torch

        self.torch, self.device = torch, torch.device(name)
        self.ordinal = self.device.index
        # VMM memory is made in the context that this starts.
        self.zeroes(1)

    def attach(self, socket, layout, num_blocks, misalign, memory, **options):
        """Two layers to a storage, at an offset, in the layout's order.

        ``memory`` is "malloc" for torch's own, or else the kind of handle of VMM chunks. Returns
        the rank, its layers, and the VMM memory.
        """
        heads, tokens, cell = layout.heads, layout.block_tokens, layout.cell_bytes
        size, layers, chunked = num_blocks * heads * tokens * cell, [], []
        for index in range(layout.layers):
            if index % 2 == 0:
                total = 256 + misalign + 2 * size
                if memory != "malloc":
                    chunked.append(Chunked(self.ordinal, total, memory))
                whole = self.over(chunked[-1].address, total) if chunked else self.zeroes(total)
                storage = whole[256 + misalign :]
            flat = storage[index % 2 * size :][:size]
            if layout.order == "LBNHC":
                layers.append(flat.view(num_blocks, tokens, heads, cell).transpose(1, 2))
            else:
                layers.append(flat.view(num_blocks, heads, tokens, cell))
        even = cell % 2 == misalign % 2 == 0
        tensors = [layer.view(self.torch.bfloat16) if even else layer for layer in layers]
        self.finish()
        return kvferry.cuda.attach(socket, tensors, layout=layout, **options), layers, chunked

    def over(self, address, size):
        """A zeroed tensor over memory that torch does not own."""
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        memory = SimpleNamespace(__cuda_array_interface__=interface)
        tensor = self.torch.as_tensor(memory, device=self.device)
        assert tensor.data_ptr() == address, "torch has made a copy"
        return tensor.zero_()

    def address(self, layer):
        return layer.data_ptr()

    def put(self, array):
        return self.torch.from_numpy(np.array(array)).to(self.device)

    def get(self, tensor):
        return tensor.cpu().numpy()

    def finish(self):
        self.torch.cuda.synchronize(self.device)

    def later(self, seconds, write):
        """Queues `write` behind a kernel that spins. Returns the connector's own fence."""
        from kvferry.tensors import fence

        with self.torch.cuda.device(self.device):
            self.torch.cuda._sleep(int(seconds * 2e9))
            write()
            return fence(self.device)

    def free_bytes(self):
        return self.torch.cuda.mem_get_info(self.device)[0]

    def plain_copy(self, size):
        source, target = self.zeroes(size), self.zeroes(size)
        return lambda: target.copy_(source)

    def matmuls(self):
        a, b, out = (
            self.torch.randn(8192, 8192, device=self.device, dtype=self.torch.bfloat16)
            for _ in range(3)
        )
        return lambda: [self.torch.matmul(a, b, out=out) for _ in range(16)]

    def decode_step(self):
        """A CUDA graph of small kernels that wait on memory, as an engine replays for each token.

        It has as many layers as take `STEP_SECONDS` on this GPU while that is quiet.
        """
        torch = self.torch
        kind = {"device": self.device, "dtype": torch.float16}
        # Together these are several times any GPU's L2 cache, so each is read from memory.
        weights = [torch.randn(4096, 4096, **kind) / 64 for _ in range(16)]
        hidden, product = torch.randn(8, 4096, **kind), torch.empty(8, 4096, **kind)

        def forward(layers):
            for layer in range(layers):
                torch.mm(hidden, weights[layer % len(weights)], out=product)
                torch.tanh(product, out=hidden)

        def captured(layers):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.device(self.device), torch.cuda.graph(graph):
                forward(layers)
            return graph

        # cuBLAS cannot start during a capture.
        forward(1)
        trial = captured(64)
        layer_seconds = statistics.median(timed(self, trial.replay) for _ in range(21)) / 64
        graph = captured(max(len(weights), round(STEP_SECONDS / layer_seconds)))

        def step():
            graph.replay()

        # A graph does not keep its tensors alive, and cuBLAS's workspace lies in the trial's pool.
        step.kept = weights, hidden, product, trial
        return step

    def release(self):
        self.torch.cuda.empty_cache()

    def zeroes(self, size):
        return self.torch.zeros(size, dtype=self.torch.uint8, device=self.device)


def timed(device, work):
    device.finish()
    start = time.perf_counter()
    work()
    device.finish()
    return time.perf_counter() - start
