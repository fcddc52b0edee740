"""Scenarios of the soft-RoCE machine that have pools on the CUDA stand-in.

No NIC can reach the stand-in's memory, unless `STAND_IN_GPUDIRECT` opens it to the kernel.
"""

import contextlib
import os
from pathlib import Path

from cuda_stand_in import tensor
from cuda_stand_in.library import Control
from cuda_stand_in.rig import HOST, MACHINE, Rig
from gpu.exact import move_exactly
from harness.operate import doctor, mounting
from rdma.cable import load_over_rdma, queue_pairs_opened

VERBS = "rc_verbs,ud_verbs,cuda_copy"
BOTH = {"UCX_TLS": f"{VERBS},tcp", "UCX_NET_DEVICES": "rxe0:1,rxe1:1,lo"}
EMULATION = {"UCX_PROTOS": "all"}
#: UCX then takes the NICs to reach GPU memory, and learns better only from the kernel's refusal.
CLAIMS_GPUDIRECT = mounting(
    "mount -t tmpfs none /sys/kernel/mm",
    "mkdir -p /sys/kernel/mm/memory_peers/nv_mem",
    "touch /sys/kernel/mm/memory_peers/nv_mem/version",
)


@contextlib.contextmanager
def stand_in():
    tensor.driver()
    with Rig() as rig:
        yield rig


def start(rig, transport, **options):
    return rig.sidecar(transport=transport, staging_size="4MiB", stall_timeout="30s", **options)


def on_one_nic(rig, transport, device, **options):
    env = BOTH | {"UCX_NET_DEVICES": f"rxe{device}:1,lo"}
    return start(rig, transport, env=env, **options)


def load(ranks, device=1):
    load_over_rdma(*ranks, device, fabric="rdma_host", tokens=1000)


def auto_goes_through_host_slots_where_ucx_knows_of_no_gpudirect(*_):
    with stand_in() as rig:
        ends = [on_one_nic(rig, "auto", device) for device in (0, 1)]
        for gpus in [(0, 0), (HOST, 0), (0, HOST)]:
            load(rig.ranks_on(ends, gpus))
        for device, sidecar in enumerate(ends):
            assert sidecar.log().count("no GPUDirect") == 1
            assert f"rxe{device} cannot reach it" in sidecar.log()


def rdma_goes_through_host_slots_where_the_kernel_refuses_gpu_memory(*_):
    with stand_in() as rig:
        ends = [on_one_nic(rig, "rdma", device, prefix=CLAIMS_GPUDIRECT) for device in (0, 1)]
        load(rig.ranks_on(ends))
        for sidecar in ends:
            assert "ibv_reg_mr" in sidecar.log() and "no GPUDirect" in sidecar.log()


def with_gpudirect(rig, **env):
    return [
        start(
            rig,
            "rdma",
            prefix=CLAIMS_GPUDIRECT,
            env=BOTH | {"UCX_NET_DEVICES": f"rxe{device}:1", "STAND_IN_GPUDIRECT": "1"} | env,
        )
        for device in (0, 1)
    ]


def a_gpu_whose_trial_read_works_is_read_in_its_own_slots(*_):
    for env in [{}, EMULATION]:
        with stand_in() as rig:
            ends = with_gpudirect(rig, **env)
            load_over_rdma(*rig.ranks_on(ends), 1, fabric="rdma", tokens=1000)
            assert not any("no GPUDirect" in sidecar.log() for sidecar in ends)


def a_gpu_whose_dma_buf_cannot_be_exported_goes_through_host_slots(*_):
    for env in [{}, EMULATION]:
        with stand_in() as rig:
            ends = with_gpudirect(rig, STAND_IN_DMABUF="1", **env)
            load(rig.ranks_on(ends))
            assert all("a trial read by the NIC failed" in sidecar.log() for sidecar in ends)


def cuda_ipc_is_kept_without_gpudirect_and_rdma_takes_over_where_it_fails(*_):
    env = {"UCX_TLS": f"{VERBS},cuda_ipc", "UCX_NET_DEVICES": "rxe1:1"}
    with stand_in() as rig:
        ends = [start(rig, "auto", env=env | {"STAND_IN_NO_PEERS": "1"}) for _ in range(2)]
        assert move_exactly(*rig.ranks_on(ends, (0, 0)), 1000).fabric == "cuda_ipc"
        assert move_exactly(*rig.ranks_on(ends, (0, 1)), 1000).fabric == "rdma_host"


