"""Finds the GPUs, with nothing but the driver. Run as a program, it fails if there is none."""

import ctypes
import sys


def gpu_names():
    count, name, names = ctypes.c_int(), ctypes.create_string_buffer(256), []
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        if code := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
            raise OSError(f"the driver answers with error {code}")
        if not count.value:
            raise OSError("the driver shows none")
    except OSError as error:
        raise OSError(f"the GPU suite needs an NVIDIA GPU, and there is none: {error}") from None
    for ordinal in range(count.value):
        driver.cuDeviceGetName(name, len(name), ordinal)
        names.append(name.value.decode())
    return names


if __name__ == "__main__":
    try:
        print(*gpu_names(), sep="\n")
    except OSError as error:
        sys.exit(f"error: {error}")
