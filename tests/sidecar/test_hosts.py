"""Faults of real networks, between hosts in namespaces. They hit UCX's connections too."""

import time
from dataclasses import replace

import pytest

import kvferry
from harness import SMALL, Handoff, wait_for
from harness.routes import every_route, went_by

#: 2 KiB for each token.
WIDE = kvferry.Layout(layers=2, heads=2, block_tokens=16, cell_bytes=512, format="bfloat16")
MIB = 1 << 20


def rank_on(cluster, host, route, role, layout=SMALL, num_blocks=512, **flags):
    sidecar = cluster.sidecar(transport=route, **host.flags | {"lease_ttl": "120s"} | flags)
    return cluster.attach(sidecar, role, layout, num_blocks)


def load_one(producer, consumer, tokens):
    handoff = Handoff(producer, consumer, tokens).offer()
    return handoff.check_loaded(handoff.load())


# Reads go through shared memory here, so no link slows or counts them. test_resume.py shows that
# they too go on from where they were.
@pytest.mark.parametrize("route", ["tcp", "nixl-writes"])
@pytest.mark.parametrize("at", ["producer", "consumer"])
def test_a_reset_of_every_connection_costs_only_what_was_in_flight(cluster, route, at):
    far, near = cluster.network(2, "tbf rate 300mbit burst 256k latency 50ms").hosts
    producer = rank_on(cluster, far, route, "kv_producer", WIDE, 2048)
    consumer = rank_on(cluster, near, route, "kv_consumer", WIDE, 2048)
    handoff = Handoff(producer, consumer, 32_768).offered()
    assert handoff.expected.nbytes == 64 * MIB
    future = handoff.load()
    wait_for(lambda: far.sent() >= 8 * MIB, "8 MiB to be sent")
    assert (far if at == "producer" else near).reset() >= 2
    assert not future.done() or future.result().status != "loaded", "the reset came too late"
    assert went_by(handoff.check_loaded(future), route)
    assert 64 * MIB <= far.sent() <= 1.25 * 64 * MIB
    handoff.write_canary()
    cluster.wait_idle()
    assert handoff.canary_lives()


@pytest.mark.alone
@every_route
@pytest.mark.parametrize("fault", ["silence", "reset"])
def test_loads_are_prompt_after_every_idle_connection_died(cluster, route, fault):
    far, near = cluster.network(2).hosts
    producer = rank_on(cluster, far, route, "kv_producer")
    consumer = rank_on(cluster, near, route, "kv_consumer")
    load_one(producer, consumer, 8000)
    assert getattr(far, fault)()
    for tokens in (100, 8000, 8000):
        handoff = Handoff(producer, consumer, tokens).offered()
        started = time.monotonic()
        outcome = handoff.load().result(30)
        assert outcome.status == "loaded" and went_by(outcome, route), outcome
        assert time.monotonic() - started < 1.5
        handoff.check()
        assert handoff.released() == "loaded"


def test_a_first_read_leaves_no_connection_half_made(cluster):
    route = "nixl-reads"
    far, near = cluster.network(2).hosts
    producer = rank_on(cluster, far, route, "kv_producer", stall_timeout="20s")
    consumer = rank_on(cluster, near, route, "kv_consumer", stall_timeout="20s")
    # UCX's connections are then made one after another, and a short load needs only one of them.
    near.shape("fabric", "tbf rate 10kbit burst 500 latency 5s")
    load_one(producer, consumer, 1)
    assert far.silence()
    near.shape("fabric", "pfifo")
    assert went_by(load_one(producer, consumer, 8000), route)


