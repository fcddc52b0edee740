"""Decode's time to first token with kvferry and with vLLM's stock NixlConnector, and idle CPU.

    scripts/setup --vllm-0.36 && .venv-vllm-0.36/bin/python benchmarks/ttft.py

Both pairs of engines run SmolLM2-135M-Instruct on this machine's CPU. Rounds alternate between
them with the same prompts, and the pair that is not being measured is paused, so that neither takes
CPU from the other. The clock runs from sending decode its request to its first streamed token.
Only prefill has a prefix cache. The prompts differ only in their last token, so it computes little,
and decode still loads the whole of each.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import random
import re
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests/vllm")]

from rig import engine as rig  # type: ignore[import-not-found]  # noqa: E402

from harness import Cluster  # type: ignore[import-not-found]  # noqa: E402

ROLES = ("kv_producer", "kv_consumer")
WARM_UP_ROUNDS = 2
IDLE_SECONDS = 5
BYTES_A_TOKEN = 46_080


@dataclass
class Pair:
    """Prefill, then decode."""

    name: str
    engines: list[Any] = field(default_factory=list)
    sidecars: list[Any] = field(default_factory=list)
    #: By the number of requests that were sent at once.
    milliseconds: dict[int, list[float]] = field(default_factory=dict)

    def signal(self, number: int) -> None:
        for engine in self.engines:
            os.killpg(engine.process.pid, number)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.signal(signal.SIGCONT)
        yield
        self.signal(signal.SIGSTOP)


def start(name: str, cluster: Any, args: argparse.Namespace, stack: ExitStack) -> Pair:
    pair = Pair(name)
    for role in ROLES:
        env = {"UCX_NET_DEVICES": "lo"} | ({"UCX_TLS": args.ucx_tls} if args.ucx_tls else {})
        # As on one GPU, the worker is in the engine's own process.
        env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        if name == "kvferry":
            pair.sidecars.append(cluster.sidecar(env=env, transport=args.transport, lease_ttl="5m"))
            config = rig.kvferry_config(role, pair.sidecars[-1].socket)
        else:
            config, more = rig.stock_config(role)
            env |= more
            # NIXL insists on cuda_copy where there is a GPU, so a list that lacks it gets it.
            if args.ucx_tls and not re.search(r"^\^|\b(all|cuda|cuda_copy)\b", args.ucx_tls):
                env["UCX_TLS"] += ",cuda_copy"
        log = Path(cluster.folder) / f"{name}-{role}.log"
        flags = {"dtype": "float32", "max_model_len": 8192, "kv_transfer_config": config}
        # vLLM refuses a cache that is too small for one prompt of max_model_len.
        tokens = max(8192 + 256, (args.tokens + 256) * max(8, *args.at_once))
        flags["kv_cache_memory_bytes"] = BYTES_A_TOKEN * tokens
        flags["no_enable_prefix_caching"] = role == "kv_consumer" or None
        pair.engines.append(rig.Engine(rig.SMOL, log, env, **flags))
        stack.callback(pair.engines[-1].kill)
    for engine in pair.engines:
        engine.wait_ready()
    pair.signal(signal.SIGSTOP)
    return pair


def first_token_at(decode: Any, body: dict[str, Any]) -> float:
    """When a streamed request's first token came."""
    with decode.http.stream("POST", "/v1/completions", json=body) as response:
        events = [(time.perf_counter(), line) for line in response.iter_lines() if line]
    if '"choices"' not in events[0][1]:
        sys.exit(f"decode did not answer: {events[0][1]}\n{decode.log()[-2000:]}")
    return events[0][0]


@contextmanager
def transferring(decode: Any, tokens: int) -> Iterator[None]:
    before = decode.transferred()
    yield
    if decode.transferred() - before != tokens:
        sys.exit(f"the prompt was not transferred:\n{decode.log()[-2000:]}")


