"""A source that answers lookups and delivers nothing is given up, and one that is slow is not."""

import time

import kvferry
from harness import wait_for
from harness.reuse import Engine, engines, prompt

#: A round that brings nothing is given up after five lookup timeouts, and no load ever stalls.
TIMES = {"lookup_timeout": "1s", "stall_timeout": "5m"}
GIVE_UP_SECONDS = 5


def test_a_source_that_loses_large_packets_is_given_up_and_then_passed_over(cluster):
    hosts = cluster.network(3).hosts
    longer, shorter, asker = (
        Engine(cluster, cluster.sidecar(transport="tcp", **host.flags, **TIMES)) for host in hosts
    )
    token_ids, named = prompt(512), [longer.source, shorter.source]
    for source, tokens in ((longer, 512), (shorter, 256)):
        source.serve(token_ids[:tokens])
        asker.sees(token_ids, [source.source], tokens)
    # A token bucket drops every packet that is larger than its burst.
    hosts[0].shape("front", "tbf rate 1gbit burst 1200 latency 50ms")

    # The first of these takes the path, and the others queue behind it.
    blocks = [range(first, first + 32) for first in range(0, 128, 32)]
    fetches = [asker.rank.fetch(str(ids), ids, token_ids, named) for ids in blocks]
    for ids, fetch in zip(blocks, fetches, strict=True):
        outcome = fetch.result(30)
        assert (outcome.valid_tokens, outcome.reason) == (256, "stalled"), outcome
        assert longer.sidecar.address in outcome.message
        asker.check(ids, token_ids[:256])

    # Its answers go on, and they do not end its rest. A fetch that tries it again says `stalled`.
    outcomes = [asker.fetch(token_ids, named) for _ in range(12)]
    assert {outcome.valid_tokens for outcome in outcomes} == {256}
    assert sum(outcome.reason == "stalled" for outcome in outcomes) <= 3

    hosts[0].shape("front", "pfifo")
    wait_for(lambda: asker.fetch(token_ids, named).valid_tokens == 512, "its rest to end", 60)


def test_fetches_from_a_source_whose_bytes_trickle_are_not_given_up(cluster):
    (source, asker), token_ids = engines(cluster, num_blocks=1024, **TIMES), prompt(1024)
    source.serve(token_ids)
    proxy = cluster.proxy(source.sidecar)
    named = [kvferry.new_source(source.name, [proxy.address])]
    asker.sees(token_ids, named)
    proxy.allow(data=0)
    blocks = [range(first, first + 64) for first in range(0, 1024, 64)]
    fetches = [asker.rank.fetch(str(ids), ids, token_ids, named) for ids in blocks]
    # Too little passes for any token to land, and most of the fetches get no byte at all.
    until = time.monotonic() + GIVE_UP_SECONDS + 1
    while time.monotonic() < until:
        proxy.allow(data=256)
        time.sleep(0.02)
    assert not any(fetch.done() for fetch in fetches)
    proxy.open()
    for ids, fetch in zip(blocks, fetches, strict=True):
        assert fetch.result(30).valid_tokens == 1024, fetch.result()
        asker.check(ids, token_ids)
