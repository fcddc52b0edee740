"""One chaos run on one route: three nodes, each a sidecar with a producer and a consumer.

It prints its report as JSON, or fails at the first broken promise.
"""

import json
import os
import random
import signal
import sys
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

from chaos import network
from chaos.traffic import EngineProcess, Traffic
from harness import Sidecar

# Unequal, so that a patient consumer's read can outlast an impatient producer's loan of a slot.
STALL_FACTORS = (3, 1, 1)
#: Each kind of cluster, with its transport and fabric. NIXL writes over tcp, and reads over shm.
ROUTES = {"nixl-tcp": ("nixl", "tcp"), "nixl-shm": ("nixl", "shm"), "tcp": ("tcp", "tcp")}
#: Its sidecar is never killed, so whatever leaks piles up there.
SURVIVOR = 0
CHECKPOINT_EVERY = 50
# Kept connections come and go, by some twenty. A leak of one for each fault shows in a long run.
SPARE_DESCRIPTORS = 48


class Node:
    def __init__(self, host, folder, route, stall):
        self.host, self.index, self.stall = host, host.index, stall * STALL_FACTORS[host.index]
        transport, fabric = ROUTES[route]
        self.sidecar = Sidecar(
            folder,
            f"{route}-{host.index}",
            prefix=host.prefix,
            env={"UCX_TLS": "tcp,cma" if fabric == "shm" else "tcp", "UCX_NET_DEVICES": "fabric"},
            listen=f"{host.ip}:7400",
            peer_allow=network.NETWORK,
            transport=transport,
            stall_timeout=f"{self.stall * 1000:.0f}ms",
            lease_ttl="1s",
            lease_max_age="5s",
            staging_size="2MiB",
        )
        self.producer = EngineProcess(self, "kv_producer", "LBHNC", 1 + (host.index == 1))
        order = "LBNHC" if host.index == 1 else "LBHNC"
        self.consumer = EngineProcess(self, "kv_consumer", order, 1 + (host.index == 2))

    def is_whole(self):
        pools = Path(f"/proc/{self.sidecar.pid}/maps").read_text().count("memfd:kvferry-pool")
        engines = (self.producer, self.consumer)
        return all(one.attached for one in engines) and pools == sum(e.tp_size for e in engines)

    def footprint(self):
        process = Path(f"/proc/{self.sidecar.pid}")
        status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
        return {
            "memory_kib": int(status["RssAnon"].split()[0]),
            "descriptors": len(os.listdir(process / "fd")),
        }


class Run:
    def __init__(self, folder, route, seed, stall):
        self.rng = random.Random(seed)
        hosts = network.build(len(STALL_FACTORS))
        self.nodes = [Node(host, folder, route, stall) for host in hosts]
        self.traffic = Traffic(self.nodes, ROUTES[route], random.Random(seed + 1))
        self.kinds = ["kill sidecar", "freeze sidecar", "partition", "kill engine", "freeze engine"]
        self.kinds += ["cut fabric"] * 2 * (route != "tcp")
        self.faults, self.seconds, self.footprints = Counter(), defaultdict(list), []

    @contextmanager
    def fault(self, kind, node):
        """The fault lasts for the block."""
        print(f"{time.strftime('%T')} {kind} on node {node.index}", file=sys.stderr, flush=True)
        self.faults[kind] += 1
        victim = self.rng.choice([node.producer, node.consumer])
        links = ["fabric"] if kind == "cut fabric" else list(network.LINKS)
        begin, end = {
            "kill sidecar": (node.sidecar.kill, node.sidecar.start),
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
        end()

    def victim(self, kind):
        spared = SURVIVOR if kind == "kill sidecar" else None
        return self.rng.choice([node for node in self.nodes if node.index != spared])

    def strike(self, kind, style):
        node = self.victim(kind)
        if style == "timed" and kind in ("kill sidecar", "freeze sidecar", "partition"):
            return self.time_outcomes(kind, node)
        with self.fault(kind, node):
            time.sleep(self.rng.uniform(0, 0.6))
            if style == "double":
                other = self.rng.choice([k for k in self.kinds if self.compatible(kind, k)])
                with self.fault(other, self.victim(other)):
                    time.sleep(self.rng.uniform(0, 0.4))

    @staticmethod
    def compatible(first, second):
        """Whether two faults can both be had, even on one node."""
        targets = [kind.split()[-1].replace("partition", "fabric") for kind in (first, second)]
        return targets[0] != targets[1]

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
        traffic.flowing = True

    def run(self, faults):
        start, deck = time.monotonic(), []
        self.wait_attached()
        self.checkpoint()
        while (done := self.faults.total()) < faults:
            if done >= self.footprints[-1]["faults"] + CHECKPOINT_EVERY:
                self.checkpoint()
            time.sleep(self.rng.uniform(0.05, 0.25))
            if not deck:
                deck = [(k, style) for k in self.kinds for style in ("timed", "brief", "double")]
                self.rng.shuffle(deck)
            self.strike(*deck.pop())
            self.wait_attached()
        self.checkpoint()
        return {
            "seconds": time.monotonic() - start,
            "faults": self.faults,
            "counts": self.traffic.counts,
            "outcome_seconds": self.seconds,
            "footprints": self.footprints,
        }


def main(folder, route, faults, seed, stall):
    run = Run(folder, route, int(seed), float(stall))
    try:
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
