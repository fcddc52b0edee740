"""One chaos run on one route: three nodes, each a sidecar with a producer and a consumer.

It prints a line once every lane has loaded, and begins its faults when its input ends. Then it
prints its report as JSON, or fails at the first broken promise.
"""

import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

from chaos import paths
from chaos.traffic import EngineProcess, Traffic
from harness import BINARY, Sidecar, network
from harness.routes import ROUTES

# Unequal, so that a patient consumer's read can outlast an impatient producer's loan of a slot.
STALL_FACTORS = (3, 1, 1)
# Slow links keep loads in flight, where faults can hit them, at little cost in CPU.
SHAPE = "tbf rate 40mbit burst 64k latency 200ms"
#: Faults that break a node's connections, and leave a path open.
BREAKS = ("reset connections", "silence connections")
#: Where only connections break no load may fail, so no timeout may be near the links' queues.
PATIENT_STALL, PATIENT_LEASE = 5.0, 30
#: Room for some eight prompts, so that the cache evicts all the time.
CACHE_SIZE = "6MiB"
#: Its sidecar is never killed, so whatever leaks piles up there.
SURVIVOR = 0
CHECKPOINT_EVERY = 50
# Kept connections come and go, by some twenty. A leak of one for each fault shows in a long run.
SPARE_DESCRIPTORS = 48


class Node:
    def __init__(self, host, hosts, folder, route, mix, stall, lease_seconds):
        self.host, self.index, self.stall = host, host.index, stall * STALL_FACTORS[host.index]
        flags = host.listening_on(paths.LINKS) if mix == "paths" else host.flags
        self.has_cache = mix == "cache"
        if self.has_cache:
            others = [one.flags["listen"][0] for one in hosts]
            flags |= {"cache_size": CACHE_SIZE, "reuse_from": others, "drain_timeout": "2s"}
        self.sidecar = Sidecar(
            folder,
            f"{route}-{host.index}",
            **flags | {"env": host.flags["env"] | ROUTES[route].env},
            transport=ROUTES[route].transport,
            stall_timeout=f"{self.stall * 1000:.0f}ms",
            lease_ttl=f"{lease_seconds}s",
            lease_max_age=f"{5 * lease_seconds}s",
            staging_size="2MiB",
        )
        self.producer = EngineProcess(self, "kv_producer", "LBHNC", 1 + (host.index == 1))
        order = "LBNHC" if host.index == 1 else "LBHNC"
        self.consumer = EngineProcess(self, "kv_consumer", order, 1 + (host.index == 2))

    def is_whole(self):
        pools = Path(f"/proc/{self.sidecar.pid}/maps").read_text().count("memfd:kvferry-pool")
        engines = (self.producer, self.consumer)
        # With reuse, a rank's generations are mapped as its pool is.
        wanted = sum(one.tp_size for one in engines) * (1 + self.has_cache)
        return all(one.attached for one in engines) and pools == wanted

    def footprint(self):
        process = Path(f"/proc/{self.sidecar.pid}")
        status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
        return {
            "memory_kib": int(status["RssAnon"].split()[0]),
            "descriptors": len(os.listdir(process / "fd")),
        }


