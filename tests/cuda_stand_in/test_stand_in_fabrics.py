"""What an outcome and `doctor` say of the way between two GPUs, with the stand-in driver."""

import re

import pytest

from cuda_stand_in.library import Control
from cuda_stand_in.rig import HOST, MACHINE
from gpu.exact import move_exactly
from harness import Handoff
from harness.operate import doctor

#: Without UCX's CUDA transports, no GPU memory is registered.
NO_GPUDIRECT = {"UCX_TLS": "tcp,cma"}


def test_gpus_that_only_pcie_joins_are_not_said_to_use_nvlink(rig):
    ends = rig.ends("nixl", env={"STAND_IN_NO_NVLINK": "1"})
    assert move_exactly(*rig.ranks_on(ends, (0, 1)), 100).fabric == "pcie"


def test_rdma_starts_with_cuda_ipc_and_no_nic_and_never_uses_tcp(rig):
    ends = rig.ends("rdma")
    for gpus, fabric in [((0, 0), "cuda_ipc"), ((0, 1), "nvlink"), ((HOST, HOST), "shm")]:
        assert move_exactly(*rig.ranks_on(ends, gpus), 100).fabric == fabric
    outcome = Handoff(*rig.ranks_on(ends, (HOST, 0)), 100).offer().load().result(30)
    assert outcome.reason == "transport_error", outcome


@pytest.mark.parametrize("env", [{"UCX_TLS": "^cuda_ipc"}, {"CUDA_VISIBLE_DEVICES": ""}], ids=str)
def test_rdma_does_not_start_with_neither_cuda_ipc_nor_a_nic(rig, env):
    assert "would go over TCP" in rig.sidecar(transport="rdma", env=env, start=False).refusal()


def test_doctor_passes_rdma_with_cuda_ipc_and_no_nic(tmp_path):
    findings, of = examine(tmp_path, "--transport", "rdma", CUDA_VISIBLE_DEVICES="0")
    assert [one for one in findings if one["verdict"] == "fail"] == []
    assert of("rdma")[0]["verdict"] == "warn"
    assert "by nixl over cuda_ipc" in of("transfer")[0]["found"]


def test_ucx_is_told_to_register_a_gpus_slots_on_all_of_its_nics(rig):
    """NIXL would choose only the nearest. Soft-RoCE cannot show that: its NICs are equally far."""
    sidecar = rig.sidecar(transport="nixl", gpu_nics="all", env={"NIXL_LOG_LEVEL": "DEBUG"})
    rig.rank(sidecar, "kv_producer", 0)
    assert set(re.findall(r"MAX_HCA_PER_GPU=(\w+)", sidecar.log())) == {"inf"}


@pytest.mark.parametrize("transport", ["auto", "nixl"])
def test_a_gpu_that_nixl_cannot_register_is_served_through_host_slots(rig, transport):
    ends = rig.ends(transport, env=NO_GPUDIRECT)
    for gpus in [(0, 0), (0, 1), (HOST, 0), (1, HOST)]:
        outcome = move_exactly(*rig.ranks_on(ends, gpus), 777)
        assert (outcome.transport, outcome.fabric) == ("nixl", "shm")
    for sidecar in ends:
        assert sidecar.log().count("no GPUDirect") == 2, "each GPU is probed once"


def examine(tmp_path, *flags, **env):
    driver = Control(tmp_path)
    findings = doctor("--staging-size", "8MiB", *flags, env=driver.env | env, prefix=MACHINE)
    assert driver.lines("violations") == []
    return findings, lambda check: [one for one in findings if one["check"] == check]


def test_doctor_lists_each_gpu_and_ends_with_a_transfer_for_each(tmp_path):
    findings, of = examine(tmp_path, "--gpu-nics", "auto", CUDA_VISIBLE_DEVICES="1,0")
    assert [row["found"].split()[:3:2] for row in of("gpu")] == [
        ["0", "0000:e1:00.0"],
        ["1", "0000:e0:00.0"],
    ]
    assert findings[-2:] == of("transfer")
    for n, transfer in enumerate(of("transfer")):
        assert transfer["verdict"] == "ok", transfer
        assert transfer["found"].startswith(f"GPU {n}: 4 MiB right, by tcp over tcp")
        assert "its limit is" in transfer["found"]


def test_doctor_names_each_gpu_that_lacks_gpudirect(tmp_path):
    _, of = examine(tmp_path, "--no-transfer", **NO_GPUDIRECT)
    assert [one["verdict"] for one in of("gpudirect")] == ["warn", "warn"]
    assert "pinned host slots" in of("gpudirect")[0]["found"]
    assert "nvidia_peermem" in of("gpudirect")[0]["fix"]
    assert of("transfer") == []


def test_doctor_fails_if_a_gpu_cannot_move_pages(tmp_path):
    _, of = examine(tmp_path, CUDA_VISIBLE_DEVICES="0", STAND_IN_GPU_BYTES=str(5 << 20))
    (transfer,) = of("transfer")
    assert transfer["verdict"] == "fail" and "OUT_OF_MEMORY" in transfer["found"]


def test_doctor_explains_a_runtime_that_ignores_nvidia_visible_devices(tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "all"}
    _, of = examine(tmp_path, "--no-transfer", **env)
    (container,) = of("container")
    assert container["verdict"] == "warn" and "CDI" in container["fix"]
