"""Sharing an engine's own torch tensors with the sidecar, without a second copy of them."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from kvferry.client.errors import Error
from kvferry.client.pool import HostRegion, Region
from kvferry.cuda import cuda_regions

# A storage moves in pieces of this size, so that the move needs no more memory than that.
_PIECE_BYTES = 64 << 20
# Linux passes no more file descriptors than this in one packet.
_MAX_HOST_REGIONS = 253


@dataclass(frozen=True)
class Placement:
    """Where a tensor lies. Its last dimension is dense and, like the strides, counts bytes."""

    region: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def share(tensors: Sequence[torch.Tensor]) -> tuple[list[Region], list[Placement]]:
    """The regions to attach, and each tensor's place in them.

    CUDA tensors stay where they are. The storage of CPU tensors moves onto a sealed memfd: every
    view of it follows, but an address taken earlier with ``data_ptr`` does not.
    """
    for tensor in tensors:
        if tensor.dim() == 0 or (tensor.shape[-1] > 1 and tensor.stride(-1) != 1):
            raise Error(f"a pool's last dimension must be dense; got strides {tensor.stride()}")
    devices = {tensor.device.type for tensor in tensors}
    regions: Sequence[Region]
    if devices == {"cuda"}:
        regions, starts = cuda_regions(tensors)
    elif devices == {"cpu"}:
        regions, starts = _host_regions(tensors)
    else:
        raise Error(f"a pool must be all on CPU or all on CUDA, not on {sorted(devices)}")
    return list(regions), [_place(t, *start) for t, start in zip(tensors, starts, strict=True)]


def fence(device: torch.device, stream: torch.cuda.Stream | None = None) -> Callable[[], bool]:
    """A test, which never blocks, of whether the work queued on ``device`` so far has finished.

    It covers ``stream``, by default the current one. The sidecar is outside the engine's streams,
    so an offer or a load must wait for it.
    """
    if device.type != "cuda":
        return lambda: True
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device) if stream is None else stream)
    return lambda: bool(event.query())


def _place(tensor: torch.Tensor, region: int, offset: int) -> Placement:
    size = tensor.element_size()
    shape = (*tensor.shape[:-1], tensor.shape[-1] * size)
    return Placement(region, offset, shape, (*(step * size for step in tensor.stride()[:-1]), 1))


def _host_regions(tensors: Sequence[torch.Tensor]) -> tuple[list[Region], list[tuple[int, int]]]:
    storages = len({tensor.untyped_storage().data_ptr() for tensor in tensors})
    if storages > _MAX_HOST_REGIONS:
        raise Error(
            f"this CPU pool is in {storages} allocations, but at most {_MAX_HOST_REGIONS} can be "
            "shared; split the model into pipeline stages"
        )
    regions: list[Region] = []
    moved: dict[int, int] = {}
    starts = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in moved:
            regions.append(_move_to_memfd(storage))
            moved[storage.data_ptr()] = len(regions) - 1
        starts.append((moved[storage.data_ptr()], tensor.data_ptr() - storage.data_ptr()))
    return regions, starts


def _move_to_memfd(storage: torch.UntypedStorage) -> HostRegion:
    if not hasattr(storage, "_swap_data_ptr_"):
        raise Error(f"torch {torch.__version__} cannot move a CPU storage; 2.13 can")
    size = storage.nbytes()
    if size == 0:
        raise Error("a pool cannot hold an empty tensor")
    region = HostRegion.allocate(size)
    shared = torch.frombuffer(mmap.mmap(region.fd, size), dtype=torch.uint8).untyped_storage()
    for start in range(0, size, _PIECE_BYTES):
        length = min(_PIECE_BYTES, size - start)
        ctypes.memmove(shared.data_ptr() + start, storage.data_ptr() + start, length)
        # Only memory from torch's own allocator is resizable. Any other may have a second owner.
        if storage.resizable():
            _discard(storage.data_ptr() + start, length)
    storage._swap_data_ptr_(shared)
    return region


def _discard(address: int, length: int) -> None:
    """Returns the whole pages in a range to the system, which an allocator might never do."""
    start = address + -address % mmap.PAGESIZE
    end = address + length - (address + length) % mmap.PAGESIZE
    if start < end:
        pages = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)
