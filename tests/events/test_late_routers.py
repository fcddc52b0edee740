"""Replay and snapshots, for routers that are late or slow."""

import random
from pathlib import Path

import pytest

from harness import Handoff
from harness.events import CLEARED, View, ask_replay, batch, decode, removed, stored

MIB = 1 << 20


def filler():
    return {"type": "Filler", "bytes": bytes(MIB)}


def test_replay_gives_the_batches_that_were_published(rig):
    publisher, router = rig.start()
    sent = [publisher.send(stored([n])) for n in range(2000)]
    router.until(range(2000))
    expected = list(zip(router.sequences[1:], sent, strict=True))
    replay = rig.endpoints["replay"]
    assert ask_replay(replay, expected[500][0]) == expected[500:]
    assert ask_replay(replay, expected[-1][0] + 1) == []
    first, *rest = ask_replay(replay, 0)
    assert (decode(first[1])[1], rest) == ([CLEARED], expected)


@pytest.mark.parametrize("seed", range(4))
def test_a_snapshot_equals_the_live_view_with_parents_first(rig, seed):
    publisher, live = rig.start()
    rng = random.Random(seed)
    name = [int, lambda n: -n, lambda n: 2**64 - n, lambda n: n.to_bytes(32, "big")][seed]
    parents = {1: None} | {
        n: rng.choice([n - 1] * 4 + [rng.randrange(1, n)]) for n in range(2, 200)
    }
    for _ in range(600):
        chain, medium = [rng.randrange(1, 200)], rng.choice(["GPU", "GPU", "CPU"])
        while (parent := parents[chain[0]]) and rng.random() < 0.7:
            chain.insert(0, parent)
        hashes = [name(n) for n in chain]
        if rng.random() < 0.5:
            event = removed(hashes, medium=medium)
        else:
            event = stored(hashes, parent and name(parent), medium=medium)
        publisher.send(list(event.values()) if seed % 2 else event)
        live.receive()

    late = rig.router()
    late.receive()
    assert late.blocks == live.blocks and len(live.blocks) > 100
    assert late.sequences == live.sequences[-1:]
    order = {key: n for n, key in enumerate(late.blocks)}
    for (medium, block), (parent, _) in late.blocks.items():
        assert order.get((medium, parent), -1) < order[medium, block]
    assert rig.status()["stored_blocks"] == len(live.blocks)


def test_a_snapshot_keeps_fields_and_groups_and_cuts_extra_keys(rig):
    publisher, live = rig.start()
    fields = {"lora_name": "adapter", "new_field": [1, 2, 3]}
    other_group = stored([1, 2, 3], group_idx=1)
    # Its tokens do not say which block they belong to, so it cannot be cut.
    masked = stored([7, 8], token_ids=list(range(64)))
    publisher.send(
        stored([1, 2, 3], extra_keys=[["a"], None, ["c"]], **fields), other_group, masked
    )
    publisher.send(removed([2, 7], group_idx=0))
    live.receive(), live.receive()
    assert rig.router().events() == [
        CLEARED,
        stored([1], extra_keys=[["a"]], **fields),
        stored([3], 2, extra_keys=[["c"]], **fields),
        other_group,
    ]


def test_a_stalled_router_harms_nothing_and_ends_with_the_true_view(rig):
    publisher, quick = rig.start()
    stalled = rig.router(rcvhwm=1, rcvbuf=4096)
    publisher.send(stored([0]))
    stalled.until([0]), quick.until([0])

    def resident():
        return int(Path(f"/proc/{rig.sidecar.pid}/statm").read_text().split()[1]) * 4096

    before = resident()
    for n in range(1, 201):
        sent = publisher.send(removed([n - 1]), stored([n]), filler())
        publisher.history.clear()
        assert quick.receive() == sent
    assert resident() - before < 80 * MIB

    roles = ("kv_producer", "kv_consumer")
    handoff = Handoff(*(rig.cluster.attach(rig.sidecar, role) for role in roles), 100).offer()
    assert handoff.load().result(30).status == "loaded"

    stalled.until([200])
    assert len(stalled.sequences) < 100 and stalled.sequences[-1] == quick.sequences[-1]
    ((sequence, payload),) = ask_replay(rig.endpoints["replay"], 0)
    view = View()
    view.apply(payload)
    assert (sequence, view.hashes) == (quick.sequences[-1], {200})


def test_the_stored_blocks_are_bounded(rig):
    rank = rig.attach(source=None)
    for n in range(18):
        rank.publish_events(batch(stored([n], padding=bytes(8 * MIB))))
        rig.status(batches=n + 1)
    rig.status(stored_blocks=15, untracked_blocks=3)
