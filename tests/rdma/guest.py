"""What runs inside the soft-RoCE machine. It prints a line as each scenario passes."""

import subprocess
import sys
import time
import traceback

from harness import Cluster, Handoff
from harness.pki import Authority
from harness.ports import hosts_of, listening
from rdma import gpus, libraries
from rdma.cable import (
    TOKENS,
    load_over_rdma,
    packets,
    queue_pairs_opened,
    start,
    tc,
    until,
    wire_bytes,
)

EVERYTHING = {"UCX_TLS": "all", "UCX_NET_DEVICES": "all"}


def stop_a_read_in_flight(producer, consumer):
    """Starts a load whose reads reach the producer's device, and whose answers are lost."""
    tc("add dev wire0 root netem loss 100%")
    handoff, before = Handoff(producer, consumer, TOKENS).offer(), packets(0, "sent")
    future = handoff.load()
    # More than acknowledgements and keep-alives could be.
    until(lambda: packets(0, "sent") > before + 32, "the producer's device to answer a read")
    return handoff, future


def an_exact_transfer_shows_in_the_devices_counters(cluster, producer, consumer):
    load_over_rdma(producer, consumer)


def a_path_takes_one_queue_pair_at_each_end(cluster, *_):
    ends = [start(cluster, device) for device in (0, 1)]
    ranks = cluster.attach(ends[0], "kv_producer"), cluster.attach(ends[1], "kv_consumer")
    counts = queue_pairs_opened(ends, lambda: load_over_rdma(*ranks))
    assert counts == [1, 1], counts


def the_other_direction_is_rdma_too(cluster, producer, consumer):
    with (
        cluster.attach(consumer.sidecar, "kv_producer") as source,
        cluster.attach(producer.sidecar, "kv_consumer") as target,
    ):
        load_over_rdma(source, target, device=0)


def a_cancel_with_a_read_in_flight_writes_nothing_late(cluster, producer, consumer):
    try:
        handoff, future = stop_a_read_in_flight(producer, consumer)
        consumer.cancel(handoff.request_id)
        outcome = future.result(20)
        assert (outcome.status, outcome.valid_tokens) == ("cancelled", 0), outcome
        assert consumer.sidecar.status()["slots_quarantined"] > 0
        before = wire_bytes("wire1")
    finally:
        tc("del dev wire0 root")
    until(lambda: not consumer.sidecar.busy(), "the quarantine to end")
    assert wire_bytes("wire1") - before >= 64 << 10, "the abandoned read did land"
    assert handoff.canary_lives()
    load_over_rdma(producer, consumer)


def a_killed_peer_ends_its_load_and_its_successor_is_used(cluster, producer, consumer):
    try:
        handoff, future = stop_a_read_in_flight(producer, consumer)
        killed = time.monotonic()
        producer.sidecar.kill()
        outcome = future.result(20)
        print(f"from kill to outcome: {time.monotonic() - killed:.2f} s of the guest's time")
    finally:
        tc("del dev wire0 root")
    assert (outcome.status, outcome.reason, outcome.fabric) == ("failed", "peer_lost", "rdma")
    assert handoff.canary_lives()
    until(lambda: not producer.attached, "the producer to notice")
    producer.sidecar.start()
    until(lambda: producer.attached, "the producer to attach again")
    load_over_rdma(producer, consumer)
    until(lambda: not consumer.sidecar.busy(), "the reads of the dead peer to end")
    print(f"from kill to the end of quarantine: {time.monotonic() - killed:.0f} s")


def auto_names_the_fabric_that_carried_the_bytes(cluster, *_):
    first, second = (start(cluster, device, "auto", ",tcp", ",lo") for device in (0, 1))
    load_over_rdma(cluster.attach(first, "kv_producer"), cluster.attach(second, "kv_consumer"))


def ports():
    return set(listening(lambda command: subprocess.check_output(command.split(), text=True)))


def has_opened_a_device(sidecar):
    return "/dev/infiniband" in subprocess.getoutput(f"ls -l /proc/{sidecar.pid}/fd")


