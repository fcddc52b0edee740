"""Pools from cuMemCreate: an allocator's own, and torch's expandable segments."""

import time

import pytest

from gpu.cases import expandable_segments, move_short_and_long
from gpu.exact import SHORT
from gpu.rig import EngineError
from harness import wait_for

pytestmark = pytest.mark.needs("a GPU")


@pytest.mark.parametrize(
    ("transport", "memory"),
    [
        ("tcp", "fd"),
        ("nixl", "fd"),
        pytest.param("local", "fabric", marks=pytest.mark.needs("an IMEX channel")),
    ],
)
def test_pages_arrive_exact_across_the_ends_of_chunks(rig, transport, memory):
    move_short_and_long(rig, transport, memory=memory)


def test_a_pool_of_thousands_of_chunks_sleeps_and_wakes(rig, note):
    bulk = rig.bulk(rig.ends("local"), 32 << 10, memory="fd")
    _, seconds = bulk.load()
    assert bulk.has_arrived()
    chunks, before = bulk.consumer.chunk_count(), rig.free_bytes()
    for rank in (bulk.producer, bulk.consumer):
        rank.sleep()
    wait_for(lambda: rig.free_bytes() - before >= 2 * bulk.bytes, "both pools to be freed", 10)
    start = time.monotonic()
    assert bulk.consumer.wake()
    waking = time.monotonic() - start
    assert bulk.producer.wake()
    bulk.producer.stamp()
    bulk.consumer.fill(0)
    bulk.load()
    assert bulk.has_arrived()
    note(
        f"a VMM pool of {chunks} chunks: its first load ran at {bulk.bytes / seconds / 1e9:.1f} "
        f"GB/s, and waking on {bulk.consumer.chunk_count()} took {waking:.2f} s"
    )


def test_memory_that_is_not_exportable_is_refused_with_the_fix(rig):
    with pytest.raises(EngineError, match="was not made exportable"):
        rig.rank(rig.sidecar(transport="tcp"), "kv_producer", SHORT, memory="unexportable")


@pytest.mark.needs("a real GPU")
def test_torchs_expandable_segments_are_refused_without_its_setting(rig):
    with (
        expandable_segments(rig, exportable=False),
        pytest.raises(EngineError, match="TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1"),
    ):
        rig.rank(rig.sidecar(transport="tcp"), "kv_consumer", SHORT)
