"""Decode's time to first token with kvferry and with vLLM's stock NixlConnector, and idle CPU.

    scripts/setup --vllm && .venv-vllm/bin/python benchmarks/ttft.py

Both pairs of engines run SmolLM2-135M-Instruct on this machine's CPU. Rounds alternate between
them with the same prompts, and the pair that is not being measured is paused, so that neither takes
CPU from the other. The clock runs from sending decode its request to its first streamed token.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests/vllm")]

from rig import engine as rig  # type: ignore[import-not-found]  # noqa: E402

from harness import Cluster, free_port  # type: ignore[import-not-found]  # noqa: E402

ROLES = ("kv_producer", "kv_consumer")
WARM_UP_ROUNDS = 2
IDLE_SECONDS = 5


@dataclass
class Pair:
    """Prefill, then decode."""

    name: str
    engines: list[Any] = field(default_factory=list)
    sidecars: list[Any] = field(default_factory=list)
    milliseconds: list[float] = field(default_factory=list)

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
        if name == "kvferry":
            pair.sidecars.append(cluster.sidecar(env=env, transport=args.transport))
            config = rig.kvferry_config(role, pair.sidecars[-1].socket)
        else:
            config = {"kv_connector": name, "kv_role": role, "kv_buffer_device": "cpu"}
            env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "127.0.0.1"
            env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
        log = Path(cluster.folder) / f"{name}-{role}.log"
        flags = {"dtype": "float32", "max_model_len": 8192, "kv_transfer_config": config}
        flags["kv_cache_memory_bytes"] = 512 << 20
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


def first_token_ms(pair: Pair, prompt: list[int]) -> float:
    prefill, decode = pair.engines
    with transferring(decode, len(prompt)):
        ticket = prefill.prefill(prompt)
        body = rig.completion(prompt, ticket, max_tokens=1, logprobs=None, stream=True)
        started = time.perf_counter()
        return (first_token_at(decode, body) - started) * 1e3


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
    low, median, high = statistics.quantiles(pair.milliseconds, n=4)
    with pair.running():
        idle = idle_percent(pair)
    return {
        "connector": pair.name,
        "ttft_ms": {"p25": round(low, 1), "p50": round(median, 1), "p75": round(high, 1)},
        "idle_cpu_percent": {"prefill": idle[0], "decode": idle[1], "sidecars": idle[2:]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=2048, help="prompt length (default 2048)")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--transport", default="auto", choices=("auto", "nixl", "tcp"))
    parser.add_argument("--ucx-tls", help="UCX_TLS for both pairs; tcp rules out shared memory")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not 2 <= args.tokens <= 8000 or args.rounds < 2:
        parser.error("--tokens must be 2 to 8000, and --rounds at least 2")

    with ExitStack() as stack:
        # A cluster prints its sidecars' logs when it closes.
        stack.enter_context(redirect_stdout(sys.stderr))
        cluster = stack.enter_context(Cluster())
        print("starting four engines", file=sys.stderr)
        pairs = [start(name, cluster, args, stack) for name in ("kvferry", "NixlConnector")]
        for number in range(-WARM_UP_ROUNDS, args.rounds):
            print(f"round {number + 1}" if number >= 0 else "warming up", file=sys.stderr)
            prompt = random.Random(str(number)).choices(range(1000, 40000), k=args.tokens)
            for pair in pairs if number % 2 else reversed(pairs):
                with pair.running():
                    milliseconds = first_token_ms(pair, prompt)
                if number >= 0:
                    pair.milliseconds.append(milliseconds)
        results = [summarize(pair) for pair in pairs]

    if args.json:
        print(json.dumps({"tokens": args.tokens, "rounds": args.rounds, "results": results}))
        return
    print(f"{args.tokens} prompt tokens, {args.rounds} rounds; idle CPU in percent of one core")
    row = "{:<15}{:>9}{:>9}{:>9}{:>14}{:>13}{:>15}".format
    print(row("", "p25 ms", "p50 ms", "p75 ms", "idle prefill", "idle decode", "idle sidecars"))
    for result in results:
        *engines, sidecars = result["idle_cpu_percent"].values()
        idle = ", ".join(map(str, sidecars)) or "-"
        print(row(result["connector"], *result["ttft_ms"].values(), *engines, idle))


if __name__ == "__main__":
    main()
