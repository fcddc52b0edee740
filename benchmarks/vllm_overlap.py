"""The wait from prefill's reply to decode's first token on real vLLM, with and without overlap.

    scripts/setup --vllm-0.36 && .venv-vllm-0.36/bin/python benchmarks/vllm_overlap.py

Both engines run SmolLM2-135M-Instruct on this machine's CPU, and rounds alternate between
sequential and concurrent dispatch. This script stands in for the router, to time both replies.
"""

from __future__ import annotations

import argparse
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

from kvferry import params
from ttft import ROLES, Cluster, first_token_at, rig, transferring  # type: ignore[attr-defined]


def wait_ms(prefill: Any, decode: Any, prompt: list[int], identity: Any) -> float:
    """With an identity, the dispatch is concurrent."""
    body = rig.completion(prompt, max_tokens=1, logprobs=None, stream=True)
    with transferring(decode, len(prompt)), ThreadPoolExecutor(1) as pool:
        if identity:
            short, long = params.for_both(body, identity)
            first_token = pool.submit(first_token_at, decode, long)
        else:
            short = params.for_prefill(body)
        reply = prefill.http.post("/v1/completions", json=short).raise_for_status().json()
        prefilled = time.perf_counter()
        if not identity:
            first_token = pool.submit(first_token_at, decode, params.for_decode(body, reply))
        return (first_token.result() - prefilled) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=1024, help="prompt length (default 1024)")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--transport", default="tcp", choices=("auto", "nixl", "tcp"))
    args = parser.parse_args()
    if not 1 <= args.chunks <= args.tokens // 16 <= 500 or args.rounds < 2:
        parser.error("--tokens must be at most 8000, with 16 for each chunk; --rounds at least 2")

    waits: dict[str, list[float]] = {"sequential": [], "concurrent": []}
    with ExitStack() as stack:
        # A cluster prints its sidecars' logs when it closes.
        stack.enter_context(redirect_stdout(sys.stderr))
        cluster, engines = stack.enter_context(Cluster()), []
        flags = {"dtype": "float32", "max_model_len": 8192, "max_num_seqs": 4}
        flags["kv_cache_memory_bytes"] = 512 << 20
        for role in ROLES:
            config = rig.kvferry_config(role, cluster.sidecar(transport=args.transport).socket)
            own = {
                "kv_transfer_config": config,
                "max_num_batched_tokens": args.tokens // args.chunks,
            }
            engines.append(rig.Engine(rig.SMOL, Path(cluster.folder, f"{role}.log"), **flags | own))
            stack.callback(engines[-1].kill)
        prefill, decode = engines
        for engine in engines:
            engine.wait_ready()
        identity = params.identity_of(ticket := prefill.prefill([1, 2]))
        decode.complete([1, 2], ticket)
        for number in range(args.rounds):
            print(f"round {number + 1}", file=sys.stderr)
            for name in sorted(waits, reverse=number % 2 == 0):
                prompt = random.Random(f"{name}{number}").choices(range(1000, 40000), k=args.tokens)
                known = identity if name == "concurrent" else None
                waits[name].append(wait_ms(prefill, decode, prompt, known))

    print("| Dispatch | Wait after prefill: p25, p50, p75 |\n|---|---|")
    for name, times in waits.items():
        print(f"| {name} | {', '.join(f'{t:.0f}' for t in statistics.quantiles(times, n=4))} ms |")


if __name__ == "__main__":
    main()
