"""Liveness fails when a thread that loads need is stuck, and only then."""

import contextlib
import ctypes
import os
from pathlib import Path

import grpc
import pytest

from harness import Handoff, wait_for
from harness.channels import open_channel
from harness.operate import Scrape, observed, page

SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"
PTRACE_SEIZE, PTRACE_INTERRUPT, PTRACE_DETACH, WAIT_ALL = 0x4206, 0x4207, 17, 0x40000000


@contextlib.contextmanager
def stopped(sidecar, name):
    """Stops only the threads of this name, as a debugger does. A signal would stop them all."""
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    tasks = Path(f"/proc/{sidecar.pid}/task").iterdir()
    threads = [int(task.name) for task in tasks if (task / "comm").read_text().strip() == name]
    assert threads
    for thread in threads:
        for request in (PTRACE_SEIZE, PTRACE_INTERRUPT):
            assert ptrace(request, thread, 0, 0) == 0, os.strerror(ctypes.get_errno())
        os.waitpid(thread, WAIT_ALL)
    try:
        yield
    finally:
        for thread in threads:
            ptrace(PTRACE_DETACH, thread, 0, 0)


@pytest.mark.parametrize(
    ("thread", "named"), [("data", "data"), ("nixl", "NIXL"), ("kvferry", "control")]
)
def test_liveness_fails_while_a_thread_is_wedged(cluster, thread, named):
    sidecar = observed(cluster, transport="nixl", stall_timeout="200ms")
    with stopped(sidecar, thread):
        wait_for(lambda: f"{named} thread" in page(sidecar, "/livez")[1], "liveness to fail")
        assert [page(sidecar, path)[0] for path in ("/livez", "/readyz")] == [503, 503]
    wait_for(lambda: page(sidecar, "/livez")[0] == 200, "liveness to return")


def test_a_frozen_peer_leaves_a_sidecar_live(cluster):
    sidecar = observed(cluster, stall_timeout="1s")
    producer = cluster.attach(cluster.sidecar(transport="tcp"), "kv_producer")
    handoff = Handoff(producer, cluster.attach(sidecar, "kv_consumer"), 16).offered()
    producer.sidecar.freeze()
    assert handoff.load().result(30).reason == "stalled"
    assert page(sidecar, "/livez") == (200, "ok\n")
    assert Scrape(sidecar)("live") == 1
    assert page(sidecar, "/nothing")[0] == 404


def test_grpc_health_follows_a_drain(cluster):
    handoff = Handoff(*cluster.pair("local", lease_ttl="5m"), 16).offered()
    sidecar = handoff.producer.sidecar
    with open_channel(f"unix:{sidecar.socket}") as channel:

        def check(service):
            request = b"\x0a" + bytes([len(service)]) + service
            return channel.unary_unary("/grpc.health.v1.Health/Check")(request, timeout=30)

        changes = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=60)
        assert next(changes) == check(b"") == check(b"kvferry.v1.Worker") == SERVING
        sidecar.process.terminate()
        assert next(changes) == check(b"") == NOT_SERVING
        assert check(b"liveness") == SERVING
        with pytest.raises(grpc.RpcError) as error:
            check(b"other")
        assert error.value.code() == grpc.StatusCode.NOT_FOUND
