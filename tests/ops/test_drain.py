"""SIGTERM and `kvferry drain`: no new leases, and what is held is still served."""

import os
import signal
import subprocess
import time

import pytest

import kvferry as client
from harness import Handoff, wait_for
from harness.operate import kvferry, observed, page
from harness.sidecar import BINARY


def terminate(sidecar):
    sidecar.process.terminate()
    wait_for(lambda: not sidecar.status()["ready"], "the drain to begin")


@pytest.mark.parametrize("transport", ["tcp", "nixl"])
def test_a_draining_producer_serves_its_leases_refuses_new_ones_and_exits(cluster, transport):
    sidecar = observed(cluster, transport=transport, drain_timeout="5m", lease_ttl="5m")
    producer = cluster.attach(sidecar, "kv_producer")
    consumer = cluster.attach(cluster.sidecar(transport=transport), "kv_consumer")
    late, held = Handoff(producer, consumer, 16), Handoff(producer, consumer, 1000).offered()
    terminate(sidecar)
    assert page(sidecar, "/readyz") == (503, "draining\n")
    assert page(sidecar, "/livez")[0] == 200
    assert kvferry("status", "--socket", sidecar.socket).returncode == 1

    assert late.offer().released() == "refused"
    assert late.load().result(30).reason == "lease_gone"
    assert held.load().result(30).status == "loaded"
    held.check()
    assert held.released() == "loaded"
    assert sidecar.process.wait(30) == 0
    assert not os.path.exists(sidecar.socket)


def test_a_draining_consumer_finishes_its_load(cluster):
    producer, consumer = cluster.pair("tcp")
    handoff = Handoff(producer, consumer, 1000)
    future = handoff.load()
    wait_for(lambda: handoff.progress() is not None)
    terminate(consumer.sidecar)
    handoff.offer()
    assert future.result(30).status == "loaded"
    handoff.check()
    assert consumer.sidecar.process.wait(30) == 0


def test_a_lease_that_nobody_loads_lasts_until_the_deadline(cluster):
    handoff = Handoff(*cluster.pair("local", drain_timeout="1s", lease_ttl="5m"), 16).offered()
    process, start = handoff.producer.sidecar.process, time.monotonic()
    process.terminate()
    assert process.wait(30) == 0
    assert time.monotonic() - start >= 1
    assert handoff.released() == "sidecar_lost"


def test_an_interrupt_cuts_a_drain_short(cluster):
    handoff = Handoff(*cluster.pair("local", drain_timeout="5m", lease_ttl="5m"), 16).offered()
    sidecar = handoff.producer.sidecar
    terminate(sidecar)
    sidecar.process.send_signal(signal.SIGINT)
    assert sidecar.process.wait(30) == 0


@pytest.mark.parametrize("transport", ["tcp", "nixl"])
def test_a_rolling_restart_under_load_fails_no_lease_offered_before_the_signal(cluster, transport):
    """Each producer always has a window of leases open, which are loaded oldest first."""
    window, options = 8, {"transport": transport, "stall_timeout": "30s", "lease_ttl": "5m"}
    producers = [cluster.attach(cluster.sidecar(**options), "kv_producer") for _ in range(3)]
    consumer = cluster.attach(cluster.sidecar(**options), "kv_consumer")
    open_leases = {producer: [] for producer in producers}
    loaded = 0

    def step(serving):
        """Loads each producer's oldest lease, and refills the window of those that serve."""
        nonlocal loaded
        loads = [
            (leases.pop(0), [16 * n + block for block in range(16)])
            for n, leases in enumerate(open_leases.values())
            if leases
        ]
        futures = [consumer.load(name, ticket, to, [1] * 256) for (name, ticket, *_), to in loads]
        for ((_, _, mark, _), to), future in zip(loads, futures, strict=True):
            assert future.result(60).status == "loaded", future.result()
            assert (consumer.layer(0)[to] == mark).all()
            loaded += 1
        for producer in serving:
            leases = open_leases[producer]
            for part in set(range(window)) - {lease[3] for lease in leases}:
                name, mark, blocks = (
                    f"r{next(ids)}",
                    next(ids) % 251,
                    range(16 * part, 16 * part + 16),
                )
                ticket = client.new_ticket(producer.engine_id, [producer.address], 256)
                producer.layer(0)[blocks] = mark
                producer.offer(name, ticket, list(blocks), [1] * 256)
                leases.append((name, ticket, mark, part))

    ids = iter(range(10**9))
    for producer in producers:
        sidecar, others = producer.sidecar, [one for one in producers if one is not producer]
        for _ in range(window):
            step(producers)
        names = {lease[0] for lease in open_leases[producer]}
        wait_for(
            lambda s=sidecar, n=names: n <= {one["request_id"] for one in s.status()["leases"]}
        )
        sidecar.process.terminate()
        while open_leases[producer] or sidecar.process.poll() is None:
            step(others)
        assert sidecar.process.returncode == 0
        wait_for(lambda p=producer: not p.attached, "the rank to notice")
        sidecar.start()
        # The sidecar lists a rank before the rank has heard so, and until then its offers are lost.
        wait_for(lambda p=producer, o=others: step(o) or p.attached, "the rank to attach")
    while any(open_leases.values()):
        step([])
    cluster.wait_idle()
    ends = []
    wait_for(lambda: [ends.extend(p.poll_released()) for p in producers] and len(ends) >= loaded)
    assert [end.cause for end in ends] == ["loaded"] * loaded


