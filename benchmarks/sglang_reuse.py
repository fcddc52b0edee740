"""What reuse saves in a chat on SGLang, and what sharing adds to a step.

    unshare --user --map-root-user --net sh -c \\
      'ip link set lo up && .venv-sglang-1.0.1/bin/python benchmarks/sglang_reuse.py'

Each turn of a chat goes to the other of two plain replicas, on a tiny model with windows. Steps are
timed in alternate rounds on the engines with reuse and on two with no plugin.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests/sglang")]

from rig import engine as rig  # type: ignore[import-not-found]  # noqa: E402
from rig import seeded  # noqa: E402

from harness import Cluster  # type: ignore[import-not-found]  # noqa: E402
from harness.fleet import fleet  # type: ignore[import-not-found]  # noqa: E402

TURNS, NEW, ANSWER, STEPS = 6, 80, 100, 64


def timed(engine: Any, tokens: list[int], new_tokens: int) -> tuple[Any, float]:
    """The reply, and its milliseconds."""
    began = time.perf_counter()
    reply = engine.send(rig.request(tokens, new_tokens, return_logprob=False)).result()
    return reply.raise_for_status().json(), (time.perf_counter() - began) * 1e3


def chat(replicas: list[Any]) -> tuple[int, float]:
    """The tokens computed, and the median time to first token of the later turns."""
    history: list[int] = []
    computed, times = 0, []
    for turn in range(TURNS):
        engine = replicas[turn % 2]
        history += rig.prompt(NEW, seeded.VOCABULARY)
        first, milliseconds = timed(engine, history, 1)
        computed += len(history) - first["meta_info"]["cached_tokens"]
        times.append(milliseconds)
        history += timed(engine, history, ANSWER)[0]["output_ids"]
    return computed, statistics.median(times[1:])


def step_ms(engine: Any) -> float:
    return timed(engine, rig.prompt(2, seeded.VOCABULARY), STEPS)[1] / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=31, choices=range(1, 1000), metavar="N")
    rounds = parser.parse_args().rounds
    # A cluster prints its sidecars' logs when it closes.
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        site = stack.enter_context(Cluster())
        flags = {"model": seeded.save(seeded.with_windows(), site), "main": "patched_server"}
        flags |= {"skip_tokenizer_init": True, "max_total_tokens": 8192}
        sidecars = fleet(site, 2, cache_size="0")
        on = [stack.enter_context(rig.Engine(site, None, s, **flags | rig.REUSE)) for s in sidecars]
        off = [stack.enter_context(rig.Engine(site, **flags)) for _ in sidecars]
        for engine in on + off:
            step_ms(engine.wait_ready())
        chats = {"no reuse": chat(off), "reuse": chat(on)}
        steps = []
        for number in range(rounds):
            # Two equal engines differ by a few percent, so both of each kind take part.
            order = on + off if number % 2 else off + on
            times = {engine: step_ms(engine) for engine in order}
            steps.append([statistics.mean(times[one] for one in kind) for kind in (off, on)])
    for name, (computed, milliseconds) in chats.items():
        print(f"{name}: {computed} tokens computed, later turns' TTFT {milliseconds:.0f} ms")
    plain = statistics.median(without for without, _ in steps)
    added = statistics.median(sharing - without for without, sharing in steps)
    print(f"a step of {plain:.2f} ms takes {added:+.3f} ms with reuse, or {added / plain:+.1%}")


if __name__ == "__main__":
    main()
