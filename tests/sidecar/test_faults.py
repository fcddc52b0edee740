"""Loads that break in flight: a true prefix, no late write, and counts that return to zero."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import pytest

import kvferry
from harness import ROOT, SMALL, Handoff, fill, wait_for
from harness.crowd import wait_heard
from harness.midway import MANY_CHUNKS, TOKENS, acquainted, midway, staged, trickle
from harness.routes import ROUTES, every_route, went_by

PATIENT = {**MANY_CHUNKS, "stall_timeout": "60s", "lease_ttl": "120s"}


def loads_whole(producer, consumer, tokens=1000):
    handoff = Handoff(producer, consumer, tokens).offer()
    outcome = handoff.load().result(30)
    assert outcome.status == "loaded", outcome
    handoff.check()
    wait_for(lambda: handoff.request_id in [end.request_id for end in producer.poll_released()])


def attached_again(rank):
    engines = lambda: [one["engine_id"] for one in rank.sidecar.status()["ranks"]]  # noqa: E731
    wait_for(lambda: rank.engine_id in engines() and rank.attached, "the rank to attach again")


@every_route
@pytest.mark.parametrize(("policy", "status"), [("recompute", "recompute"), ("fail", "failed")])
def test_a_producer_killed_mid_load_leaves_an_intact_prefix(cluster, route, policy, status):
    producer, consumer = cluster.pair(route, policy=policy, **PATIENT)
    handoff, future, proxy = midway(cluster, producer, consumer)
    producer.sidecar.kill()
    proxy.open()
    outcome = future.result(30)
    assert (outcome.status, outcome.reason) == (status, "peer_lost") and went_by(outcome, route)
    assert 0 < outcome.valid_tokens < TOKENS
    assert outcome.valid_tokens % SMALL.block_tokens == 0
    handoff.check(outcome.valid_tokens)
    assert handoff.released() == "sidecar_lost"
    assert "peer_lost" in consumer.sidecar.log()
    cluster.wait_idle()


@every_route
def test_a_frozen_producer_that_wakes_touches_no_page_and_is_used_again(cluster, route):
    producer, consumer = cluster.pair(route, **MANY_CHUNKS, stall_timeout="3s")
    handoff, future, proxy = midway(cluster, producer, consumer)
    producer.sidecar.freeze()
    proxy.open()
    outcome = future.result(30)
    assert (outcome.status, outcome.reason) == ("recompute", "stalled")
    handoff.check(outcome.valid_tokens)
    handoff.write_canary()
    producer.sidecar.thaw()
    assert handoff.released() == "released"
    cluster.wait_idle()
    assert handoff.canary_lives()
    loads_whole(producer, consumer)


def frozen_with_writes_asked(cluster, producer, consumer, may_redial=True):
    """Starts a load whose producer, once it is thawed, will write to the consumer's slots.

    A new connection that won at the thaw would lose the producer's last word on the old one.
    """
    proxy = acquainted(cluster, producer, consumer)
    if not may_redial:
        proxy.retarget(None)
    handoff = Handoff(producer, consumer, TOKENS, address=proxy.address).offered(ready_tokens=16)
    future = handoff.load()

    def slots():
        return consumer.sidecar.status()["slots_in_use"]

    # The writes that are asked for along with the open may be declined, which frees their slots.
    wait_for(lambda: handoff.progress() == 16 and not slots(), "the first block")
    proxy.allow(control=0)
    producer.extend(handoff.request_id, handoff.source, TOKENS, extra=bytes(1000))
    wait_for(lambda: proxy.held() > 1000, "the news of the rest to be on its way")
    producer.sidecar.freeze()
    # A slot is taken before its write is asked for, in a message of over 200 bytes.
    asked = proxy.passed["requests"] + 8 * 200
    proxy.open()
    wait_for(lambda: slots() == 8 and proxy.passed["requests"] > asked, "writes to be asked for")
    return handoff, future, proxy


def ports_of(sidecar):
    listeners = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    return {line.split()[3] for line in listeners if f"pid={sidecar.pid}," in line}


def inboxes(sidecar):
    names = Path(f"/proc/{sidecar.pid}/task").glob("*/comm")
    return {name.parent.name for name in names if name.read_text() == "nixl-inbox\n"}


def test_an_abandoned_write_keeps_its_slot_from_other_loads_until_it_cannot_land(cluster):
    producer, consumer = cluster.pair("nixl-writes", **PATIENT)
    healthy = cluster.sidecar(transport="nixl-writes")
    healthy = cluster.attach(healthy, "kv_producer", num_blocks=2048)
    handoff, future, _ = frozen_with_writes_asked(cluster, producer, consumer, may_redial=False)
    consumer.cancel(handoff.request_id)
    assert future.result(30).status == "cancelled"
    assert wait_for(lambda: consumer.sidecar.busy().keys() == {"slots_quarantined"})
    loads_whole(healthy, consumer, TOKENS)
    assert consumer.sidecar.status()["slots_quarantined"] > 0
    handoff.write_canary()
    before = inboxes(consumer.sidecar)
    producer.sidecar.thaw()
    cluster.wait_idle()
    assert handoff.canary_lives()
    # The producer said how its writes ended, so no connection had to be closed.
    assert inboxes(consumer.sidecar) == before != set()


@pytest.mark.parametrize("then", ["thaw", "restart"])
def test_a_silent_producer_is_shut_out_and_its_slots_come_back(cluster, then):
    producer, consumer = cluster.pair(
        "nixl-writes", **MANY_CHUNKS, stall_timeout="3s", lease_ttl="120s"
    )
    handoff, future, _ = frozen_with_writes_asked(cluster, producer, consumer)
    with_inbox = ports_of(consumer.sidecar)
    assert future.result(30).reason == "stalled"
    consumer.sidecar.wait_idle()
    # The inbox would also close later, with its peer, but no slot may be free before it has.
    assert ports_of(consumer.sidecar) < with_inbox
    wait_for(lambda: not inboxes(consumer.sidecar), "the inbox to close")
    handoff.write_canary()
    getattr(producer.sidecar, then)()
    assert handoff.released() == {"thaw": "released", "restart": "sidecar_lost"}[then]
    attached_again(producer)
    cluster.wait_idle()
    assert handoff.canary_lives()
    loads_whole(producer, consumer, TOKENS)


def test_nothing_is_written_to_an_inbox_until_its_consumer_says_that_it_is_still_open(cluster):
    """UCX would write to a stale address in whatever process has the inbox's port by then."""
    producer = cluster.sidecar(transport="nixl-writes", stall_timeout="2s")
    consumer = cluster.sidecar(transport="nixl-writes", stall_timeout="60s")
    producer = cluster.attach(producer, "kv_producer")
    consumer = cluster.attach(consumer, "kv_consumer")
    proxy = cluster.proxy(producer.sidecar)
    handoff = Handoff(producer, consumer, 16, address=proxy.address).offered(ready_tokens=0)
    future = handoff.load()
    wait_for(lambda: "chose a transport" in consumer.sidecar.log())
    # The start of a new connection would be taken for the request.
    proxy.retarget(None)
    proxy.allow(requests=0)
    producer.extend(handoff.request_id, handoff.source, 16)
    # Lets through the request for the only write, and nothing after it.
    proxy.allow(requests=wait_for(lambda: (held := proxy.held(requests=True)) > 200 and held))
    outcome = future.result(30)
    assert (outcome.reason, outcome.valid_tokens) == ("stalled", 0)
    assert "the consumer was silent" in outcome.message
    proxy.retarget(producer.address)
    proxy.open()
    cluster.wait_idle()


