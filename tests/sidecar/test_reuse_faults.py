"""Reuse is free to fail: whatever a source or a sidecar does, the asker only gets fewer tokens."""

import time

import pytest

import kvferry
from harness import CANARY, Handoff, free_port, wait_for
from harness.midway import trickle
from harness.operate import Scrape, observed
from harness.pki import Authority
from harness.reuse import PATIENT, Engine, engines, prompt
from harness.routes import every_route

TOKENS = 16_000


class Midway:
    """A long fetch through a proxy, stopped with some tokens valid."""

    def __init__(self, cluster, route="tcp", others=(), **flags):
        self.source, self.asker = engines(cluster, route, 1024, staging_size="2MiB", **flags)
        self.token_ids = prompt(TOKENS)
        self.theirs = self.source.serve(self.token_ids)
        self.proxy = cluster.proxy(self.source.sidecar)
        self.named = [kvferry.new_source(self.source.name, [self.proxy.address])]
        self.asker.sees(self.token_ids, self.named)
        for other in others:
            other.serve(self.token_ids[:-160])
            self.asker.sees(self.token_ids[:-160], [other.source])
            self.named.append(other.source)
        self.asker.clear()
        self.blocks = self.asker.blocks_for(self.token_ids)
        trickle(self.proxy, self.asker.rank)
        self.future = self.asker.rank.fetch("r", self.blocks, self.token_ids, self.named)
        wait_for(self._has_begun, "some tokens to land")
        assert not self.future.done()

    def _has_begun(self):
        assert not self.future.done(), self.future.result()
        loads = self.asker.sidecar.status()["loads"]
        return any(load["valid_tokens"] for load in loads) or trickle(self.proxy, self.asker.rank)

    def end(self):
        """The outcome, whose valid tokens are checked."""
        outcome = self.future.result(60)
        self.asker.check(self.blocks, self.token_ids[: outcome.valid_tokens])
        return outcome


@every_route
def test_a_source_that_is_killed_leaves_an_intact_prefix(cluster, route):
    fetch = Midway(cluster, route)
    fetch.source.sidecar.kill()
    fetch.proxy.cut()
    outcome = fetch.end()
    assert (outcome.status, outcome.reason) == ("fetched", "peer_lost")
    assert 0 < outcome.valid_tokens < TOKENS


@every_route
def test_a_source_that_is_frozen_leaves_an_intact_prefix(cluster, route):
    fetch = Midway(cluster, route, stall_timeout="2s", lookup_timeout="1s")
    fetch.source.sidecar.freeze()
    fetch.proxy.open()
    outcome = fetch.end()
    assert (outcome.status, outcome.reason) == ("fetched", "stalled")
    assert 0 < outcome.valid_tokens < TOKENS
    fetch.asker.clear()
    fetch.source.sidecar.thaw()
    cluster.wait_idle()
    fetch.asker.check_untouched(fetch.blocks)


@every_route
def test_an_eviction_under_a_fetch_cuts_it_short(cluster, route):
    fetch = Midway(cluster, route)
    fetch.source.rank.evict(fetch.theirs[-10:])
    for index in range(3):
        fetch.source.rank.layer(index)[fetch.theirs[-10:]] = 0xEE
    fetch.proxy.open()
    outcome = fetch.end()
    assert (outcome.status, outcome.reason) == ("fetched", "evicted")
    assert outcome.valid_tokens == TOKENS - 160
    assert not any((fetch.asker.rank.layer(index) == 0xEE).any() for index in range(3))
    cluster.wait_idle()


@pytest.mark.parametrize("how", ["close", "sleep"])
def test_a_source_rank_that_detaches_has_its_pool_back_and_cuts_the_fetch_short(cluster, how):
    fetch = Midway(cluster)
    getattr(fetch.source.rank, how)()
    for index in range(3):
        fetch.source.rank.layer(index)[:] = 0xEE
    fetch.proxy.open()
    outcome = fetch.end()
    assert outcome.reason and 0 < outcome.valid_tokens < TOKENS
    assert not any((fetch.asker.rank.layer(index) == 0xEE).any() for index in range(3))
    cluster.wait_idle()


def test_a_fetch_goes_on_from_another_source_when_the_first_dies(cluster):
    other = Engine(cluster, cluster.sidecar(transport="tcp"), num_blocks=1024)
    fetch = Midway(cluster, others=[other])
    fetch.source.sidecar.kill()
    fetch.proxy.cut()
    assert fetch.end().valid_tokens == TOKENS - 160


def test_a_fetch_outlives_its_connections(cluster):
    fetch = Midway(cluster)
    fetch.proxy.reset()
    fetch.proxy.open()
    outcome = fetch.end()
    assert (outcome.valid_tokens, outcome.reason) == (TOKENS, None)


