"""`auto` goes on over `tcp` while NIXL fails, says so, and returns. `nixl` stays strict."""

from pathlib import Path

import pytest

from harness import Handoff, wait_for
from harness.links import Linked
from harness.network import PORT
from harness.ports import preload
from harness.routes import ROUTES, went_by

FALLBACK = "chose a transport as a fallback"
REFUSING_READS = """
#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

long process_vm_readv(int pid, void* ours, long count, void* theirs, long their_count, long flags) {
    if (access(getenv("REFUSE_WHILE"), F_OK) == 0) return errno = EIO, -1;
    return syscall(SYS_process_vm_readv, pid, ours, count, theirs, their_count, flags);
}
"""


def over_shared_memory(cluster, transport):
    """Reads of another process's memory fail while the file ``broken`` exists."""
    broken = Path(cluster.folder, "broken")
    env = ROUTES["nixl-reads"].env | {"REFUSE_WHILE": str(broken)}
    env |= preload(broken.with_suffix(".so"), REFUSING_READS)
    pair = Linked(cluster, transport, links=["front"], env=env, stall_timeout="3s")
    pair.broken = broken
    return pair


def check_returns(pair):
    pair.broken.unlink()
    wait_for(lambda: went_by(pair.load(1), "nixl-reads"), "loads to return to shared memory")
    assert "a path is up" in pair.sidecar.log()


def test_auto_uses_tcp_while_shared_memory_fails_from_the_start_and_then_returns(cluster):
    pair = over_shared_memory(cluster, "auto")
    pair.broken.touch()
    assert went_by(pair.load(4), "tcp")
    assert FALLBACK in pair.sidecar.log()
    check_returns(pair)


def test_auto_ends_a_load_over_tcp_when_shared_memory_fails_under_it_and_then_returns(cluster):
    pair = over_shared_memory(cluster, "auto")
    handoff = Handoff(pair.producer, pair.consumer, 4096).offer(ready_tokens=1024)
    future = handoff.load()
    wait_for(lambda: handoff.progress() == 1024, "the first tokens")
    carriers = [name for (name, _), path in pair.sidecar.paths().items() if path["bytes"]]
    assert carriers == ["nixl"]
    pair.broken.touch()
    pair.producer.extend(handoff.request_id, handoff.source, 4096)
    # It has used both, and names the slower.
    assert went_by(handoff.check_loaded(future), "tcp")
    assert FALLBACK in pair.sidecar.log()
    assert pair.metric("path_failures_total", transport="nixl") >= 1
    check_returns(pair)
    cluster.wait_idle()


def test_nixl_fails_a_load_sooner_than_use_tcp(cluster):
    pair = over_shared_memory(cluster, "nixl")
    pair.broken.touch()
    handoff = pair.handoff(1)
    assert handoff.load().result(30).reason == "transport_error"
    assert handoff.canary_lives()
    assert {transport for transport, _ in pair.sidecar.paths()} == {"nixl"}


@pytest.fixture
def bridged(cluster):
    """Two hosts that each have Docker's bridge, at the same address, and leave UCX to choose."""

    def start(transport, listen="0.0.0.0"):
        ranks = []
        for host, role in zip(
            cluster.network(2).hosts, ("kv_producer", "kv_consumer"), strict=True
        ):
            host.run(
                # This UCX passes over a device that it knows to be a bridge, so a veth stands in.
                "ip link add docker0 up type veth peer name inside",
                "ip address add 172.17.0.1/16 dev docker0",
                "ip link set inside up",
            )
            host.be_another_machine(cluster.folder)
            prefix = [*host.prefix, "env", "-u", "UCX_NET_DEVICES"]
            flags = {"prefix": prefix, "listen": f"{listen or host.ip}:{PORT}"}
            sidecar = cluster.sidecar(transport=transport, **host.flags | flags)
            ranks.append(cluster.attach(sidecar, role))
        return ranks

    return start


@pytest.mark.parametrize(("transport", "listen"), [("auto", "0.0.0.0"), ("nixl", None)])
def test_loads_go_between_hosts_that_have_the_same_bridge_address(bridged, transport, listen):
    ranks = bridged(transport, listen)
    for _ in range(3):
        handoff = Handoff(*ranks, 2000).offered()
        handoff.check_loaded(handoff.load())


def test_nixl_on_a_wildcard_names_the_bridge_that_misleads_it_and_the_fix(bridged):
    outcome = Handoff(*bridged("nixl"), 2000).offered().load().result(30)
    assert outcome.reason == "transport_error", outcome
    assert "docker0" in outcome.message and "UCX_NET_DEVICES" in outcome.message
