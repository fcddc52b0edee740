"""Frozen peers keep neither a GPU's own slots nor its pinned ones from a healthy peer."""

import pytest

from cuda_stand_in.rig import HOST
from gpu.exact import LONG
from harness.stuck import FEW_SLOTS, PATIENT, check_healthy_peer


def test_frozen_consumers_do_not_keep_a_gpus_own_slots(rig):
    def start():
        return rig.sidecar(transport="nixl", **FEW_SLOTS)

    sidecar = start()
    outcome = check_healthy_peer(
        rig,
        "kv_consumer",
        own=lambda role: rig.rank(sidecar, role, 0),
        peer=lambda role: rig.rank(start(), role, 0),
        tokens=1000,
    )
    assert outcome.fabric == "cuda_ipc"


@pytest.mark.parametrize("frozen", ["kv_producer", "kv_consumer"])
def test_frozen_peers_do_not_keep_a_gpus_pinned_slots_over_tcp(rig, frozen):
    sidecar = rig.sidecar(**FEW_SLOTS)
    # A consumer with large slots asks for more than the sockets' buffers hold.
    large = PATIENT | {"staging_size": "256MiB"}
    check_healthy_peer(
        rig,
        frozen,
        own=lambda role: rig.rank(sidecar, role, 0, LONG),
        peer=lambda role: rig.rank(rig.sidecar(**large), role, HOST, LONG),
        tokens=1024,
    )