def test_damaged_bytes_are_fetched_again(cluster):
    (source, asker), token_ids = engines(cluster), prompt(1024)
    source.serve(token_ids)
    proxy = cluster.proxy(source.sidecar)
    named = [kvferry.new_source(source.name, [proxy.address])]
    asker.sees(token_ids, named)
    proxy.flip("data", 100_000)
    assert asker.fetch(token_ids, named).valid_tokens == 1024
    assert proxy.flipped == 1


@every_route
def test_after_a_cancel_nothing_is_written(cluster, route):
    fetch = Midway(cluster, route)
    with pytest.raises(kvferry.Error, match="already active"):
        fetch.asker.rank.fetch("r", [0], range(16))
    assert not fetch.future.cancel()
    fetch.asker.rank.cancel("r")
    outcome = fetch.end()
    assert outcome.status == "cancelled" and outcome.valid_tokens < TOKENS
    fetch.asker.clear()
    fetch.proxy.open()
    cluster.wait_idle()
    fetch.asker.check_untouched(fetch.blocks)
    assert fetch.asker.fetch(fetch.token_ids, fetch.named).valid_tokens == TOKENS


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_a_fetch_that_is_still_asking_can_be_ended(cluster, how):
    source, asker = engines(cluster, lookup_timeout="5m", stall_timeout="5m")
    source.sidecar.freeze()
    future = asker.rank.fetch("r", range(4), prompt(64), [source.source], cached_tokens=16)
    asker.rank.cancel("r") if how == "cancel" else asker.close()
    assert (future.result(30).status, future.result().valid_tokens) == ("cancelled", 16)


def test_two_fetches_never_write_one_block(cluster):
    fetch = Midway(cluster)
    blocks = fetch.blocks[-1:]
    second = fetch.asker.rank.fetch("other", blocks, fetch.token_ids, [fetch.source.source])
    assert (second.result(30).status, second.result().reason) == ("fetched", "invalid_request")
    assert (fetch.asker.rank.layer(0)[blocks] == CANARY).all()
    fetch.proxy.open()
    assert fetch.end().valid_tokens == TOKENS


def test_a_dead_source_is_not_asked_at_every_request_and_is_found_when_it_is_back(cluster):
    (source, asker), token_ids = engines(cluster), prompt(64)
    source.serve(token_ids)
    proxy = cluster.proxy(source.sidecar)
    named = [kvferry.new_source(source.name, [proxy.address])]
    proxy.refuse()
    outcome = asker.fetch(token_ids, named)
    assert outcome.valid_tokens == 0 and outcome.reason == "peer_unreachable"
    tries = 0
    for _ in range(200):
        before = proxy.connections
        assert not asker.lookup(token_ids, named)
        tries += proxy.connections > before
    # Rests double, so even a minute of lookups has fewer.
    assert tries < 10
    proxy.open()
    asker.sees(token_ids, named)


def test_a_frozen_source_costs_few_deadlines_and_hides_no_other(cluster):
    (frozen, asker), token_ids = engines(cluster, lookup_timeout="1s"), prompt(64)
    alive = Engine(cluster, asker.sidecar)
    for source, tokens in ((frozen, 64), (alive, 32)):
        source.serve(token_ids[:tokens])
        asker.sees(token_ids, [source.source], tokens)
    frozen.sidecar.freeze()
    waits = 0
    for _ in range(30):
        started = time.monotonic()
        assert asker.lookup(token_ids, [frozen.source, alive.source]) == 32
        waits += time.monotonic() - started >= 1
    assert 1 <= waits < 10
    frozen.sidecar.thaw()
    asker.sees(token_ids, [frozen.source, alive.source])


def test_bad_sources_find_nothing_and_hide_no_good_one(cluster):
    (source, asker), token_ids = engines(cluster), prompt(64)
    source.serve(token_ids)
    asker.sees(token_ids, [source.source])
    body, address = source.source["kvferry"], source.rank.address
    changes = [
        {"version": 2},
        {"engine_id": 7},
        {"engine_id": "nobody"},
        {"engine_id": "x" * 300_000},
        {"addresses": []},
        {"addresses": address},
        {"addresses": ["no port"]},
        {"addresses": [address] * 2000},
        {"addresses": [f"127.0.0.1:{free_port()}"]},
    ]
    odd = [None, 7, "text", [], {}, {"kvferry": None}, object()]
    for bad in odd + [{"kvferry": body | change} for change in changes]:
        assert asker.lookup(token_ids, [bad]) == 0, bad
        assert asker.fetch(token_ids, [bad]).valid_tokens == 0, bad
        assert asker.fetch(token_ids, [bad, source.source]).valid_tokens == 64, bad
    assert asker.fetch(token_ids, [source.source] * 1000).valid_tokens == 64
    cluster.wait_idle()


