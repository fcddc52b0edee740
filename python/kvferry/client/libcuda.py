"""Calls to the CUDA driver, for sharing memory that something else has allocated."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from kvferry.client.errors import Error

_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9


@dataclass(frozen=True)
class Gpu:
    ordinal: int
    uuid: str


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Error(f"there is no CUDA driver ({error}); use a host pool") from None


def succeeds(name: str, *arguments: object) -> bool:
    return not getattr(_driver(), name)(*arguments)


def call(name: str, *arguments: object, advice: str = "") -> None:
    if code := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorName(code, ctypes.byref(text))
        cause = f"{name} failed with {(text.value or b'an unknown error').decode()} ({code})"
        raise Error(f"this memory cannot be shared with the sidecar: {cause}. {advice}".rstrip())


def range_at(address: int, advice: str = "") -> tuple[int, int]:
    """The start and the size of the allocation, or of the VMM chunk, that holds an address."""
    start, size = ctypes.c_uint64(), ctypes.c_size_t()
    places = ctypes.byref(start), ctypes.byref(size)
    call("cuMemGetAddressRange_v2", *places, ctypes.c_uint64(address), advice=advice)
    return start.value, size.value


@contextlib.contextmanager
def context_of(address: int) -> Iterator[Gpu]:
    """Enters the context of the address's GPU, which may not be the thread's."""
    ordinal, device, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    name = ctypes.create_string_buffer(16)
    which, pointer = _POINTER_ATTRIBUTE_DEVICE_ORDINAL, ctypes.c_uint64(address)
    call("cuPointerGetAttribute", ctypes.byref(ordinal), which, pointer, advice="Is it on a GPU?")
    call("cuDeviceGet", ctypes.byref(device), ordinal)
    call("cuDeviceGetUuid_v2", name, device)
    with contextlib.ExitStack() as undo:
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        undo.callback(call, "cuDevicePrimaryCtxRelease_v2", device)
        call("cuCtxPushCurrent_v2", context)
        undo.callback(call, "cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
        yield Gpu(ordinal.value, f"GPU-{uuid.UUID(bytes=name.raw)}")
