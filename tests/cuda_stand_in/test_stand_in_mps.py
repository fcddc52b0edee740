"""Under MPS a dead sidecar's copies could go on, so it refuses such a GPU."""

import pytest

import kvferry
from cuda_stand_in.rig import HOST
from gpu.exact import move_exactly

NEW, OLD = "12030", "12020"


def start(rig, tmp_path, version, has_pipe, **env):
    if has_pipe:
        (tmp_path / "control").touch()
    env |= {"STAND_IN_VERSION": version, "CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)}
    return rig.ends("local", env=env)


@pytest.mark.parametrize(("version", "has_pipe"), [(NEW, False), (OLD, True)])
def test_a_gpu_under_mps_is_refused_by_name_and_host_pools_work(rig, tmp_path, version, has_pipe):
    ends = start(rig, tmp_path, version, has_pipe, STAND_IN_MPS="1")
    with pytest.raises(kvferry.Error, match=r"shared through MPS.*CUDA_MPS_PIPE_DIRECTORY"):
        rig.rank(ends[0], "kv_consumer", 0)
    move_exactly(*rig.ranks_on(ends, (HOST, HOST)), 100)


@pytest.mark.parametrize(("version", "has_pipe"), [(NEW, True), (OLD, False)])
def test_a_stale_pipe_or_an_old_driver_alone_is_no_reason(rig, tmp_path, version, has_pipe):
    move_exactly(*rig.ranks_on(start(rig, tmp_path, version, has_pipe)), 100)