def test_a_source_that_leaves_a_rank_out_gives_nothing(cluster):
    a, b = (cluster.sidecar(transport="tcp", **PATIENT) for _ in range(2))
    halves = kvferry.Layout(3, 2, 16, 128, "bfloat16", tp_size=2)
    source, asker, token_ids = (
        Engine(cluster, [a, b], layout=halves),
        Engine(cluster, b),
        prompt(64),
    )
    source.serve(token_ids)
    asker.sees(token_ids, [source.source])
    for name in (source.name, None):
        assert asker.fetch(token_ids, [kvferry.new_source(name, [a.address])]).valid_tokens == 0


@pytest.mark.parametrize(
    "case", ["TLS", "no certificate", "foreign", "asker not allowed", "source not allowed"]
)
def test_only_a_peer_that_passes_the_checks_finds_or_fetches(cluster, tmp_path, case):
    ours, foreign = Authority(tmp_path), Authority(tmp_path)
    settings = {
        "TLS": (ours.issue(), ours.issue()),
        "no certificate": (ours.issue(), {}),
        "foreign": (ours.issue(), foreign.issue(trusting=ours)),
        "asker not allowed": ({"peer_allow": "127.0.0.2"}, {}),
        "source not allowed": ({}, {"peer_allow": "127.0.0.2"}),
    }[case]
    source, asker = (Engine(cluster, observed(cluster, **PATIENT, **one)) for one in settings)
    source.serve(token_ids := prompt(1024))
    wait_for(lambda: Scrape(source.sidecar)("shared_blocks") == 64)
    outcome = asker.fetch(token_ids, [source.source])
    reasons = {"TLS": None, "source not allowed": "peer_not_allowed"}
    assert outcome.reason == reasons.get(case, "peer_unreachable")
    expected = 1024 if case == "TLS" else 0
    assert outcome.valid_tokens == asker.lookup(token_ids, [source.source]) == expected


def test_no_token_id_or_context_crosses_the_network(cluster):
    (source, asker), token_ids = engines(cluster), [0x1122334455667788] * 64
    source.serve(token_ids, b"secret salt")
    proxy = cluster.proxy(source.sidecar)
    proxy.record()
    named = [kvferry.new_source(source.name, [proxy.address])]
    asker.sees(token_ids, named, context=b"secret salt")
    assert asker.fetch(token_ids, named, b"secret salt").valid_tokens == 64
    assert proxy.heard(source.name.encode())
    assert not proxy.heard(b"secret salt")
    assert not proxy.heard(token_ids[0].to_bytes(8, "little"))


def test_a_restarted_sidecar_has_forgotten_the_shares_and_takes_new_ones(cluster):
    (source, asker), old, new = engines(cluster), prompt(64), prompt(64)
    source.serve(old, blocks=[0, 1, 2, 3])
    asker.sees(old, [source.source])
    source.sidecar.kill()
    wait_for(lambda: not source.rank.attached)
    source.serve(prompt(64), blocks=[4, 5, 6, 7])
    source.sidecar.start()
    wait_for(lambda: source.rank.attached)
    source.serve(new, blocks=[8, 9, 10, 11])
    asker.sees(new, [source.source])
    assert asker.lookup(old, [source.source]) == 0
    source.rank.evict([10])
    assert asker.fetch(new, [source.source]).valid_tokens == 32


def test_nothing_stays_shared_across_a_sleep_and_reuse_works_on_waking(cluster):
    (prefill, decode), old, new = engines(cluster), prompt(64), prompt(64)
    _, blocks, _ = prefill.hand_off(decode, old)
    prefill.rank.share(blocks[:2], old, request_id="chat")
    decode.sees(old)
    decode.serve(new)
    prefill.rank.sleep()
    assert decode.lookup(old) == prefill.lookup(new) == 0
    assert prefill.fetch(new).reason == "sidecar_lost"
    prefill.rank.share(blocks, old)
    assert prefill.rank.wake(30)

    prefill.rank.share(blocks[2:], old[32:], request_id="chat", first_token=32)
    # Shares are taken in order, so once this one shows the one before has been passed over.
    blocks = prefill.serve(later := prompt(64))
    decode.sees(later)
    assert decode.fetch(old).valid_tokens == 0
    prefill.rank.evict([blocks[2]])
    assert decode.fetch(later).valid_tokens == 32
    # It still knows its partner.
    decode.serve(new := prompt(64))
    prefill.sees(new)
    assert prefill.fetch(new).valid_tokens == 64


