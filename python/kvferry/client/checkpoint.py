"""Digests of a checkpoint's tensors, equal whether they come from its files or from memory.

A digest covers a tensor's name, type and shape, and a sample of its bytes that depends only on its
name and size. So a checkpoint has one name at any path, in any number of files, and on any rank.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from kvferry.client.errors import Error

if TYPE_CHECKING:
    import torch

#: By the tensor's name.
Digests = dict[str, bytes]

_RUNS, _RUN_BYTES = 32, 8 << 10
# A model may have a hundred thousand tensors with a second index in their names, which are its
# experts'. Each of those gets one short run.
_ONE_OF_MANY = re.compile(r"[0-9]\..*?[._][0-9]+(\.|$)|[0-9]{4}")
_SHORT_RUN_BYTES = 2 << 10
# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000
_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def name_of(digests: Mapping[str, bytes]) -> str:
    return "tensors " + hashlib.sha256(b"".join(sorted(digests.values()))).hexdigest()[:32]


def read_files(paths: Iterable[str], prefix: str = "") -> Digests:
    """Of safetensors files, with ``prefix`` before each tensor's name."""
    digests: Digests = {}
    for path in paths:
        try:
            with open(path, "rb", buffering=0) as file:
                digests |= _read_file(file.fileno(), prefix)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Error(f"cannot read the tensors of {path!r}: {error}") from None
    return digests


def read_folder(folder: str) -> Digests:
    """Of the safetensors files in a folder, or else of each of its PyTorch files as a whole."""
    paths = sorted(os.path.join(folder, name) for name in os.listdir(folder))
    if files := [path for path in paths if path.endswith(".safetensors")]:
        return read_files(files)
    return {path: read_whole(path) for path in paths if path.endswith((".bin", ".pt"))}


def stamp(paths: Iterable[str]) -> list[object]:
    """Differs once any of these paths has been written to, or leads to another file."""
    stamps: list[object] = []
    for path in paths:
        try:
            found = os.stat(path)
            stamps.append((found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
        except (OSError, ValueError):
            stamps.append(None)
    return stamps


def sample_tensor(name: str, tensor: torch.Tensor) -> bytes:
    """The bytes that its digest covers."""
    import torch

    tensor = tensor.contiguous()
    runs = runs_of(name, tensor.nbytes)
    # For each of a model's many experts, PyTorch's slicing would cost more than the digest.
    if len(runs) == 1 and tensor.is_cpu and (address := tensor.data_ptr()):
        return ctypes.string_at(address + runs[0][0], runs[0][1])
    flat = tensor.detach().view(-1).view(torch.uint8)
    return bytes(torch.cat([flat[at : at + size] for at, size in runs]).cpu().numpy())


def digest_tensor(name: str, tensor: torch.Tensor, sample: bytes) -> bytes:
    return _digest(name, str(tensor.dtype).removeprefix("torch."), tensor.shape, sample)


def _read_file(fd: int, prefix: str) -> Digests:
    size = int.from_bytes(os.pread(fd, 8, 0), "little")
    if not 0 < size <= _MAX_HEADER_BYTES:
        raise ValueError("it is not a safetensors file")
    header = json.loads(os.pread(fd, size, 8))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors.append(
            (prefix + name, entry, 8 + size + start, runs_of(prefix + name, end - start))
        )
    # Asked for all at once, the runs come from a disk in parallel, and with no reading ahead.
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    for _, _, start, runs in tensors:
        for at, count in runs:
            # A length of 0 would mean the rest of the file.
            os.posix_fadvise(fd, start + at, count or 1, os.POSIX_FADV_WILLNEED)
    digests = {}
    for name, entry, start, runs in tensors:
        sample = b"".join([os.pread(fd, count, start + at) for at, count in runs])
        digests[name] = _digest(name, entry["dtype"], entry["shape"], sample)
    return digests


def read_whole(path: str) -> bytes:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.digest()


def runs_of(name: str, size: int) -> Sequence[tuple[int, int]]:
    """The offset and the length of each run of the sample. None splits an element."""
    return _spread(size, bool(_ONE_OF_MANY.search(name)))


@functools.lru_cache(maxsize=1024)
def _spread(size: int, is_one_of_many: bool) -> Sequence[tuple[int, int]]:
    if is_one_of_many and size > _SHORT_RUN_BYTES:
        return [((size - _SHORT_RUN_BYTES) // 16 * 8, _SHORT_RUN_BYTES)]
    if size <= _RUNS * _RUN_BYTES:
        return [(0, size)]
    last = size - _RUN_BYTES
    starts = [last * run // (_RUNS - 1) // 8 * 8 for run in range(_RUNS - 1)]
    return [(start, _RUN_BYTES) for start in (*starts, last)]


def _digest(name: str, dtype: str, shape: Sequence[int], sample: bytes) -> bytes:
    return hashlib.sha256(repr(name).encode() + _form(dtype, *shape) + sample).digest()


@functools.lru_cache(maxsize=1024)
def _form(dtype: str, *shape: int) -> bytes:
    return f" {_TYPES.get(dtype, dtype)} {list(shape)} ".encode()
