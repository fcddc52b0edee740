"""Peers that answer on their port and not over libfabric. This is its tcp provider, and not EFA."""

import subprocess
from pathlib import Path

import pytest

from harness import Handoff, wait_for
from harness.stuck import PATIENT, load_exactly
from rdma import libraries

#: NIXL gives a greeting up after a minute, and a load that waited for that would miss this.
SOONER_THAN_NIXL = 40


@pytest.fixture(scope="module")
def shims(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libfabric")
    for name in ("loopback", "silent"):
        source = Path(__file__).with_name(f"{name}.c")
        subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", folder / name], check=True)
    return f"{folder}/loopback:{folder}/silent"


@pytest.mark.parametrize("silent", ["connections", "greetings"])
def test_silent_peers_hold_up_neither_a_known_peer_nor_a_new_one(cluster, shims, silent):
    def start(silent=""):
        env = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "LD_PRELOAD": shims, "SILENT": silent}
        options = libraries.libfabric(**env) | PATIENT
        return cluster.sidecar(transport="nixl", staging_size="4MiB", **options)

    sidecar = start()
    consumer = cluster.attach(sidecar, "kv_consumer")
    known, new, *mute = (
        cluster.attach(start(how), "kv_producer") for how in ("", "", silent, silent)
    )
    load_exactly(known, consumer)
    stuck = []
    for producer in mute:
        stuck.append(Handoff(producer, cluster.attach(sidecar, "kv_consumer"), 16).offer().load())
        wait_for(lambda: "libfabric is silent" in producer.sidecar.log(), "a greeting")  # noqa: B023
        handoff = Handoff(known, consumer, 2000).offer()
        handoff.check_loaded(handoff.load(), SOONER_THAN_NIXL)
    handoff = Handoff(new, consumer, 2000).offer()
    assert handoff.check_loaded(handoff.load(), SOONER_THAN_NIXL).transport == "nixl"
    assert not any(future.result().status == "loaded" for future in stuck if future.done())
    # The spare scout that greeted the new peer has gone, and has taken nothing with it.
    load_exactly(new, consumer)
