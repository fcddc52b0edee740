"""Loads that are stopped partway, at a point that a test can rely on."""

from harness.cluster import Handoff
from harness.sidecar import wait_for

TOKENS = 30_000
#: For `Cluster.pair`.
MANY_CHUNKS = {"num_blocks": 2048, "staging_size": "2MiB"}


def trickle(proxy, consumer):
    """Lets a little more of a load through. NIXL's chunks each need some control messages."""
    if consumer.sidecar.flags["transport"] == "tcp":
        proxy.allow(data=1 << 18)
    else:
        proxy.allow(control=128)


def advance(handoff, proxy, tokens):
    """Lets a load go on until at least ``tokens`` are valid, and returns how many are."""

    seen = False

    def reached():
        nonlocal seen
        valid = handoff.progress()
        assert valid is not None or not seen, f"the load ended before {tokens} tokens"
        seen, valid = valid is not None, valid or 0
        return valid if valid >= tokens else trickle(proxy, handoff.consumer)

    return wait_for(reached, f"{tokens} tokens to land")


def midway(cluster, producer, consumer, tokens=TOKENS, **offer):
    """Starts a load and stops it with some tokens valid. Returns its handoff, future and proxy."""
    proxy = cluster.proxy(producer.sidecar)
    handoff = Handoff(producer, consumer, tokens, address=proxy.address).offered(**offer)
    trickle(proxy, consumer)
    future = handoff.load()
    advance(handoff, proxy, 1)
    assert not future.done()
    return handoff, future, proxy


def acquainted(cluster, producer, consumer):
    """A proxy to the producer through which one load has gone, so that connections are kept."""
    proxy = cluster.proxy(producer.sidecar)
    first = Handoff(producer, consumer, 1, address=proxy.address).offer()
    assert first.load().result(30).status == first.released() == "loaded"
    return proxy


def unanswered(cluster, producer, consumer):
    """Starts a load between sidecars that have met, and holds back all that the producer says."""
    proxy = acquainted(cluster, producer, consumer)
    handoff = Handoff(producer, consumer, TOKENS, address=proxy.address).offered()
    proxy.allow(control=0)
    return handoff, handoff.load(), proxy


def staged(cluster, producer, consumer):
    """A load by NIXL reads, stopped where the producer has filled slots and not yet said so."""
    handoff, future, proxy = unanswered(cluster, producer, consumer)
    # Too little at a time for the first Staged to slip through behind Opened.
    wait_for(lambda: consumer.sidecar.status()["slots_in_use"] or proxy.allow(control=4))
    # More than a few heartbeats: several chunks are staged, and the word of it is on its way.
    wait_for(lambda: proxy.held() > 60, "slots to be filled")
    return handoff, future, proxy
