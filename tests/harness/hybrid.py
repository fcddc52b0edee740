"""Engines with attention, a window and a state, each of whose bytes depends on its whole prefix."""

import itertools
from dataclasses import replace

import numpy as np

import kvferry
from harness.pages import CANARY, scattered
from harness.reuse import computed
from harness.sidecar import wait_for

HEADS, CELL, WINDOW = 2, 256, 40
KINDS = ("full", "window", "state")
_MODEL = kvferry.Layout(layers=3, heads=HEADS, block_tokens=16, cell_bytes=CELL, format="bytes")
_ids = itertools.count(1)


def layout(kinds=KINDS, block=16, tp=(0, 1), num_blocks=64, window_block=None, left_out=()):
    """Each group has one layer, a region and block ids of its own."""
    groups, held = [], HEADS // tp[1]
    for index, kind in enumerate(kinds):
        tokens = {"full": block, "window": window_block or block, "state": 1}[kind]
        part = kvferry.Part(index, 0, CELL, held * tokens * CELL, tokens * CELL, CELL)
        group = kvferry.Group(
            kind=kind,
            num_blocks=num_blocks,
            block_tokens=tokens,
            heads=HEADS,
            first_head=tp[0] * held,
            local_heads=held,
            format="bytes",
            layers=[kvferry.Layer(index, [part])],
            id_space=index,
            reused=index not in left_out,
        )
        groups.append(replace(group, window_tokens=WINDOW) if kind == "window" else group)
    return kvferry.PoolLayout(layers=len(kinds), groups=groups, rank=tp[0], num_ranks=tp[1])


class Hybrid:
    def __init__(self, cluster, sidecar, tp=1, name=None, **shape):
        self.name, self.sidecar = name or f"hybrid-{next(_ids)}", sidecar
        options = {"engine_id": self.name, "reuse": True, "on_load_failure": "recompute"}
        self.ranks = [
            cluster.attach(sidecar, "kv_consumer", layout(tp=(n, tp), **shape), None, **options)
            for n in range(tp)
        ]
        self.rank, self.groups = self.ranks[0], self.ranks[0].layout.groups
        self.source = kvferry.new_source(self.name, [rank.address for rank in self.ranks])
        self._free = [iter(scattered(g.num_blocks, g.num_blocks, next(_ids))) for g in self.groups]
        self._free = [itertools.cycle(blocks) for blocks in self._free]

    def take(self, tokens):
        counts = (1 if g.kind == "state" else -(-tokens // g.span) for g in self.groups)
        return [list(itertools.islice(free, n)) for free, n in zip(self._free, counts, strict=True)]

    def pages(self, lists, token_ids):
        """For each group of each rank: the layer, the blocks that it needs, and their contents."""
        cells = computed(_MODEL, token_ids)
        for rank in self.ranks:
            for index, (group, ids) in enumerate(zip(rank.layout.groups, lists, strict=True)):
                held = cells[index, :, group.first_head : group.first_head + group.held_heads]
                if not group.reused:
                    continue
                if group.kind == "state":
                    yield rank.layer(index), [(ids[-1], 0)], held[-1:]
                    continue
                first = max(0, len(held) - WINDOW) if group.kind == "window" else 0
                places = [
                    (ids[at // group.span], at % group.span) for at in range(first, len(held))
                ]
                yield rank.layer(index), places, held[first:]

    def compute(self, token_ids, lists=None):
        lists = lists or self.take(len(token_ids))
        for rank, (group, ids) in itertools.product(self.ranks, enumerate(lists)):
            rank.evict(ids, group)
        for layer, places, cells in self.pages(lists, token_ids):
            blocks, positions = zip(*places, strict=True)
            layer[list(blocks), :, list(positions)] = cells
        return lists

    def serve(self, token_ids):
        lists = self.compute(token_ids)
        for rank in self.ranks:
            rank.share(lists, token_ids)
        self.settle()
        return lists

    def settle(self):
        """Waits until its sidecar has done all that it will for its shares."""
        for rank in self.ranks:
            rank.lookup([0]).result(30)
        wait_for(lambda: not self.sidecar.cache()["waiting_blocks"], "the copies")

    def clear(self):
        for rank, index in itertools.product(self.ranks, range(len(self.groups))):
            rank.evict_all()
            rank.layer(index)[:] = CANARY

    def check(self, lists, token_ids):
        for layer, places, cells in self.pages(lists, token_ids) if token_ids else ():
            blocks, positions = zip(*places, strict=True)
            assert np.array_equal(layer[list(blocks), :, list(positions)], cells)

    def fetch(self, token_ids, sources=None, **options):
        """Fetches into a cleared pool, checks all that is called valid, and returns its tokens."""
        self.clear()
        lists = self.take(len(token_ids))
        futures = [rank.fetch("r", lists, token_ids, sources, **options) for rank in self.ranks]
        (valid,) = {future.result(30).valid_tokens for future in futures}
        self.check(lists, token_ids[:valid])
        return valid
