"""Exact bytes on every route, with the stand-in driver. This proves nothing about hardware.

`nixl` is the real NIXL and UCX, whose CUDA transport runs on the stand-in too.
"""

from collections import Counter
from dataclasses import replace

import pytest

from cuda_stand_in.rig import HOST, Rig
from gpu.exact import ALIGNMENTS, LONG, SHORT, move_exactly

KERNEL, DMA = "cuLaunchKernel", "cuMemcpyBatchAsync"


@pytest.fixture(scope="module", params=["local", "tcp", "nixl"])
def sidecars(request):
    with Rig() as rig:
        yield rig, request.param, rig.ends(request.param)
        rig.wait_idle()


@pytest.fixture(params=["malloc", "fd"])
def route(request, sidecars):
    sidecars[0].memory = request.param
    return sidecars


@pytest.mark.parametrize("layout", [SHORT, LONG], ids=["short", "long"])
@pytest.mark.parametrize("gpus", [(0, 0), (0, 1), (1, 0), (HOST, 1), (0, HOST)], ids=str)
def test_pages_arrive_exact_and_no_others_are_written(route, gpus, layout):
    rig, transport, ends = route
    outcome = move_exactly(*rig.ranks_on(ends, gpus, layout), 777)
    link = "cuda_ipc" if gpus[0] == gpus[1] else "nvlink"
    between_sidecars = link if transport == "nixl" and HOST not in gpus else "tcp"
    assert outcome.transport == transport
    assert outcome.fabric == ("memory" if transport == "local" else between_sidecars)


@pytest.mark.parametrize(("cell_bytes", "misalign"), ALIGNMENTS)
def test_the_kernel_converts_layouts_at_any_alignment(route, cell_bytes, misalign):
    rig, _, ends = route
    layout = replace(SHORT, cell_bytes=cell_bytes)
    producer = rig.rank(ends[0], "kv_producer", 0, layout)
    other = replace(layout, order="LBNHC", block_tokens=24)
    move_exactly(producer, rig.rank(ends[1], "kv_consumer", 0, other, misalign=misalign), 500)


@pytest.mark.parametrize("gpus", [(HOST, 0), (0, HOST)], ids=str)
def test_a_sidecar_that_has_opened_no_gpu_meets_one_that_has_over_nixl(rig, gpus):
    move_exactly(*rig.ranks_on(rig.ends("nixl"), gpus), 777)


def test_gpus_without_peer_access_meet_in_host_memory(rig):
    ends = rig.ends("local", env={"STAND_IN_NO_PEERS": "1"})
    for layout in (SHORT, LONG):
        move_exactly(*rig.ranks_on(ends, (0, 1), layout), 777)
    assert "pass through host memory" in ends[0].log()


@pytest.mark.parametrize(
    ("transport", "copier", "layout", "expected"),
    [
        ("tcp", "auto", SHORT, {KERNEL, DMA}),
        ("tcp", "auto", LONG, {DMA}),
        ("tcp", "kernel", LONG, {KERNEL, DMA}),
        ("local", "auto", LONG, {KERNEL}),
        ("local", "dma", LONG, {DMA}),
        ("local", "dma", SHORT, {KERNEL}),
    ],
)
def test_a_chunk_costs_one_call_of_each_right_kind(rig, transport, copier, layout, expected):
    ends = rig.ends(transport, gpu_copy=copier, staging_size="256MiB")
    ranks = rig.ranks_on(ends, layout=layout)
    for sidecar in ends:
        sidecar.driver.take_calls()
    move_exactly(*ranks, 1024)
    for sidecar in set(ends):
        calls = Counter(sidecar.driver.take_calls())
        assert set(calls) == expected
        assert max(calls.values()) <= 8, "there are over a hundred pages"


@pytest.mark.parametrize(("version", "expected"), [("13000", {KERNEL, DMA}), ("13010", {DMA})])
def test_dma_stays_within_a_gpu_only_where_the_driver_heeds_the_request(rig, version, expected):
    """The gather is within the first GPU, and the scatter goes from there to the second."""
    ends = rig.ends("local", env={"STAND_IN_VERSION": version}, staging_size="256MiB")
    ranks = rig.ranks_on(ends, (0, 1), LONG)
    ends[0].driver.take_calls()
    move_exactly(*ranks, 1024)
    assert set(ends[0].driver.take_calls()) == expected


def test_a_driver_without_batched_copies_uses_the_kernel(rig):
    ends = rig.ends("local", gpu_copy="dma")
    ends[0].driver.fail(DMA, 801)
    move_exactly(*rig.ranks_on(ends, layout=LONG), 100)
    assert DMA not in ends[0].driver.take_calls()
    assert "no batched DMA" in ends[0].log()
