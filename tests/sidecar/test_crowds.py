"""Thousands of loads at once queue, and no limit stands in the way of a release."""

import os
import time
from collections import Counter

import pytest

import kvferry
from harness import Handoff, wait_for
from harness.crowd import TINY, Crowd, wait_heard, wait_released
from harness.midway import acquainted
from harness.routes import every_route

pytestmark = pytest.mark.alone

LOADS_WITH_ONE_PEER = 16_384


def sidecars(cluster, route, **options):
    """The producer's and the consumer's. They have met, so one connection carries all."""
    producer, consumer = cluster.pair(route, lease_ttl="10m", **options)
    first = Handoff(producer, consumer, 1).offer()
    first.check_loaded(first.load())
    return producer.sidecar, consumer.sidecar


def tally(futures):
    outcomes = (future.result(120) for future in futures)
    return Counter(f"{one.reason}: {one.message}" if one.reason else one.status for one in outcomes)


@every_route
@pytest.mark.parametrize("paused", ["producer", "consumer"])
def test_five_hundred_requests_on_eight_ranks_outlast_a_pause(cluster, route, paused):
    # On one core, nothing drains a burst of messages while the connection is still reading it.
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    far, near = sidecars(cluster, route, prefix=one_core)
    crowd = Crowd(cluster, far, near, 500)
    futures = crowd.load()
    wait_heard(*crowd.consumers)
    # Whichever end pauses, thousands of small messages pile up and then arrive at once.
    sidecar = far if paused == "producer" else near
    sidecar.freeze()
    crowd.offer()
    # This is the fault's length, and not a wait for something.
    time.sleep(0.5)
    sidecar.thaw()
    assert tally(futures) == {"loaded": 4000}
    crowd.check()
    assert crowd.released() == {"loaded"}
    cluster.wait_idle()


@every_route
def test_two_thousand_requests_on_eight_ranks_queue(cluster, route):
    far, near = sidecars(cluster, route)
    crowd = Crowd(cluster, far, near, 2048)
    futures = crowd.load()
    wait_heard(*crowd.consumers)
    crowd.offer()
    assert tally(futures) == {"loaded": 16_384}
    crowd.check()
    assert crowd.released() == {"loaded"}
    cluster.wait_idle()


def test_past_one_peers_limit_releases_get_through_and_other_peers_are_served(cluster):
    most = 8 * LOADS_WITH_ONE_PEER
    producer, consumer = cluster.pair("tcp", TINY, most, lease_ttl="10m", stall_timeout="2m")
    proxy = acquainted(cluster, producer, consumer)
    futures = []
    while not (futures and futures[-1].done()):
        assert len(futures) < most, "loads have no limit"
        for n in range(len(futures), len(futures) + 4097):
            ticket = kvferry.new_ticket(producer.engine_id, [proxy.address], 1)
            futures.append(consumer.load(f"r{n}", ticket, [n], [1]))
        wait_heard(consumer)
        wait_for(
            lambda: len(consumer.sidecar.status()["loads"]) == sum(not f.done() for f in futures)
        )
    waiting = [future for future in futures if not future.done()]
    assert len(waiting) >= LOADS_WITH_ONE_PEER
    outcome = futures[-1].result()
    assert (outcome.status, outcome.reason) == ("recompute", "overloaded")
    assert str(len(waiting)) in outcome.message

    other = cluster.attach(consumer.sidecar, "kv_consumer", TINY)
    refused, unwanted, cached = (
        Handoff(producer, other, 16, address=proxy.address).offered() for _ in range(3)
    )
    assert refused.load().result(30).reason == "overloaded"
    other.release(unwanted.ticket)
    assert cached.load(cached_tokens=16).result(30).status == "loaded"
    assert [end.cause for end in wait_released(producer, 3)] == ["released"] * 3
    served = Handoff(cluster.attach(consumer.sidecar, "kv_producer", TINY), other, 100).offer()
    served.check_loaded(served.load())

    for n in range(len(futures)):
        consumer.cancel(f"r{n}")
    assert tally(waiting) == {"cancelled": len(waiting)}
    cluster.wait_idle()


def test_a_burst_of_releases_all_get_through(cluster):
    far, near = sidecars(cluster, "tcp")
    crowd = Crowd(cluster, far, near, 8192, tp_size=1)
    crowd.offered()
    far.freeze()
    for ticket in crowd.tickets:
        crowd.consumers[0].release(ticket)
    wait_heard(*crowd.consumers)
    far.thaw()
    assert crowd.released() == {"released"}