@every_route
def test_a_producer_outlives_consumers_that_die_in_any_state(cluster, route):
    producer, consumer = cluster.pair(route, **PATIENT)
    for frozen in (producer, consumer, None):
        # With neither end frozen, only the lack of the last block keeps the load from finishing.
        offer = {} if frozen else {"ready_tokens": TOKENS - SMALL.block_tokens}
        handoff, future, proxy = midway(cluster, producer, consumer, **offer)
        if frozen:
            frozen.sidecar.freeze()
        proxy.open()
        consumer.sidecar.restart()
        producer.sidecar.thaw()
        assert future.result(30).reason == "sidecar_lost"
        assert handoff.released() == "released"
        attached_again(consumer)
        cluster.wait_idle()
    loads_whole(producer, consumer)


@every_route
@pytest.mark.parametrize("how", ["load", "release"])
def test_a_producer_that_was_frozen_all_along_still_hears_the_release(cluster, route, how):
    producer, consumer = cluster.pair(route, stall_timeout="300ms", lease_ttl="120s")
    proxy = cluster.proxy(producer.sidecar)
    handoff = Handoff(producer, consumer, 100, address=proxy.address).offered()
    producer.sidecar.freeze()
    if how == "load":
        assert handoff.load().result(30).reason == "stalled"
    else:
        consumer.release(handoff.ticket)
    wait_for(lambda: proxy.connections > 2, "the release to be tried again")
    producer.sidecar.thaw()
    assert handoff.released() == "released"


