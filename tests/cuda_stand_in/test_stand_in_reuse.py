"""Reuse between GPU pools, with the stand-in driver. This proves nothing about hardware."""

from dataclasses import replace
from functools import partial

import pytest

from cuda_stand_in.rig import HOST, Rig
from gpu.exact import LONG, SHORT
from harness.churn import BLOCKS, churning, race, race_cache
from harness.fleet import room_for
from harness.reuse import PATIENT, Engine, prompt


@pytest.fixture(scope="module", params=["local", "tcp", "nixl"])
def route(request):
    with Rig() as rig:
        yield rig, request.param, rig.ends(request.param, **PATIENT)
        rig.wait_idle()


def engine(rig, sidecar, gpu, **options):
    return Engine(rig, sidecar, attach=partial(rig.rank, gpu=gpu), **options)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [(LONG, LONG), (replace(SHORT, tp_size=2), replace(SHORT, order="LBNHC", block_tokens=32))],
    ids=["dma", "kernel"],
)
@pytest.mark.parametrize("gpus", [(0, 0), (0, 1), (HOST, 1), (0, HOST)], ids=str)
def test_a_prefix_arrives_exact_up_to_an_evicted_block(route, gpus, theirs, ours):
    rig, transport, (far, near) = route
    source = engine(rig, far, gpus[0], layout=theirs, num_blocks=32)
    asker, token_ids = engine(rig, near, gpus[1], layout=ours, num_blocks=32), prompt(330)
    blocks = source.serve(token_ids)
    asker.sees(token_ids, [source.source])
    outcome = asker.fetch(token_ids, [source.source])
    assert (outcome.valid_tokens, outcome.transport) == (320, transport)
    source.compute(prompt(16), blocks=[blocks[8]])
    assert asker.fetch(token_ids, [source.source]).valid_tokens == 128
    source.close()
    asker.close()


def test_a_source_that_overwrites_its_gpu_blocks_yields_no_wrong_byte(route):
    rig, _, (far, near) = route
    with churning(far, "cuda_stand_in.churn") as source:
        race(engine(rig, near, 0), source, 100)


def test_a_sleeping_source_keeps_no_memory_and_shares_only_what_is_on_its_new_chunks():
    with Rig("fd") as rig:
        far, near = rig.ends("tcp", **PATIENT)
        source, asker = engine(rig, far, 0), engine(rig, near, 1)
        for _ in range(2):
            source.serve(new := prompt(64))
            asker.sees(new, [source.source])
            assert asker.fetch(new, [source.source]).valid_tokens == 64
            source.rank.sleep()
            assert not far.driver.vmm_in_use()
            for memory in source.rank.chunked:
                memory.unmap()
                memory.map((5,))
            assert source.rank.wake(30)
            assert asker.fetch(new, [source.source]).valid_tokens == 0


@pytest.mark.parametrize("memory", ["malloc", "fd"])
@pytest.mark.parametrize("theirs", [LONG, replace(SHORT, tp_size=2)], ids=["long", "short"])
def test_blocks_are_kept_from_a_gpu_with_no_kernel_and_outlive_its_memory(theirs, memory):
    with Rig(memory) as rig:
        # Slots of 64 KiB make a long block cross in several pieces.
        far, near = rig.ends("tcp", **PATIENT, cache_size="64MiB", staging_size="1MiB")
        source, token_ids = engine(rig, far, 0, layout=theirs, num_blocks=32), prompt(330)
        far.driver.take_calls()
        source.keep(token_ids)
        calls = far.driver.take_calls()
        assert calls and "cuLaunchKernel" not in calls
        source.forget()
        source.close()
        ours = replace(theirs, tp_size=1, order="LBNHC", block_tokens=32)
        for sidecar, gpu in ((far, 0), (far, HOST), (near, 1)):
            asker = engine(rig, sidecar, gpu, layout=ours, num_blocks=32)
            assert asker.fetch(token_ids, [source.source]).valid_tokens == 320


def test_a_cache_that_keeps_from_overwritten_gpu_blocks_yields_no_wrong_byte():
    with Rig() as rig:
        far, near = rig.ends("tcp", **PATIENT, cache_size=room_for(BLOCKS + 4))
        with churning(far, "cuda_stand_in.churn", "churn_cache") as source:
            race_cache(engine(rig, near, 0), far, source, 100)
