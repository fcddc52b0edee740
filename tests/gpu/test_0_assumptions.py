"""One small case for each assumption that could sink the design.

Files run in order, so the start of a run answers these. Later files try the other routes.
"""

from dataclasses import replace

import pytest

from gpu import cases
from gpu.exact import LONG, READS, SHORT, move_exactly
from gpu.find import is_under_mps
from harness import wait_for

needs_a_gpu = pytest.mark.needs("a GPU")


@needs_a_gpu
def test_the_gpu_is_not_under_mps():
    assert not is_under_mps(), "the sidecar refuses a GPU under MPS; stop MPS, and run this again"


def test_a_sidecar_maps_torchs_memory_by_legacy_ipc(rig):
    cases.move_short_and_long(rig, "local")


@needs_a_gpu
def test_a_sidecar_maps_vmm_chunks(rig):
    cases.move_short_and_long(rig, "local", memory="fd")


def test_the_copy_kernel_is_right_at_every_word_size(rig):
    cases.convert_at_any_alignment(rig, "local")


def test_batched_dma_is_right(rig):
    ends = rig.ends("local", gpu_copy="dma")
    move_exactly(*rig.ranks_on(ends, LONG, 256), 3777)
    assert "no batched DMA" not in ends[0].log()


@needs_a_gpu
def test_one_sidecar_maps_anothers_slots(rig):
    assert cases.move_short_and_long(rig, "nixl").fabric == "cuda_ipc"


@needs_a_gpu
def test_nixl_registers_gpu_memory_and_reads_into_it(rig):
    ends = rig.ends("nixl", env=READS)
    outcome = move_exactly(*rig.ranks_on(ends, SHORT, devices=("host", None)), 500)
    assert (outcome.transport, outcome.fabric) == ("nixl", "shm")
    assert "no GPUDirect" not in ends[1].log(), "the slots that NIXL filled were the host's"


def test_the_checksum_kernel_agrees_with_the_cpu(rig):
    """Two GPUs would agree on a wrong CRC, so here one end is the CPU."""
    ends = rig.ends("nixl", checksum="always", env=READS)
    for devices in [("host", None), (None, "host")]:
        # Cells of 7 bytes give ranges that end in the middle of a word.
        for layout in (SHORT, LONG, replace(SHORT, cell_bytes=7)):
            outcome = move_exactly(*rig.ranks_on(ends, layout, 256, devices), 3777)
            assert outcome.fabric != "tcp", "over TCP, the CPU takes both checksums"
    for sidecar in ends:
        assert "no GPUDirect" not in sidecar.log(), "in host slots, the CPU takes both checksums"
        assert "did not match its checksum" not in sidecar.log()


@needs_a_gpu
def test_a_sidecar_fits_in_1_gib(rig, note):
    ends = rig.ends("nixl")
    # The same work on other sidecars first puts the engines' own contexts and kernels in place.
    move_exactly(*rig.ranks_on(rig.ends("local"), SHORT), 500)
    before = rig.free_bytes()
    move_exactly(*rig.ranks_on(ends, SHORT), 500)
    used = (before - rig.free_bytes()) // len(ends)
    note(f"a sidecar with default staging takes {used >> 20} MiB of the GPU, after a load")
    assert 0 < used <= 1 << 30


def test_a_killed_sidecars_copies_stop(rig):
    cases.lose_sidecar(rig, "local", "kill", 1, "sidecar_lost")


@needs_a_gpu
def test_a_restarted_producers_staging_is_not_kept_by_the_consumer(rig):
    staging = 384 << 20
    ends = rig.ends("nixl", staging_size=staging)
    producer, consumer = rig.ranks_on(ends, SHORT)
    assert move_exactly(producer, consumer, 500).fabric == "cuda_ipc"
    before = rig.free_bytes()
    ends[0].restart()
    wait_for(lambda: ends[0].status()["ranks"] and producer.is_attached(), "it to attach again")
    assert move_exactly(producer, consumer, 500).fabric == "cuda_ipc"
    wait_for(lambda: before - rig.free_bytes() < staging // 2, "the old staging to be freed", 15)


@pytest.mark.needs("a real GPU")
def test_a_sidecar_maps_torchs_expandable_segments(rig):
    with cases.expandable_segments(rig, exportable=True):
        cases.move_short_and_long(rig, "local")


def test_a_killed_engines_memory_comes_back(rig, note):
    cases.lose_engine(rig, note, "malloc", "mid-load")
