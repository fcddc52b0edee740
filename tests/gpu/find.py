"""What this machine has, found with nothing but the driver. As a program, it fails with no GPU."""

import contextlib
import ctypes
import glob
import os
import subprocess
import sys

#: The sidecar's user in the image.
OTHER_USER = 65532
CU_DEVICE_ATTRIBUTE_MPS_ENABLED = 133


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


def is_under_mps():
    driver, enabled = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    driver.cuInit(0)
    if not driver.cuDeviceGetAttribute(ctypes.byref(enabled), CU_DEVICE_ATTRIBUTE_MPS_ENABLED, 0):
        return bool(enabled.value)
    # An older driver lacks the attribute, but uses MPS whenever it finds the daemon's socket.
    return os.path.exists(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps") + "/control")


def has_imex_channel():
    for path in glob.glob("/dev/nvidia-caps-imex-channels/channel*"):
        with contextlib.suppress(OSError):
            os.close(os.open(path, os.O_RDONLY))
            return True
    return False


def can_change_user():
    try:
        subprocess.run(["true"], user=OTHER_USER, group=OTHER_USER, extra_groups=[], check=True)
    except OSError:
        return False
    return os.geteuid() != OTHER_USER


if __name__ == "__main__":
    try:
        print(*gpu_names(), sep="\n")
    except OSError as error:
        sys.exit(f"error: {error}")
