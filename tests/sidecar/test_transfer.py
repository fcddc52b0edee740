"""Pages arrive exact, on every transport, and nothing else is written."""

import os
from dataclasses import replace

import numpy as np
import pytest

import kvferry
from harness import CANARY, SMALL, Cluster, Handoff, wait_for
from harness.routes import ROUTES, every_route, went_by

PAIRS = ["local", *ROUTES]


@pytest.fixture(scope="module", params=PAIRS)
def pair(request):
    with Cluster() as cluster:
        # Small slots, so that even these prompts take many chunks.
        yield request.param, *cluster.pair(request.param, num_blocks=2048, staging_size="2MiB")
        cluster.wait_idle()


@pytest.mark.parametrize("tokens", [1, 16, 17, 1000, 30_000])
def test_scattered_blocks_arrive_exact_and_no_other_block_is_written(pair, tokens):
    transport, producer, consumer = pair
    for index in range(SMALL.layers):
        consumer.layer(index)[:] = CANARY
    handoff = Handoff(producer, consumer, tokens).offer()
    outcome = handoff.load().result(30)
    assert (outcome.status, outcome.valid_tokens, outcome.reason) == ("loaded", tokens, None)
    if transport == "local":
        assert (outcome.transport, outcome.fabric) == ("local", "memory")
    else:
        assert went_by(outcome, transport)
    handoff.check()
    assert not handoff.received()[:, tokens:].any(), "the last block's tail is zeroed"
    for index in range(SMALL.layers):
        assert (np.delete(consumer.layer(index), handoff.target, axis=0) == CANARY).all()
    assert handoff.released() == "loaded"


@pytest.mark.parametrize("cached", [15, 16, 500, 999])
def test_cached_tokens_are_untouched(pair, cached):
    handoff = Handoff(*pair[1:], 1000).offer()
    outcome = handoff.load(cached_tokens=cached).result(30)
    assert (outcome.status, outcome.valid_tokens) == ("loaded", 1000)
    assert (handoff.received()[:, :cached] == CANARY).all()
    handoff.check(start=cached)
    assert handoff.released() == "loaded"


def test_a_prompt_longer_than_its_ticket_loads_the_tickets_tokens(pair):
    handoff = Handoff(*pair[1:], 32).offer()
    spare = next(block for block in range(3) if block not in handoff.target)
    handoff.consumer.layer(0)[spare] = CANARY
    future = handoff.load(token_ids=[*handoff.token_ids, 7], block_ids=[*handoff.target, spare])
    assert future.result(30).valid_tokens == 32
    handoff.check()
    assert (handoff.consumer.layer(0)[spare] == CANARY).all()
    assert handoff.released() == "loaded"


def test_lists_and_arrays_name_the_same_prompt(pair):
    handoff = Handoff(*pair[1:], 100).offer()
    arrays = {
        "token_ids": np.array(handoff.token_ids, np.int32),
        "block_ids": np.array(handoff.target),
    }
    assert handoff.load(**arrays).result(30).status == "loaded"
    assert handoff.released() == "loaded"


def test_concurrent_loads_each_get_their_own_pages(pair):
    _, producer, consumer = pair
    rng = np.random.default_rng(1)
    for index in range(SMALL.layers):
        producer.layer(index)[:] = rng.integers(0, 256, producer.layer(0).shape, np.uint8)
    source, target = rng.permutation(2048).reshape(256, 8), rng.permutation(2048).reshape(256, 8)
    futures = []
    for n in range(256):
        ticket = kvferry.new_ticket(producer.engine_id, [producer.address], 128)
        futures.append(consumer.load(f"r{n}", ticket, target[n], [n] * 128))
        producer.offer(f"r{n}", ticket, source[n], [n] * 128)
    assert {future.result(60).status for future in futures} == {"loaded"}
    for index in range(SMALL.layers):
        assert np.array_equal(consumer.layer(index)[target], producer.layer(index)[source])
    ends = []
    wait_for(lambda: ends.extend(producer.poll_released()) or len(ends) >= 256)
    assert sorted(end.request_id for end in ends) == sorted(f"r{n}" for n in range(256))


@pytest.mark.parametrize("transport", PAIRS)
def test_a_hundred_thousand_small_pages_arrive_exact(cluster, transport):
    layout = replace(SMALL, layers=4, heads=1, cell_bytes=16)
    handoff = Handoff(*cluster.pair(transport, layout, 30_000), 25_000 * 16).offer()
    assert handoff.load().result(60).status == "loaded"
    handoff.check()


@every_route
def test_two_sidecars_load_from_each_other_with_the_least_staging(cluster, route):
    producer, consumer = cluster.pair(route, num_blocks=2048, staging_size="1MiB")
    back = (
        cluster.attach(consumer.sidecar, "kv_producer", num_blocks=2048),
        cluster.attach(producer.sidecar, "kv_consumer", num_blocks=2048),
    )
    handoffs = [Handoff(*ranks, 30_000).offer() for ranks in ((producer, consumer), back)]
    for handoff, future in [(handoff, handoff.load()) for handoff in handoffs]:
        assert future.result(60).status == "loaded"
        handoff.check()
    cluster.wait_idle()


def test_nixl_is_in_the_sidecar_and_never_in_the_engine(cluster):
    handoff = Handoff(*cluster.pair("nixl", env={"UCX_TLS": "tcp"}), 100).offer()
    outcome = handoff.load().result(30)
    assert (outcome.transport, outcome.fabric) == ("nixl", "tcp")
    for pid, loaded in ((handoff.consumer.sidecar.pid, True), (os.getpid(), False)):
        with open(f"/proc/{pid}/maps") as maps:
            assert ("libnixl" in maps.read()) == loaded


@pytest.mark.parametrize("fabric", ["tcp", "shm"])
@pytest.mark.parametrize("tokens", [1, 4000])
def test_ucx_never_emulates_a_transfer_with_messages(cluster, fabric, tokens):
    """It would abort the process that answers one whose sender has died meanwhile."""
    env = {"UCX_PROTO_INFO": "y"} | ({"UCX_TLS": "tcp"} if fabric == "tcp" else {})
    handoff = Handoff(*cluster.pair("nixl", num_blocks=256, env=env), tokens).offer()
    assert handoff.load().result(30).fabric == fabric
    handoff.check()
    log = "".join(sidecar.log() for sidecar in cluster.sidecars)
    assert "zero-copy" in log and "software emulation" not in log
