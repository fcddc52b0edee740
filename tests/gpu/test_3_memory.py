"""What cannot be shared is refused, and a dead engine's memory comes back."""

import os
import shutil
import sys

import pytest

from gpu.cases import lose_engine
from gpu.exact import SHORT, move_exactly
from gpu.find import OTHER_USER
from gpu.rig import EngineError
from harness import BINARY


@pytest.mark.parametrize(
    ("memory", "when"),
    [
        ("malloc", "idle"),
        pytest.param("fd", "idle", marks=pytest.mark.needs("a GPU")),
        pytest.param("fd", "mid-load", marks=pytest.mark.needs("a GPU")),
    ],
)
def test_a_killed_engines_memory_comes_back_and_the_sidecar_goes_on(rig, note, memory, when):
    lose_engine(rig, note, memory, when)


@pytest.mark.needs("a GPU")
def test_a_gpu_that_the_sidecar_cannot_see_is_refused_and_host_pools_work(rig):
    ends = rig.ends("local", env={"CUDA_VISIBLE_DEVICES": ""})
    with pytest.raises(EngineError, match="NVIDIA_VISIBLE_DEVICES"):
        rig.rank(ends[0], "kv_producer", SHORT)
    move_exactly(*rig.ranks_on(ends, SHORT, devices=("host", "host")), 500)


@pytest.mark.needs("a real GPU")
def test_staging_that_does_not_fit_is_refused_until_it_does(rig):
    ends = rig.ends("local", staging_size="2GiB")
    rig.engines["kv_consumer"].occupy(rig.gpu, leave=1792 << 20)
    with pytest.raises(EngineError, match="lower --staging-size"):
        rig.rank(ends[0], "kv_consumer", SHORT)
    rig.engines["kv_consumer"].reset()
    move_exactly(*rig.ranks_on(ends, SHORT), 500)


@pytest.mark.needs("a GPU")
@pytest.mark.needs("root, to become another user")
@pytest.mark.parametrize("memory", ["malloc", "fd"])
def test_an_engine_and_a_sidecar_of_two_users_work_or_are_told_why_not(rig, note, memory):
    """As in the manifests: the engine is root, and the sidecar is the image's user."""
    os.chmod(rig.folder, 0o777)
    become = f"os.setgroups([]); os.setgid({OTHER_USER}); os.setuid({OTHER_USER})"
    prefix = [
        sys.executable,
        "-c",
        f"import os, sys; {become}; os.execv(sys.argv[1], sys.argv[1:])",
    ]
    ends = rig.ends("local", binary=shutil.copy(BINARY, rig.folder), prefix=prefix)
    try:
        ranks = rig.ranks_on(ends, SHORT, memory=memory)
    except EngineError as error:
        # NVIDIA does not say whether CUDA IPC crosses users. A descriptor always should.
        if memory != "malloc" or f"the sidecar as user {OTHER_USER}" not in str(error):
            raise
        note("CUDA IPC between two users is REFUSED: give the sidecar the engine's runAsUser")
    else:
        move_exactly(*ranks, 500)
        note(f"a {memory} pool is shared between two users")
