"""Builds a kernel from its PTX, and launches it on memory whose every byte has rights."""

import functools
import os
import subprocess
from pathlib import Path

import numpy as np

from ptx.translate import translate

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "src/memory/cuda"
READ, WRITE = 1, 2
#: The first address is just below a multiple of 4 GiB, so that arithmetic in 32 bits goes wrong.
BASE = (0x7F << 32) - (1 << 16)
#: Thread n of a launch runs on worker n modulo one of these. Each exceeds a block, whose threads so
#: never share a worker, and two threads share both of theirs only at a multiple of 17,947 apart.
WORKERS = (131, 137)
_STARTED = b"started\n"


class Fault(Exception):
    """The launch had a race, or an access that it must not make."""


class Memory:
    """Random bytes, none of which a kernel may touch until that is granted."""

    def __init__(self, random, size):
        self.bytes = np.frombuffer(random.bytes(size), np.uint8).copy()
        self.rights = np.zeros(size, np.uint8)
        self._used = 0

    def take(self, size, misalign=0):
        """An address that is ``misalign`` past a multiple of 16, with a gap before it."""
        start = (self._used + 31) // 16 * 16 + misalign
        self._used = start + size
        assert self._used <= len(self.bytes)
        return BASE + start

    def grant(self, right, address, size, stride=0, count=1):
        """Returns the indices of the bytes in ``count`` stretches."""
        indices = (address - BASE + stride * np.arange(count)[:, None] + np.arange(size)).ravel()
        self.rights[indices] |= right
        return indices

    def put(self, data, misalign=0):
        """The address of a copy of ``data`` that a kernel may read."""
        address = self.take(len(data), misalign)
        self.bytes[self.grant(READ, address, len(data))] = np.frombuffer(data, np.uint8)
        return address


class Kernel:
    def __init__(self, ptx, folder):
        self.ptx, self._program = ptx, folder / "launch"
        #: The lines that have touched memory, in any launch.
        self.reached = set()
        source = folder / "kernel.cpp"
        source.write_text(translate(ptx))
        # A program at a fixed address has one thing less that can land where the sanitizer must be.
        flags = "-std=c++17 -O1 -g1 -fsanitize=thread -fwrapv -fno-strict-aliasing -pthread -no-pie"
        inputs = [f"-I{HERE}", source, HERE / "launch.cpp"]
        subprocess.run(["g++", *flags.split(), *inputs, "-o", self._program], check=True)

    def launch(self, memory, parameter, blocks, threads, workers=WORKERS[0], prefix=None):
        """Returns what the memory holds afterwards. The command is run behind ``prefix``."""
        size, lines = len(memory.bytes), len(self.ptx.splitlines()) + 1
        numbers = BASE, size, parameter, blocks, threads, workers, lines
        prefix = _without_aslr() if prefix is None else prefix
        command = [*prefix, self._program, *map(str, numbers)]
        run = _run(command, memory.bytes.tobytes() + memory.rights.tobytes())
        if run.returncode or run.stderr:
            raise Fault(f"status {run.returncode}: {run.stderr.decode()}")
        output = np.frombuffer(run.stdout, np.uint8, offset=len(_STARTED))
        self.reached.update(np.flatnonzero(output[size:]).tolist())
        return output[:size]


def shipped(name):
    return (SOURCES / f"{name}.ptx").read_text()


@functools.cache
def _without_aslr():
    """ThreadSanitizer mostly fails to start where addresses have more than 28 random bits."""
    prefix = ["setarch", os.uname().machine, "--addr-no-randomize"]
    return [] if subprocess.run([*prefix, "true"], capture_output=True).returncode else prefix


def _run(command, given):
    """A container may not turn ASLR off, so a run that never reached `main` is started again."""
    env = os.environ | {"TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"}
    for _ in range(1000):
        run = subprocess.run(command, input=given, env=env, capture_output=True, timeout=120)
        if run.stdout.startswith(_STARTED):
            return run
    raise RuntimeError(f"ThreadSanitizer does not start here: {run.stderr.decode()}")