def start_drain(sidecar, *flags):
    return subprocess.Popen([BINARY, "drain", "--socket", sidecar.socket, "--wait", *flags])


def test_the_command_stops_new_leases_and_waits_for_the_old_but_leaves_the_sidecar(cluster):
    producer, consumer = cluster.pair("tcp", lease_ttl="5m")
    sidecar = producer.sidecar
    late, held = Handoff(producer, consumer, 16), Handoff(producer, consumer, 1000).offered()
    assert "left: 1" in kvferry("drain", "--socket", sidecar.socket).stdout
    assert not sidecar.status()["ready"]
    assert late.offer().released() == "refused"

    with start_drain(sidecar) as patient:
        impatient = kvferry("drain", "--socket", sidecar.socket, "--wait", "--timeout", "200ms")
        assert impatient.returncode == 1 and "are left after 200ms" in impatient.stderr
        assert patient.poll() is None
        held.check_loaded(held.load())
        assert patient.wait(30) == 0
    assert not sidecar.status()["ready"]


def test_tickets_whose_offers_follow_the_command_are_served(cluster):
    producer, consumer = cluster.pair("tcp", lease_ttl="5m")
    with start_drain(producer.sidecar, "--grace", "3s") as drain:
        # These go on for longer than one grace period, so each must have restarted it.
        end = time.monotonic() + 4
        while time.monotonic() < end:
            handoff = Handoff(producer, consumer, 16).offer()
            handoff.check_loaded(handoff.load())
        assert drain.wait(30) == 0
    assert Handoff(producer, consumer, 16).offer().released() == "refused"


def test_offers_that_never_pause_do_not_put_a_drain_off_for_ever(cluster):
    producer, consumer = cluster.pair("local")

    def is_refused():
        handoff = Handoff(producer, consumer, 16).offer()
        handoff.load().result(30)
        return handoff.released() == "refused"

    with start_drain(producer.sidecar, "--grace", "100ms") as drain:
        wait_for(is_refused, "a refusal")
        assert drain.wait(30) == 0


def test_a_wait_ends_with_its_sidecar_and_fails_where_there_is_none(cluster):
    sidecar = Handoff(*cluster.pair("local", lease_ttl="5m"), 16).offered().producer.sidecar
    with start_drain(sidecar, "--grace", "0s") as drain:
        wait_for(lambda: not sidecar.status()["ready"])
        sidecar.kill()
        assert drain.wait(30) == 0
    absent = kvferry("drain", "--socket", sidecar.socket, "--wait")
    assert absent.returncode == 1 and "no sidecar answers" in absent.stderr


def test_an_engine_that_replaces_the_drained_ones_ends_the_drain(cluster):
    sidecar = cluster.sidecar(transport="tcp")
    old = cluster.attach(sidecar, "kv_producer")
    assert kvferry("drain", "--socket", sidecar.socket).returncode == 0
    with pytest.raises(client.Error, match="draining"):
        cluster.attach(sidecar, "kv_producer", timeout=0)
    old.close()
    producer, consumer = (cluster.attach(sidecar, role) for role in ("kv_producer", "kv_consumer"))
    handoff = Handoff(producer, consumer, 16).offer()
    handoff.check_loaded(handoff.load())
