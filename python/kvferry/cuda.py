"""Sharing CUDA tensors with the sidecar, where they are.

This speaks to the driver itself and imports no torch. torch's own way of sharing needs a common
/dev/shm, and counts references in a way that only another torch process can answer.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from kvferry.client import libcuda, rank, vmm
from kvferry.client.admin import SocketPath
from kvferry.client.errors import Error
from kvferry.client.layout import Layer, Layout, Part
from kvferry.v1 import worker_pb2

if TYPE_CHECKING:
    from torch import Tensor

_UNSHAREABLE = (
    "Only memory from cudaMalloc or cuMemCreate can be shared. Start the engine without "
    "backend:cudaMallocAsync in PYTORCH_CUDA_ALLOC_CONF and PYTORCH_ALLOC_CONF, and without "
    "managed memory"
)


@dataclass(frozen=True)
class CudaRegion:
    """``size`` bytes on the GPU ``gpu``, at ``offset`` in the allocation that ``handle`` names."""

    gpu: str
    handle: bytes = field(repr=False)
    offset: int
    size: int
    #: Kept alive, since memory must not be freed or reused while the sidecar has it mapped.
    owner: object = field(default=None, repr=False, compare=False)
    #: Where memory from ``cuMemCreate`` starts. It has no handle or offset: its chunks are looked
    #: up for each attachment, since they change when an engine sleeps.
    vmm_address: int | None = None

    @classmethod
    def at(cls, address: int, size: int, owner: object = None) -> CudaRegion:
        """The region of any device memory from ``cudaMalloc`` or ``cuMemCreate``."""
        if size < 1:
            raise Error("a pool cannot hold an empty tensor")
        handle = ctypes.create_string_buffer(64)
        with libcuda.context_of(address) as gpu:
            start, length = libcuda.range_at(address)
            get_handle = "cuIpcGetMemHandle", handle, ctypes.c_uint64(start)
            if not libcuda.succeeds(*get_handle) and vmm.is_chunk(address):
                # What cannot be exported is refused now, before any wait for a sidecar.
                vmm.chunks_of(address, size)
                return cls(gpu.uuid, b"", 0, size, owner, address)
            libcuda.call(*get_handle, advice=_UNSHAREABLE)
        if address + size > start + length:
            raise Error(f"{size} bytes at {address:#x} span several allocations from cudaMalloc")
        return cls(gpu.uuid, handle.raw, address - start, size, owner)

    def share(self) -> tuple[worker_pb2.Region, int | None]:
        if self.vmm_address is not None:
            chunks = self.chunks()
            piece = worker_pb2.Region.Vmm(
                gpu=self.gpu,
                mapped_bytes=sum(chunk.size for chunk in chunks),
                offset=self.vmm_address - chunks[0].address,
            )
            return worker_pb2.Region(bytes=self.size, vmm=piece), None
        cuda = worker_pb2.Region.Cuda(
            gpu=self.gpu, handle=self.handle, offset=self.offset, pid=os.getpid()
        )
        return worker_pb2.Region(bytes=self.size, cuda=cuda), None

    def chunks(self) -> list[vmm.Chunk]:
        return [] if self.vmm_address is None else vmm.chunks_of(self.vmm_address, self.size)


def cuda_regions(tensors: Sequence[Tensor]) -> tuple[list[CudaRegion], list[tuple[int, int]]]:
    """A region for each storage, and each tensor's region and byte offset in it."""
    regions: list[CudaRegion] = []
    by_address: dict[int, int] = {}
    starts = []
    for tensor in tensors:
        if tensor.device.type != "cuda":
            raise Error(f"a CUDA pool cannot hold a tensor on {tensor.device}")
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        if address not in by_address:
            by_address[address] = len(regions)
            regions.append(CudaRegion.at(address, storage.nbytes(), storage))
        starts.append((by_address[address], tensor.data_ptr() - address))
    if len(gpus := {region.gpu for region in regions}) > 1:
        raise Error(f"a pool must be on one GPU, not on {sorted(gpus)}; attach a rank for each")
    return regions, starts


def attach(
    socket: SocketPath, tensors: Iterable[Tensor], *, layout: Layout, **options: Any
) -> rank.Rank:
    """`kvferry.attach` with CUDA tensors as the pool: one for each of the rank's layers.

    Each is ``[block, head, token, cell]``, of any dtype, with any strides but for a dense cell.
    The strides stand in for ``layout.order``.

    The sidecar is outside your streams. Offer blocks only once the GPU has written them, and load
    only once it has finished earlier work on them: see `kvferry.tensors.fence`.
    """
    tensors = list(tensors)
    blocks = tensors[0].shape[0] if tensors and tensors[0].shape else 1
    pool = layout.pool(blocks)
    (group,) = pool.groups
    if len(tensors) != len(group.layers):
        raise Error(f"this rank holds {len(group.layers)} layers, but has {len(tensors)} tensors")
    regions, starts = cuda_regions(tensors)
    layers = []
    for layer, tensor, (region, offset) in zip(group.layers, tensors, starts, strict=True):
        size, shape, steps = tensor.element_size(), tuple(tensor.shape), tuple(tensor.stride())
        wanted = (blocks, group.held_heads, layout.block_tokens, layout.cell_bytes / size)
        if shape != wanted or (shape[3] > 1 and steps[3] != 1):
            raise Error(
                f"layer {layer.index} has shape {shape} and strides {steps}, but the layout needs "
                f"{wanted[:3]} cells of {layout.cell_bytes} dense bytes; pass a view "
                "[block, head, token, cell]"
            )
        part = Part(region, offset, layout.cell_bytes, *(step * size for step in steps[:3]))
        layers.append(Layer(layer.index, [part]))
    pool = replace(pool, groups=[replace(group, layers=layers)])
    return rank.attach(socket, layout=pool, regions=regions, **options)
