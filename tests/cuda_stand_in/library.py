"""Building the stand-in, and steering the copy of it in one process."""

import fcntl
import functools
import hashlib
import importlib.metadata
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from harness import ROOT, wait_for

SOURCES = Path(__file__).parent / "driver"


@functools.cache
def build():
    """The folder that holds the library, under each name by which it is looked for."""
    header = next(
        f for f in importlib.metadata.files("nvidia-cuda-runtime-cu12") if f.name == "cuda.h"
    )
    kernels = sorted(ROOT.glob("src/memory/cuda/*.cu"))
    inputs = [*sorted(SOURCES.iterdir()), *kernels, Path(__file__)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    folder = ROOT / "target/cuda-stand-in" / digest[:16]
    library = folder / "libcuda.so.1"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # Several of pytest's workers come here at once.
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(library, header.locate().parent)
    return folder


def _compile(library, headers):
    new = library.with_name("new")
    flags = "-std=c++17 -O1 -shared -fPIC -Wall -Werror -Wno-unknown-pragmas -pthread"
    # A GPU faults on a misaligned access.
    flags += " -fsanitize=alignment -fsanitize-undefined-trap-on-error -fno-strict-aliasing"
    command = ["g++", *flags.split(), f"-isystem{headers}"]
    command += ["-Wl,-soname,libcuda.so.1", "-o", new, *SOURCES.glob("*.cpp")]
    subprocess.run(command, check=True)
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        library.with_name(alias).symlink_to(library.name)
    new.rename(library)


class Control:
    """The files through which a test sees and steers one process's stand-in."""

    def __init__(self, parent):
        self.folder = Path(tempfile.mkdtemp(prefix="driver-", dir=parent))
        self.env = {
            "LD_LIBRARY_PATH": str(build()),
            "STAND_IN_DIR": str(self.folder),
            "CUDA_VISIBLE_DEVICES": "0,1",
        }

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def vmm_in_use(self):
        """The handles, mappings and reservations that the process holds, where not 0."""
        counts = Counter()
        for what, change in map(str.split, self.lines("vmm")):
            counts[what] += int(change)
        return {what: count for what, count in counts.items() if count}

    def take_calls(self):
        calls = self.lines("calls")
        self.clear("calls")
        return calls

    def fail(self, function, code):
        (self.folder / "fail").write_text(f"{function} {code}")

    def clear(self, *names):
        for name in names:
            (self.folder / name).unlink(missing_ok=True)

    def launches(self, kernel):
        """The size of each launch of "copy", in bytes, or of "checksum", in extents."""
        launches = map(str.split, self.lines("launches"))
        return [int(size) for name, size in launches if name == f"kvferry_{kernel}"]

    def batches(self):
        """The sizes of the copies of each batched DMA."""
        return [list(map(int, line.split())) for line in self.lines("batches")]

    def hold(self, kind="hold"):
        (self.folder / kind).touch()

    def wait_held(self):
        """Returns once a copy is running, and cannot finish."""
        wait_for((self.folder / "held").exists, "a copy to start")

    def release(self):
        self.clear("hold", "hold-one", "hold-launch", "hold-slots")