def test_a_late_read_of_a_slot_that_was_taken_back_is_never_scattered(cluster):
    hasty = cluster.sidecar(transport="nixl-reads", staging_size="2MiB", stall_timeout="3s")
    patient = cluster.sidecar(transport="nixl-reads", staging_size="4MiB", stall_timeout="60s")
    producer, other = (cluster.attach(hasty, "kv_producer", num_blocks=2048) for _ in range(2))
    consumer, reader = (
        cluster.attach(patient, "kv_consumer", num_blocks=2048, on_load_failure="recompute")
        for _ in range(2)
    )
    handoff, future, proxy = staged(cluster, producer, consumer)
    wait_for(lambda: hasty.status()["slots_in_use"] == 0, "the slots to be taken back")
    loads_whole(other, reader, TOKENS)
    proxy.open()
    # The slots hold the other load's bytes by now, so their ranges are fetched again.
    handoff.check_loaded(future)
    assert "took its slot back" in patient.log()
    cluster.wait_idle()


@every_route
def test_blocks_refilled_as_soon_as_they_are_released_never_reach_a_load(cluster, route):
    producer, consumer = cluster.pair(route, **PATIENT)
    handoff, future, proxy = midway(cluster, producer, consumer)
    producer.release(handoff.direct_ticket())
    assert handoff.released() == "released"
    fill(producer, SMALL.layers, handoff.source, seed=0)
    proxy.open()
    outcome = future.result(30)
    assert (outcome.status, outcome.reason) == ("recompute", "lease_gone")
    handoff.check(outcome.valid_tokens)
    cluster.wait_idle()


@pytest.mark.parametrize("route", ["local", *ROUTES])
@pytest.mark.parametrize(
    ("first", "cause", "status", "reason"),
    [
        ("release", "released", "recompute", "lease_gone"),
        ("cancel", "released", "cancelled", None),
        ("expiry", "expired", "recompute", "lease_gone"),
        ("completion", "loaded", "loaded", None),
    ],
)
def test_the_first_end_of_a_handoff_decides_and_later_ones_change_nothing(
    cluster, route, first, cause, status, reason
):
    flags = {"lease_ttl": "300ms", "lease_max_age": "500ms"} if first == "expiry" else {}
    producer, consumer = cluster.pair(route, **PATIENT | flags)
    handoff = Handoff(producer, consumer, 4000).offer(ready_tokens=2048)
    future = handoff.load()
    wait_for(lambda: handoff.progress() or future.done(), "some tokens to land")
    ends = {
        "release": lambda: producer.release(handoff.ticket),
        "cancel": lambda: consumer.cancel(handoff.request_id),
        "expiry": lambda: None,
        "completion": lambda: producer.extend(handoff.request_id, handoff.source, handoff.tokens),
    }
    ends.pop(first)()
    assert handoff.released() == cause
    fill(producer, SMALL.layers, handoff.source, seed=0)
    outcome = future.result(30)
    assert (outcome.status, outcome.reason) == (status, reason)
    handoff.check(outcome.valid_tokens)
    handoff.write_canary()
    for end in ends.values():
        end()
    wait_heard(producer, consumer)
    cluster.wait_idle()
    assert handoff.canary_lives() and producer.poll_released() == []


@pytest.mark.parametrize("route", ["local", *ROUTES])
def test_release_cancel_expiry_and_completion_race_to_exactly_one_end(cluster, route):
    """The test above says what each winner gives. This one checks what holds whichever wins."""
    producer, consumer = cluster.pair(route, **MANY_CHUNKS, lease_ttl="300ms", lease_max_age="20ms")
    for turn in range(45):
        handoff = Handoff(producer, consumer, 400 * (1 + turn % 15)).offer()
        future = handoff.load()
        for _ in range(turn % 4):
            consumer.sidecar.status()
        if turn % 3 == 0:
            producer.release(handoff.ticket)
        elif turn % 3 == 1:
            consumer.cancel(handoff.request_id)
        cause = handoff.released()
        fill(producer, SMALL.layers, handoff.source, seed=0)
        outcome = future.result(30)
        was_cancelled = turn % 3 == 1 and outcome.status == "cancelled"
        is_whole = outcome.valid_tokens == handoff.tokens
        assert outcome.reason == (None if is_whole or was_cancelled else "lease_gone"), outcome
        assert is_whole or cause != "loaded", outcome
        handoff.check(outcome.valid_tokens)
        handoff.write_canary()
        cluster.wait_idle()
        assert handoff.canary_lives()
    assert producer.poll_released() == []