def first_tokens_ms(pair: Pair, prompts: list[list[int]]) -> list[float]:
    """Decode is sent all of them at once."""
    prefill, decode = pair.engines
    fields = {"max_tokens": 1, "logprobs": None, "stream": True}
    with transferring(decode, sum(map(len, prompts))), ThreadPoolExecutor(len(prompts)) as pool:
        bodies = [rig.completion(one, prefill.prefill(one), **fields) for one in prompts]
        started = time.perf_counter()
        times = pool.map(lambda body: first_token_at(decode, body), bodies)
        return [(when - started) * 1e3 for when in times]


def cpu_seconds(leader: int) -> float:
    """The CPU time used so far by a process, and by the process group that it leads."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = path.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        if str(leader) in (path.parent.name, fields[2]):
            ticks += int(fields[11]) + int(fields[12])
    return ticks / os.sysconf("SC_CLK_TCK")


def idle_percent(pair: Pair) -> list[float]:
    """Of one core: each engine, then each sidecar."""
    groups = [engine.process.pid for engine in pair.engines] + [one.pid for one in pair.sidecars]
    # vLLM's workers spin for a while after their last step.
    time.sleep(IDLE_SECONDS)
    before = [cpu_seconds(group) for group in groups]
    time.sleep(IDLE_SECONDS)
    used = [cpu_seconds(group) - earlier for group, earlier in zip(groups, before, strict=True)]
    return [round(100 * seconds / IDLE_SECONDS, 1) for seconds in used]


def summarize(pair: Pair) -> dict[str, Any]:
    def quartiles(times: list[float]) -> dict[str, float]:
        values = statistics.quantiles(times, n=4)
        return {f"p{25 * (n + 1)}": round(value, 1) for n, value in enumerate(values)}

    with pair.running():
        idle = idle_percent(pair)
    return {
        "connector": pair.name,
        "ttft_ms": {count: quartiles(times) for count, times in pair.milliseconds.items()},
        "idle_cpu_percent": {"prefill": idle[0], "decode": idle[1], "sidecars": idle[2:]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=1024, help="prompt length (default 1024)")
    parser.add_argument("--at-once", type=int, nargs="+", default=[1, 16], help="default 1 and 16")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--transport", default="auto", choices=("auto", "nixl", "tcp"))
    parser.add_argument("--ucx-tls", help="UCX_TLS for both pairs; tcp rules out shared memory")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not 2 <= args.tokens <= 8000 or args.rounds < 2 or min(args.at_once) < 1:
        parser.error("--tokens must be 2 to 8000, --rounds at least 2, and --at-once at least 1")
    # The last token begins a block, so that prefill has all the others cached.
    start_of_all = random.Random(0).choices(range(1000, 40000), k=args.tokens)
    prompts = [[*start_of_all, 1000 + number] for number in range(max(args.at_once))]

    with ExitStack() as stack:
        # A cluster prints its sidecars' logs when it closes.
        stack.enter_context(redirect_stdout(sys.stderr))
        cluster = stack.enter_context(Cluster())
        print("starting four engines", file=sys.stderr)
        pairs = [start(name, cluster, args, stack) for name in ("kvferry", "NixlConnector")]
        for number in range(-WARM_UP_ROUNDS, args.rounds):
            print(f"round {number + 1}" if number >= 0 else "warming up", file=sys.stderr)
            for count, pair in itertools.product(args.at_once, pairs[:: 1 if number % 2 else -1]):
                with pair.running():
                    milliseconds = first_tokens_ms(pair, prompts[:count])
                if number >= 0:
                    pair.milliseconds.setdefault(count, []).extend(milliseconds)
        results = [summarize(pair) for pair in pairs]

    if args.json:
        print(json.dumps({"tokens": args.tokens, "rounds": args.rounds, "results": results}))
        return
    print(f"{args.tokens + 1} prompt tokens, {args.rounds} rounds; p25, p50 and p75 in ms")
    for count in args.at_once:
        ours, stock = (result["ttft_ms"][count] for result in results)
        print(f"{count} at once: kvferry {[*ours.values()]}, stock {[*stock.values()]}", end=", ")
        print(f"{stock['p50'] / ours['p50']:.2f} times as soon")
    for result in results:
        print(f"{result['connector']} idle, in percent of a core: {result['idle_cpu_percent']}")


if __name__ == "__main__":
    main()
