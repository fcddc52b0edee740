"""How fast loads are. A case fails only if its loads do: a missed goal is reported."""

import statistics

import pytest

from gpu.figures import ROUTES, median_seconds, verdict

pytestmark = pytest.mark.figures


@pytest.mark.parametrize(("transport", "copier"), ROUTES)
def test_throughput(rig, note, transport, copier):
    """From the client's call to its outcome: the median of five loads, after one."""
    ends = rig.ends(transport, gpu_copy=copier)
    for kib in (4, 32, 256):
        bulk = rig.bulk(ends, kib << 10)
        outcome, _ = bulk.load()
        seconds = median_seconds(bulk)
        rig.engines.reset()
        plain = rig.engines["kv_consumer"].plain_copy_seconds(rig.gpu, bulk.bytes)
        figure = (
            f"{transport} over {outcome.fabric}, --gpu-copy {copier}, {kib} KiB pages, "
            f"{bulk.bytes >> 20} MiB: {bulk.bytes / seconds / 1e9:.1f} GB/s, "
            f"{plain / seconds:.0%} of a plain copy ({bulk.bytes / plain / 1e9:.1f} GB/s)"
        )
        if (transport, copier, kib) == ("local", "auto", 32):
            figure += f"; the goal of 80% is {verdict(rig, plain / seconds >= 0.8)}"
        note(figure)


@pytest.mark.parametrize("transport", ["local", "nixl", "tcp"])
def test_8_kib_pages_on_a_busy_gpu(rig, note, transport):
    """Pages this short are the kernel's, and each launch waits for a turn behind the engine."""
    bulk = rig.bulk(rig.ends(transport), 8 << 10, 512 << 20)
    idle = median_seconds(bulk)
    bulk.consumer.fill(0)
    times = []
    with rig.busy():
        while sum(times) < (0.2 if rig.is_rehearsal else 3):
            times.append(bulk.load()[1])
    assert bulk.has_arrived()
    busy = statistics.median(times)
    note(
        f"{transport}, 8 KiB pages, {bulk.bytes >> 20} MiB: {bulk.bytes / idle / 1e9:.1f} GB/s on "
        f"an idle GPU, and {bulk.bytes / busy / 1e9:.1f} GB/s on a busy one; the slowest of "
        f"{len(times)} loads there took {max(times) * 1e3:.0f} ms"
    )


def test_the_cost_of_checksums_on_the_gpu(rig, note):
    rates = {}
    for checksum in ("never", "always"):
        bulk = rig.bulk(rig.ends("nixl", checksum=checksum), 32 << 10)
        rates[checksum] = bulk.bytes / median_seconds(bulk) / 1e9
        rig.engines.reset()
    note(
        f"nixl, 32 KiB pages: {rates['always']:.1f} GB/s with --checksum always, and "
        f"{rates['never']:.1f} GB/s with never"
    )
