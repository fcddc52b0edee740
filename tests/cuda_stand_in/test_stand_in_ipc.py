"""How one sidecar maps another's slots, on the stand-in. This proves nothing about hardware."""

import os
import uuid

import pytest

from cuda_stand_in.rig import RACK, mapped
from gpu.exact import READS, move_exactly
from harness import CANARY, Handoff, wait_for
from harness.operate import mounting
from harness.pki import Authority

OPEN = "cuIpcOpenMemHandle_v2"
INVALID_VALUE, OUT_OF_MEMORY, PEER_ACCESS_UNSUPPORTED = 1, 2, 217


def route(ranks):
    outcome = move_exactly(*ranks, 777)
    return outcome.transport, outcome.fabric


def reads(sidecar):
    """The copies that the sidecar itself has made out of another's slots since the last call."""
    return sidecar.driver.take_calls().count("cuMemcpyAsync")


@pytest.mark.parametrize("env", [{}, RACK], ids=["legacy", "fabric"])
@pytest.mark.parametrize("transport", ["auto", "nixl"])
def test_no_dead_producers_slots_stay_mapped(rig, transport, env):
    ends = rig.ends(transport, env=env)
    ranks = rig.ranks_on(ends, (0, 1))
    before = mapped(ends[1])
    for _ in range(4):
        assert route(ranks) == ("nixl", "nvlink")
        assert mapped(ends[1]) == before + 1
        ends[0].kill()
        # The next producer needs that memory, so it must come back with no further load.
        wait_for(lambda: mapped(ends[1]) == before, "the slots to be unmapped")
        wait_for(lambda: not ranks[0].attached, "the rank to notice")
        ends[0].start()
        wait_for(lambda: ranks[0].attached, "the rank to attach again")


def test_the_slots_are_mapped_once_and_not_for_each_read(rig):
    ends = rig.ends("auto")
    ranks = rig.ranks_on(ends, (0, 1))
    route(ranks)
    ends[1].driver.fail(OPEN, INVALID_VALUE)
    assert [route(ranks) for _ in range(3)] == [("nixl", "nvlink")] * 3
    assert (ends[1].driver.folder / "fail").exists(), "a handle was opened again"


@pytest.mark.parametrize("code", [OUT_OF_MEMORY, PEER_ACCESS_UNSUPPORTED])
@pytest.mark.parametrize("transport", ["auto", "nixl"])
def test_a_pair_of_gpus_returns_to_cuda_ipc_after_a_mapping_has_failed(rig, transport, code):
    ends = rig.ends(transport)
    ranks = rig.ranks_on(ends, (0, 1))
    ends[1].driver.fail(OPEN, code)
    wait_for(lambda: route(ranks) == ("nixl", "nvlink"), "CUDA IPC to be used again")
    assert f"{OPEN} failed" in ends[1].log()


def test_under_rdma_a_load_outlasts_one_failed_mapping(rig):
    ends = rig.ends("rdma")
    ranks = rig.ranks_on(ends, (0, 1))
    ends[1].driver.fail(OPEN, OUT_OF_MEMORY)
    assert route(ranks) == ("nixl", "nvlink")
    assert f"{OPEN} failed" in ends[1].log()


@pytest.mark.parametrize(
    ("transport", "env", "expected"),
    [
        ("auto", {}, ("tcp", "tcp")),
        ("nixl", {"UCX_PROTOS": "all", "UCX_TLS": "tcp,cuda"}, ("nixl", "tcp")),
        ("auto", READS, ("nixl", "shm")),
    ],
    ids=["no emulation", "emulation beside tcp", "emulation over shared memory"],
)
def test_slots_that_cannot_be_mapped_are_not_said_to_be(rig, transport, env, expected):
    ends = rig.ends(transport, env=env | {"STAND_IN_NO_PEERS": "1"})
    ranks = rig.ranks_on(ends, (0, 1))
    before = mapped(ends[1])
    assert route(ranks) == expected
    assert mapped(ends[1]) == before
    assert "PEER_ACCESS_UNSUPPORTED" in ends[1].log()


def test_ucx_maps_nothing_whatever_its_variables_say(rig):
    ends = rig.ends("nixl", env={"UCX_TLS": "all", "UCX_SHM_DEVICES": "all"})
    ranks = rig.ranks_on(ends, (0, 1))
    route(ranks)
    for sidecar in ends:
        assert "cuda_ipc/" not in sidecar.log() and "cuda_copy/" in sidecar.log()