def auto_has_rdma_and_no_port_but_its_own(cluster, *_):
    before = ports()
    ends = [start(cluster, device, "auto", ",tcp", ",lo,wire0,wire1") for device in (0, 1)]
    load_over_rdma(cluster.attach(ends[0], "kv_producer"), cluster.attach(ends[1], "kv_consumer"))
    ends.append(start(cluster, 0, "auto", env=EVERYTHING))
    assert ports() - before == {sidecar.address for sidecar in ends}, ports()
    assert "RDMA devices (rxe0:1 rxe1:1)" in ends[2].log()


def nixl_has_rdma_and_ports_only_on_the_interface_of_listen(cluster, *_):
    before = ports()
    env = {"UCX_TLS": "^sm", "UCX_NET_DEVICES": "all"}
    with gpus.stand_in() as rig:
        sidecar = gpus.start(rig, "nixl", env=env, gpu_nics="0=rxe1")
        rig.rank(sidecar, "kv_producer", 1)
        assert hosts_of(ports() - before) == {"127.0.0.1"}, ports()
        assert "RDMA devices (rxe0:1 rxe1:1)" in sidecar.log()
        assert 'nics="rxe1:1"' in sidecar.log()


def with_tls_auto_opens_no_device_unless_the_fabric_is_trusted(cluster, *_):
    identity = Authority(cluster.folder).issue()
    wary = start(cluster, 0, "auto", env=EVERYTHING, **identity)
    trusting = [start(cluster, n, "auto", trust_fabric="true", **identity) for n in (0, 1)]
    assert [has_opened_a_device(one) for one in (wary, *trusting)] == [False, True, True]
    assert wary.status()["nixl"] == "available" and "--trust-fabric" in wary.log()
    before = wire_bytes("wire0") + wire_bytes("wire1")
    for source, target in [(wary, trusting[1]), (trusting[1], wary)]:
        ranks = cluster.attach(source, "kv_producer"), cluster.attach(target, "kv_consumer")
        handoff = Handoff(*ranks, TOKENS).offer()
        assert handoff.check_loaded(handoff.load(), 120).transport == "tcp"
    assert wire_bytes("wire0") + wire_bytes("wire1") - before < handoff.expected.nbytes / 10
    assert not has_opened_a_device(wary)
    load_over_rdma(*map(cluster.attach, trusting, ("kv_producer", "kv_consumer")))

    strict = cluster.attach(start(cluster, 1, "rdma", **identity), "kv_consumer")
    outcome = Handoff(cluster.attach(wary, "kv_producer"), strict, 100).offer().load().result(120)
    assert outcome.reason == "transport_error" and "--trust-fabric" in outcome.message, outcome


def rdma_refuses_a_peer_that_only_tcp_reaches(cluster, *_):
    plain = cluster.sidecar(transport="nixl", env={"UCX_TLS": "tcp"}, staging_size="4MiB")
    handoff = Handoff(
        cluster.attach(plain, "kv_producer"),
        cluster.attach(start(cluster, 1, "rdma", ",tcp", ",lo"), "kv_consumer"),
        100,
    )
    outcome = handoff.offer().load().result(120)
    assert outcome.reason == "transport_error" and "no RDMA path" in outcome.message, outcome
    assert handoff.canary_lives()


def other_releases_of_rdma_core_carry_a_load(cluster, *_):
    for versions in [("54.0", "56.0"), ("55.0", "65.0")]:
        first, second = (
            start(cluster, device, env=libraries.rdma_core(version))
            for device, version in enumerate(versions)
        )
        load_over_rdma(cluster.attach(first, "kv_producer"), cluster.attach(second, "kv_consumer"))
        for sidecar, version in zip((first, second), versions, strict=True):
            assert f"rdma-core-{version}/lib/libibverbs/librxe" in libraries.maps(sidecar)


def libfabric_says_that_nixl_does_not_drive_verbs(cluster, *_):
    options = libraries.libfabric(FI_PROVIDER="verbs")
    message = cluster.sidecar(
        **options, transport="nixl", staging_size="4MiB", start=False
    ).refusal()
    assert "No network devices found" in message and "efa and cxi" in message, message


