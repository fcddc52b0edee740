"""More frozen peers than a sidecar has slots, beside one healthy peer."""

import math

from harness.cluster import Handoff
from harness.sidecar import wait_for

#: No timeout frees a slot while a test runs.
PATIENT = {"stall_timeout": "10m", "lease_ttl": "10m"}
#: Eight slots each way.
FEW_SLOTS = PATIENT | {"staging_size": "1MiB"}
PEERS = 10


def load_exactly(producer, consumer, tokens=16, address=None):
    handoff = Handoff(producer, consumer, tokens, address=address).offer()
    return handoff.check_loaded(handoff.load(), timeout=60)


def freeze_producer(cluster, producer, consumer, tokens):
    """The two have met, so the load takes its slots without a word from the producer."""
    load_exactly(producer, consumer)
    handoff = Handoff(producer, consumer, tokens).offered()

    def freeze():
        producer.sidecar.freeze()
        future = handoff.load()
        wait_for(lambda: handoff.progress() is not None, "the load to begin")
        return handoff, future

    return freeze


def freeze_consumer(cluster, producer, consumer, tokens):
    """The consumer's fetches reach the producer only once it is frozen."""
    proxy = cluster.proxy(producer.sidecar)
    # With loopback's large packets, a whole chunk can fit the producer's socket.
    proxy.packet_bytes = 1400
    load_exactly(producer, consumer, address=proxy.address)
    handoff = Handoff(producer, consumer, tokens, address=proxy.address).offered()

    def is_served():
        leases = producer.sidecar.status()["leases"]
        return any(one["consumer"] == consumer.engine_id for one in leases)

    def freeze():
        proxy.allow(requests=0)
        future = handoff.load()
        wait_for(lambda: proxy.held(requests=True) > 300, "the fetches to be sent")
        consumer.sidecar.freeze()
        # The proxy's own buffers must not take what the consumer does not.
        proxy.allow(requests=math.inf, data=0)
        wait_for(is_served, "the load to be accepted")
        return handoff, future

    return freeze


def check_healthy_peer(cluster, frozen, own, peer, tokens, cancel=False):
    """Freezes one peer after another in mid-load, and after each loads from or to a healthy one.

    ``frozen`` is the peers' role. ``own`` makes a rank of a role on the sidecar under test, and
    ``peer`` makes one on a new sidecar.
    """
    roles = ("kv_producer", "kv_consumer")

    def pair():
        return [(peer if role == frozen else own)(role) for role in roles]

    healthy = pair()
    load_exactly(*healthy)
    prepare = freeze_producer if frozen == "kv_producer" else freeze_consumer
    stuck = []
    for freeze in [prepare(cluster, *pair(), tokens) for _ in range(PEERS)]:
        handoff, future = freeze()
        stuck.append((handoff, future))
        if cancel:
            handoff.consumer.cancel(handoff.request_id)
            assert future.result(60).status == "cancelled"
            handoff.write_canary()
        outcome = load_exactly(*healthy)
    load_exactly(*healthy, tokens)
    assert cancel or not any(future.done() for _, future in stuck)
    own_end = healthy[1 - roles.index(frozen)]
    assert "were reclaimed" in own_end.sidecar.log()

    # To lose its slots costs a peer only what it had in flight.
    for sidecar in cluster.sidecars:
        sidecar.thaw()
    for proxy in cluster.proxies:
        proxy.open()
    if not cancel:
        for handoff, future in stuck:
            handoff.check_loaded(future, timeout=60)
    cluster.wait_idle()
    assert not cancel or all(handoff.canary_lives() for handoff, _ in stuck)
    return outcome
