"""Pages leave a GPU only by DMA. The stand-in rejects any kernel that takes them further."""

from dataclasses import replace

import pytest

from cuda_stand_in.rig import HOST, RACK
from gpu.exact import LONG, SHORT, move_exactly
from harness import Handoff

BATCH = "cuMemcpyBatchAsync"
TOKENS = 1024
#: It fits one slot of the staging below.
PROMPT = TOKENS * SHORT.layers * SHORT.heads * SHORT.cell_bytes
#: The transport, its environment, and the GPUs of the two pools.
CROSSINGS = {
    "tcp": ("tcp", {}, (0, 0)),
    "pushes": ("nixl", {"UCX_TLS": "tcp,cuda_copy"}, (0, 0)),
    "pulls through the host": ("nixl", {"UCX_TLS": "tcp,cma"}, (0, 0)),
    "to the host": ("local", {}, (0, HOST)),
    "from the host": ("local", {}, (HOST, 0)),
    "to a peer": ("local", {}, (0, 1)),
    "to a peer, with fabric handles": ("local", RACK, (0, 1)),
    "to no peer": ("local", {"STAND_IN_NO_PEERS": "1"}, (0, 1)),
}


@pytest.mark.parametrize("crossing", CROSSINGS)
def test_short_pages_are_packed_on_their_gpu_and_cross_in_one_dma(rig, crossing):
    transport, env, gpus = CROSSINGS[crossing]
    ends = rig.ends(transport, env=env, staging_size="256MiB")
    ranks = rig.ranks_on(ends, gpus)
    for sidecar in ends:
        sidecar.driver.clear("batches", "launches")
    move_exactly(*ranks, TOKENS)
    batches = [batch for sidecar in set(ends) for batch in sidecar.driver.batches()]
    packed = sum(sum(sidecar.driver.launches("copy")) for sidecar in set(ends))
    on_gpus = sum(gpu is not HOST for gpu in gpus)
    assert packed == on_gpus * PROMPT
    assert batches == [[PROMPT]] * (1 if "a peer" in crossing else on_gpus)
    rig.wait_idle()


def test_gpus_with_fabric_handles_reach_each_other_whichever_was_opened_first(rig):
    ends = rig.ends("local", env=RACK)
    for gpus in [(0, 1), (1, 0)]:
        move_exactly(*rig.ranks_on(ends, gpus, LONG), TOKENS)
    assert "no peer access" not in ends[0].log()


def test_a_driver_without_batches_crosses_with_one_plain_copy(rig):
    ends = rig.ends("tcp", staging_size="256MiB")
    for sidecar in ends:
        sidecar.driver.fail(BATCH, 801)
    ranks = rig.ranks_on(ends, layout=LONG)
    for sidecar in ends:
        sidecar.driver.take_calls()
    move_exactly(*ranks, 512)
    assert ends[0].driver.take_calls() == ["cuLaunchKernel", "cuMemcpyAsync"]
    assert ends[1].driver.take_calls() == ["cuMemcpyAsync", "cuLaunchKernel"]


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_gpus_that_load_from_each_other_through_few_slots_all_finish(rig, transport):
    ends = rig.ends(transport, staging_size="1MiB")
    pairs = [rig.ranks_on(ends[::step], (0, 1)[::step]) for step in (1, -1) * 4]
    handoffs = [Handoff(*pair, TOKENS).offer() for pair in pairs]
    for handoff, future in [(handoff, handoff.load()) for handoff in handoffs]:
        handoff.check_loaded(future)
    rig.wait_idle()


def test_a_batch_of_dma_has_at_most_1024_copies(rig):
    layout, blocks = replace(LONG, layers=1, cell_bytes=2048), 1500
    ends = rig.ends("local", gpu_copy="dma")
    ranks = rig.ranks_on(ends, layout=layout, num_blocks=blocks)
    ends[0].driver.clear("batches")
    move_exactly(*ranks, blocks * layout.block_tokens)
    assert max(map(len, ends[0].driver.batches())) == 1024
