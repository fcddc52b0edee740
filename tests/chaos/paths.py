"""Faults that hit one of a node's two paths, and leave the other alone."""

import time
from contextlib import contextmanager

from harness.wire import Wire, in_pages

#: Sidecars listen on these. UCX has the fabric, as in the other mixes.
LINKS = ("front", "second")
CRAWL = "tbf rate 400kbit burst 4k latency 200ms"
#: So many flips in a row cannot all go unnoticed by chance.
MOST_LOST_FLIPS = 100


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
        self.outlast_loads(f"loads to end without {link}")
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
        """It lasts until it is noticed, with too few flips at a time for a load to give up.

        A flip is lost if it hits a packet that is sent twice, a load that is cancelled, or a range
        that the other path takes over. Another follows once the loads of the time are over.
        """
        link = self.rng.choice(LINKS) if self.route == "tcp" else "fabric"
        others = [one.host.address(link).split(":")[0] for one in self.nodes if one is not node]
        find, before = in_pages(self.rng.getrandbits(32), others), self.noticed()
        with Wire(node.host, link, find, self.rng.randint(1, 3)) as wire:
            yield
            while True:
                self.traffic.until(lambda: wire.flipped == wire.times, f"pages to cross {link}")
                self.outlast_loads("damaged loads to end")
                if self.noticed() > before:
                    break
                assert wire.flipped < MOST_LOST_FLIPS, "no flip reached a load"
                wire.times += 1
        self.traffic.counts["bytes flipped"] += wire.flipped
        self.traffic.counts["damage noticed"] += self.noticed() - before

    def outlast_loads(self, what):
        hit = self.traffic.in_flight()
        self.traffic.until(lambda: all(one.over for one in hit), what)

    def noticed(self):
        logs = "".join(node.sidecar.log() for node in self.nodes)
        return logs.count("a range did not match its checksum")
