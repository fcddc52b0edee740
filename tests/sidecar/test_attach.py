"""Starting a sidecar, attaching to it, and the caller's own mistakes."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import kvferry
from harness import BINARY, ROOT, SMALL, Cluster, Handoff, free_port, wait_for
from harness.routes import NO_GPU


@pytest.fixture(scope="module")
def shared():
    with Cluster() as cluster:
        yield cluster, cluster.sidecar(transport="tcp")


def status(sidecar, *flags):
    command = [BINARY, "status", "--socket", sidecar.socket, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_status_lists_ranks_leases_and_loads_and_fails_with_no_sidecar(cluster):
    producer, consumer = cluster.pair("local")
    Handoff(producer, consumer, 100).offered()
    waiting = Handoff(producer, consumer, 50)
    waiting.load()
    wait_for(lambda: waiting.progress() == 0)
    report = json.loads(status(producer.sidecar, "--json").stdout)
    assert sorted(rank["role"] for rank in report["ranks"]) == ["kv_consumer", "kv_producer"]
    assert [one["num_tokens"] for one in report["leases"] + report["loads"]] == [100, 50]
    assert (report["slots_in_use"], report["slots_quarantined"]) == (0, 0)
    plain = status(producer.sidecar)
    assert plain.returncode == 0
    assert waiting.request_id in plain.stdout
    producer.sidecar.kill()
    gone = status(producer.sidecar)
    assert gone.returncode == 1
    assert "kvferry serve" in gone.stderr


def test_a_live_socket_is_never_stolen_and_a_stale_one_does_not_block(cluster):
    first, second = cluster.sidecar(transport="tcp"), cluster.sidecar(transport="tcp", start=False)
    second.socket = first.socket
    assert "in use" in second.refusal()
    first.freeze()
    assert "in use" in second.refusal()
    first.thaw()
    cluster.attach(first, "kv_producer")
    first.kill()
    second.start()
    assert second.status()["address"] == second.address


def test_a_file_at_the_sockets_path_is_kept(cluster):
    sidecar = cluster.sidecar(start=False)
    Path(sidecar.socket).write_text("precious")
    assert "not a socket" in sidecar.refusal()
    assert Path(sidecar.socket).read_text() == "precious"


def test_attach_waits_for_a_late_sidecar_but_not_for_ever(cluster):
    sidecar = cluster.sidecar(transport="tcp", start=False)
    with pytest.raises(kvferry.Error, match="kvferry serve"):
        cluster.attach(sidecar, "kv_producer", timeout=0.2)
    with ThreadPoolExecutor() as threads:
        attaching = threads.submit(cluster.attach, sidecar, "kv_producer", timeout=60)
        sidecar.start()
        assert attaching.result().address == sidecar.address


@pytest.mark.parametrize("role", [None, "", "producer", "KV_PRODUCER"])
def test_a_missing_or_unknown_role_is_refused_with_the_valid_ones(shared, role):
    with pytest.raises(kvferry.Error, match="kv_producer, kv_consumer, kv_both"):
        shared[0].attach(shared[1], role)


def test_kv_both_offers_and_loads_and_is_called_deprecated(shared):
    ranks = [shared[0].attach(shared[1], "kv_both") for _ in range(2)]
    for pair in (ranks, ranks[::-1]):
        assert Handoff(*pair, 100).offer().load().result(30).status == "loaded"
    assert "deprecated" in shared[1].log()


def with_part(**changes):
    pool = SMALL.pool(4)
    (group,) = pool.groups
    layer = replace(group.layers[1], parts=[replace(group.layers[1].parts[0], **changes)])
    return replace(pool, groups=[replace(group, layers=[group.layers[0], layer])])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"on_load_failure": "retry"}, "fail, recompute"),
        ({"engine_id": ""}, "engine id"),
        ({"model": ""}, "model must name"),
        ({"layout": with_part(offset=64)}, "layer 0 and layer 1 overlap"),
        ({"layout": with_part(token_stride=100)}, "cells of layer 1 overlap"),
        ({"layout": with_part(offset=1 << 20)}, "outside its"),
        ({"layout": with_part(region=1)}, "outside its"),
        ({"layout": with_part(block_stride=1 << 63)}, "overflow"),
        ({"layout": with_part(offset=-1)}, "out of range"),
        ({"layout": replace(SMALL, dcp_size=2, dcp_interleave=3).pool(4)}, "dcp_interleave 3"),
        ({"layout": replace(SMALL.pool(4), rank=1)}, "rank 1 of 1"),
    ],
)
def test_a_bad_attach_is_refused_with_its_cause(shared, options, words):
    region = kvferry.HostRegion.allocate(
        SMALL.pool(128).region_bytes()[0] if "layout" not in options else 1 << 19
    )
    with pytest.raises(kvferry.Error, match=words):
        shared[0].attach(shared[1], "kv_producer", regions=[region], **options)
    os.close(region.fd)


def test_memory_that_could_shrink_under_the_sidecar_is_refused(shared):
    unsealed, short = os.memfd_create("unsealed"), kvferry.HostRegion.allocate(4096).fd
    os.ftruncate(unsealed, 1 << 24)
    for fd, words in ((unsealed, "F_SEAL_SHRINK"), (short, "of a memfd of 4096")):
        with pytest.raises(kvferry.Error, match=words):
            shared[0].attach(shared[1], "kv_producer", regions=[kvferry.HostRegion(fd, 1 << 24)])
        os.close(fd)


def test_a_rank_attaches_once(shared):
    rank = shared[0].attach(shared[1], "kv_producer")
    with pytest.raises(kvferry.Error, match="already attached"):
        shared[0].attach(shared[1], "kv_producer", engine_id=rank.engine_id)
    rank.close()
    shared[0].attach(shared[1], "kv_producer", engine_id=rank.engine_id)


def test_the_callers_own_mistakes_raise_and_lose_nothing(shared):
    cluster, sidecar = shared
    handoff = Handoff(*(cluster.attach(sidecar, r) for r in ("kv_producer", "kv_consumer")), 32)
    for blocks, words in (
        ([0, 128], "128 is outside"),
        ([-1, 0], "outside"),
        ([0], "need 2"),
        ([0, 0.5], "integers"),
    ):
        with pytest.raises(kvferry.Error, match=words):
            handoff.load(block_ids=blocks)
        with pytest.raises(kvferry.Error, match=words):
            handoff.producer.offer("r", handoff.ticket, blocks, handoff.token_ids)
    with pytest.raises(kvferry.Error, match="twice"):
        handoff.load(block_ids=[3, 3])
    with pytest.raises(kvferry.Error, match="token_ids"):
        handoff.load(token_ids=["a"] * 32)
    future = handoff.load()
    with pytest.raises(kvferry.Error, match="already active"):
        handoff.load()
    handoff.offer()
    assert future.result(30).status == "loaded"


def test_calls_never_wait_for_a_frozen_sidecar_and_all_reach_it_when_it_wakes(cluster):
    producer, consumer = cluster.pair("local")
    handoffs = [Handoff(producer, consumer, 1, seed=n) for n in range(12)]
    extras = [os.urandom(1 << 20) for _ in handoffs]
    producer.sidecar.freeze()
    # Far more than the socket and HTTP/2's windows hold.
    for handoff, extra in zip(handoffs, extras, strict=True):
        handoff.offer(extra=extra)
    futures = [handoff.load() for handoff in handoffs]
    producer.sidecar.thaw()
    assert [future.result(30).extra for future in futures] == extras


def test_the_client_imports_neither_nixl_nor_torch():
    code = "import sys, kvferry; print([m for m in sys.modules if m.startswith(('nixl', 'torch'))])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "python") == b"[]\n"


@pytest.mark.parametrize("library", ["/nonexistent/libnixl_capi.so", "/proc/self/status", "libc"])
def test_missing_nixl_is_a_message_that_says_how_to_get_it(cluster, library):
    if library == "libc":
        maps = Path("/proc/self/maps").read_text().split()
        library = next(word for word in maps if "/libc.so" in word)
    assert (
        "pip install"
        in cluster.sidecar(transport="nixl", nixl_library=library, start=False).refusal()
    )
    assert "pip install" in cluster.sidecar(nixl_library=library).status()["nixl"]


def test_nixl_that_cannot_start_is_never_ready_but_broken(cluster):
    for flags, fix in (
        ({"env": {"UCX_NET_DEVICES": "absent0", "UCX_TLS": "tcp"}}, "UCX_NET_DEVICES"),
        ({"staging_size": "900TB"}, "--staging-size"),
    ):
        message = cluster.sidecar(transport="nixl", start=False, **flags).refusal()
        assert fix in message


@pytest.mark.parametrize("tls", [{}, {"UCX_TLS": "tcp"}, {"UCX_TLS": "all"}])
def test_rdma_refuses_to_start_where_the_data_would_go_over_tcp(cluster, tls):
    sidecar = cluster.sidecar(transport="rdma", env=tls | NO_GPU, start=False)
    assert "would go over TCP" in sidecar.refusal()


OVER_TCP = {"env": {"UCX_TLS": "tcp"}}
NO_NIXL = {"nixl_library": "/nonexistent"}


@pytest.mark.parametrize(
    ("theirs", "ours", "route"),
    [
        (OVER_TCP, OVER_TCP, ("tcp", "tcp")),
        (OVER_TCP, {}, ("tcp", "tcp")),
        (NO_NIXL, {}, ("tcp", "tcp")),
        ({}, NO_NIXL, ("tcp", "tcp")),
        ({"transport": "nixl", **OVER_TCP}, OVER_TCP, ("tcp", "tcp")),
        (OVER_TCP, {"transport": "nixl"}, ("tcp", "tcp")),
        ({"transport": "nixl", **OVER_TCP}, {"transport": "nixl"}, ("nixl", "tcp")),
        ({}, {}, ("nixl", "shm")),
        ({"transport": "tcp"}, {"transport": "nixl"}, None),
        ({"transport": "nixl"}, {"transport": "tcp"}, None),
    ],
)
def test_auto_takes_the_best_that_both_have_and_a_named_transport_is_strict(
    cluster, theirs, ours, route
):
    producer = cluster.attach(cluster.sidecar(**theirs), "kv_producer")
    consumer = cluster.attach(cluster.sidecar(**ours), "kv_consumer")
    for _ in range(3):
        outcome = Handoff(producer, consumer, 100).offer().load().result(30)
        if route:
            assert (outcome.status, outcome.transport, outcome.fabric) == ("loaded", *route)
        else:
            assert outcome.reason == "transport_error"
            assert "--transport" in outcome.message
    assert consumer.sidecar.log().count("chose a transport") == (1 if route else 0)


def test_a_sidecar_named_by_another_of_its_addresses_still_copies_locally(cluster):
    port = free_port()
    sidecar = cluster.sidecar(transport="tcp", listen=f"127.0.0.1:{port}")
    ranks = (cluster.attach(sidecar, role) for role in ("kv_producer", "kv_consumer"))
    assert (
        Handoff(*ranks, 100, address=f"localhost:{port}").offer().load().result(30).transport
        == "local"
    )


def test_the_example_engine_runs(shared):
    command = [sys.executable, ROOT / "examples/own_engine.py", shared[1].socket]
    printed = subprocess.check_output(command, env={"PYTHONPATH": ROOT / "python"}, text=True)
    assert "loaded (over local), 100 tokens valid" in printed
    assert "recompute (lease_gone), 0 tokens valid" in printed
