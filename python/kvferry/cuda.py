"""Sharing CUDA tensors with the sidecar, where they are.

This speaks to the driver itself and imports no torch. torch's own way of sharing needs a common
/dev/shm, and counts references in a way that only another torch process can answer.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from kvferry import rank
from kvferry.admin import SocketPath
from kvferry.errors import Error
from kvferry.layout import Layer, Layout, Part
from kvferry.v1 import worker_pb2

if TYPE_CHECKING:
    from torch import Tensor

_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
_UNSHAREABLE = (
    "CUDA IPC can share only memory from cudaMalloc. Start the engine with "
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False and without backend:cudaMallocAsync "
    "(in PYTORCH_ALLOC_CONF too), and in vLLM without --enable-sleep-mode"
)


@dataclass(frozen=True)
class CudaRegion:
    """``size`` bytes at ``offset`` in the allocation that ``handle`` names, on the GPU ``gpu``."""

    gpu: str
    handle: bytes = field(repr=False)
    offset: int
    size: int
    #: Kept alive, since memory must not be freed or reused while the sidecar has it mapped.
    owner: object = field(default=None, repr=False, compare=False)

    @classmethod
    def at(cls, address: int, size: int, owner: object = None) -> CudaRegion:
        """The region of any device memory from ``cudaMalloc`` or ``cuMemAlloc``."""
        if size < 1:
            raise Error("a pool cannot hold an empty tensor")
        pointer, base, length = ctypes.c_uint64(address), ctypes.c_uint64(), ctypes.c_size_t()
        handle = ctypes.create_string_buffer(64)
        with _context_of(pointer) as gpu:
            _call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(length), pointer)
            _call("cuIpcGetMemHandle", handle, base, advice=_UNSHAREABLE)
        offset = address - base.value
        if offset + size > length.value:
            raise Error(f"{size} bytes at {address:#x} span several allocations. {_UNSHAREABLE}")
        return cls(gpu, handle.raw, offset, size, owner)

    def share(self) -> tuple[worker_pb2.Region, int | None]:
        cuda = worker_pb2.Region.Cuda(
            gpu=self.gpu, handle=self.handle, offset=self.offset, pid=os.getpid()
        )
        return worker_pb2.Region(bytes=self.size, cuda=cuda), None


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


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Error(f"there is no CUDA driver ({error}); use a host pool") from None


def _call(name: str, *arguments: object, advice: str = "") -> None:
    if code := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorName(code, ctypes.byref(text))
        cause = f"{name} failed with {(text.value or b'an unknown error').decode()} ({code})"
        raise Error(f"this memory cannot be shared with the sidecar: {cause}. {advice}".rstrip())


@contextlib.contextmanager
def _context_of(pointer: ctypes.c_uint64) -> Iterator[str]:
    """Enters the context of the pointer's GPU, which may not be the thread's. Gives its UUID."""
    ordinal, device, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    name = ctypes.create_string_buffer(16)
    which = _POINTER_ATTRIBUTE_DEVICE_ORDINAL
    _call("cuPointerGetAttribute", ctypes.byref(ordinal), which, pointer, advice="Is it on a GPU?")
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    _call("cuDeviceGetUuid_v2", name, device)
    with contextlib.ExitStack() as undo:
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        undo.callback(_call, "cuDevicePrimaryCtxRelease_v2", device)
        _call("cuCtxPushCurrent_v2", context)
        undo.callback(_call, "cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
        yield f"GPU-{uuid.UUID(bytes=name.raw)}"