@every_route
@pytest.mark.parametrize("producer_is", ["alive", "frozen", "dead"])
@pytest.mark.parametrize("phase", ["before the offer", "in flight"])
def test_cancel_gives_one_outcome_in_every_phase(cluster, route, phase, producer_is):
    producer, consumer = cluster.pair(route, **PATIENT)
    if phase == "in flight":
        handoff, future, proxy = midway(cluster, producer, consumer)
    else:
        proxy = cluster.proxy(producer.sidecar)
        handoff = Handoff(producer, consumer, 100, address=proxy.address)
        future = handoff.load()
        wait_for(lambda: proxy.passed["control"])
    if producer_is == "frozen":
        producer.sidecar.freeze()
    elif producer_is == "dead":
        # Its host goes with it, so no news of the death can overtake the cancel.
        proxy.retarget(None)
        proxy.silence()
        producer.sidecar.kill()
    assert not future.cancel()
    consumer.cancel(handoff.request_id)
    outcome = future.result(30)
    assert outcome.status == "cancelled", outcome
    handoff.check(outcome.valid_tokens)
    handoff.write_canary()
    if producer_is == "dead":
        proxy.refuse()
    else:
        proxy.open()
        producer.sidecar.thaw()
        if phase == "before the offer":
            handoff.offer()
        assert handoff.released() == "released"
    cluster.wait_idle()
    assert handoff.canary_lives()


@every_route
def test_a_cancel_after_the_news_of_a_dead_producer_changes_nothing(cluster, route):
    producer, consumer = cluster.pair(route, **PATIENT)
    handoff, future, proxy = midway(cluster, producer, consumer)
    producer.sidecar.kill()
    proxy.open()
    wait_for(lambda: handoff.progress() is None, "the sidecar to end the load")
    consumer.cancel(handoff.request_id)
    outcome = future.result(30)
    assert (outcome.status, outcome.reason) == ("recompute", "peer_lost")
    handoff.check(outcome.valid_tokens)
    handoff.write_canary()
    wait_heard(consumer)
    cluster.wait_idle()
    assert handoff.canary_lives()


@every_route
def test_decode_loads_from_each_of_twenty_restarts_on_one_address(cluster, route):
    producer, consumer = cluster.pair(route, **MANY_CHUNKS)
    descriptors, tokens = [], 8000
    for kill_falls in islice(cycle(["as the load starts", "in the load", "after the load"]), 20):
        loads_whole(producer, consumer)
        descriptors.append(len(os.listdir(f"/proc/{consumer.sidecar.pid}/fd")))
        finishes = kill_falls == "after the load"
        ready = tokens if finishes else tokens - SMALL.block_tokens
        handoff = Handoff(producer, consumer, tokens).offer(ready_tokens=ready)
        future = handoff.load()
        if finishes:
            handoff.check_loaded(future)
        elif kill_falls == "in the load":
            wait_for(handoff.progress, "some tokens to land")
        producer.sidecar.restart()
        if not finishes:
            outcome = future.result(60)
            assert outcome.status == "recompute"
            handoff.check(outcome.valid_tokens)
            assert handoff.released() == "sidecar_lost"
        attached_again(producer)
        assert producer.poll_released() == []
    # The live producer has four more sockets in some rounds. A leak would add fifteen or more.
    assert min(descriptors[-5:]) <= min(descriptors[:5]) + 4
    cluster.wait_idle()


@every_route
def test_a_rank_whose_own_sidecar_dies_gets_outcomes_and_attaches_again(cluster, route):
    producer, consumer = cluster.pair(route, **PATIENT)
    handoff, future, proxy = midway(cluster, producer, consumer)
    consumer.sidecar.kill()
    outcome = future.result(30)
    assert (outcome.status, outcome.reason, outcome.valid_tokens) == (
        "recompute",
        "sidecar_lost",
        0,
    )
    proxy.open()
    assert handoff.released() == "released"
    meanwhile = Handoff(producer, consumer, 100).offer()
    assert meanwhile.load(cached_tokens=32).result(30).valid_tokens == 32
    consumer.sidecar.start()
    attached_again(consumer)
    assert meanwhile.released() == "released"
    loads_whole(producer, consumer)
    cluster.wait_idle()


