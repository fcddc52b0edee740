"""kvferry against NIXL in the engines' own processes, on the same pages. Only wrong bytes fail."""

import importlib.metadata
from functools import partial

import pytest

from gpu.figures import median_seconds

pytestmark = pytest.mark.figures
#: NIXL's own default, and vLLM's. The faster counts.
THREADS = (0, 4)
UCX = {
    "UCX_NET_DEVICES": "lo",
    # The cache takes memory that was allocated before UCX was loaded for the host's.
    "UCX_MEMTYPE_CACHE": "n",
    # With the system's verbs providers installed, this module loads a second libnl and crashes.
    "UCX_MODULES": "^efa",
}
DIRECT = UCX | {
    "UCX_TLS": "tcp,cma,cuda_copy,cuda_ipc",
    # Without NVLink, UCX would otherwise not read by CUDA IPC.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # A read that fell back to messages over TCP would flatter kvferry, so it fails instead.
    "UCX_PROTOS": "^get/am/bcopy,put/am/bcopy",
}
OVER_TCP = UCX | {
    # NIXL refuses a list without cuda_copy on a machine that has a GPU.
    "UCX_TLS": "tcp,cuda_copy",
    "UCX_TCP_TX_SEG_SIZE": "512k",
    "UCX_TCP_RX_SEG_SIZE": "512k",
}


def nixl_seconds(bulk, threads):
    folder = str(importlib.metadata.distribution("nixl-cu12").locate_file(""))
    introduction = bulk.producer.start_nixl(folder, threads)
    bulk.consumer.start_nixl(folder, threads)
    bulk.consumer.nixl("meet", *introduction)
    return median_seconds(bulk, partial(bulk.consumer.nixl, "read", bulk.source, bulk.target), 3)


@pytest.mark.parametrize(
    ("transport", "source"),
    [
        ("local", None),
        ("nixl", None),
        ("tcp", None),
        pytest.param("nixl", "cuda:1", marks=pytest.mark.needs("two GPUs")),
    ],
)
def test_the_race_with_embedded_nixl(rig, note, transport, source):
    """Each is timed from the engine's call until it has the pages: the median of three loads."""
    env, size = (OVER_TCP, 128 << 20) if transport == "tcp" else (DIRECT, 512 << 20)
    # NIXL cannot be unloaded, so these engines serve no other case.
    with rig.engine_with("kv_producer", env), rig.engine_with("kv_consumer", env):
        ends = rig.ends(transport)
        for kib in (8, 32, 128):
            bulk = rig.bulk(ends, kib << 10, size, 16 << 20, devices=(source, None))
            outcome, _ = bulk.load()
            ours = median_seconds(bulk, count=3)
            theirs, threads = min((nixl_seconds(bulk, threads), threads) for threads in THREADS)
            note(
                f"{transport} over {outcome.fabric}, {kib} KiB pages"
                f"{' from another GPU' if source else ''}, {bulk.bytes >> 20} MiB: "
                f"{theirs / ours:.2f} times the speed of embedded NIXL "
                f"({bulk.bytes / ours / 1e9:.1f} GB/s against {bulk.bytes / theirs / 1e9:.1f}, "
                f"with UCX_TLS={env['UCX_TLS']} and num_threads={threads})"
            )
