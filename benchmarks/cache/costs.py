"""What keeping costs handoffs, what a miss costs in a large fleet, and how the cache scales."""

from __future__ import annotations

import itertools
import signal
import statistics
import time
from contextlib import ExitStack
from functools import partial

import numpy as np

import kvferry
from cache import sidecars
from compare.workload import BLOCK_TOKENS, LAYERS
from reuse import PAGE_BYTES, header, prompt, row, timed

LAYOUT = kvferry.Layout(LAYERS, 1, BLOCK_TOKENS, PAGE_BYTES // BLOCK_TOKENS, "bfloat16")
#: Its blocks have 64 bytes, so that ten million of them show the index and little else.
TINY = kvferry.Layout(layers=1, heads=1, block_tokens=BLOCK_TOKENS, cell_bytes=4, format="bytes")
#: Prompts stay in a pool for this many turns, as an engine's do for minutes.
TURNS_IN_POOL = 40


class Handoffs:
    """Prefill and decode, both of which share every prompt."""

    def __init__(self, stack: ExitStack, transport: str, blocks: int, cache_bytes: int) -> None:
        self.ends = sidecars.start(stack, 2, cache_bytes, f"--transport={transport}")
        roles = zip(self.ends, ("kv_producer", "kv_consumer"), strict=True)
        self.ranks = [one.attach(role, LAYOUT, blocks * TURNS_IN_POOL) for one, role in roles]
        for rank, layer in itertools.product(self.ranks, range(LAYERS)):
            rank.layer(layer)[:] = 1
        order = np.random.default_rng(0).permutation(blocks * TURNS_IN_POOL)
        self.lists = order.reshape(TURNS_IN_POOL, blocks)
        self.turns = itertools.count()

    def hand_off(self) -> float:
        (prefill, decode), turn = self.ranks, next(self.turns)
        blocks = self.lists[turn % TURNS_IN_POOL]
        tokens = prompt(len(blocks) * BLOCK_TOKENS, turn)
        ticket = kvferry.new_ticket(prefill.address, [prefill.address], len(tokens))
        prefill.evict(blocks)
        began = time.perf_counter()
        prefill.share(blocks, tokens)
        prefill.offer(str(turn), ticket, blocks, tokens)
        outcome = decode.load(str(turn), ticket, blocks, tokens).result()
        seconds = time.perf_counter() - began
        if outcome.status != "loaded":
            raise RuntimeError(f"a handoff ended as {outcome}")
        decode.share(blocks, tokens)
        prefill.poll_released()
        return seconds

    def series(self, count: int, pause: float) -> list[float]:
        times = []
        for _ in range(count):
            times.append(self.hand_off())
            time.sleep(pause)
        for end, rank in zip(self.ends, self.ranks, strict=True):
            end.wait_kept(rank)
        return times


def handoffs(quick: bool) -> None:
    mebibytes, rounds = (4, 2) if quick else (64, 12)
    columns = "Without a cache, ms", "With one, ms", "Slower by", "Shared blocks that were kept"
    header(f"A handoff of {mebibytes} MiB, median", *columns)
    # A series lasts far longer than a copy waits for a lull, so that no cost falls after its end.
    paces = {"every 0.1 s": (10, 0.1), "back to back": (100, 0.0)}
    for transport, (pace, rhythm) in itertools.product(("tcp", "nixl"), paces.items()):
        with ExitStack() as stack:
            size = (mebibytes << 20) * 8
            pairs = [Handoffs(stack, transport, mebibytes, cache) for cache in (0, size)]
            # The first series fill the caches, so that every later block takes another's place.
            series = [[pair.series(*rhythm) for pair in pairs] for _ in range(rounds + 2)][2:]
            caches = [end.cache() for end in pairs[1].ends]
            # Their pools take 10 GiB, which the next pairs need.
            pairs.clear()
        kept, missed = (sum(one[f"{what}_blocks"] for one in caches) for what in ("kept", "missed"))
        off, on = (statistics.median(itertools.chain(*each)) for each in zip(*series, strict=True))
        cells = f"{off * 1e3:.1f}", f"{on * 1e3:.1f}", f"{on / off - 1:.1%}"
        row(f"`{transport}`, {pace}", *cells, f"{kept / (kept + missed):.0%}")


def look_up(rank: kvferry.Rank, tokens: list[int]) -> int:
    return rank.lookup(tokens).result()


def miss(quick: bool) -> None:
    others, rounds = (3, 5) if quick else (32, 300)
    header(
        f"A miss with {others} sidecars to ask, one frozen", "Median, ms", "p99, ms", "Worst, ms"
    )
    with ExitStack() as stack:
        asking, frozen, *_ = fleet = sidecars.start(
            stack, others + 1, 1 << 20, "--staging-size=1MiB"
        )
        ranks = [one.attach("kv_consumer", TINY, 1024) for one in fleet]
        for seed, rank in enumerate(ranks):
            rank.share(range(1024), prompt(1024 * BLOCK_TOKENS, seed))
        frozen.process.send_signal(signal.SIGSTOP)
        sidecars.wait_for(lambda: asking.answering() == others - 1, "a probe to find it frozen")
        for length in (1024, 8192, 32_768):
            prompts = (prompt(length, 1000 + seed) for seed in range(rounds))
            times = sorted(timed(partial(look_up, ranks[0], one), 0) for one in prompts)
            cells = (times[int(part * (rounds - 1))] for part in (0.5, 0.99, 1))
            row(f"{length:,} tokens", *(f"{seconds * 1e3:.2f}" for seconds in cells))


def scale(quick: bool) -> None:
    sizes = (10_000, 20_000) if quick else (10_000, 100_000, 1_000_000, 10_000_000)
    columns = "Hit, ms", "Miss, ms", "Counted, MiB", "The sidecar grew by, MiB", "Kept a second"
    header("Lookups of 8,192 tokens, by kept blocks", *columns)
    known, unknown, batch = prompt(8192, 0), prompt(8192, 1), 2000
    with ExitStack() as stack:
        (sidecar,) = sidecars.start(stack, 1, max(sizes) * 256, "--staging-size=1MiB")
        rank = sidecar.attach("kv_consumer", TINY, 5 * batch)
        rank.share(range(len(known) // BLOCK_TOKENS), known)
        sidecar.wait_kept(rank)
        before, kept = sidecar.anonymous_bytes(), 0
        for size in sizes:
            began, earlier = time.monotonic(), kept
            while kept < size:
                rank.evict_all()
                for first in range(0, 5 * batch, batch):
                    kept += batch
                    rank.share(range(first, first + batch), np.full(batch * BLOCK_TOKENS, kept))
                sidecar.wait_kept(rank)
            rate = (kept - earlier) / (time.monotonic() - began)
            cells = []
            for tokens, found in ((known, len(known)), (unknown, 0)):
                times = [timed(partial(look_up, rank, tokens), found) for _ in range(50)]
                cells.append(f"{statistics.median(times) * 1e3:.2f}")
            cache, grown = sidecar.cache(), sidecar.anonymous_bytes() - before
            memory = f"{cache['bytes'] >> 20:,}", f"{grown >> 20:,}"
            row(f"{cache['blocks']:,}", *cells, *memory, f"{rate:,.0f}")
