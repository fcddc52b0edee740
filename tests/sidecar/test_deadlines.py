"""Waiting to resume does not delay the news of a peer that is gone."""

import time

import pytest

from harness import Handoff, wait_for
from harness.midway import MANY_CHUNKS, midway
from harness.routes import every_route

pytestmark = pytest.mark.alone

STALL = 2
OPTIONS = {**MANY_CHUNKS, "stall_timeout": f"{STALL}s", "lease_ttl": "120s"}


@every_route
@pytest.mark.parametrize("fault", ["killed", "refusing", "frozen"])
def test_a_producer_that_is_gone_gives_its_outcome_in_time(cluster, route, fault):
    producer, consumer = cluster.pair(route, **OPTIONS)
    handoff, future, proxy = midway(cluster, producer, consumer)
    strike, reason, seconds = {
        "killed": (producer.sidecar.kill, "peer_lost", 1),
        "refusing": (proxy.refuse, "peer_lost", 1),
        "frozen": (producer.sidecar.freeze, "stalled", STALL + 1),
    }[fault]
    strike()
    started = time.monotonic()
    if fault != "refusing":
        proxy.open()
    outcome = future.result(30)
    assert time.monotonic() - started < seconds
    assert outcome.reason == reason
    handoff.check(outcome.valid_tokens)
    if fault == "refusing":
        assert handoff.released() == "released"


@every_route
@pytest.mark.parametrize("side", ["producer", "consumer"])
def test_a_killed_sidecar_whose_port_refuses_is_known_within_a_second(cluster, route, side):
    producer, consumer = cluster.pair(route, lease_ttl="120s", stall_timeout="60s")
    handoff = Handoff(producer, consumer, 1000).offer(ready_tokens=512)
    future = handoff.load()
    wait_for(lambda: handoff.progress() == 512)
    getattr(handoff, side).sidecar.kill()
    started = time.monotonic()
    if side == "producer":
        outcome = future.result(30)
        assert (outcome.reason, outcome.valid_tokens) == ("peer_lost", 512)
    else:
        assert handoff.released() == "released"
    assert time.monotonic() - started < 1


@every_route
def test_a_consumer_that_never_comes_back_loses_its_lease_with_the_stall_timeout(cluster, route):
    producer, consumer = cluster.pair(route, **OPTIONS)
    handoff, _, proxy = midway(cluster, producer, consumer)
    consumer.sidecar.freeze()
    proxy.reset()
    started = time.monotonic()
    assert handoff.released() == "released"
    assert time.monotonic() - started < STALL + 1
    producer.sidecar.wait_idle()