def each_gpu_has_a_nic_of_its_own_unless_a_rule_names_another(*_):
    with stand_in() as rig:
        ends = [start(rig, "rdma", env=BOTH) for _ in range(2)]
        ranks = rig.ranks_on(ends, (0, 1))
        counts = queue_pairs_opened(ends, lambda: load(ranks, device=1))
        assert counts == [1, 1], counts
        ends[1].kill()
        ends[1] = start(rig, "rdma", env=BOTH, gpu_nics="0000:e1:00.0=rxe0")
        load(rig.ranks_on(ends, (1, 1)), device=0)


def doctor_shows_each_gpus_nic_and_a_transfer_over_it(cluster, *_):
    env = Control(cluster.folder).env | {"UCX_NET_DEVICES": "rxe0:1,rxe1:1,lo"}
    findings = doctor("--staging-size", "4MiB", env=env, timeout=600)
    print(*findings, sep="\n")
    rows, direct, transfers = (
        [one["found"] for one in findings if one["check"] == check]
        for check in ("gpu", "gpudirect", "transfer")
    )
    for n in (0, 1):
        assert f"rxe{n}:1 at an unknown distance" in rows[n]
        assert "pinned host slots" in direct[n]
        assert "by nixl over rdma_host" in transfers[n] and "want of GPUDirect" in transfers[n]


def doctors_transfer_uses_gpudirect_only_if_ucx_tls_allows_it(cluster, *_):
    """NIXL starts only with cuda_copy, so doctor adds that for itself, as a sidecar does."""
    env = Control(cluster.folder).env | {"UCX_NET_DEVICES": "rxe0:1", "STAND_IN_GPUDIRECT": "1"}
    env["CUDA_VISIBLE_DEVICES"] = "0"
    prefix = [*MACHINE, *CLAIMS_GPUDIRECT]
    for tls, fabric in [(VERBS, "rdma"), ("rc_verbs,ud_verbs", "rdma_host")]:
        findings = doctor(
            "--staging-size", "4MiB", env=env | {"UCX_TLS": tls}, prefix=prefix, timeout=600
        )
        (transfer,) = (one["found"] for one in findings if one["check"] == "transfer")
        assert f"by nixl over {fabric} at" in transfer, findings


def a_gpus_threads_stay_on_its_numa_node(*_):
    for cpu in (1, 2, 3):
        Path(f"/sys/devices/system/cpu/cpu{cpu}/online").write_text("1")
    os.sched_setaffinity(0, range(4))
    node = mounting(
        "mount -t tmpfs none /sys/bus/pci/devices",
        "mkdir /sys/bus/pci/devices/0000:e0:00.0",
        "echo 2-3 >/sys/bus/pci/devices/0000:e0:00.0/local_cpulist",
    )

    def threads(sidecar):
        tasks = Path(f"/proc/{sidecar.pid}/task").iterdir()
        return {int(task.name): (task / "comm").read_text().strip() for task in tasks}

    for numa, cpus in [("auto", {2, 3}), ("off", {0, 1, 2, 3})]:
        with stand_in() as rig:
            sidecar = start(rig, "nixl", prefix=node, numa=numa, env={"UCX_TLS": "tcp,cuda_copy"})
            before = threads(sidecar)
            rig.rank(sidecar, "kv_producer", 0)
            new = {id: name for id, name in threads(sidecar).items() if id not in before}
            own = [id for id, name in new.items() if name.startswith(("nixl", "gpu"))]
            assert len(own) >= 2, new
            assert all(os.sched_getaffinity(id) == cpus for id in own), new
            assert all(
                len(os.sched_getaffinity(id)) == 4 for id in before if id in threads(sidecar)
            )


SCENARIOS = [
    auto_goes_through_host_slots_where_ucx_knows_of_no_gpudirect,
    rdma_goes_through_host_slots_where_the_kernel_refuses_gpu_memory,
    a_gpu_whose_trial_read_works_is_read_in_its_own_slots,
    a_gpu_whose_dma_buf_cannot_be_exported_goes_through_host_slots,
    cuda_ipc_is_kept_without_gpudirect_and_rdma_takes_over_where_it_fails,
    each_gpu_has_a_nic_of_its_own_unless_a_rule_names_another,
    doctor_shows_each_gpus_nic_and_a_transfer_over_it,
    doctors_transfer_uses_gpudirect_only_if_ucx_tls_allows_it,
]
