"""What reuse saves in a chat on vLLM, and what it costs where it saves nothing.

    scripts/setup --vllm-0.36 && .venv-vllm-0.36/bin/python benchmarks/vllm_reuse.py

`chat` sends one chat through prefill and decode, in turn, on SmolLM2-135M-Instruct: with kvferry,
with kvferry's reuse, and with the stock NixlConnector's bidirectional mode, for which this script
carries decode's reply to the next turn's prefill. A turn's time to first token is prefill's reply
plus decode's own time to its first token.

`costs` compares two engines that differ only in reuse, and two that differ only in their sidecars'
cache, in alternate rounds. Their model is tiny, so that a step is as short as on a fast GPU and the
connector's part in it is at its largest.

With `--hybrid`, both use a tiny model with windows or with states instead.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests/vllm")]

from rig import engine as rig  # type: ignore[import-not-found]  # noqa: E402
from rig import fleet, prompts, tiny  # noqa: E402

from harness import Cluster, wait_for  # type: ignore[import-not-found]  # noqa: E402

MODES = ("kvferry", "reuse", "bidirectional")
BLOCK = 32
#: The requests of a measured decode step, and the steps of a round.
BATCH, STEPS = 16, 128
REQUESTS_A_ROUND = 10

Json = dict[str, Any]
_random = random.Random(0)


class Engines:
    def __init__(self, stack: ExitStack, transport: str) -> None:
        self._stack, self._transport = stack, transport
        self._cluster = stack.enter_context(Cluster())
        self.folder = Path(self._cluster.folder)
        self._started: list[Any] = []

    def add(self, model: Path, mode: str, role: str, **flags: object) -> Any:
        env = fleet.NO_WORKER_PROCESS | fleet.UNCOMPILED
        if mode == "bidirectional":
            config, more = rig.stock_config(role)
            config["kv_connector_extra_config"] = {"bidirectional_kv_xfer": True}
            env |= more
        else:
            devices = {"UCX_NET_DEVICES": "lo"}
            size = "16MiB" if mode == "cache" else 0
            sidecar = self._cluster.sidecar(env=devices, transport=self._transport, cache_size=size)
            config = rig.kvferry_config(role, sidecar.socket, reuse=mode != "kvferry")
        flags |= {"dtype": "float32", "block_size": BLOCK, "kv_transfer_config": config}
        engine = rig.Engine(model, self.folder / f"{len(self._started)}.log", env, **flags)
        self._stack.callback(engine.kill)
        self._started.append(engine)
        return engine

    def wait_ready(self) -> None:
        for engine in self._started:
            engine.wait_ready()


@contextmanager
def engines(args: argparse.Namespace) -> Iterator[Engines]:
    # A cluster prints its sidecars' logs when it closes.
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        yield Engines(stack, args.transport)


def words(count: int) -> list[int]:
    return _random.choices(range(3, tiny.VOCABULARY), k=count)


def timed(
    engine: Any, prompt: object, ticket: object = None, **fields: object
) -> tuple[Any, float]:
    """The reply, and its milliseconds."""
    started = time.perf_counter()
    reply = engine.complete(prompt, ticket, **{"max_tokens": 1, "logprobs": None} | fields)
    return reply, (time.perf_counter() - started) * 1e3


def turn(prefill: Any, decode: Any, prompt: list[int], tokens: int, carried: Json) -> Json:
    def first_tokens_ms() -> float:
        return float(decode.metric("time_to_first_token_seconds_sum")) * 1e3

    computed, before = prefill.computed(), first_tokens_ms()
    reply, prefill_ms = timed(prefill, prompt, carried | rig.TO_PREFILL)
    answer = decode.complete(prompt, reply["kv_transfer_params"], max_tokens=tokens, logprobs=0)
    return {
        "computed": wait_for(lambda: prefill.computed() - computed, "prefill's metrics"),
        "ttft_ms": prefill_ms + wait_for(lambda: first_tokens_ms() - before, "decode's metrics"),
        "tokens": prompts.tokens_of(answer),
        "carried": answer["kv_transfer_params"] or {},
    }


def chat(mode: str, args: argparse.Namespace) -> Json:
    print(f"chat: {mode}", file=sys.stderr)
    length = args.turns * (args.new_tokens + args.answer_tokens) + BLOCK
    # A token of this model takes 45 KiB, and the stock connector keeps each turn's blocks.
    flags = {"max_model_len": length, "kv_cache_memory_bytes": (3 * length + 1024) * (45 << 10)}
    with engines(args) as started:
        model = tiny.save(args.hybrid, started.folder / "model") if args.hybrid else rig.SMOL
        flags |= {"skip_tokenizer_init": True} if args.hybrid else {}
        prefills = [started.add(model, mode, "kv_producer", **flags) for _ in range(args.replicas)]
        decode = started.add(model, mode, "kv_consumer", **flags)
        started.wait_ready()
        # Each replica meets decode, and makes its connections in both directions.
        for prefill in prefills:
            first = turn(prefill, decode, prompt := words(2), 2 * BLOCK, {})
            turn(prefill, decode, prompt + first["tokens"], 1, first["carried"])
        history: list[int] = []
        turns: list[Json] = []
        user = random.Random(1)
        for number in range(args.turns):
            history += user.choices(
                range(3, tiny.VOCABULARY) if args.hybrid else range(1000, 40000), k=args.new_tokens
            )
            prefill, carried = (
                prefills[number % args.replicas],
                turns[-1]["carried"] if turns else {},
            )
            turns.append(turn(prefill, decode, history, args.answer_tokens, carried))
            history += turns[-1]["tokens"]
            print("  {computed} computed, {ttft_ms:.0f} ms".format(**turns[-1]), file=sys.stderr)
    return {
        "mode": mode,
        "computed": [one["computed"] for one in turns],
        "ttft_ms": [round(one["ttft_ms"]) for one in turns],
    }


def step_ms(engine: Any) -> float:
    batch = [words(2) for _ in range(BATCH)]
    return timed(engine, batch, max_tokens=STEPS)[1] / STEPS


def miss_ms(engine: Any) -> float:
    return statistics.median(
        timed(engine, words(4 * BLOCK + 1))[1] for _ in range(REQUESTS_A_ROUND)
    )


def fetch_ms(engine: Any, peer: Any) -> float:
    """What the smallest fetch adds to a request, beside finding those blocks in its own cache."""
    added = []
    for _ in range(REQUESTS_A_ROUND):
        timed(peer, prompt := words(2 * BLOCK + 1), max_tokens=3)
        before = engine.transferred()
        added.append(timed(engine, prompt)[1] - timed(engine, prompt)[1])
        if engine.transferred() - before != 2 * BLOCK:
            sys.exit(f"the prompt was not fetched:\n{engine.log()[-2000:]}")
    return statistics.median(added)


def compare(measure: Callable[[Any], float], off: Any, on: Any, rounds: int) -> Json:
    """The medians of each engine's rounds, and of the differences within a round."""
    pairs = []
    for number in range(-1, rounds):
        times = {engine: measure(engine) for engine in ((off, on) if number % 2 else (on, off))}
        pairs += [(times[off], times[on], times[on] - times[off])] if number >= 0 else []
    medians = (round(statistics.median(column), 3) for column in zip(*pairs, strict=True))
    return dict(zip(("off", "on", "added"), medians, strict=True))