@every_route
@pytest.mark.parametrize("first", ["loads", "a release", "a running load"])
def test_a_host_that_takes_a_vanished_ones_address_is_used_at_once(cluster, route, first):
    network = cluster.network(2)
    far, near = network.hosts
    old = rank_on(cluster, far, route, "kv_producer")
    consumer = rank_on(cluster, near, route, "kv_consumer", stall_timeout="60s")
    load_one(old, consumer, 8000)
    if first == "a running load":
        doomed = Handoff(old, consumer, 1000).offer(ready_tokens=512)
        running = doomed.load()
        wait_for(lambda: doomed.progress() == 512)
    successor = network.replace(far)
    old.sidecar.kill()
    new = rank_on(cluster, successor, route, "kv_producer")
    assert new.address == old.address
    if first == "a release":
        unwanted = Handoff(new, consumer, 100).offered()
        consumer.release(unwanted.ticket)
        wait_for(lambda: not new.sidecar.status()["leases"], "the release to arrive", 10)
        assert unwanted.released() == "released"

    producers = [new, *(cluster.attach(new.sidecar, "kv_producer") for _ in range(3))]
    handoffs = [
        Handoff(producer, cluster.attach(consumer.sidecar, "kv_consumer"), 2000).offered()
        for producer in producers
    ]
    for handoff, future in [(handoff, handoff.load()) for handoff in handoffs]:
        assert went_by(handoff.check_loaded(future), route)
    if first == "a running load":
        outcome = running.result(10)
        assert (outcome.reason, outcome.valid_tokens) == ("peer_lost", 512)
        doomed.check(512)
    cluster.wait_idle()


@pytest.mark.alone
@every_route
@pytest.mark.parametrize("dead", ["refusing", "silent", "not allowed"])
def test_tickets_full_of_dead_addresses_do_not_touch_honest_loads(cluster, route, dead):
    far, near, nobody = cluster.network(3).hosts
    allowed = {"peer_allow": [far.ip, near.ip]} if dead == "not allowed" else {}
    producer = rank_on(cluster, far, route, "kv_producer")
    consumer = rank_on(cluster, near, route, "kv_consumer", **allowed)
    fooled = cluster.attach(consumer.sidecar, "kv_consumer")
    if dead == "silent":
        nobody.cut()
    ports = iter(range(10_000, 30_000))

    def ticket():
        return kvferry.new_ticket("e", [f"{nobody.ip}:{next(ports)}" for _ in range(1024)], 1)

    doomed = []
    for n in range(4):
        fooled.hold(f"held-{n}", ticket())
        fooled.release(ticket())
        doomed.append(fooled.load(f"r{n}", ticket(), [n], [1]))
    # The honest producer is new to the consumer, so it needs room among the peers too.
    for _ in range(30):
        handoff = Handoff(producer, consumer, 100).offer()
        handoff.check_loaded(handoff.load(), timeout=1.5)
    for n in range(4):
        fooled.cancel(f"held-{n}")
        fooled.cancel(f"r{n}")
    assert [future.result(30).valid_tokens for future in doomed] == [0] * 4
    cluster.wait_idle()


@pytest.mark.alone
@every_route
def test_waiting_for_a_slot_is_not_silence(cluster, route):
    """Four sidecars load from each other, and both ends of each load need a slot to reshape."""
    hosts = cluster.network(4, "tbf rate 1gbit burst 256k latency 50ms").hosts
    # A short stall timeout shows with 4 MiB loads what the default shows with far larger ones.
    flags = {"staging_size": "1MiB", "stall_timeout": "2s", "lease_ttl": "120s"}
    sidecars = [cluster.sidecar(transport=route, **host.flags | flags) for host in hosts]
    # Neither pool has runs that are long enough for `tcp` to use in place.
    theirs = kvferry.Layout(2, 4, 16, 128, "bfloat16", "LBNHC")
    ours = replace(theirs, block_tokens=4, order="LHBNC")
    tokens = 4096
    handoffs = [
        Handoff(
            cluster.attach(far, "kv_producer", theirs, tokens // 16),
            cluster.attach(near, "kv_consumer", ours, tokens // 4),
            tokens,
        ).offer()
        for far in sidecars
        for near in sidecars
        for _ in range(4 * (far is not near))
    ]
    futures = [handoff.load() for handoff in handoffs]
    outcomes = [future.result(120) for future in futures]
    assert [one.message for one in outcomes if one.status != "loaded"] == []
    assert len(outcomes) == 48
    for handoff in handoffs:
        handoff.check()
        assert handoff.released() == "loaded"
    cluster.wait_idle()
