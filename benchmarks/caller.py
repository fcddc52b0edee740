"""The time that an engine's thread spends in a call, beside an empty gRPC call in the same run.

Run it as `.venv/bin/python benchmarks/caller.py`, after scripts/setup.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

import kvferry
from compare.ferry import Ferry
from compare.grpcio_stream import open_channel
from compare.workload import BLOCK_TOKENS, LAYERS, Workload

IDLE_SECONDS = 0.002
CALLS = ("offer", "hold", "load", "share", "lookup", "fetch")
#: How the token ids and the block ids are given. Neither conversion is timed.
FORMS: dict[str, tuple[Callable[[list[int]], Any], Callable[[list[int]], Any]]] = {
    "lists": (list, list),
    "NumPy arrays": (np.array, np.array),
    "`Tokens` and a list": (kvferry.Tokens, list),
}


def tiny_cells(stack: ExitStack, tokens: int) -> Ferry:
    """Ranks whose pools hold so many tokens, at one byte for each layer."""
    source, target = (kvferry.HostRegion.allocate(tokens * LAYERS) for _ in range(2))
    work = Workload(BLOCK_TOKENS, LAYERS * BLOCK_TOKENS, source, target)
    return stack.enter_context(closing(Ferry("tcp", work, {})))


class Run:
    def __init__(self, stack: ExitStack, tokens: int) -> None:
        self._tokens = tokens
        self._pair = tiny_cells(stack, tokens)
        self._source, self._asker = (
            stack.enter_context(
                kvferry.attach(
                    socket,
                    engine_id=name,
                    role="kv_consumer",
                    model="caller",
                    layout=kvferry.Layout(1, 1, BLOCK_TOKENS, 1, "bfloat16"),
                    num_blocks=tokens // BLOCK_TOKENS,
                    reuse=True,
                )
            )
            for socket, name in zip(self._pair.sockets, ("source", "asker"), strict=True)
        )
        channel = stack.enter_context(open_channel(self._pair.sockets[1]))
        self._ping: Any = channel.unary_unary("/kvferry.v1.Admin/Ping")
        self.times: dict[tuple[str, str], list[float]] = defaultdict(list)

    def _timed(self, form: str, name: str, call: Callable[..., Any], *arguments: object) -> Any:
        time.sleep(IDLE_SECONDS)
        started = time.perf_counter()
        result = call(*arguments)
        self.times[form, name].append(time.perf_counter() - started)
        return result

    def _ids(self, form: str) -> tuple[Any, Any]:
        """Made for each call, so that none finds a digest that another has computed."""
        tokens, blocks = FORMS[form]
        count = self._tokens
        return blocks(list(range(count // BLOCK_TOKENS))), tokens(list(range(1000, 1000 + count)))

    def round(self, form: str) -> None:
        producer, consumer, count = self._pair.producer, self._pair.consumer, self._tokens
        self._timed("", "empty", self._ping, b"")
        self._timed("", "Tokens", kvferry.Tokens, self._ids("lists")[1])
        mint = kvferry.new_ticket, "kv_producer", [producer.address], count
        ticket = self._timed("", "new_ticket", *mint)
        self._timed(form, "offer", producer.offer, "r", ticket, *self._ids(form))
        self._timed(form, "hold", consumer.hold, "r", ticket, self._ids(form)[1])
        outcome = self._timed(form, "load", consumer.load, "r", ticket, *self._ids(form)).result()
        if outcome.status != "loaded":
            raise RuntimeError(outcome)
        while not producer.poll_released():
            time.sleep(0.0005)

        asker, source = self._asker, kvferry.new_source("source", [self._source.address])
        self._source.evict_all()
        self._timed(form, "share", self._source.share, *self._ids(form))
        ids, deadline = self._ids(form)[1], time.monotonic() + 10
        while not asker.lookup(ids, source).result() and time.monotonic() < deadline:
            pass
        self._timed(form, "lookup", asker.lookup, ids, source).result()
        outcome = self._timed(form, "fetch", asker.fetch, "r", *self._ids(form), source).result()
        if outcome.valid_tokens != count:
            raise RuntimeError(outcome)

    def stall(self) -> None:
        """The longest wait of an engine that keeps giving up the GIL, after two calls."""
        ticket = kvferry.new_ticket("kv_producer", [self._pair.producer.address], self._tokens)
        blocks, tokens = self._ids("`Tokens` and a list")
        self._asker.hold("stall", ticket, tokens)
        future = self._asker.fetch("r", blocks, tokens, [])
        longest, last = 0.0, time.perf_counter()
        while not future.done():
            os.fstat(0)
            longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
        self.times["", "stall"].append(longest)
        self._asker.cancel("stall")

    def show(self) -> None:
        median = {key: statistics.median(samples) for key, samples in self.times.items()}

        def cell(form: str, name: str) -> str:
            return (
                f"{median[form, name] * 1e6:.0f} ({median[form, name] / median['', 'empty']:.2f})"
            )

        print(f"\n| {self._tokens:,} tokens | {' | '.join(f'`{call}`' for call in CALLS)} |")
        print(f"{'|---' * (len(CALLS) + 1)}|")
        for form in FORMS:
            print(f"| {form} | {' | '.join(cell(form, call) for call in CALLS)} |")
        print(f"\nIn microseconds (and empty calls, of {median['', 'empty'] * 1e6:.0f}).")
        print(f"new_ticket: {cell('', 'new_ticket')}. Tokens of a list: {cell('', 'Tokens')}.")
        print(f"The engine's longest wait while the rank's thread works: {cell('', 'stall')}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096, 128_000, 1_000_000])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if any(tokens <= 0 or tokens % BLOCK_TOKENS or tokens > 1 << 20 for tokens in options.tokens):
        parser.error(f"--tokens takes multiples of {BLOCK_TOKENS}, up to {1 << 20}")
    for tokens in options.tokens:
        with ExitStack() as stack:
            run = Run(stack, tokens)
            for _ in range(options.rounds):
                for form in FORMS:
                    run.round(form)
                run.stall()
        run.show()


if __name__ == "__main__":
    main()
