"""Inside the soft-RoCE machine: sidecars on its two devices, and what crosses the cable."""

import json
import os
import subprocess
import time
from pathlib import Path

from harness import Handoff

TOKENS = 2000


def until(condition, what):
    """Polls slowly: the machine has one emulated core."""
    for _ in range(400):
        if condition():
            return
        time.sleep(0.3)
    raise AssertionError(f"waited two minutes for {what}")


def counter(path):
    return int(Path("/sys/class", path).read_text())


def packets(device, direction):
    return counter(f"infiniband/rxe{device}/ports/1/hw_counters/{direction}_pkts")


def wire_bytes(name):
    return counter(f"net/{name}/statistics/rx_bytes")


def tc(arguments):
    subprocess.run(["tc", "qdisc", *arguments.split()], check=True)


def start(cluster, device, transport="rdma", tls="", devices="", env=None, **flags):
    # Left to itself, UCX would join two sidecars of one machine by shared memory.
    env = {
        "UCX_TLS": f"rc_verbs,ud_verbs{tls}",
        "UCX_NET_DEVICES": f"rxe{device}:1{devices}",
        **(env or {}),
    }
    flags |= {"staging_size": "4MiB", "stall_timeout": "30s"}
    return cluster.sidecar(transport=transport, env=env, **flags)


def load_over_rdma(producer, consumer, device=1, fabric="rdma", tokens=TOKENS):
    handoff = Handoff(producer, consumer, tokens).offer()

    def counters():
        return packets(device, "rcvd"), wire_bytes(f"wire{device}"), wire_bytes("lo")

    before = counters()
    outcome = handoff.load().result(120)
    assert (outcome.status, outcome.transport, outcome.fabric) == ("loaded", "nixl", fabric), (
        outcome
    )
    handoff.check()
    received, on_wire, on_lo = (now - then for now, then in zip(counters(), before, strict=True))
    size = handoff.expected.nbytes
    print(f"{size} bytes: rxe{device} got {received} packets in {on_wire} bytes, and lo {on_lo}")
    # A packet carries at most 1 KiB at this MTU.
    assert received * 1024 >= size and on_wire >= size and on_lo < size / 10


def queue_pairs_opened(sidecars, load):
    """How many connected queue pairs each sidecar gains by a call of ``load``."""

    def count(sidecar):
        listing = json.loads(subprocess.check_output(["rdma", "-j", "resource", "show", "qp"]))
        # The kernel names the thread that made each.
        threads = {int(name) for name in os.listdir(f"/proc/{sidecar.pid}/task")}
        return sum(one["type"] == "RC" and one.get("pid") in threads for one in listing)

    before = [count(sidecar) for sidecar in sidecars]
    load()
    return [count(sidecar) - had for sidecar, had in zip(sidecars, before, strict=True)]
