"""NIXL's real libfabric plugin, on the tcp provider. None of this has run on EFA."""

import subprocess
from pathlib import Path

import pytest

from harness import Handoff, wait_for
from harness.network import LINKS
from harness.ports import Recorder, hosts_of, listening
from rdma import libraries


@pytest.fixture(scope="module")
def libfabric(tmp_path_factory):
    shim = tmp_path_factory.mktemp("libfabric") / "loopback.so"
    source = Path(__file__).with_name("loopback.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", shim], check=True)
    options = libraries.libfabric(FI_PROVIDER="tcp", FI_TCP_IFACE="lo", LD_PRELOAD=str(shim))
    return options | {"staging_size": "4MiB"}


def load(producer, consumer, tokens=2000):
    handoff = Handoff(producer, consumer, tokens).offer()
    return handoff.check_loaded(handoff.load())


def test_reads_are_exact_in_both_directions(cluster, libfabric):
    producer, consumer = cluster.pair("nixl", checksum="always", **libfabric)
    back = (
        cluster.attach(consumer.sidecar, "kv_producer"),
        cluster.attach(producer.sidecar, "kv_consumer"),
    )
    for ranks in [(producer, consumer), back] * 3:
        outcome = load(*ranks)
        assert (outcome.transport, outcome.fabric) == ("nixl", "tcp")
    assert "libplugin_LIBFABRIC" in libraries.maps(consumer.sidecar)
    assert "libplugin_UCX" not in libraries.maps(consumer.sidecar)
    cluster.wait_idle()


@pytest.mark.parametrize("end", [0, 1], ids=["producer", "consumer"])
def test_the_successor_of_a_killed_sidecar_is_used(cluster, libfabric, end):
    ranks = cluster.pair("nixl", **libfabric)
    load(*ranks)
    ranks[end].sidecar.kill()
    wait_for(lambda: not ranks[end].attached, "the rank to notice")
    ranks[end].sidecar.start()
    wait_for(lambda: ranks[end].attached, "the rank to attach again")
    assert load(*ranks).transport == "nixl"


@pytest.mark.parametrize("step", [1, -1], ids=["from-libfabric", "from-ucx"])
def test_unequal_backends_use_tcp_under_auto_and_otherwise_fail_by_name(cluster, libfabric, step):
    def ranks(transport):
        ends = [cluster.sidecar(transport=transport, **one) for one in (libfabric, {})][::step]
        return cluster.attach(ends[0], "kv_producer"), cluster.attach(ends[1], "kv_consumer")

    assert load(*ranks("auto")).transport == "tcp"
    outcome = Handoff(*ranks("nixl"), 100).offer().load().result(30)
    assert outcome.reason == "transport_error", outcome
    assert all(word in outcome.message for word in ("--nixl-backend", "libfabric", "ucx"))


def test_rdma_refuses_a_provider_that_is_tcp(cluster, libfabric):
    message = cluster.sidecar(transport="rdma", start=False, **libfabric).refusal()
    assert "would go over TCP" in message and "FI_PROVIDER=tcp" in message


@pytest.mark.parametrize("providers", ["", "tcp", "sockets,efa", "^efa"])
def test_auto_lets_no_provider_open_a_port(cluster, libfabric, tmp_path, providers):
    (host,), recorder = cluster.network(1).hosts, Recorder(tmp_path)
    shims = f"{recorder.env['LD_PRELOAD']}:{libfabric['env']['LD_PRELOAD']}"
    env = libfabric["env"] | recorder.env | {"FI_PROVIDER": providers, "LD_PRELOAD": shims}
    flags = {"prefix": host.prefix, "listen": host.address("front"), "env": env}
    sidecar = cluster.sidecar(**libfabric | flags)
    assert listening(host.run) == [sidecar.address]
    assert list(recorder.by_process().values()) == [{host.ip}]


@pytest.mark.parametrize("link", LINKS)
def test_under_nixl_a_provider_takes_the_interface_of_listen(cluster, tmp_path, link):
    (host,), recorder = cluster.network(1).hosts, Recorder(tmp_path)
    (other,) = set(LINKS) - {link}
    options = libraries.libfabric(FI_PROVIDER="sockets", FI_SOCKETS_IFACE=other, **recorder.env)
    flags = {"prefix": host.prefix, "listen": host.address(link), "staging_size": "4MiB"}
    sidecar = cluster.sidecar(transport="nixl", **options | flags)
    (address,) = hosts_of([sidecar.address])
    assert hosts_of(listening(host.run)) == recorder.hosts() == {address}
    assert f"ports of its own at {address}, " in sidecar.log()


def test_a_libfabric_that_is_too_old_is_named_with_the_version_that_it_lacks(cluster, libfabric):
    options = {name: value for name, value in libfabric.items() if name != "nixl_library"}
    message = cluster.sidecar(transport="nixl", start=False, **options).refusal()
    assert "libfabric.so.1: version `FABRIC_1.10' not found" in message


def test_a_provider_that_cannot_start_gives_its_cause(cluster):
    options = libraries.libfabric(FI_PROVIDER="tcp", FI_TCP_IFACE="lo")
    assert "fi_enable failed" in cluster.sidecar(transport="nixl", start=False, **options).refusal()
