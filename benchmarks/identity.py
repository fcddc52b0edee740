"""What an engine's identity adds to its start, and to a step.

    scripts/setup --vllm && .venv-vllm/bin/python benchmarks/identity.py

`start` names a checkpoint with the tensors of a large mixture of experts in fp8. Its files are
sparse, and hold data only where they are sampled. `cold` first drops them from the page cache, and
`stream` names the same tensors as they pass from a loader that shows no files.

`step` times the two checks that the identity adds to each of vLLM's steps.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from kvferry.client import checkpoint
from kvferry.weights import Weights

FILE_BYTES = 4_300_000_000
WIDTH, EXPERT_WIDTH, VOCABULARY, SCALE_BLOCK = 7168, 2048, 129_280, 128
_BYTES = {
    torch.float8_e4m3fn: ("F8_E4M3", 1),
    torch.float32: ("F32", 4),
    torch.bfloat16: ("BF16", 2),
}

Tensor = tuple[str, torch.dtype, tuple[int, ...]]


def tensors(layers: int, experts: int) -> Iterator[Tensor]:
    def scaled(name: str, rows: int, columns: int) -> Iterator[Tensor]:
        yield f"{name}.weight", torch.float8_e4m3fn, (rows, columns)
        blocks = -(-rows // SCALE_BLOCK), columns // SCALE_BLOCK
        yield f"{name}.weight_scale_inv", torch.float32, blocks

    for name in ("model.embed_tokens", "lm_head"):
        yield f"{name}.weight", torch.bfloat16, (VOCABULARY, WIDTH)
    attention = {"q_a": (1536, WIDTH), "q_b": (24576, 1536), "kv_a": (576, WIDTH)}
    attention |= {"kv_b": (32768, 512), "o": (WIDTH, 16384)}
    for layer in (f"model.layers.{number}" for number in range(layers)):
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield f"{layer}.{name}.weight", torch.bfloat16, (WIDTH,)
        yield f"{layer}.mlp.gate.weight", torch.bfloat16, (experts, WIDTH)
        for name, shape in attention.items():
            yield from scaled(f"{layer}.self_attn.{name}_proj", *shape)
        for expert in ("shared_experts", *(f"experts.{number}" for number in range(experts))):
            for name in ("gate", "up", "down"):
                yield from scaled(f"{layer}.mlp.{expert}.{name}_proj", EXPERT_WIDTH, WIDTH)


def size_of(tensor: Tensor) -> int:
    return _BYTES[tensor[1]][1] * int(torch.Size(tensor[2]).numel())


def header_of(held: list[Tensor]) -> dict[str, Any]:
    """The safetensors library puts the widest types first, and then goes by name."""
    header, end = {}, 0
    for tensor in sorted(held, key=lambda one: (-_BYTES[one[1]][1], one[0])):
        (name, dtype, shape), start = tensor, end
        end += size_of(tensor)
        header[name] = {"dtype": _BYTES[dtype][0], "shape": shape, "data_offsets": [start, end]}
    return header


def write(folder: Path, everything: list[Tensor]) -> list[str]:
    files: list[list[Tensor]] = [[]]
    filled, noise = 0, random.Random(0).randbytes(1 << 18)
    for tensor in everything:
        if filled > FILE_BYTES:
            files, filled = [*files, []], 0
        files[-1].append(tensor)
        filled += size_of(tensor)
    headers = list(map(header_of, files))
    paths = [str(folder / f"{number}.safetensors") for number in range(len(headers))]
    for path, header in zip(paths, headers, strict=True):
        encoded = json.dumps(header).encode()
        with open(path, "wb", buffering=0) as file:
            base = file.write(len(encoded).to_bytes(8, "little") + encoded)
            for name, entry in header.items():
                start, end = entry["data_offsets"]
                for at, count in checkpoint.runs_of(name, end - start):
                    os.pwrite(file.fileno(), noise[:count], base + start + at)
            file.truncate(base + end)
            os.fsync(file.fileno())
    return paths


def drop_from_cache(paths: list[str]) -> None:
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Model(torch.nn.Module):  # type: ignore[misc]
    def load_weights(self, weights: Iterator[tuple[str, torch.Tensor]]) -> None:
        for _ in weights:
            pass


def naming_seconds(loaded: list[tuple[str, torch.Tensor]], paths: list[str]) -> float:
    """All that is added to a load: each tensor passes by, whether or not its file is read."""
    model, started = Model(), time.perf_counter()
    weights = Weights(model)

    def loader() -> Iterator[tuple[str, torch.Tensor]]:
        weights.add_files(paths)
        yield from loaded

    model.load_weights(loader())
    weights.start()
    assert not weights.read().edited
    return time.perf_counter() - started


def start(args: argparse.Namespace) -> None:
    everything = list(tensors(args.layers, args.experts))
    kinds = {(dtype, shape) for _, dtype, shape in everything}
    zeros = {(dtype, shape): torch.zeros(shape, dtype=dtype) for dtype, shape in kinds}
    loaded = [(name, zeros[dtype, shape]) for name, dtype, shape in everything]
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        paths = write(Path(folder), everything)
        size = sum(map(size_of, everything))
        print(f"{size / 1e9:.0f} GB, {len(everything):,} tensors, {len(paths)} files")

        def cold() -> float:
            drop_from_cache(paths)
            return naming_seconds(loaded, paths)

        cases: dict[str, Callable[[], float]] = {
            "cold": cold,
            "warm": lambda: naming_seconds(loaded, paths),
            "stream": lambda: naming_seconds(loaded, []),
        }
        for name, case in cases.items():
            times = [case() for _ in range(args.rounds)]
            print(
                f"{name:<8}{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"
            )


def step() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler

    from kvferry.vllm.patches import Watch
    from kvferry.vllm.scheduler.epochs import Epochs
    from kvferry.vllm.settings import Settings
    from kvferry.vllm.worker.identity import Follower

    def microseconds(call: Callable[[], object]) -> float:
        return min(timeit.repeat(call, number=100_000, repeat=5)) * 10

    # With nothing inside, the wrapper is all that there is to time.
    Scheduler.schedule = lambda _: None
    scheduler = SimpleNamespace(kv_cache_manager=object())
    bare = microseconds(lambda: Scheduler.schedule(scheduler))
    config, settings = SimpleNamespace(lora_config=None), Settings("", None, 0, "kv_both", "fail")
    Epochs(config, settings, scheduler.kv_cache_manager, Watch(), print)
    wrapped = microseconds(lambda: Scheduler.schedule(scheduler))
    follower = object.__new__(Follower)
    vars(follower).update(_adapters_changed=False, _weights={"target": Weights(Model())})
    worker = microseconds(lambda: follower.has_news)
    print(f"a step: {wrapped - bare:.2f} us in the scheduler, {worker:.2f} us in each worker")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("start", "step"))
    parser.add_argument("--layers", type=int, default=61)
    parser.add_argument("--experts", type=int, default=256, help="in each layer (default 256)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure, with 1 GB free")
    args = parser.parse_args()
    if min(args.layers, args.experts, args.rounds) < 1:
        parser.error("each number must be at least 1")
    if args.only != "step":
        start(args)
    if args.only != "start":
        step()


if __name__ == "__main__":
    main()