@every_route
def test_a_ticket_that_died_with_its_sidecar_is_known_to_the_next_one(cluster, route):
    producer, consumer = cluster.pair(route, **PATIENT)
    handoff = Handoff(producer, consumer, 100).offered()
    producer.sidecar.restart()
    assert handoff.released() == "sidecar_lost"
    attached_again(producer)
    assert handoff.load().result(30).reason == "lease_gone"


@every_route
def test_pages_stay_lent_while_the_ranks_own_sidecar_is_frozen(cluster, route):
    producer, consumer = cluster.pair(route, **PATIENT)
    handoff, future, _ = midway(cluster, producer, consumer)
    consumer.sidecar.freeze()
    consumer.cancel(handoff.request_id)
    with ThreadPoolExecutor() as threads:
        closing = threads.submit(consumer.close)
        with pytest.raises(TimeoutError):
            future.result(1)
        assert not closing.done()
        consumer.sidecar.kill()
        assert future.result(30).status == "cancelled"


@every_route
def test_a_stuck_peer_with_many_loads_delays_no_other(cluster, route):
    stuck, consumer = cluster.pair(route, **PATIENT)
    healthy = cluster.sidecar(transport=route)
    healthy = cluster.attach(healthy, "kv_producer")
    _, first, proxy = midway(cluster, stuck, consumer)
    futures = [first]
    ranks = [cluster.attach(consumer.sidecar, "kv_consumer", num_blocks=2048) for _ in range(40)]
    proxy.allow(control=None if route == "tcp" else 20_000)
    for n, rank in enumerate(ranks):
        ticket = kvferry.new_ticket(stuck.engine_id, [proxy.address], TOKENS)
        stuck.offer(f"r{n}", ticket, range(2048), [n] * TOKENS)
        futures.append(rank.load(f"r{n}", ticket, range(2048), [n] * TOKENS))
    wait_for(lambda: len(consumer.sidecar.status()["loads"]) == 41)
    stuck.sidecar.freeze()
    loads_whole(healthy, cluster.attach(consumer.sidecar, "kv_consumer"))
    assert not any(future.done() for future in futures)


@every_route
def test_a_short_load_passes_a_long_one_from_the_same_peer(cluster, route):
    layout = kvferry.Layout(3, 2, 16, 512, "bfloat16")
    producer, consumer = cluster.pair(route, layout, **PATIENT)
    long, future, proxy = midway(cluster, producer, consumer)
    pair = (
        cluster.attach(r.sidecar, role, layout)
        for r, role in ((producer, "kv_producer"), (consumer, "kv_consumer"))
    )
    short = Handoff(*pair, 16, address=proxy.address).offered().load()
    wait_for(lambda: short.done() or trickle(proxy, consumer), "the short load")
    assert short.result().status == "loaded"
    assert not future.done()
    proxy.open()
    assert future.result(60).status == "loaded"
    long.check()


ENGINE = """
import os, sys, kvferry
layout = kvferry.Layout(3, 2, 16, 128, "bfloat16")
print("attaching", flush=True)
rank = kvferry.attach(sys.argv[1], engine_id="doomed", role="kv_producer", model="test-model",
                      layout=layout, num_blocks=20_000)
rank.offer("r", kvferry.new_ticket("doomed", [rank.address], 1), [0], [1])
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
print("attached", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("when", ["its pool is mapped", "it has a lease and a forked child"])
def test_a_killed_engines_pool_is_unmapped_and_its_name_is_free(cluster, when):
    producer, consumer = cluster.pair("local")
    sidecar = producer.sidecar

    def pools():
        with open(f"/proc/{sidecar.pid}/maps") as maps:
            return maps.read().count("memfd:kvferry-pool")

    command, pipe = [sys.executable, "-c", ENGINE, sidecar.socket], subprocess.PIPE
    env = {**os.environ, "PYTHONPATH": str(ROOT / "python")}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env) as engine:
        wait_for(lambda: pools() == 3, "the pool to be mapped")
        if "lease" in when:
            assert [engine.stdout.readline() for _ in range(2)][-1] == b"attached\n"
            wait_for(lambda: sidecar.status()["leases"])
        engine.kill()
        wait_for(lambda: pools() == 2, "the pool to be unmapped")
    sidecar.wait_idle()
    loads_whole(producer, consumer)
    loads_whole(cluster.attach(sidecar, "kv_producer", engine_id="doomed"), consumer)
