"""The whole life of a lease: holds, releases, expiry, growth, and their limits."""

import gc
import time
import weakref
from dataclasses import replace
from pathlib import Path

import pytest

import kvferry
from harness import CANARY, SMALL, Cluster, Handoff, fill, wait_for


@pytest.fixture(scope="module", params=["local", "nixl", "tcp"])
def pair(request):
    with Cluster() as cluster:
        yield cluster.pair(request.param, lease_ttl="10m")
        cluster.wait_idle()


def test_a_load_waits_for_its_offer(pair):
    handoff = Handoff(*pair, 100)
    future = handoff.load()
    wait_for(lambda: handoff.progress() == 0)
    handoff.offer()
    assert future.result(30).status == handoff.released() == "loaded"
    handoff.check()


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("with_prompt", [False, True])
@pytest.mark.parametrize("before_the_offer", [False, True])
def test_either_side_releases_in_any_order(pair, side, with_prompt, before_the_offer):
    handoff = Handoff(*pair, 100)
    waiting = handoff.load() if before_the_offer else None
    if not before_the_offer:
        handoff.offered()
    pair[side].release(handoff.ticket, handoff.token_ids if with_prompt else None)
    if before_the_offer:
        assert waiting.result(30).reason == "lease_gone"
        handoff.offer()
    assert handoff.released() == "released"
    assert handoff.load().result(30).reason == "lease_gone"
    assert handoff.canary_lives()


@pytest.mark.parametrize("before_the_offer", [False, True])
def test_a_wholly_cached_prompt_frees_the_producers_blocks(pair, before_the_offer):
    handoff = Handoff(*pair, 100)
    if not before_the_offer:
        handoff.offered()
    outcome = handoff.load(cached_tokens=100).result(30)
    assert (outcome.status, outcome.valid_tokens) == ("loaded", 100)
    if before_the_offer:
        handoff.offer()
    assert handoff.released() == "released"
    assert handoff.canary_lives()


def test_a_rejected_request_frees_the_blocks_of_its_own_prompt_only(pair):
    handoff, consumer = Handoff(*pair, 100).offered(), pair[1]
    consumer.hold("foreign", handoff.ticket, [0] * 100)
    consumer.cancel("foreign")
    consumer.release(handoff.ticket, [0] * 100)
    assert handoff.load().result(30).status == handoff.released() == "loaded"
    handoff = Handoff(*pair, 100).offered()
    consumer.hold("own", handoff.ticket, handoff.token_ids)
    consumer.cancel("own")
    assert handoff.released() == "released"


def test_a_derived_ticket_is_released_only_with_its_prompt(pair):
    for with_prompt, cause in ((False, "loaded"), (True, "released")):
        handoff = Handoff(*pair, 100)
        handoff.ticket = kvferry.new_ticket(
            pair[0].engine_id, [pair[0].address], 100, derive_from=handoff.request_id
        )
        handoff.offered()
        pair[1].release(handoff.ticket, handoff.token_ids if with_prompt else None)
        if not with_prompt:
            handoff.load()
        assert handoff.released() == cause


def test_of_siblings_that_share_a_ticket_one_loads_and_the_rest_are_told(pair):
    handoff = Handoff(*pair, 100)
    targets = [list(range(7 * n, 7 * n + 7)) for n in range(4)]
    siblings = [handoff.load(request_id=f"n{n}", block_ids=targets[n]) for n in range(4)]
    handoff.offer()
    reasons = [sibling.result(30).reason for sibling in siblings]
    assert (reasons.count(None), reasons.count("lease_gone")) == (1, 3)
    handoff.target = targets[reasons.index(None)]
    assert handoff.released() == "loaded"
    handoff.check()


def test_a_growing_lease_is_loaded_part_by_part_and_never_beyond_what_is_ready(pair):
    handoff, producer = Handoff(*pair, 1000), pair[0]
    fill(producer, SMALL.layers, handoff.source[16:], seed=0)
    future = handoff.load()
    producer.offer(
        handoff.request_id, handoff.ticket, handoff.source[:17], handoff.token_ids, ready_tokens=260
    )
    wait_for(lambda: handoff.progress() == 256)
    assert (handoff.received()[:, 256:] == CANARY).all()
    wait_for(lambda: pair[1].sidecar.status()["slots_in_use"] == 0)
    fill(producer, SMALL.layers, handoff.source, seed=int(handoff.request_id[4:]))
    producer.extend(handoff.request_id, handoff.source, 600)
    wait_for(lambda: handoff.progress() == 592)
    producer.extend(handoff.request_id, handoff.source, 1000, extra=b"first token")
    outcome = future.result(30)
    assert (outcome.status, outcome.extra, handoff.released()) == (
        "loaded",
        b"first token",
        "loaded",
    )
    handoff.check()