def test_an_asker_that_sleeps_mid_fetch_is_written_to_no_more(cluster):
    fetch = Midway(cluster)
    fetch.asker.rank.sleep()
    assert fetch.future.done() and fetch.end().status == "cancelled"
    fetch.asker.clear()
    fetch.proxy.open()
    cluster.wait_idle()
    fetch.asker.check_untouched(fetch.blocks)
    assert fetch.asker.rank.wake(30)
    assert fetch.asker.fetch(fetch.token_ids, fetch.named).valid_tokens == TOKENS


def test_the_askers_own_sidecar_dies(cluster):
    fetch = Midway(cluster)
    rank, token_ids, named = fetch.asker.rank, fetch.token_ids, [fetch.source.source]
    fetch.asker.sidecar.freeze()
    lookup = rank.lookup(token_ids, named)
    fetch.asker.sidecar.kill()
    lost = kvferry.Outcome("fetched", 0, "sidecar_lost", fetch.end().message)
    assert fetch.future.result() == lost == rank.fetch("r", [0], token_ids, named).result(30)
    assert lookup.result(30) == rank.lookup(token_ids, named).result(30) == 0
    fetch.proxy.open()
    fetch.asker.sidecar.start()
    fetch.asker.sees(token_ids, named)
    assert fetch.asker.fetch(token_ids, named).valid_tokens == TOKENS
    cluster.wait_idle()


def test_a_frozen_sidecar_blocks_no_call_and_reuse_leaves_room_for_handoffs(cluster):
    (source, asker), long = engines(cluster, "local", 1024), prompt(16 * 1024)
    finder = kvferry.Finder(source.sidecar.socket, source.name)
    source.sidecar.freeze()
    lookups = [source.rank.lookup(range(16)), finder.lookup(range(16))]
    source.rank.share([0], range(16), request_id="chat")
    for _ in range(600):
        source.rank.evict(range(1024))
        source.rank.share(range(1024), long)
    # There is no room for this, so what continues it must not continue the first "chat".
    source.rank.share([0], range(100, 116), request_id="chat")
    assert source.rank.fetch("r", [0], range(16)).result(30).reason == "overloaded"
    handoff = Handoff(source.rank, asker.rank, 100).offer()
    assert [lookup.result(30) for lookup in lookups] == [0, kvferry.Found(0)]
    finder.close()
    source.sidecar.thaw()
    handoff.check_loaded(handoff.load(), 200)
    source.rank.share([1], range(116, 132), request_id="chat", first_token=16)
    source.serve(list(range(16)), blocks=[2])
    asker.sees(range(16), [source.source])
    assert asker.lookup([*range(16), *range(116, 132)], [source.source]) == 16


def test_evict_does_not_wait_for_the_ranks_lock(cluster):
    (source, asker), token_ids = engines(cluster, "local"), prompt(64)
    blocks = source.serve(token_ids)
    asker.sees(token_ids, [source.source])
    # No public call keeps the lock for long enough to evict under it at will.
    with source.rank._lock:
        source.rank.evict({blocks[2]})
        assert asker.lookup(token_ids, [source.source]) == 32


def test_a_finder_finds_nothing_without_a_sidecar_or_a_rank_and_connects_by_itself(cluster):
    far, near = cluster.sidecar(transport="tcp"), cluster.sidecar(start=False, transport="tcp")
    source, token_ids = Engine(cluster, far), prompt(100)
    source.serve(token_ids)
    with kvferry.Finder(near.socket, "asker") as finder:
        find = lambda: finder.lookup(token_ids, [source.source]).result(30)  # noqa: E731
        assert find() == kvferry.Found(0, None)
        near.start()
        assert find().tokens == 0
        Engine(cluster, near, engine_id="asker")
        wait_for(lambda: find().tokens == 96)
        near.kill()
        assert find().tokens == 0
        near.start()
        wait_for(lambda: find().tokens == 96)
    assert find().tokens == 0


def test_a_finder_does_not_keep_a_sidecar_from_stopping(cluster):
    sidecar = cluster.sidecar(transport="tcp", drain_timeout="5m")
    with kvferry.Finder(sidecar.socket, "asker") as finder:
        assert finder.lookup(range(16)).result(30).tokens == 0
        sidecar.process.terminate()
        assert sidecar.process.wait(30) == 0


def test_many_lookups_at_once_each_get_their_own_answer(cluster):
    (source, asker), token_ids = engines(cluster), prompt(320)
    source.serve(token_ids)
    asker.sees(token_ids, [source.source])
    with kvferry.Finder(asker.sidecar.socket, asker.name) as finder:
        lengths = range(0, 320, 8)
        ours = [asker.rank.lookup(token_ids[:n], [source.source]) for n in lengths]
        theirs = [finder.lookup(token_ids[:n], [source.source]) for n in lengths]
        expected = [n // 16 * 16 for n in lengths]
        assert [one.result(30) for one in ours] == expected
        assert [one.result(30).tokens for one in theirs] == expected
