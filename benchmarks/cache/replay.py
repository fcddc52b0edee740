"""Replays a trace through real sidecars, with stand-in engines that check every reused byte.

Each of a trace's ids stands for a prefix, and becomes one block of 16 tokens. Requests come one at
a time, go to prefill and decode engines in turn, and name no source.
"""

from __future__ import annotations

import json
import time
from collections import Counter, OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import numpy.typing as npt

import kvferry
from cache import sidecars
from reuse import header, row

ENGINES = 4
BLOCK_TOKENS = 16
LAYOUT = kvferry.Layout(layers=1, heads=1, block_tokens=BLOCK_TOKENS, cell_bytes=256, format="raw")
#: What the cache is charged for a block of one page: that, its page table entry and its index.
CHARGED = 4096 + 8 + 128
_WORDS = np.random.default_rng(0).integers(0, 1 << 64, 512, np.uint64) | np.uint64(1)


def read_trace(path: Path, longest: int) -> list[list[int]]:
    """Numbers the prefixes afresh, so that equal numbers are sure to mean equal prefixes."""
    requests: list[list[int]] = []
    numbers: dict[tuple[int, int | str], int] = {}
    for place, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            ids, request = json.loads(line)["hash_ids"], [0]
            if not isinstance(ids, list):
                raise TypeError
            for one in ids:
                request.append(numbers.setdefault((request[-1], one), len(numbers) + 1))
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"line {place} of {path} is not a JSON object in UTF-8 with a list of hash_ids"
            ) from None
        if len(ids) > longest:
            raise ValueError(f"line {place} of {path} has {len(ids)} ids; raise --engine-blocks")
        requests += [request[1:]] if ids else []
    if not requests:
        raise ValueError(f"{path} has no request with hash_ids")
    return requests


def pages(ids: Sequence[int]) -> npt.NDArray[np.uint64]:
    return np.outer(np.array(ids, np.uint64), _WORDS)


class Lru:
    """A prefix cache, in which a prefix's end goes before its beginning."""

    def __init__(self, blocks: int) -> None:
        self._free = list(range(blocks))
        self._blocks: OrderedDict[int, int] = OrderedDict()

    def take(self, ids: Sequence[int]) -> tuple[int, list[int]]:
        """Returns how many of the ids it had, and the block of each."""
        hits = next((at for at, one in enumerate(ids) if one not in self._blocks), len(ids))
        blocks = [self._blocks.pop(one) for one in ids[:hits]]
        for _ in ids[hits:]:
            blocks.append(self._free.pop() if self._free else self._blocks.popitem(last=False)[1])
        self._blocks.update(zip(reversed(ids), reversed(blocks), strict=True))
        return hits, blocks


class Engine:
    def __init__(self, sidecar: sidecars.Sidecar, role: str, blocks: int) -> None:
        self.rank, self.own = sidecar.attach(role, LAYOUT, blocks), Lru(blocks)
        self.pages = self.rank.layer(0).reshape(blocks, -1).view(np.uint64)

    def check(self, blocks: list[int], ids: Sequence[int]) -> None:
        if not np.array_equal(self.pages[blocks], pages(ids)):
            raise RuntimeError("a reused block is wrong")


def serve(prefill: Engine, decode: Engine, ids: list[int], counts: Counter[str]) -> None:
    tokens = np.repeat(ids, BLOCK_TOKENS)
    own, blocks = prefill.own.take(ids)
    outcome = prefill.rank.fetch("r", blocks, tokens, cached_tokens=own * BLOCK_TOKENS).result()
    reused = outcome.valid_tokens // BLOCK_TOKENS
    prefill.check(blocks[:reused], ids[:reused])
    prefill.pages[blocks[reused:]] = pages(ids[reused:])
    prefill.rank.share(blocks, tokens)
    counts.update(blocks=len(ids), own=own, fetched=reused - own)

    ticket = kvferry.new_ticket(prefill.rank.address, [prefill.rank.address], len(tokens))
    prefill.rank.offer("r", ticket, blocks, tokens)
    own, blocks = decode.own.take(ids)
    outcome = decode.rank.load("r", ticket, blocks, tokens, b"", own * BLOCK_TOKENS).result()
    if outcome.status != "loaded":
        raise RuntimeError(f"a handoff ended as {outcome}")
    decode.check(blocks, ids)
    decode.rank.share(blocks, tokens)
    sidecars.wait_for(prefill.rank.poll_released, "the lease to end")


def hits(requests: list[list[int]], engine_blocks: int, kept_blocks: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    with ExitStack() as stack:
        size = kept_blocks * CHARGED
        fleet = sidecars.start(stack, 2 * ENGINES, size, "--staging-size=16MiB")
        roles = ["kv_producer"] * ENGINES + ["kv_consumer"] * ENGINES
        engines = [Engine(one, role, engine_blocks) for one, role in zip(fleet, roles, strict=True)]
        for turn, ids in enumerate(requests):
            serve(engines[turn % ENGINES], engines[ENGINES + turn % ENGINES], ids, counts)
        for cache in (one.cache() for one in fleet):
            if cache["blocks"] > kept_blocks:
                raise RuntimeError(f"a sidecar keeps {cache['blocks']} blocks")
    return counts


def run(requests: list[list[int]], engine_blocks: int, kept_blocks: int) -> None:
    total, size = sum(map(len, requests)), 2 * ENGINES * kept_blocks
    lru = Lru(max(size, engine_blocks))
    ideal = sum(lru.take(ids)[0] for ids in requests)
    header(
        f"{len(requests):,} requests", "Hits", "In the engine", "Fetched", "Of the ideal", "Time"
    )
    row(f"One ideal cache of {size:,} blocks", f"{ideal / total:.1%}", "", "", "", "")
    for name, kept in (("No cache", 0), (f"{kept_blocks:,} blocks beside each", kept_blocks)):
        began = time.monotonic()
        counts = hits(requests, engine_blocks, kept)
        own, fetched = counts["own"], counts["fetched"]
        parts = (f"{blocks / total:.1%}" for blocks in (own + fetched, own, fetched))
        row(
            name,
            *parts,
            f"{(own + fetched) / max(ideal, 1):.2f}",
            f"{time.monotonic() - began:.0f} s",
        )