class Run:
    """In "breaks" and "paths" a path is always open, and every rightful load must succeed."""

    def __init__(self, folder, route, seed, stall, mix):
        self.rng, self.stays_open = random.Random(seed), mix in ("breaks", "paths")
        links = [*paths.LINKS, "fabric"] if mix == "paths" else network.LINKS
        hosts = network.Network(len(STALL_FACTORS), SHAPE, links).hosts
        timeouts = (PATIENT_STALL, PATIENT_LEASE) if self.stays_open else (stall, 1)
        self.nodes = [Node(host, hosts, folder, route, mix, *timeouts) for host in hosts]
        self.traffic = Traffic(self.nodes, ROUTES[route], random.Random(seed + 1), self.stays_open)
        self.paths = paths.Faults(self.nodes, self.traffic, route, SHAPE, self.rng)
        self.kinds, self.styles = list(BREAKS), ("timed", "brief", "double")
        if mix == "paths":
            # Two at once could leave no path between two nodes.
            self.kinds, self.styles = list(self.paths.kinds), ("brief",)
        if mix == "cache":
            self.kinds += ["drain sidecar", "clear cache"]
            self.styles = ("brief", "double")
        if mix in ("all", "cache"):
            self.kinds += ["kill sidecar", "freeze sidecar", "kill engine", "freeze engine"]
            self.kinds += ["partition", *["cut fabric"] * 2 * (route != "tcp")]
        self.faults, self.seconds, self.footprints = Counter(), defaultdict(list), []

    @contextmanager
    def fault(self, kind, node):
        """The fault lasts for the block."""
        print(f"{time.strftime('%T')} {kind} on node {node.index}", file=sys.stderr, flush=True)
        self.faults[kind] += 1
        if kind in self.paths.kinds:
            with self.paths.kinds[kind](node):
                yield
            return
        victim = self.rng.choice([node.producer, node.consumer])
        links = ["fabric"] if kind == "cut fabric" else list(network.LINKS)
        if kind in BREAKS:
            links = self.rng.choice([links, links, ["front"], ["fabric"]])
        begin, end = {
            "reset connections": (lambda: self.count(kind, node.host.reset(links)), None),
            "silence connections": (lambda: self.count(kind, node.host.silence(links)), None),
            "kill sidecar": (node.sidecar.kill, node.sidecar.start),
            "drain sidecar": (node.sidecar.terminate, node.sidecar.start),
            "clear cache": (lambda: self.clear(node), None),
            "freeze sidecar": (node.sidecar.freeze, node.sidecar.thaw),
            "partition": (lambda: node.host.cut(links), lambda: node.host.mend(links)),
            "cut fabric": (lambda: node.host.cut(links), lambda: node.host.mend(links)),
            "kill engine": (lambda: self.traffic.kill(victim), lambda: self.traffic.revive(victim)),
            "freeze engine": (
                lambda: victim.signal(signal.SIGSTOP),
                lambda: victim.signal(signal.SIGCONT),
            ),
        }[kind]
        begin()
        yield
        if end:
            end()

    def clear(self, node):
        """It does not wait, since another fault may have frozen or killed the sidecar."""
        command = [BINARY, "cache", "clear", "--socket", node.sidecar.socket]
        threading.Thread(
            target=subprocess.run, args=[command], kwargs={"capture_output": True}
        ).start()

    def count(self, kind, connections):
        self.traffic.counts[f"connections {kind.split()[0]}"] += connections

    def victim(self, kind):
        spared = SURVIVOR if kind in ("kill sidecar", "drain sidecar") else None
        return self.rng.choice([node for node in self.nodes if node.index != spared])

    def strike(self, kind, style):
        node = self.victim(kind)
        if style == "timed" and kind in ("kill sidecar", "freeze sidecar", "partition"):
            return self.time_outcomes(kind, node)
        with self.fault(kind, node):
            time.sleep(self.rng.uniform(0, 0.1 if kind in BREAKS else 0.6))
            if style == "double":
                other = self.rng.choice([k for k in self.kinds if self.compatible(kind, k)])
                with self.fault(other, self.victim(other)):
                    time.sleep(self.rng.uniform(0, 0.1 if other in BREAKS else 0.4))
        if self.stays_open:
            self.wait_moved()

    @staticmethod
    def compatible(first, second):
        """Whether two faults can both be had, even on one node."""
        targets = [kind.split()[-1].replace("partition", "fabric") for kind in (first, second)]
        return targets[0] != targets[1] or first in BREAKS

    def time_outcomes(self, kind, node):
        """Keeps up a fault until every load from the node has its outcome, and times those."""
        traffic = self.traffic

        def loads_from_node():
            return [
                one
                for one in traffic.in_flight()
                if one.lane.producer.node is node is not one.lane.consumer.node
                and one.plain
                and one.begins < time.monotonic()
            ]

        # Or loads that the last fault has doomed would be put down to this one.
        self.wait_healed()
        traffic.until(loads_from_node, f"a load from node {node.index}")
        traffic.recent.clear()
        before, hit, start = traffic.in_flight(), loads_from_node(), time.monotonic()
        with self.fault(kind, node):
            traffic.until(lambda: all(one.over for one in hit), f"outcomes after: {kind}")
            end = time.monotonic()
        for one in hit:
            allowed = 0 if kind == "kill sidecar" else one.lane.consumer.node.stall
            for outcome, when in one.outcomes:
                if when > start and outcome.status != "loaded":
                    self.seconds[kind].append(when - start - allowed)
        for one in [*before, *traffic.recent]:
            if one.plain and node not in (one.lane.producer.node, one.lane.consumer.node):
                for outcome, when in one.outcomes:
                    if start < when < end:
                        traffic.counts[f"bystander {outcome.reason or outcome.status}"] += 1

    def wait_attached(self):
        for node in self.nodes:
            what = f"node {node.index} to map the pools of its live ranks, and no others"
            self.traffic.until(node.is_whole, what)

    def wait_healed(self):
        start = time.monotonic()
        for lane in self.traffic.lanes:
            what = f"{lane.consumer.name} to load from {lane.producer.name} again"
            self.traffic.until(lambda lane=lane: lane.last_loaded > start, what)

    def wait_moved(self):
        """Waits until no load is over a second old.

        Otherwise one load could lose each new connection before it had used it, for as long as a
        stall timeout, and that is no open path. Loads that begin during this wait count too, since
        they may be the first to use a connection that was silenced while it was idle.
        """

        def all_are_young():
            return all(one.begins > time.monotonic() - 1 for one in self.traffic.in_flight())

        self.traffic.until(all_are_young, "loads to outlive the breaks")

    def checkpoint(self):
        """With every fault mended, each lane loads again, and then all counts return to zero."""
        traffic = self.traffic
        traffic.flowing = True
        self.wait_healed()
        with traffic.lock:
            traffic.flowing = False
        traffic.until(lambda: not traffic.in_flight(), "every load to end")
        traffic.audit()
        for node in self.nodes:
            traffic.until(lambda node=node: not node.sidecar.busy(), f"node {node.index} to idle")
            assert "panicked" not in node.sidecar.log(), f"node {node.index}'s sidecar panicked"
        # Once more, now that the last late read has landed.
        traffic.audit()
        footprints = [node.footprint() for node in self.nodes]
        self.footprints.append({"faults": self.faults.total(), "sidecars": footprints})
        first, now = self.footprints[0]["sidecars"][SURVIVOR], footprints[SURVIVOR]
        assert now["descriptors"] <= first["descriptors"] + SPARE_DESCRIPTORS, self.footprints

    def warm_up(self):
        self.wait_attached()
        self.checkpoint()

    def run(self, faults):
        start, deck = time.monotonic(), []
        while (done := self.faults.total()) < faults:
            if done >= self.footprints[-1]["faults"] + CHECKPOINT_EVERY:
                self.checkpoint()
            self.traffic.flowing = True
            time.sleep(self.rng.uniform(0.05, 0.25))
            if not deck:
                deck = [(k, style) for k in self.kinds for style in self.styles]
                self.rng.shuffle(deck)
            self.strike(*deck.pop())
            self.wait_attached()
        self.checkpoint()
        for kind in BREAKS:
            hit = self.traffic.counts[f"connections {kind.split()[0]}"]
            assert hit or self.faults[kind] < 4, f"{kind} hit none; ss -K needs INET_DIAG_DESTROY"
        if (survivor := self.nodes[SURVIVOR]).has_cache:
            cache = survivor.sidecar.cache()
            self.traffic.counts.update({f"cache {name}": count for name, count in cache.items()})
            assert cache["bytes"] <= cache["limit"], cache
            assert all(cache[f"{what}_blocks"] for what in ("hit", "evicted", "missed")), cache
        return {
            "seconds": time.monotonic() - start,
            "faults": self.faults,
            "counts": self.traffic.counts,
            "outcome_seconds": self.seconds,
            "footprints": self.footprints,
        }


def main(folder, route, mix, faults, seed, stall):
    run = Run(folder, route, int(seed), float(stall), mix)
    try:
        run.warm_up()
        print(flush=True)
        sys.stdin.read()
        print(json.dumps(run.run(int(faults))), flush=True)
    except BaseException:
        # An engine that has died makes the next fault fail, which would hide the cause.
        codes = {one.name: one.process.exitcode for one in run.traffic.engines}
        print(f"engines' exit codes: {codes}\n{run.traffic.violation}", file=sys.stderr)
        for node in run.nodes:
            node.sidecar.thaw()
            alive = node.sidecar.process.poll() is None
            state = node.sidecar.busy() if alive else f"exit {node.sidecar.process.returncode}"
            print(f"node {node.index}: ...{str(state)[-400:]}", file=sys.stderr)
        raise
