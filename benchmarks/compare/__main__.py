"""Runs every contender in interleaved rounds, checks the bytes, and prints speeds and ratios."""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

import kvferry
from compare import peers
from compare.ferry import Ferry
from compare.workload import SPREAD, Memory, Workload

#: NIXL insists on cuda_copy where there is a GPU, and elsewhere UCX would warn that it is absent.
OVER_TCP = {"UCX_TLS": "tcp,cuda_copy", "UCX_WARN_INVALID_CONFIG": "n"}
PEERS: dict[str, tuple[peers.End, dict[str, str]]] = {
    "embedded NIXL": (peers.nixl, OVER_TCP),
    "tuned NIXL": (peers.nixl, OVER_TCP | peers.UCX_TUNING),
    "NIXL writing": (partial(peers.nixl, write=True), OVER_TCP),
    "Mooncake": (peers.mooncake, peers.MOONCAKE),
    "plain socket": (peers.plain_socket, {}),
    "NIXL on one host": (peers.nixl, {}),
    "memcpy": (peers.memcpy, {}),
}
FERRIES = {"kvferry nixl": {"UCX_TLS": "tcp"}, "kvferry tcp": {}, "kvferry local": {}}
#: `tcp` has checksums unless it is told otherwise, so this shows what they cost.
UNCHECKED = {"kvferry tcp without checksums": {"KVFERRY_CHECKSUM": "never"}}
#: Each of kvferry's paths, and the peers whose best it is set against.
RATIOS = [
    ("kvferry nixl", ["embedded NIXL"]),
    ("kvferry nixl", ["tuned NIXL", "NIXL writing"]),
    ("kvferry tcp", ["embedded NIXL"]),
    ("kvferry tcp", ["tuned NIXL", "NIXL writing", "Mooncake"]),
    ("kvferry tcp", ["plain socket"]),
    ("kvferry tcp", [*UNCHECKED]),
    ("kvferry local", ["NIXL on one host"]),
    ("kvferry local", ["memcpy"]),
]
WARM_UP_ROUNDS = 2

#: GB/s in each round, by contender.
Rounds = dict[str, list[float]]


def measure(work: Workload, forked: dict[str, peers.Peer], names: list[str], rounds: int) -> Rounds:
    source, target = (
        Memory(r).bytes.reshape(-1, work.page_bytes) for r in (work.source, work.target)
    )
    speeds: Rounds = {name: [] for name in names}
    with ExitStack() as stack:
        contenders: dict[str, peers.Peer | Ferry] = {**forked}
        for name in (name for name in names if name not in PEERS):
            transport = name.split()[1]
            env = FERRIES[f"kvferry {transport}"] | UNCHECKED.get(name, {})
            ferry = Ferry(transport, work, env)
            contenders[name] = stack.enter_context(closing(ferry))
        for seed in range(WARM_UP_ROUNDS + rounds):
            print(
                f"\r{work.page_bytes >> 10} KiB pages, round {seed + 1} ", end="", file=sys.stderr
            )
            offered, wanted = work.pages(seed)
            expected = source[offered]
            for name in random.Random(seed).sample(names, len(names)):
                target[wanted] = 0
                seconds = contenders[name].time(seed)
                if not np.array_equal(target[wanted].view(np.uint64), expected.view(np.uint64)):
                    raise RuntimeError(f"{name} moved the wrong bytes")
                if seed >= WARM_UP_ROUNDS:
                    speeds[name].append(work.load_bytes / seconds / 1e9)
    return speeds


def table(title: str, results: dict[int, Rounds], rows: dict[str, list[str]]) -> None:
    print(f"\n| {title} | " + " | ".join(f"{size} KiB" for size in results) + " |")
    print("|---" * (len(results) + 1) + "|")
    for name, cells in rows.items():
        print(f"| {name} | " + " | ".join(cells) + " |")


def ratio(rounds: Rounds, ours: str, others: list[str]) -> float:
    """The median of the rounds' ratios, against the faster of ``others``."""
    best = max(others, key=lambda name: statistics.median(rounds[name]))
    return statistics.median(a / b for a, b in zip(rounds[ours], rounds[best], strict=True))


def main() -> None:
    everyone = [*FERRIES, *UNCHECKED, *PEERS]
    parser = argparse.ArgumentParser(prog="scripts/compare", description=__doc__)
    parser.add_argument("--rounds", type=int, default=51)
    parser.add_argument("--page-kib", type=int, nargs="+", default=[4, 32, 256])
    parser.add_argument("--load-mib", type=int, default=64)
    parser.add_argument("--only", nargs="+", choices=everyone, default=everyone, metavar="NAME")
    parser.add_argument("--json", type=Path, help="write every round's GB/s here")
    parser.add_argument("--chart", type=Path, help="draw the chart here, as SVG or PNG")
    args = parser.parse_args()
    os.environ.update(UCX_NET_DEVICES="lo", UCX_MODULES="^efa", UCX_LOG_FILE="stderr")

    load_bytes = args.load_mib << 20
    source, target = (kvferry.HostRegion.allocate(SPREAD * load_bytes) for _ in range(2))
    Memory(source).bytes[:] = np.frombuffer(np.random.default_rng(0).bytes(source.size), np.uint8)
    works = {size: Workload(size << 10, load_bytes, source, target) for size in args.page_kib}
    with ExitStack() as stack:
        forked = {
            size: {
                name: stack.enter_context(closing(peers.Peer(end, work, env)))
                for name, (end, env) in PEERS.items()
                if name in args.only
            }
            for size, work in works.items()
        }
        results = {
            size: measure(works[size], forked[size], args.only, args.rounds) for size in works
        }

    medians = {name: [statistics.median(r[name]) for r in results.values()] for name in args.only}
    table("GB/s", results, {name: [f"{m:.2f}" for m in row] for name, row in medians.items()})
    ratios = {
        f"{ours} against {' or '.join(others)}": [
            f"{ratio(r, ours, others):.2f}x" for r in results.values()
        ]
        for ours, others in RATIOS
        if {ours, *others} <= set(args.only)
    }
    table("Ratio", results, ratios)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    if args.chart:
        from compare.chart import draw

        draw(args.chart, list(results), medians, args.load_mib)


main()
