"""However many peers are frozen while they hold slots, a healthy one gets its own."""

import pytest

from harness.routes import went_by
from harness.stuck import FEW_SLOTS, check_healthy_peer


@pytest.mark.parametrize(
    ("route", "frozen", "cancel"),
    [
        ("nixl-reads", "kv_producer", False),
        ("nixl-reads", "kv_consumer", False),
        ("nixl-writes", "kv_producer", False),
        ("nixl-writes", "kv_producer", True),
        ("nixl-writes", "kv_consumer", False),
    ],
)
def test_a_healthy_peer_is_served_beside_more_frozen_ones_than_slots(
    cluster, route, frozen, cancel
):
    def start():
        return cluster.sidecar(transport=route, **FEW_SLOTS)

    sidecar = start()
    outcome = check_healthy_peer(
        cluster,
        frozen,
        own=lambda role: cluster.attach(sidecar, role),
        peer=lambda role: cluster.attach(start(), role),
        tokens=2000,
        cancel=cancel,
    )
    assert went_by(outcome, route)
