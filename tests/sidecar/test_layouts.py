"""Any parallelism to any parallelism, through real processes, with each side on two sidecars."""

import random
from dataclasses import replace

import numpy as np
import pytest

import kvferry
from harness import CANARY, Cluster, scattered, wait_for
from harness.routes import ROUTES, every_route
from kvferry.client.layout import ORDERS

LAYERS, CELL, BLOCKS = 4, 24, 96


@pytest.fixture(scope="module", params=["nixl", "tcp"])
def sidecars(request):
    with Cluster() as cluster:
        yield (
            cluster,
            [cluster.sidecar(transport=request.param, staging_size="2MiB") for _ in range(3)],
        )
        cluster.wait_idle()


class Engine:
    """All ranks of one engine, dealt out over some sidecars."""

    def __init__(self, cluster, sidecars, role, layout, name, tokens):
        self.name, self.layout, self.tokens = name, layout, tokens
        places = [(pp, tp) for pp in range(layout.pp_size) for tp in range(layout.tp_size)]
        self.ranks = [
            cluster.attach(
                sidecars[n % len(sidecars)],
                role,
                replace(layout, pp_rank=pp, tp_rank=tp),
                BLOCKS,
                engine_id=name,
                on_load_failure="recompute",
            )
            for n, (pp, tp) in enumerate(places)
        ]
        self.blocks = scattered(
            BLOCKS, -(-tokens // (layout.block_tokens * layout.dcp_size)), len(name)
        )

    def views(self, truth, tokens):
        """For each layer of each rank: its view, the index of its tokens there, and their cells."""
        for rank in self.ranks:
            shape, t = rank.layout, np.arange(tokens)
            step, size = shape.dcp_interleave, shape.dcp_size
            mine = t[t // step % size == shape.tp_rank % size]
            position = mine // (step * size) * step + mine % step
            at = (
                np.array(self.blocks, int)[position // shape.block_tokens],
                slice(None),
                position % shape.block_tokens,
            )
            first = shape.tp_rank * shape.heads // shape.tp_size
            heads = slice(first, first + max(1, shape.heads // shape.tp_size))
            for layer in range(
                shape.pp_rank * LAYERS // shape.pp_size,
                (shape.pp_rank + 1) * LAYERS // shape.pp_size,
            ):
                yield rank, rank.layer(layer), at, truth[layer, mine, heads]


def draw(rng, heads):
    tp = rng.choice([n for n in range(1, 9) if heads % n == 0 or n % heads == 0])
    block = rng.choice([8, 16, 48, 64])
    dcp = rng.choice([n for n in range(1, 5) if max(1, tp // heads) % n == 0])
    shape = {"tp_size": tp, "dcp_size": dcp, "dcp_interleave": rng.choice([1, 1, 4, block])}
    return kvferry.Layout(
        LAYERS,
        heads,
        block,
        CELL,
        "bytes",
        rng.choice(ORDERS),
        **shape,
        pp_size=rng.choice([1, 1, 1, 2, 3]),
    )


def prepare(cluster, theirs, ours, layouts, seed, tokens):
    truth = np.random.default_rng(seed).integers(
        1, 256, (LAYERS, tokens, layouts[0].heads, CELL), np.uint8
    )
    producer = Engine(cluster, theirs, "kv_producer", layouts[0], f"p{seed}", tokens)
    consumer = Engine(cluster, ours, "kv_consumer", layouts[1], f"consumer{seed}", tokens)
    for _, view, at, cells in producer.views(truth, tokens):
        view[at] = cells
    for _, view, _, _ in consumer.views(truth, tokens):
        view[:] = CANARY
    return (
        truth,
        producer,
        consumer,
        kvferry.new_ticket(producer.name, [r.address for r in producer.ranks], tokens),
    )


@pytest.mark.parametrize("seed", range(25))
def test_random_pairs_arrive_exact_and_every_lease_ends(sidecars, seed):
    (cluster, (a, b, c)), rng = sidecars, random.Random(seed)
    heads, tokens = rng.choice([1, 2, 8]), rng.randint(1, 700)
    layouts = draw(rng, heads), draw(rng, heads)
    truth, producer, consumer, ticket = prepare(cluster, [a, b], [b, c], layouts, seed, tokens)
    futures = [rank.load("r", ticket, consumer.blocks, range(tokens)) for rank in consumer.ranks]
    for rank in producer.ranks:
        rank.offer("r", ticket, producer.blocks, range(tokens))
    for future in futures:
        outcome = future.result(60)
        assert (outcome.status, outcome.valid_tokens) == ("loaded", tokens), (outcome, layouts)
    for _, view, at, cells in consumer.views(truth, tokens):
        expected = np.full_like(view, CANARY)
        expected[consumer.blocks] = 0
        expected[at] = cells
        assert np.array_equal(view, expected), layouts
    for rank in producer.ranks:
        assert wait_for(rank.poll_released) == [kvferry.Released("r", "loaded")]
    for rank in producer.ranks + consumer.ranks:
        rank.close()


@every_route
def test_valid_tokens_is_the_least_over_the_sources_when_one_is_killed(cluster, route):
    a, b = (cluster.sidecar(transport=route) for _ in range(2))
    ours = kvferry.Layout(LAYERS, 2, 48, CELL, "bytes", "BLNHC")
    layouts = replace(ours, block_tokens=16, order="LBHNC", tp_size=4, dcp_size=2), ours
    truth, producer, consumer, ticket = prepare(cluster, [a, b], [a], layouts, 0, 700)
    for rank in producer.ranks:
        rank.offer(
            "r", ticket, producer.blocks, range(700), ready_tokens=700 if rank.sidecar is a else 300
        )
    future = consumer.ranks[0].load("r", ticket, consumer.blocks, range(700))
    wait_for(lambda: [load["valid_tokens"] for load in a.status()["loads"]] == [288])
    b.kill()
    outcome = future.result(30)
    assert (outcome.reason, outcome.valid_tokens) == ("peer_lost", 288)
    assert outcome.transport == f"local+{ROUTES[route].transport}"
    assert all(np.array_equal(view[at], cells) for _, view, at, cells in consumer.views(truth, 288))
    causes = [wait_for(rank.poll_released)[0].cause for rank in producer.ranks]
    assert causes == ["released", "sidecar_lost"] * 2


def test_a_ticket_that_leaves_a_rank_out_is_incompatible(sidecars):
    cluster, (a, b, c) = sidecars
    ours = kvferry.Layout(LAYERS, 2, 16, CELL, "bytes")
    _, producer, consumer, _ = prepare(
        cluster, [a, b], [c], (replace(ours, tp_size=2), ours), 99, 16
    )
    ticket = kvferry.new_ticket(producer.name, [a.address], 16)
    producer.ranks[0].offer("r", ticket, producer.blocks, range(16))
    outcome = consumer.ranks[0].load("r", ticket, consumer.blocks, range(16)).result(30)
    assert outcome.reason == "incompatible"
    assert "head 1 of layer 0" in outcome.message


def hybrid(state_heads=2, **window):
    """Full, window and state groups that share one region, a page for each block id."""

    def group(index, cells, heads=2, **fields):
        part = kvferry.Part(0, 0, 512 // heads // cells, 512, 512 // heads, 512 // heads // cells)
        shape = {"num_blocks": BLOCKS, "block_tokens": cells, "heads": heads, "format": "bytes"}
        return kvferry.Group(**shape, layers=[kvferry.Layer(index, [part])], **fields)

    windowed = group(1, **{"cells": 16, "kind": "window", "window_tokens": 40, **window})
    return kvferry.PoolLayout(
        layers=3, groups=[group(0, 16), windowed, group(2, 1, state_heads, kind="state")]
    )


def hybrid_load(sidecars, ours, theirs, **offer):
    cluster, (a, b, _) = sidecars
    producer = cluster.attach(a, "kv_producer", theirs)
    consumer = cluster.attach(b, "kv_consumer", ours, on_load_failure="recompute")
    producer.layer(0)[:] = np.random.default_rng(0).integers(1, 256, producer.layer(0).shape)
    ticket = kvferry.new_ticket(producer.engine_id, [producer.address], 96)
    producer.offer("r", ticket, [range(10, 16), [0, 0, 0, 20, 21, 22], [0, 30]], range(96), **offer)
    window = [0, 0, 0, 50, 51, 52] if ours.groups[1].block_tokens == 16 else range(50, 62)
    return (
        producer,
        consumer,
        ticket,
        consumer.load("r", ticket, [range(40, 46), window, [60]], range(96)),
    )


def test_a_hybrid_pool_moves_the_windows_tail_and_the_live_state(sidecars):
    producer, consumer, _, future = hybrid_load(sidecars, hybrid(), hybrid())
    assert future.result(30).status == "loaded"
    expected = np.zeros_like(consumer.layer(0))
    expected[[*range(40, 46), 50, 51, 52, 60]] = producer.layer(0)[[*range(10, 16), 20, 21, 22, 30]]
    assert np.array_equal(consumer.layer(0), expected)


def test_a_hybrid_pool_loads_whole_or_not_at_all(sidecars):
    producer, consumer, ticket, future = hybrid_load(sidecars, hybrid(), hybrid(), ready_tokens=64)
    wait_for(lambda: consumer.layer(0)[43].all(), "the ready part of the full group")
    producer.release(ticket)
    assert (future.result(30).reason, future.result().valid_tokens) == ("lease_gone", 0)
    assert not consumer.layer(0)[44:].any()


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        (hybrid(packing="amx"), hybrid(packing="avx2"), ["packing", "amx", "avx2"]),
        (
            hybrid(packing="amx", cells=8),
            hybrid(packing="amx"),
            ["block_tokens", "has 16", "has 8"],
        ),
        (hybrid(state_heads=1), hybrid(), ["heads differs in layer 2", "has 2", "has 1"]),
        (hybrid(window_tokens=33), hybrid(), ["kind", "window of 40", "window of 33"]),
    ],
)
def test_what_cannot_be_converted_is_named_before_any_byte_is_written(
    sidecars, ours, theirs, words
):
    _, consumer, _, future = hybrid_load(sidecars, ours, theirs)
    outcome = future.result(30)
    assert outcome.reason == "incompatible"
    assert all(word in outcome.message for word in words), outcome.message
    assert not consumer.layer(0).any()