@pytest.mark.parametrize("cause", ["released", "refused"])
def test_a_prefill_that_is_aborted_or_changes_its_blocks_leaves_its_prefix(pair, cause):
    handoff = Handoff(*pair, 1000).offer(ready_tokens=512)
    future = handoff.load()
    wait_for(lambda: handoff.progress() == 512)
    if cause == "released":
        pair[0].release(handoff.ticket)
    else:
        pair[0].extend(handoff.request_id, handoff.source[::-1], 1000)
    outcome = future.result(30)
    assert (outcome.reason, outcome.valid_tokens, handoff.released()) == ("lease_gone", 512, cause)
    handoff.check(512)


def test_a_prefill_that_stops_is_no_stall_and_ends_with_its_ttl(cluster):
    handoff = Handoff(*cluster.pair("tcp", lease_ttl="5s", stall_timeout="2s"), 1000)
    outcome = handoff.offer(ready_tokens=512).load().result(30)
    assert (outcome.reason, outcome.valid_tokens, handoff.released()) == (
        "lease_gone",
        512,
        "expired",
    )


def test_a_load_whose_offer_never_comes_ends_with_the_ttl(cluster):
    handoff = Handoff(*cluster.pair("tcp", lease_ttl="300ms"), 100)
    assert handoff.load().result(30).reason == "lease_gone"
    assert handoff.offer().released() == "released"


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_a_held_ticket_outlives_its_ttl(cluster, transport):
    producer, consumer = cluster.pair(transport, lease_ttl="2s")
    held = Handoff(producer, consumer, 100)
    consumer.hold(held.request_id, held.ticket)
    held.offered()
    unheld = kvferry.new_ticket(producer.engine_id, [producer.address], 1)
    producer.offer("unheld", unheld, [0], [1])
    assert wait_for(producer.poll_released) == [kvferry.Released("unheld", "expired")]
    assert held.load().result(30).status == held.released() == "loaded"
    held.check()
    cluster.wait_idle()


def test_no_hold_outlives_the_maximum_age(cluster):
    handoff = Handoff(*cluster.pair("tcp", lease_ttl="1s", lease_max_age="2s"), 100)
    started = time.monotonic()
    handoff.consumer.hold("r", handoff.offer().ticket)
    assert handoff.released() == "expired"
    assert time.monotonic() - started > 1
    cluster.wait_idle()


@pytest.mark.parametrize("asleep", [False, True])
def test_a_closed_rank_gives_its_pool_back_without_the_collector(cluster, asleep):
    options = {"engine_id": "e", "model": "m", "layout": SMALL, "num_blocks": 4, "reuse": True}
    gc.disable()
    try:
        with kvferry.attach(cluster.sidecar().socket, role="kv_producer", **options) as rank:
            pool = weakref.ref(rank.layer(0).base)
            if asleep:
                rank.sleep()
        del rank
        assert pool() is None
    finally:
        gc.enable()


def test_an_attach_that_fails_gives_its_pool_back_without_the_collector(tmp_path):
    def pools():
        return Path("/proc/self/maps").read_text().count("memfd:")

    options = {"engine_id": "e", "model": "m", "layout": SMALL, "num_blocks": 4, "timeout": 0}
    gc.collect()
    before = pools()
    gc.disable()
    try:
        with pytest.raises(kvferry.Error, match="no sidecar answered"):
            kvferry.attach(str(tmp_path / "none"), role="kv_producer", **options)
        assert pools() == before
    finally:
        gc.enable()


def test_closing_a_rank_ends_its_leases_and_loads(cluster):
    producer, consumer = cluster.pair("tcp", lease_ttl="10m")
    waiting, offered = (
        Handoff(producer, consumer, 100).load(),
        Handoff(producer, consumer, 100).offered(),
    )
    consumer.close()
    assert waiting.result(0).status == "cancelled"
    producer.close()
    assert offered.released() == "released"
    assert producer.sidecar.status()["ranks"] == consumer.sidecar.status()["ranks"] == []
    cluster.wait_idle()
    with pytest.raises(kvferry.Error, match="closed"):
        offered.load()


def test_an_offer_past_the_bound_is_refused_and_its_ticket_is_gone(cluster):
    producer, consumer = cluster.pair("local", lease_ttl="10m")
    for n in range(16_384):
        producer.offer(
            f"r{n}", kvferry.new_ticket(producer.engine_id, [producer.address], 1), [0], [1]
        )
    handoff = Handoff(producer, consumer, 1).offer()
    assert handoff.released() == "refused"
    assert handoff.load().result(30).reason == "lease_gone"


def test_a_prompt_of_a_million_tokens_is_within_every_limit(cluster):
    layout = replace(SMALL, layers=1, heads=1, block_tokens=1, cell_bytes=8)
    handoff = Handoff(*cluster.pair("tcp", layout, 1_100_000), 1 << 20).offer()
    assert handoff.load().result(60).status == "loaded"
    handoff.check()
