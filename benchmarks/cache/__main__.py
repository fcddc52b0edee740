"""What the node's cache saves, and what it costs. Run it after scripts/setup, as

PYTHONPATH=benchmarks .venv/bin/python -m cache
"""

from __future__ import annotations

import argparse
from pathlib import Path

from cache import costs, replay


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m cache", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it runs")
    parts = parser.add_subparsers(dest="part", required=True)
    trace = parts.add_parser("replay", help="the hits of a trace, on four prefill and four decode")
    trace.add_argument("trace", type=Path, help="JSON lines, each with a list of hash_ids")
    trace.add_argument("--engine-blocks", type=int, default=1000, help="each engine's own cache")
    trace.add_argument("--kept-blocks", type=int, default=4000, help="the cache beside each")
    parts.add_parser("handoffs", help="handoffs with and without keeping")
    parts.add_parser("miss", help="a miss among 32 sidecars, one of them frozen")
    parts.add_parser("scale", help="lookups and memory, up to ten million kept blocks")
    args = parser.parse_args()
    if args.part == "replay":
        try:
            requests = replay.read_trace(args.trace, args.engine_blocks)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        replay.run(requests, args.engine_blocks, args.kept_blocks)
    else:
        getattr(costs, args.part)(args.quick)


main()
