"""The GPU suite's device, on the stand-in. A rehearsal finds mistakes in the suite, and no more."""

import contextlib
import ctypes
import os
import weakref
from pathlib import Path

import kvferry.cuda
from cuda_stand_in import tensor
from gpu.devices import Host
from gpu.vmm import call, on

GPU_BYTES = 80 << 30


class StandIn(Host):
    """Pools are the stand-in's, and all that needs kernels is done as on the host."""

    def __init__(self, name):
        self.ordinal, self.addresses = int(name.partition(":")[2]), {}
        tensor.driver()

    def attach(self, socket, layout, num_blocks, misalign, memory, **options):
        tensors = tensor.layers(self.ordinal, layout, num_blocks, misalign, memory)
        layers = [one.view(tensor.bytes_at(*one.storage.extent())) for one in tensors]
        for layer, one in zip(layers, tensors, strict=True):
            self.addresses[layer.ctypes.data] = one.data_ptr()
        rank = kvferry.cuda.attach(socket, tensors, layout=layout, **options)
        if memory == "malloc":
            # The memory goes with the pool's layers, as torch's does.
            weakref.finalize(layers[0], self._free, {self._base(one) for one in tensors})
        return rank, layers, {one.storage.chunked for one in tensors} - {None}

    def address(self, layer):
        return self.addresses[layer.ctypes.data]

    def free_bytes(self):
        """What the suite's processes leave. Pinned host memory looks the same, so it counts too."""
        sizes = {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"\nPPid:\t{os.getppid()}\n" not in (process / "status").read_text():
                    continue
                for line in (process / "maps").read_text().splitlines():
                    if "memfd:stand-in-" in line:
                        span, _, _, _, inode, *_ = line.split()
                        start, end = (int(address, 16) for address in span.split("-"))
                        sizes[inode] = max(sizes.get(inode, 0), end - start)
        return GPU_BYTES - sum(sizes.values())

    def _base(self, one):
        base = ctypes.c_uint64()
        with on(self.ordinal):
            address = ctypes.c_uint64(one.data_ptr())
            call("cuMemGetAddressRange_v2", ctypes.byref(base), None, address)
        return base.value

    def _free(self, bases):
        with on(self.ordinal):
            for base in bases:
                call("cuMemFree_v2", ctypes.c_uint64(base))
