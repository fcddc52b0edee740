"""No page is read before it is written, and none is written after its outcome."""

from functools import partial

import pytest

from gpu.cases import lose_sidecar
from gpu.exact import LONG
from harness import CANARY, Handoff, wait_for

TRANSPORTS = ["local", "tcp", "nixl"]
OLD, NEW = 0x11, 0x22


def load(handoff):
    outcome = handoff.offer().load().result(30)
    assert outcome.status == "loaded", outcome
    return handoff.received()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_fence_orders_a_handoff_after_slow_kernels_on_both_sides(rig, note, transport):
    producer, consumer = rig.ranks_on(rig.ends(transport), LONG)
    warm_up, unfenced, fenced = (Handoff(producer, consumer, 1024) for _ in range(3))
    load(warm_up)
    producer.fill(OLD)
    assert not producer.fill_later(1.0, NEW), "the fence waits for the slow kernel"
    stale = (load(unfenced) == OLD).mean()
    note(f"{transport}: without the fence, {stale:.0%} of the bytes would have been stale")
    wait_for(producer.is_written, "the producer's kernel")

    producer.fill(OLD)
    producer.fill_later(0.3, NEW)
    consumer.fill_later(0.6, 0)
    wait_for(lambda: producer.is_written() and consumer.is_written(), "both kernels")
    assert (load(fenced) == NEW).all()


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_nothing_lands_after_an_outcome_wherever_a_cancel_falls(rig, transport, busy):
    """On a busy GPU copies wait for their turn, which widens any gap before an outcome."""
    bulk = rig.bulk(rig.ends(transport), 4 << 10)

    def cancel_at(part):
        outcome, was_copying = bulk.interrupt(part=part)
        assert (outcome.status, outcome.reason) == ("cancelled", None), outcome
        rig.wait_idle()
        assert bulk.consumer.is_all(CANARY), f"after a cancel at {part:.0%}"
        return was_copying

    with rig.busy(busy):
        for part in (0, 0.1, 0.3, 0.5):
            wait_for(partial(cancel_at, part), "a cancel to come while pages were being copied")
        assert bulk.consumer.load_and_fill(CANARY, **bulk.offer()).status == "loaded"
        rig.wait_idle()
        assert bulk.consumer.is_all(CANARY), "after a whole load"


@pytest.mark.parametrize(
    ("transport", "fault", "at", "reason"),
    [
        ("tcp", "kill", 0, "peer_lost"),
        ("tcp", "kill", 1, "sidecar_lost"),
        ("nixl", "kill", 0, "peer_lost"),
        ("nixl", "kill", 1, "sidecar_lost"),
        ("nixl", "freeze", 0, "stalled"),
    ],
)
def test_nothing_lands_after_a_sidecar_is_lost_mid_load(rig, transport, fault, at, reason):
    lose_sidecar(rig, transport, fault, at, reason)
