"""Faults that hit one of a node's two paths, and leave the other alone."""

import time
from contextlib import contextmanager

from harness.wire import Wire, in_pages

#: Sidecars listen on these. UCX has the fabric, as in the other mixes.
LINKS = ("front", "second")
CRAWL = "tbf rate 400kbit burst 4k latency 200ms"


class Faults:
    """Each of ``kinds`` takes a node, and lasts for a ``with`` block."""

    def __init__(self, nodes, traffic, route, shape, rng):
        self.traffic, self.route, self.shape, self.rng = traffic, route, shape, rng
        self.nodes = nodes
        self.kinds = {
            "dead path": self.dead,
            "slow path": self.slow,
            "flapping path": self.flapping,
        }
        # Reads go through shared memory, which no wire carries.
        if route != "nixl-reads":
            self.kinds["corrupting path"] = self.corrupting

    @contextmanager
    def dead(self, node):
        link = self.rng.choice(LINKS)
        node.host.cut([link])
        yield
        # Or the loads could simply have waited for the link to come back.
        hit = self.traffic.in_flight()
        self.traffic.until(lambda: all(one.over for one in hit), f"loads to end without {link}")
        node.host.mend([link])

    @contextmanager
    def slow(self, node):
        link = self.rng.choice(LINKS)
        node.host.shape(link, CRAWL)
        yield
        time.sleep(self.rng.uniform(0.2, 0.6))
        node.host.shape(link, self.shape)

    @contextmanager
    def flapping(self, node):
        link = self.rng.choice(LINKS)
        for _ in range(self.rng.randint(2, 5)):
            node.host.cut([link])
            time.sleep(self.rng.uniform(0.01, 0.2))
            node.host.mend([link])
            time.sleep(self.rng.uniform(0.01, 0.1))
        yield

    @contextmanager
    def corrupting(self, node):
        """It changes too few bytes for one range to be damaged until its load gives up."""
        link = self.rng.choice(LINKS) if self.route == "tcp" else "fabric"
        others = [one.host.address(link).split(":")[0] for one in self.nodes if one is not node]
        times = self.rng.randint(1, 3)
        with Wire(node.host, link, in_pages(self.rng.getrandbits(32), others), times) as wire:
            yield
            self.traffic.until(lambda: wire.flipped == times, f"pages to cross {link}")
        self.traffic.counts["bytes flipped"] += times

    def count_noticed(self):
        """Some flips hit a packet that is sent twice or a load that is cancelled, but not all."""
        counts = self.traffic.counts
        logs = "".join(node.sidecar.log() for node in self.nodes)
        counts["damage noticed"] = logs.count("a range did not match its checksum")
        assert counts["damage noticed"] or counts["bytes flipped"] < 8, "no flip reached a load"
