"""Loads, holds, releases and growing leases outlive the connections between their sidecars.

These faults leave UCX's own connections alone. test_hosts.py breaks those too.
"""

import time

import pytest

import kvferry
from harness import SMALL, Handoff, Proxy, fill, wait_for
from harness.midway import MANY_CHUNKS, TOKENS, acquainted, advance, midway, trickle
from harness.routes import every_route, went_by

BREAKS = {"reset": Proxy.reset, "closed": Proxy.cut, "silent": Proxy.silence}
every_break = pytest.mark.parametrize("broken", BREAKS.values(), ids=BREAKS)
#: No test here can take an expiry for a release.
LASTING = {**MANY_CHUNKS, "lease_ttl": "120s"}


@every_route
@every_break
def test_a_load_goes_on_from_where_its_connections_broke(cluster, route, broken):
    producer, consumer = cluster.pair(route, **LASTING)
    handoff, future, proxy = midway(cluster, producer, consumer)
    valid = advance(handoff, proxy, TOKENS // 8)
    # A load that began again would bring these new bytes. Over `tcp` they may still belong to a
    # chunk in flight, so test_hosts.py counts the bytes on the wire instead.
    if route != "tcp":
        fill(producer, SMALL.layers, handoff.source[: valid // 2 // SMALL.block_tokens], seed=0)
    broken(proxy)
    proxy.open()
    assert went_by(handoff.check_loaded(future), route)
    handoff.write_canary()
    cluster.wait_idle()
    assert handoff.canary_lives() and producer.poll_released() == []


@pytest.mark.parametrize("broken", [Proxy.reset, Proxy.silence], ids=["reset", "silent"])
@pytest.mark.parametrize("kind", ["control", "data"])
def test_a_load_outlives_one_kind_of_connection_while_the_other_works(cluster, kind, broken):
    handoff, future, proxy = midway(cluster, *cluster.pair("tcp", **LASTING))
    broken(proxy, kind)
    proxy.open()
    handoff.check_loaded(future)
    cluster.wait_idle()


def wait_reconnected(proxy, consumer):
    before = proxy.passed["control"]
    wait_for(lambda: proxy.passed["control"] > before or trickle(proxy, consumer), "a connection")


@every_route
def test_a_load_outlives_one_reset_after_another(cluster, route):
    handoff, future, proxy = midway(cluster, *cluster.pair(route, **LASTING))
    valid = 0
    for _ in range(6):
        valid = advance(handoff, proxy, valid + 1)
        assert proxy.reset()
        # NIXL's transfers go on without a connection, so progress does not show that one is back.
        wait_reconnected(proxy, handoff.consumer)
    proxy.open()
    handoff.check_loaded(future)
    cluster.wait_idle()


@pytest.mark.alone
@every_route
def test_loads_are_prompt_after_idle_connections_went_silent(cluster, route):
    producer, consumer = cluster.pair(route, **LASTING)
    proxy = cluster.proxy(producer.sidecar)
    # A long load leaves several data connections to go stale.
    first = Handoff(producer, consumer, TOKENS, address=proxy.address).offer()
    first.check_loaded(first.load())
    proxy.silence()
    for tokens in (100, 4000, 4000):
        handoff = Handoff(producer, consumer, tokens, address=proxy.address).offered()
        started = time.monotonic()
        outcome = handoff.load().result(30)
        assert outcome.status == "loaded", outcome
        assert time.monotonic() - started < 1.5
        handoff.check()
        assert handoff.released() == "loaded"


@every_route
@every_break
def test_a_growing_lease_is_loaded_across_a_break_at_every_stage(cluster, route, broken):
    producer, consumer = cluster.pair(route, **LASTING)
    proxy = acquainted(cluster, producer, consumer)
    handoff = Handoff(producer, consumer, 1000, address=proxy.address)
    asked = proxy.passed["requests"]
    future = handoff.load()
    wait_for(lambda: proxy.passed["requests"] > asked + 50, "the load to ask for its offer")
    broken(proxy)
    handoff.offer(ready_tokens=256)
    wait_for(lambda: handoff.progress() == 256 or future.done())
    broken(proxy)
    producer.extend(handoff.request_id, handoff.source, 512)
    wait_for(lambda: handoff.progress() == 512 or future.done())
    # The news of the final part, and what comes along with it, is lost on the way.
    proxy.allow(control=0)
    producer.extend(handoff.request_id, handoff.source, 1000, extra=b"first token")
    wait_for(lambda: proxy.held() > len(b"first token") or future.done())
    broken(proxy)
    proxy.open()
    assert handoff.check_loaded(future).extra == b"first token"
    cluster.wait_idle()


@every_route
@every_break
def test_a_hold_keeps_its_lease_across_a_break(cluster, route, broken):
    producer, consumer = cluster.pair(route, lease_ttl="1500ms")
    proxy = acquainted(cluster, producer, consumer)
    held = Handoff(producer, consumer, 100, address=proxy.address).offered()
    answered = proxy.passed["control"]
    consumer.hold(held.request_id, held.ticket)
    wait_for(lambda: proxy.passed["control"] > answered, "the first renewal")
    broken(proxy)
    unheld = kvferry.new_ticket(producer.engine_id, [producer.address], 1)
    producer.offer("unheld", unheld, [0], [1])
    assert wait_for(producer.poll_released) == [kvferry.Released("unheld", "expired")]
    held.check_loaded(held.load())
    cluster.wait_idle()


@every_route
@every_break
def test_a_release_that_is_lost_with_its_connection_is_sent_again(cluster, route, broken):
    producer, consumer = cluster.pair(route, **LASTING)
    proxy = acquainted(cluster, producer, consumer)
    ways = {
        "release": lambda one: consumer.release(one.ticket),
        "wholly cached": lambda one: one.load(cached_tokens=100),
        "cancelled hold": lambda one: (
            consumer.hold(one.request_id, one.ticket, one.token_ids),
            consumer.cancel(one.request_id),
        ),
    }
    for way, give_up in ways.items():
        handoff = Handoff(producer, consumer, 100, address=proxy.address).offered()
        proxy.allow(requests=0)
        give_up(handoff)
        wait_for(lambda: proxy.held(requests=True) > 40, "the release to be on its way")
        broken(proxy)
        proxy.open()
        wait_for(lambda: not producer.sidecar.status()["leases"], f"the {way} to arrive", 10)
        assert handoff.released() == "released"


@every_route
@pytest.mark.parametrize("by", ["cancel", "the producer's release"])
def test_a_load_that_is_ended_between_two_connections_ends_once(cluster, route, by):
    producer, consumer = cluster.pair(route, **LASTING)
    handoff, future, proxy = midway(cluster, producer, consumer)
    proxy.allow(requests=0)
    proxy.reset()
    if by == "cancel":
        consumer.cancel(handoff.request_id)
        assert future.result(30).status == "cancelled"
        proxy.open()
        assert handoff.released() == "released"
    else:
        producer.release(handoff.direct_ticket())
        assert handoff.released() == "released"
        fill(producer, SMALL.layers, handoff.source, seed=0)
        proxy.open()
        assert future.result(30).reason == "lease_gone"
    handoff.check(future.result().valid_tokens)
    handoff.write_canary()
    cluster.wait_idle()
    assert handoff.canary_lives() and producer.poll_released() == []


@every_route
def test_no_load_resumes_with_another_start_of_its_producer(cluster, route):
    producer, consumer = cluster.pair(route, **LASTING, stall_timeout="60s")
    handoff, future, proxy = midway(cluster, producer, consumer)
    # The next start has the same engine and ticket, with other bytes, and no moment in between
    # at which the address refuses.
    successor = cluster.sidecar(transport=route, lease_ttl="120s")
    twin = cluster.attach(successor, "kv_producer", num_blocks=2048, engine_id=producer.engine_id)
    twin.offer(handoff.request_id, handoff.ticket, handoff.source, handoff.token_ids)
    wait_for(lambda: successor.status()["leases"])
    proxy.retarget(successor.address)
    producer.sidecar.kill()
    proxy.cut()
    outcome = future.result(10)
    assert (outcome.status, outcome.reason) == ("recompute", "peer_lost")
    handoff.check(outcome.valid_tokens)


@every_route
def test_a_kept_connection_that_leads_to_the_wrong_sidecar_is_not_the_last_word(cluster, route):
    """A service's address moves to a new pod while the old pod's sidecar still answers."""
    old, consumer = cluster.pair(route, **LASTING)
    proxy = acquainted(cluster, old, consumer)
    new = cluster.attach(cluster.sidecar(transport=route), "kv_producer")
    proxy.retarget(new.address)
    handoff = Handoff(new, consumer, 1000, address=proxy.address).offered()
    handoff.check_loaded(handoff.load())
