"""What cannot be shared is refused, and a dead engine's memory comes back."""

import time

import pytest

from gpu.exact import SHORT, move_exactly
from gpu.rig import Engine, EngineError
from harness import wait_for


@pytest.mark.parametrize("mid_load", [False, True], ids=["idle", "mid-load"])
def test_a_killed_engines_memory_comes_back_and_the_sidecar_goes_on(rig, note, mid_load):
    ends = rig.ends("local")
    bulk = rig.bulk(ends, 32 << 10)
    _, seconds = bulk.load()
    free_bytes = lambda: rig.engines["kv_producer"].free_bytes(rig.gpu)  # noqa: E731
    before = free_bytes()
    if mid_load:
        bulk.consumer.load(**bulk.offer())
        time.sleep(seconds / 4)
    start = time.monotonic()
    rig.engines.pop("kv_consumer").kill()
    wait_for(lambda: len(ends[0].status()["ranks"]) == 1, "the rank to be detached", 10)
    # Other programs take and free the host's memory all the time.
    if rig.gpu != "host":
        wait_for(lambda: free_bytes() >= before + bulk.bytes, "the pool to be freed", 10)
    note(f"a killed engine's pool was back after {time.monotonic() - start:.2f} s")
    move_exactly(*rig.ranks_on(ends, SHORT), 500)


@pytest.mark.gpus(1)
def test_expandable_segments_are_refused_with_the_setting(rig):
    rig.engines["expandable"] = Engine({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    sidecar, options = rig.sidecar(), {"engine_id": "e", "role": "kv_producer", "model": "m"}
    with pytest.raises(EngineError, match="expandable_segments:False"):
        rig.engines["expandable"].attach(rig.gpu, sidecar.socket, SHORT, 64, 0, **options)
    rig.engines.pop("expandable").kill()


@pytest.mark.gpus(1)
def test_a_gpu_that_the_sidecar_cannot_see_is_refused_and_host_pools_work(rig):
    ends = rig.ends("local", env={"CUDA_VISIBLE_DEVICES": ""})
    with pytest.raises(EngineError, match="NVIDIA_VISIBLE_DEVICES"):
        rig.rank(ends[0], "kv_producer", SHORT)
    move_exactly(*rig.ranks_on(ends, SHORT, devices=("host", "host")), 500)


@pytest.mark.gpus(1)
def test_staging_that_does_not_fit_is_refused_until_it_does(rig):
    ends = rig.ends("local", staging_size="2GiB")
    rig.engines["kv_consumer"].occupy(rig.gpu, leave=1792 << 20)
    with pytest.raises(EngineError, match="lower --staging-size"):
        rig.rank(ends[0], "kv_consumer", SHORT)
    rig.engines["kv_consumer"].reset()
    move_exactly(*rig.ranks_on(ends, SHORT), 500)
