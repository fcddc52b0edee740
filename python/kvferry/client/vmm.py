"""Making, finding and exporting the chunks of memory from ``cuMemCreate``.

Nothing is kept between calls. A retained handle or an open descriptor would keep a chunk allocated
after its owner had let it go to sleep, and on waking the same addresses have other chunks.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from dataclasses import dataclass

from kvferry.client import libcuda
from kvferry.client.errors import Error
from kvferry.v1 import worker_pb2

_HANDLE_TYPE_FD, _HANDLE_TYPE_FABRIC = 1, 8
_LOCATION_TYPE_DEVICE = 1
_ALLOCATION_TYPE_PINNED = 1
_ACCESS_READ_WRITE = 3
_NOT_EXPORTABLE = (
    "this memory is from cuMemCreate, and was not made exportable. With torch's expandable "
    "segments, set TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1, or else "
    'PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False. In vLLM 0.36, put "extensible_cache": true '
    "in kv_connector_extra_config; in earlier versions, remove --enable-cumem-allocator and "
    "--enable-sleep-mode on this GPU. In an allocator of your own, add "
    "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR to requestedHandleTypes"
)


class _Properties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location_type", ctypes.c_int),
        ("location_id", ctypes.c_int),
        ("win32_metadata", ctypes.c_void_p),
        ("flags", ctypes.c_uint8 * 8),
    )


@dataclass(frozen=True)
class Chunk:
    address: int
    size: int
    #: A descriptor is preferred, since a fabric handle needs an IMEX channel in the sidecar.
    has_fd: bool

    def export(self) -> tuple[worker_pb2.Chunks.Chunk, int | None]:
        """Its description, and a descriptor, if any, which the caller must close."""
        fd, fabric = ctypes.c_int(), ctypes.create_string_buffer(64)
        if self.has_fd:
            self._export(fd, _HANDLE_TYPE_FD, "Is the engine out of descriptors? See `ulimit -n`")
            os.set_inheritable(fd.value, False)
            return worker_pb2.Chunks.Chunk(bytes=self.size), fd.value
        self._export(fabric, _HANDLE_TYPE_FABRIC, "A fabric handle needs an IMEX channel")
        return worker_pb2.Chunks.Chunk(bytes=self.size, fabric_handle=fabric.raw), None

    def _export(self, out: ctypes.c_int | ctypes.Array[ctypes.c_char], kind: int, fix: str) -> None:
        with libcuda.context_of(self.address), _retained(self.address) as handle:
            arguments = ctypes.byref(out), handle, kind, ctypes.c_uint64(0)
            libcuda.call("cuMemExportToShareableHandle", *arguments, advice=fix)


def is_chunk(address: int) -> bool:
    handle, pointer = ctypes.c_uint64(), ctypes.c_void_p(address)
    if found := libcuda.succeeds("cuMemRetainAllocationHandle", ctypes.byref(handle), pointer):
        libcuda.call("cuMemRelease", handle)
    return found


def chunks_of(address: int, size: int) -> list[Chunk]:
    """The chunks that hold a range, in order. Refuses any that cannot be exported."""
    chunks, at, properties = [], address, _Properties()
    with libcuda.context_of(address) as gpu:
        while at < address + size:
            hole = f"Only the first {at - address} of {size} bytes at {address:#x} are mapped"
            start, length = libcuda.range_at(at, advice=hole)
            with _retained(at) as handle:
                name = "cuMemGetAllocationPropertiesFromHandle"
                libcuda.call(name, ctypes.byref(properties), handle)
            location = properties.location_type, properties.location_id
            if location != (_LOCATION_TYPE_DEVICE, gpu.ordinal):
                raise Error(f"a pool must be on one GPU, but the chunk at {start:#x} is elsewhere")
            if not properties.handle_types & (_HANDLE_TYPE_FD | _HANDLE_TYPE_FABRIC):
                raise Error(_NOT_EXPORTABLE)
            chunks.append(Chunk(start, length, bool(properties.handle_types & _HANDLE_TYPE_FD)))
            at = start + length
    return chunks


@contextlib.contextmanager
def smallest_chunk(ordinal: int) -> Iterator[Chunk]:
    """A new chunk on a GPU whose context is current, which lasts as long as the ``with``."""
    wanted = _Properties(_ALLOCATION_TYPE_PINNED, _HANDLE_TYPE_FD, _LOCATION_TYPE_DEVICE, ordinal)
    access = (ctypes.c_int * 3)(_LOCATION_TYPE_DEVICE, ordinal, _ACCESS_READ_WRITE)
    size, address, handle = ctypes.c_size_t(), ctypes.c_uint64(), ctypes.c_uint64()
    zero = ctypes.c_uint64(0)
    libcuda.call("cuMemGetAllocationGranularity", ctypes.byref(size), ctypes.byref(wanted), 0)
    with contextlib.ExitStack() as undo:
        libcuda.call("cuMemAddressReserve", ctypes.byref(address), size, zero, zero, zero)
        undo.callback(libcuda.call, "cuMemAddressFree", address, size)
        libcuda.call("cuMemCreate", ctypes.byref(handle), size, ctypes.byref(wanted), zero)
        undo.callback(libcuda.call, "cuMemRelease", handle)
        libcuda.call("cuMemMap", address, size, zero, handle, zero)
        undo.callback(libcuda.call, "cuMemUnmap", address, size)
        libcuda.call("cuMemSetAccess", address, size, access, ctypes.c_size_t(1))
        yield Chunk(address.value, size.value, has_fd=True)


@contextlib.contextmanager
def _retained(address: int) -> Iterator[ctypes.c_uint64]:
    handle = ctypes.c_uint64()
    libcuda.call("cuMemRetainAllocationHandle", ctypes.byref(handle), ctypes.c_void_p(address))
    try:
        yield handle
    finally:
        libcuda.call("cuMemRelease", handle)