def test_a_failed_read_is_made_again(rig):
    ends = rig.ends("rdma")
    ranks = rig.ranks_on(ends)
    route(ranks)
    ends[1].driver.fail("cuMemcpyAsync", INVALID_VALUE)
    assert route(ranks) == ("nixl", "cuda_ipc")
    assert "cuMemcpyAsync failed" in ends[1].log()


def test_a_read_in_flight_keeps_its_slot_and_the_mapping_past_the_producers_death(rig):
    ends = rig.ends("auto")
    ranks = rig.ranks_on(ends)
    before = mapped(ends[1])
    handoff = Handoff(*ranks, 16).offer()
    ends[1].driver.hold("hold-slots")
    future = handoff.load()
    ends[1].driver.wait_held()
    ends[0].kill()
    assert future.result(30).reason == "peer_lost"
    wait_for(lambda: not ends[1].paths(), "the paths to be closed")
    assert (mapped(ends[1]), ends[1].status()["slots_in_use"]) == (before + 1, 1)
    ends[1].driver.release()
    wait_for(lambda: mapped(ends[1]) == before, "the slots to be unmapped")
    assert ends[1].status()["slots_in_use"] == 0
    assert (handoff.received() == CANARY).all()


def test_cuda_ipc_needs_neither_nixl_nor_gpudirect(rig):
    for options in [{"nixl_library": "/nonexistent"}, {"env": {"UCX_TLS": "tcp,cma,cuda_ipc"}}]:
        assert route(rig.ranks_on(rig.ends("auto", **options), (0, 1))) == ("nixl", "nvlink")


def test_a_handle_that_names_other_memory_is_not_read(rig):
    ends = rig.ends("auto")
    ranks = rig.ranks_on(ends)
    (ends[1].driver.folder / "stranger").touch()
    assert route(ranks) == ("tcp", "tcp")
    assert "names other memory" in ends[1].log() and reads(ends[1]) == 0


def on_two_machines(rig, tmp_path, theirs, ours, **flags):
    """The producer has another boot id. In a user namespace, only VMM handles reach it."""
    rig.memory, boot_id = "fd", tmp_path / "boot_id"
    boot_id.write_text(f"{uuid.uuid4()}\n")
    elsewhere = mounting(f"mount --bind {boot_id} /proc/sys/kernel/random/boot_id")
    ends = [
        rig.sidecar(transport="auto", env=theirs, prefix=elsewhere, **flags),
        rig.sidecar(transport="auto", env=ours, **flags),
    ]
    return ends, rig.ranks_on(ends, (0, 1))


def test_two_machines_of_one_rack_read_over_multi_node_nvlink(rig, tmp_path):
    ends, ranks = on_two_machines(rig, tmp_path, RACK, RACK)
    assert route(ranks) == ("nixl", "mnnvl")
    assert reads(ends[1]) > 0


@pytest.mark.parametrize(
    "odd",
    [
        {},
        {"STAND_IN_CLIQUE": "7"},
        RACK | {"STAND_IN_CLIQUE": "8"},
        RACK | {"UCX_CUDA_IPC_ENABLE_MNNVL": "no"},
    ],
    ids=["no rack", "no channel", "another clique", "turned off"],
)
@pytest.mark.parametrize("step", [1, -1], ids=["producer", "consumer"])
def test_no_other_two_machines_claim_it(rig, tmp_path, odd, step):
    ends, ranks = on_two_machines(rig, tmp_path, *[odd, RACK][::step])
    assert route(ranks) == ("tcp", "tcp")
    assert reads(ends[1]) == 0
    assert ("has no IMEX channel" in ends[step < 0].log()) == (odd == {"STAND_IN_CLIQUE": "7"})


@pytest.mark.parametrize(("trusts", "fabric"), [("false", "tcp"), ("true", "mnnvl")])
def test_with_tls_multi_node_nvlink_must_be_trusted(rig, tmp_path, trusts, fabric):
    flags = Authority(rig.folder).issue("IP:127.0.0.1") | {"trust_fabric": trusts}
    _, ranks = on_two_machines(rig, tmp_path, RACK, RACK, **flags)
    assert route(ranks)[1] == fabric


@pytest.mark.parametrize(
    ("env", "expected"), [({}, "tcp"), (RACK, "nvlink")], ids=["legacy", "fabric"]
)
def test_pods_with_their_own_pids_need_an_imex_channel(rig, env, expected):
    rig.memory, user = "fd", ["--map-root-user"] if os.geteuid() else []
    pod = ["unshare", *user, "--pid", "--kill-child"]
    ends = [rig.sidecar(transport="auto", env=env, prefix=prefix) for prefix in (pod, [])]
    assert route(rig.ranks_on(ends, (0, 1)))[1] == expected
    assert ("hostPID" in ends[1].log()) == (expected == "tcp")
