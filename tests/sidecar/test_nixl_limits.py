"""UCX does not survive running out of descriptors or ports, so the sidecar stops short of it."""

import os
import resource

import pytest

from harness import Handoff, wait_for
from harness.routes import ROUTES

NIXL_ROUTES = [name for name, route in ROUTES.items() if route.transport == "nixl"]
SMALL = {"staging_size": "4MiB", "stall_timeout": "3s"}


def load(producer, consumer):
    handoff = Handoff(producer, consumer, 100).offer()
    return handoff, handoff.load()


def ends_loaded(handoff, future):
    outcome = future.result(60)
    if outcome.status == "loaded":
        handoff.check()
    return outcome.status == "loaded"


@pytest.mark.parametrize("role", ["kv_producer", "kv_consumer"])
@pytest.mark.parametrize("route", NIXL_ROUTES)
def test_a_sidecar_that_is_short_of_descriptors_turns_only_new_peers_away(cluster, route, role):
    other = "kv_consumer" if role == "kv_producer" else "kv_producer"
    short = cluster.sidecar(transport=route, **SMALL)
    pairs = []
    for _ in range(9):
        ends = (
            cluster.attach(short, role),
            cluster.attach(cluster.sidecar(transport=route, **SMALL), other),
        )
        pairs.append(ends if role == "kv_producer" else ends[::-1])
    old, *new = pairs
    assert ends_loaded(*load(*old))

    limit = len(os.listdir(f"/proc/{short.pid}/fd")) + 14
    _, most = resource.prlimit(short.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(short.pid, resource.RLIMIT_NOFILE, (limit, most))
    arrivals = [load(*pair) for pair in new]
    assert ends_loaded(*load(*old))
    for handoff, future in arrivals:
        outcome = future.result(60)
        assert outcome.reason == "overloaded", outcome
        assert f"limit of {limit} open files" in outcome.message
        assert handoff.canary_lives()
    assert ends_loaded(*load(*old))

    resource.prlimit(short.pid, resource.RLIMIT_NOFILE, (most, most))
    for pair in new:
        wait_for(lambda: ends_loaded(*load(*pair)), "a peer that was turned away")  # noqa: B023
    assert all(sidecar.process.poll() is None for sidecar in cluster.sidecars)


def on(host, ports, transport):
    """A host of its own has no ports in use but the sidecar's."""
    env = {"UCX_TLS": "tcp", "UCX_TCP_PORT_RANGE": f"9000-{8999 + ports}", **host.flags["env"]}
    return host.flags | SMALL | {"env": env, "transport": transport}


def test_a_port_range_that_is_too_small_to_start_in_is_named(cluster):
    (host,) = cluster.network(1).hosts
    message = cluster.sidecar(**on(host, 2, "nixl"), start=False).refusal()
    assert "UCX_TCP_PORT_RANGE=9000-9001" in message
    # It takes no port under `auto`, so the range does not matter.
    flags = on(host, 2, "auto")
    del flags["env"]["UCX_TLS"]
    assert cluster.sidecar(**flags).status()["nixl"] == "available"


def test_a_producer_for_whom_no_port_is_left_is_named_and_others_go_on(cluster):
    near, *far = cluster.network(3).hosts
    # Five are for its own agents, and one for each producer's inbox.
    consumer = cluster.attach(cluster.sidecar(**on(near, 6, "nixl")), "kv_consumer")
    first, second = (
        cluster.attach(cluster.sidecar(**on(host, 5, "nixl")), "kv_producer") for host in far
    )
    assert ends_loaded(*load(first, consumer))
    outcome = load(second, consumer)[1].result(60)
    assert outcome.reason == "overloaded", outcome
    assert "UCX_TCP_PORT_RANGE=9000-9005" in outcome.message
    assert ends_loaded(*load(first, consumer))
