"""A GPU's agents open no more than the host's, with the stand-in driver."""

import pytest

from cuda_stand_in.rig import HOST
from gpu.exact import move_exactly
from harness.network import NETWORK, PORT
from harness.pki import Authority
from harness.ports import hosts_of, listening


def two_on(rig, host, transport, tls, **flags):
    # Only these handles reach a sidecar in another user namespace.
    rig.memory = "fd"
    flags |= {"prefix": host.prefix, "peer_allow": NETWORK, "transport": transport}
    flags["env"] = {"UCX_TLS": tls, "UCX_NET_DEVICES": "all"}
    return [rig.sidecar(listen=f"{host.ip}:{PORT + n}", **flags) for n in range(2)]


@pytest.mark.parametrize(
    ("transport", "tls", "is_encrypted"),
    [
        ("auto", "all", False),
        ("auto", "all", True),
        ("auto", "tcp,cuda_copy,cuda_ipc", False),
        ("rdma", "all", False),
    ],
)
def test_cuda_ipc_needs_no_port(rig, transport, tls, is_encrypted):
    (host,) = rig.network(1).hosts
    flags = Authority(rig.folder).issue(f"IP:{host.ip}") if is_encrypted else {}
    ends = two_on(rig, host, transport, tls, **flags)
    for gpus, fabric in [((0, 0), "cuda_ipc"), ((0, 1), "nvlink")]:
        assert move_exactly(*rig.ranks_on(ends, gpus), 777).fabric == fabric
    assert listening(host.run) == [sidecar.address for sidecar in ends]


def test_auto_takes_tcp_between_a_host_and_a_gpu_without_trying_what_cannot_work(rig):
    ends = two_on(rig, rig.network(1).hosts[0], "auto", "all")
    for gpus in [(HOST, 0), (0, HOST)]:
        assert move_exactly(*rig.ranks_on(ends, gpus), 777).transport == "tcp"
    assert "a path is down" not in ends[1].log()


def test_under_nixl_a_gpus_ports_are_on_the_interface_of_listen(rig):
    (host,) = rig.network(1).hosts
    ends = two_on(rig, host, "nixl", "^cma", gpu_nics="all")
    before = listening(host.run)
    for gpus in [(0, 1), (HOST, 0)]:
        assert move_exactly(*rig.ranks_on(ends, gpus), 777).transport == "nixl"
    after = listening(host.run)
    assert len(after) > len(before) and hosts_of(after) == {host.ip}