def switch_port(state):
    """Takes away or restores the carrier of the first device, as pulling its cable does.

    Taking the device itself down would remove its routes. Soft-RoCE fails a queue pair that sends
    with no route, and UCX aborts the process if that is its datagram queue pair.
    """
    subprocess.run(["ip", "link", "set", "port0", state], check=True)


def auto_ends_a_load_over_tcp_when_the_link_goes_down_and_returns_to_rdma(cluster, *_):
    first, second = (start(cluster, device, "auto", ",tcp", ",lo") for device in (0, 1))
    producer, consumer = cluster.attach(first, "kv_producer"), cluster.attach(second, "kv_consumer")
    handoff = Handoff(producer, consumer, TOKENS).offer(ready_tokens=512)
    future = handoff.load()
    until(lambda: handoff.progress() == 512, "the first tokens")
    assert [name for (name, _), path in second.paths().items() if path["bytes"]] == ["nixl"]
    # Losing the answers first makes sure that a read is in flight when the link goes down.
    tc("add dev wire0 root netem loss 100%")
    try:
        sent, on_lo = packets(0, "sent"), wire_bytes("lo")
        producer.extend(handoff.request_id, handoff.source, TOKENS)
        until(lambda: packets(0, "sent") > sent + 32, "the producer's device to answer a read")
        switch_port("down")
        outcome = future.result(120)
        assert (outcome.status, outcome.transport, outcome.fabric) == ("loaded", "tcp", "tcp"), (
            outcome
        )
        handoff.check()
        handoff.write_canary()
        assert wire_bytes("lo") - on_lo >= handoff.expected[:, 512:].nbytes
        assert "chose a transport as a fallback" in second.log()
    finally:
        switch_port("up")
        tc("del dev wire0 root")
    until(lambda: not second.busy(), "the abandoned reads to end")
    assert handoff.canary_lives()

    def goes_by_rdma():
        probe = Handoff(producer, consumer, 100).offer()
        outcome = probe.load().result(120)
        assert outcome.status == "loaded", outcome
        probe.check()
        return outcome.fabric == "rdma"

    until(goes_by_rdma, "loads to return to RDMA")
    load_over_rdma(producer, consumer)


SCENARIOS = [
    an_exact_transfer_shows_in_the_devices_counters,
    a_path_takes_one_queue_pair_at_each_end,
    the_other_direction_is_rdma_too,
    a_cancel_with_a_read_in_flight_writes_nothing_late,
    a_killed_peer_ends_its_load_and_its_successor_is_used,
    auto_names_the_fabric_that_carried_the_bytes,
    auto_has_rdma_and_no_port_but_its_own,
    nixl_has_rdma_and_ports_only_on_the_interface_of_listen,
    with_tls_auto_opens_no_device_unless_the_fabric_is_trusted,
    rdma_refuses_a_peer_that_only_tcp_reaches,
    other_releases_of_rdma_core_carry_a_load,
    libfabric_says_that_nixl_does_not_drive_verbs,
    *gpus.SCENARIOS,
    # It comes late, because the link is every other sidecar's too.
    auto_ends_a_load_over_tcp_when_the_link_goes_down_and_returns_to_rdma,
    # It comes last, because more CPUs slow the emulator down.
    gpus.a_gpus_threads_stay_on_its_numa_node,
]

if __name__ == "__main__":
    with Cluster() as cluster:
        producer = cluster.attach(start(cluster, 0), "kv_producer")
        consumer = cluster.attach(start(cluster, 1), "kv_consumer")
        for scenario in (one for one in SCENARIOS if one.__name__ in sys.argv):
            try:
                scenario(cluster, producer, consumer)
                print(f"passed: {scenario.__name__}")
            except Exception:
                traceback.print_exc()
            # The machine has little memory, and one core.
            for rank in cluster.ranks[2:]:
                rank.close()
            for sidecar in cluster.sidecars[2:]:
                sidecar.kill()
    print("no sidecar panicked")