def costs(args: argparse.Namespace) -> Json:
    print("costs", file=sys.stderr)
    with engines(args) as started:
        model = tiny.save(args.hybrid or "dense", started.folder / "model")
        flags = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 32 << 20}
        off, on = (started.add(model, mode, "kv_producer", **flags) for mode in MODES[:2])
        keeping = started.add(model, "cache", "kv_producer", **flags)
        peer = started.add(model, "reuse", "kv_consumer", **flags)
        started.wait_ready()
        # From this handoff on, each lookup goes to the peer's sidecar.
        for engine in (on, keeping):
            turn(engine, peer, words(2), 1, {})
        return {
            "step_ms": compare(step_ms, off, on, args.rounds),
            "keeping_ms": compare(step_ms, on, keeping, args.rounds),
            "miss_ms": compare(miss_ms, off, on, args.rounds),
        } | (
            {}
            if args.hybrid
            else {
                "fetch_ms": round(
                    statistics.median(fetch_ms(on, peer) for _ in range(args.rounds)), 2
                )
            }
        )


def show(results: Json, args: argparse.Namespace) -> None:
    if chats := results.get("chat"):
        new = args.turns * args.new_tokens
        print(f"{args.turns} turns, {new} new tokens in all, {args.replicas} prefill replica(s)")
        row = "{:<15}{:>10}{:>20}  {}".format
        print(row("", "computed", "later turns' TTFT", "ms of each turn"))
        for one in chats:
            later = f"{statistics.median(one['ttft_ms'][1:]):.0f} ms"
            print(row(one["mode"], sum(one["computed"]), later, one["ttft_ms"]))
    if cost := results.get("costs"):
        row = "{:<30}{:>9}{:>9}{:>9}{:>9}".format
        print(row("ms", "off", "on", "added", ""))
        names = f"decode step, {BATCH} requests", "the same, keeping too", "a miss"
        for name, key in zip(names, ("step_ms", "keeping_ms", "miss_ms"), strict=True):
            times = cost[key]
            print(row(name, *times.values(), f"{times['added'] / times['off']:.1%}"))
        if "fetch_ms" in cost:
            print(row(f"a fetch of {2 * BLOCK} tokens", "", "", cost["fetch_ms"], ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("chat", "costs"))
    parser.add_argument("--hybrid", choices=("window", "state"))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--replicas", type=int, default=1, choices=(1, 2), help="of prefill")
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--new-tokens", type=int, default=80, help="a turn's (default 80)")
    parser.add_argument("--answer-tokens", type=int, default=100, help="a turn's (default 100)")
    parser.add_argument("--rounds", type=int, default=15, help="of each cost (default 15)")
    parser.add_argument("--transport", default="auto", choices=("auto", "nixl", "tcp"))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.turns < 2 or min(args.new_tokens, args.answer_tokens, args.rounds) < 1:
        parser.error("--turns must be at least 2, and the other numbers at least 1")
    if not 3 * BLOCK <= args.turns * (args.new_tokens + args.answer_tokens) <= 8000:
        parser.error(f"the whole chat must have {3 * BLOCK} to 8000 tokens")

    results: Json = {}
    if args.only != "costs":
        results["chat"] = [chat(mode, args) for mode in args.modes]
    if args.only != "chat":
        results["costs"] = costs(args)
    if args.json:
        print(json.dumps(results))
    else:
        show(results, args)


if __name__ == "__main__":
    main()
