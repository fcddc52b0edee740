"""Engines with reuse, whose pages depend on the whole prefix and its context, as a model's do."""

import itertools
import zlib
from dataclasses import replace

import numpy as np

import kvferry
from harness.pages import CANARY, SMALL, scattered
from harness.sidecar import wait_for

#: For a sidecar whose lookups must not run out of time on a busy machine.
PATIENT = {"lookup_timeout": "10s"}

_ids = itertools.count(1)


def prompt(tokens, seed=None):
    seed = next(_ids) if seed is None else seed
    return np.random.default_rng(seed).integers(0, 50_000, tokens).tolist()


def computed(layout, token_ids, context=b""):
    """A prompt's cells, as ``[layer, token, head, cell]``. Every byte is below 0x80."""
    ids = np.array(token_ids, np.int64).view(np.uint64) + np.uint64(zlib.crc32(context) + 1)
    prefixes = np.cumsum(ids * _odd(len(ids), 0), dtype=np.uint64)
    shape = (layout.layers, 1, layout.heads, layout.cell_bytes // 8)
    return (prefixes[:, None, None] * _odd(shape, 1)).view(np.uint8) >> 1


def _odd(shape, seed):
    return np.random.default_rng(seed).integers(0, 1 << 64, shape, np.uint64) | np.uint64(1)


class Engine:
    """All ranks of one engine, dealt out over one sidecar or a list of them.

    ``attach`` stands in for `Cluster.attach`, for pools that are not on the host.
    """

    def __init__(
        self, cluster, sidecars, role="kv_consumer", layout=SMALL, num_blocks=128, **options
    ):
        sidecars = sidecars if isinstance(sidecars, list) else [sidecars]
        attach = options.pop("attach", cluster.attach)
        defaults = {"engine_id": f"engine-{next(_ids)}", "on_load_failure": "recompute"}
        options = defaults | {"reuse": True, "num_blocks": num_blocks} | options
        places = itertools.product(range(layout.pp_size), range(layout.tp_size))
        self.ranks = [
            attach(sidecar, role, layout=replace(layout, pp_rank=pp, tp_rank=tp), **options)
            for sidecar, (pp, tp) in zip(itertools.cycle(sidecars), places, strict=False)
        ]
        self.rank, self.sidecar, self.name = self.ranks[0], sidecars[0], options["engine_id"]
        self.layout, self.num_blocks, self.reuse = layout, num_blocks, options["reuse"]
        self.span = layout.block_tokens * layout.dcp_size
        self.source = kvferry.new_source(self.name, [rank.address for rank in self.ranks])

    def blocks_for(self, token_ids):
        return scattered(self.num_blocks, -(-len(token_ids) // self.span), next(_ids))

    def compute(self, token_ids, context=b"", blocks=None, cached=0):
        """Evicts some blocks, writes a prompt to them, and returns them. It skips ``cached``."""
        blocks = self.blocks_for(token_ids) if blocks is None else blocks
        padded = [*token_ids, *[0] * (len(blocks) * self.span - len(token_ids))]
        for rank in self.ranks if self.reuse else ():
            rank.evict(blocks[cached:])
        for layer, pages in self._pages(padded, context):
            layer[blocks[cached:]] = pages[cached:]
        return blocks

    def serve(self, token_ids, context=b"", blocks=None, cached=0):
        """Computes a prompt, and shares it."""
        blocks = self.compute(token_ids, context, blocks, cached)
        for rank in self.ranks:
            rank.share(blocks, token_ids, context)
        return blocks

    def keep(self, token_ids, context=b"", blocks=None):
        """Serves a prompt, and waits until its sidecars have done all that they will for that."""
        blocks = self.serve(token_ids, context, blocks)
        self.wait_kept()
        return blocks

    def wait_kept(self):
        for rank in self.ranks:
            # Its answer comes after the sidecar has read the rank's earlier messages.
            rank.lookup([0]).result(30)
            wait_for(lambda rank=rank: not rank.sidecar.cache()["waiting_blocks"], "the copies")

    def forget(self):
        """Evicts and overwrites every block."""
        for rank in self.ranks:
            rank.evict_all()
        self.clear()

    def lookup(self, token_ids, sources=None, context=b""):
        return self.rank.lookup(token_ids, sources, context).result(30)

    def sees(self, token_ids, sources=None, tokens=None, context=b""):
        """Waits until so many tokens are on offer, by default all: a share is not answered."""
        tokens = len(token_ids) // self.span * self.span if tokens is None else tokens
        found = lambda: self.lookup(token_ids, sources, context) == tokens  # noqa: E731
        wait_for(found, f"{tokens} tokens to be on offer")

    def clear(self):
        for rank in self.ranks:
            for index in _layers(rank.layout):
                rank.layer(index)[:] = CANARY

    def fetch(self, token_ids, sources=None, context=b""):
        """Fetches into a cleared pool on every rank, checks the bytes, and returns the outcome."""
        self.clear()
        blocks = self.blocks_for(token_ids)
        futures = [rank.fetch("r", blocks, token_ids, sources, context) for rank in self.ranks]
        outcomes = [future.result(30) for future in futures]
        assert len({(one.status, one.valid_tokens) for one in outcomes}) == 1, outcomes
        assert outcomes[0].status == "fetched", outcomes
        self.check(blocks, token_ids[: outcomes[0].valid_tokens], context)
        self.check_untouched(set(range(self.num_blocks)) - set(blocks))
        return outcomes[0]

    def check(self, blocks, token_ids, context=b""):
        """The first blocks hold exactly these tokens, which are whole blocks."""
        assert len(token_ids) % self.span == 0, f"{len(token_ids)} tokens are not whole blocks"
        for layer, pages in self._pages(token_ids, context) if token_ids else ():
            assert np.array_equal(layer[blocks[: len(pages)]], pages)

    def check_untouched(self, blocks):
        for rank in self.ranks:
            for index in _layers(rank.layout):
                assert (rank.layer(index)[list(blocks)] == CANARY).all()

    def hand_off(self, other, token_ids):
        """Computes, shares and offers a prompt, which ``other`` loads.

        Returns the spent ticket, and the blocks of each.
        """
        ours, theirs = self.compute(token_ids), other.blocks_for(token_ids)
        ticket = kvferry.new_ticket(self.name, self.source["kvferry"]["addresses"], len(token_ids))
        for rank in self.ranks:
            if self.reuse:
                rank.share(ours, token_ids)
            rank.offer("handoff", ticket, ours, token_ids)
        for future in [rank.load("handoff", ticket, theirs, token_ids) for rank in other.ranks]:
            assert future.result(30).status == "loaded", future.result()
        for rank in self.ranks:
            assert wait_for(rank.poll_released) == [kvferry.Released("handoff", "loaded")]
        return ticket, ours, theirs

    def close(self):
        for rank in self.ranks:
            rank.close()

    def _pages(self, token_ids, context):
        """Each layer of each rank, with its part of some whole blocks."""
        cells, tokens = computed(self.layout, token_ids, context), np.arange(len(token_ids))
        for rank in self.ranks:
            shape = rank.layout
            mine = tokens // shape.dcp_interleave % shape.dcp_size == shape.tp_rank % shape.dcp_size
            first, heads = shape.tp_rank * shape.heads // shape.tp_size, _heads(shape)
            for index in _layers(shape):
                held = cells[index, mine, first : first + heads]
                pages = held.reshape(-1, shape.block_tokens, heads, shape.cell_bytes)
                yield rank.layer(index), pages.swapaxes(1, 2)


def _heads(shape):
    return max(1, shape.heads // shape.tp_size)


def _layers(shape):
    return range(*((shape.pp_rank + n) * shape.layers // shape.pp_size for n in (0, 1)))


def engines(cluster, route="tcp", num_blocks=128, **flags):
    """A source and an asker: on one sidecar for ``local``, else on two."""
    flags = PATIENT | {"transport": route.replace("local", "tcp")} | flags
    far = cluster.sidecar(**flags)
    near = far if route == "local" else cluster.sidecar(**flags)
    return (
        Engine(cluster, far, "kv_producer", num_blocks=num_blocks),
        Engine(cluster, near, "kv_consumer", num_blocks=num_blocks),
    )
