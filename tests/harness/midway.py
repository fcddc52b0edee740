"""Loads that are stopped partway, at a point that a test can rely on."""

from harness.cluster import Handoff
from harness.sidecar import wait_for

TOKENS = 30_000
#: For `Cluster.pair`. Over TCP the producer does NIXL's writing, so freezing it stops that.
MANY_CHUNKS = {"num_blocks": 2048, "staging_size": "2MiB", "env": {"UCX_TLS": "tcp"}}


def midway(cluster, producer, consumer):
    """Starts a load and stops it with some tokens valid. Returns its handoff, future and proxy."""
    proxy = cluster.proxy(producer.sidecar)
    handoff = Handoff(producer, consumer, TOKENS, address=proxy.address).offered()
    over_tcp = consumer.sidecar.flags["transport"] == "tcp"
    step = {"data": 1 << 18} if over_tcp else {"control": 128}
    proxy.allow(**step)
    future = handoff.load()
    wait_for(lambda: handoff.progress() or proxy.allow(**step), "some tokens to land")
    assert not future.done()
    return handoff, future, proxy


def unanswered(cluster, producer, consumer):
    """Starts a load between sidecars that have met, and holds back all that the producer says."""
    proxy = cluster.proxy(producer.sidecar)
    first = Handoff(producer, consumer, 1, address=proxy.address).offer()
    assert first.load().result(30).status == first.released() == "loaded"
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
