"""Pools from cuMemCreate, with the stand-in driver. This proves nothing about hardware."""

import contextlib
import os
import resource
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest

import kvferry
import kvferry.cuda
from cuda_stand_in import tensor
from cuda_stand_in.library import Control
from cuda_stand_in.rig import Rig, chunks_held, wait_released
from gpu.exact import LONG, SHORT, move_exactly
from gpu.vmm import Chunked
from harness import Handoff, wait_for
from kvferry.cuda import CudaRegion
from kvferry.v1 import worker_pb2 as pb

SIZE = SHORT.pool(64).region_bytes()[0]
GRANULE = 64 << 10
IMEX = {"STAND_IN_IMEX": "1"}
# How long something that must not happen is given to happen.
GRACE = 0.3


@pytest.fixture
def rig():
    with Rig("fd") as rig:
        yield rig


def region(rig, size=SIZE):
    rig.chunked.add(memory := Chunked(0, size, rig.memory))
    return CudaRegion.at(memory.address, size)


def refusal(rig, sidecar, *regions):
    with pytest.raises(kvferry.Error) as error:
        rig.attach(sidecar, "kv_producer", SHORT, 64, regions=regions)
    return str(error.value)


@contextlib.contextmanager
def spare_descriptors(pid, count):
    """Leaves a process that many."""
    used = {int(name) for name in os.listdir(f"/proc/{pid}/fd")}
    free = [fd for fd in range(len(used) + count + 1) if fd not in used]
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (free[count], before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize(("memory", "env"), [("fabric", IMEX), ("fd and fabric", {})])
def test_a_fabric_handle_is_used_only_where_there_is_no_descriptor(rig, monkeypatch, memory, env):
    ends, rig.memory = rig.ends("tcp", env=env), memory
    monkeypatch.setenv("STAND_IN_IMEX", "1")
    ranks = rig.ranks_on(ends, (0, 1))
    move_exactly(*ranks, 777)
    for rank in ranks:
        rank.close()
        assert not rank.sidecar.driver.vmm_in_use()


def test_a_sidecar_without_the_imex_channel_refuses_a_fabric_handle_with_the_fix(rig, monkeypatch):
    sidecar, rig.memory = rig.sidecar(), "fabric"
    monkeypatch.setenv("STAND_IN_IMEX", "1")
    assert "/dev/nvidia-caps-imex-channels" in refusal(rig, sidecar, region(rig))
    wait_released(sidecar)


def test_memory_that_is_not_exportable_is_refused_with_the_fix_before_any_sidecar_is_asked():
    tensors = tensor.layers(0, SHORT, 4, memory="unexportable")
    fixes = "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1.*extensible_cache.*requestedHandleTypes"
    with pytest.raises(kvferry.Error, match=fixes):
        kvferry.cuda.attach("unused", tensors, layout=SHORT)


def test_a_range_that_is_not_mapped_throughout_is_refused():
    memory = Chunked(0, 2 * GRANULE)
    with pytest.raises(kvferry.Error, match=f"Only the first {2 * GRANULE} of"):
        CudaRegion.at(memory.address, 2 * GRANULE + 1)


def test_one_pool_may_have_both_kinds_of_memory(rig):
    sidecar = rig.sidecar()
    tensors = tensor.layers(0, SHORT, 64, memory="fd")[:2] + tensor.layers(0, SHORT, 64)[2:]
    options = {"engine_id": "mixed", "role": "kv_consumer", "model": "test-model"}
    with kvferry.cuda.attach(sidecar.socket, tensors, layout=SHORT, **options) as rank:
        rank.layout, rank.num_blocks, rank.layer = SHORT, 64, tensors.__getitem__
        move_exactly(rig.rank(sidecar, "kv_producer", 0), rank, 777)


def test_thousands_of_chunks_need_few_descriptors_at_either_end(rig):
    layout, chunks = replace(LONG, layers=1), 3000
    sidecar = rig.sidecar()
    producer = rig.rank(sidecar, "kv_producer", 0, layout)
    pool = region(rig, chunks * GRANULE)
    with spare_descriptors(os.getpid(), 40), spare_descriptors(sidecar.pid, 40):
        consumer = rig.attach(sidecar, "kv_consumer", layout, chunks, regions=[pool])
    assert sidecar.driver.vmm_in_use()["mappings"] > chunks
    pages = tensor.bytes_at(pool.vmm_address, pool.size).reshape(chunks, 1, 16, -1)
    consumer.layer = lambda index: pages
    handoff = Handoff(producer, consumer, 1024).offer()
    handoff.check_loaded(handoff.load())
    producer.close()
    consumer.close()
    wait_released(sidecar)


def test_running_out_of_descriptors_names_the_limit_at_either_end_and_leaks_none(rig):
    sidecar, pool = rig.sidecar(), region(rig, 64 * GRANULE)
    rig.attach(sidecar, "kv_producer", SHORT, 64, regions=[pool]).close()
    ours = chunks_held(os.getpid())
    for pid in (sidecar.pid, os.getpid()):
        with spare_descriptors(pid, 8):
            assert "ulimit -n" in refusal(rig, sidecar, pool)
        wait_released(sidecar)
    assert chunks_held(os.getpid()) == ours
    assert rig.attach(sidecar, "kv_producer", SHORT, 64, regions=[pool]).attached


def test_a_failed_driver_call_refuses_the_pool_and_leaves_nothing_held(rig):
    sidecar, pool = rig.sidecar(), region(rig)
    for call in (
        "cuMemGetAllocationGranularity",
        "cuMemAddressReserve",
        "cuMemImportFromShareableHandle",
        "cuMemMap",
        "cuMemSetAccess",
    ):
        sidecar.driver.fail(call, 2)
        assert f"{call} failed with CUDA_ERROR_OUT_OF_MEMORY" in refusal(rig, sidecar, pool)
        wait_released(sidecar)


@contextlib.contextmanager
def asked_for_chunks(sidecar, pool, **changes):
    """A lifeline on which the sidecar has been told of a region, and its first answer."""
    described, _ = pool.share()
    for name, value in changes.items():
        setattr(described.vmm, name, value)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as lifeline:
        lifeline.settimeout(30)
        lifeline.connect(sidecar.socket + ".mem")
        lifeline.send(pb.ShareMemory(version=1, regions=[described]).SerializeToString())
        yield lifeline, pb.Lifeline.FromString(lifeline.recv(1 << 16))


def send(lifeline, chunks, fds):
    socket.send_fds(lifeline, [pb.Chunks(chunks=chunks).SerializeToString()], fds)
    return pb.Lifeline.FromString(lifeline.recv(1 << 16))


def test_wrong_chunks_are_refused_and_leave_nothing_held(rig):
    sidecar, pool = rig.sidecar(), region(rig, 2 * GRANULE)
    good, fd = pool.chunks()[0].export()
    sized, other = (lambda size: pb.Chunks.Chunk(bytes=size)), kvferry.HostRegion.allocate(GRANULE)
    for changes, chunks, fds, cause in [
        ({"mapped_bytes": 0}, None, None, "granules of 65536"),
        ({"mapped_bytes": GRANULE + 1}, None, None, "granules of 65536"),
        ({"mapped_bytes": 1 << 63}, None, None, "cuMemAddressReserve"),
        ({"offset": 1}, [good] * 2, [fd] * 2, "of an allocation of"),
        ({"offset": 2**64 - 1}, [good] * 2, [fd] * 2, "of an allocation of"),
        ({}, [good, sized(0)], [fd] * 2, "granules of 65536"),
        ({}, [good, sized(4096)], [fd] * 2, "granules of 65536"),
        ({}, [good, sized(2 * GRANULE)], [fd] * 2, f"only {GRANULE} of"),
        ({}, [sized(2 * GRANULE)], [fd], "with its true size"),
        ({}, [good] * 2, [fd, other.fd], "must be exported from cuMemCreate"),
        ({}, [good] * 2, [fd], "2 chunks with no fabric handle came with 1"),
        ({}, [good] * 33, [fd] * 33, "send 1 to 32"),
        ({}, [pb.Chunks.Chunk(bytes=GRANULE, fabric_handle=b"short")], [], "64 bytes, not 5"),
    ]:
        with asked_for_chunks(sidecar, pool, **changes) as (lifeline, answer):
            assert cause in (send(lifeline, chunks, fds) if chunks else answer).refusal
        wait_released(sidecar)
    os.close(fd)
    os.close(other.fd)


def test_an_engine_that_dies_between_two_chunks_has_them_all_released(rig):
    sidecar, pool = rig.sidecar(), region(rig)
    chunk, fd = pool.chunks()[0].export()
    with asked_for_chunks(sidecar, pool) as (lifeline, _):
        assert send(lifeline, [chunk], [fd]).chunks_wanted
        assert sidecar.driver.vmm_in_use() == {"reservations": 1, "mappings": 1}
    wait_released(sidecar)
    os.close(fd)


def test_a_sleeping_engine_keeps_no_memory_and_wakes_on_new_chunks(rig, tmp_path, monkeypatch):
    ends, ours = rig.ends("tcp"), Control(tmp_path)
    monkeypatch.setenv("STAND_IN_DIR", str(ours.folder))
    before = chunks_held(os.getpid())
    ranks = rig.ranks_on(ends)
    for granules in [(1,), (5,)]:
        move_exactly(*ranks, 777)
        for rank in ranks:
            rank.sleep()
            rank.sleep()
            assert not rank.sidecar.driver.vmm_in_use()
            assert not chunks_held(rank.sidecar.pid)
        for memory in rig.chunked:
            memory.unmap()
        assert chunks_held(os.getpid()) == before
        for memory in rig.chunked:
            memory.map(granules)
        assert all(rank.wake(30) and rank.wake(0) for rank in ranks)
    move_exactly(*ranks, 777)
    assert "handles" not in ours.vmm_in_use()
    assert not ours.lines("violations")


def test_sleep_waits_for_running_copies_and_ends_each_load_and_lease_once(rig):
    ends = rig.ends("local")
    producer, consumer = rig.ranks_on(ends, on_load_failure="recompute")
    handoff = Handoff(producer, consumer, 1000).offer()
    ends[0].driver.hold()
    future = handoff.load()
    ends[0].driver.wait_held()
    with ThreadPoolExecutor() as threads:
        try:
            sleeps = [threads.submit(rank.sleep) for rank in (producer, consumer)]
            assert not wait(sleeps, GRACE).done
        finally:
            ends[0].driver.release()
    assert [one.result() for one in sleeps] == [None, None]
    handoff.check(future.result(0).valid_tokens)
    handoff.released()

    asleep = Handoff(producer, consumer, 100).offer()
    assert asleep.released() == "sidecar_lost"
    outcome = asleep.load().result(0)
    assert (outcome.status, outcome.reason) == ("recompute", "sidecar_lost")
    assert "asleep" in outcome.message


def test_a_rank_that_wakes_without_a_sidecar_attaches_to_the_next_unless_it_is_closed(rig):
    ends = rig.ends("local")
    ranks, closed = rig.ranks_on(ends), rig.rank(ends[0], "kv_producer", 0)
    for rank in (*ranks, closed):
        rank.sleep()
    closed.close()
    closed.sleep()
    ends[0].kill()
    assert not any(rank.wake(0.1) for rank in ranks)
    ends[0].start()
    wait_for(lambda: all(rank.attached for rank in ranks), "the ranks to attach")
    move_exactly(*ranks, 777)
    assert not closed.wake()
