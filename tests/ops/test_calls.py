"""The Python client's calls that need no rank: they end in time, and name what went wrong."""

import subprocess
import sys

import pytest

import kvferry


def test_a_status_needs_no_grpcio(cluster):
    sidecar = cluster.sidecar(transport="tcp")
    program = (
        "import sys; sys.modules['grpc'] = None; import kvferry;"
        "print(kvferry.status(sys.argv[1])['address'])"
    )
    command = [sys.executable, "-c", program, sidecar.socket]
    assert subprocess.check_output(command, text=True, timeout=60).strip() == sidecar.address


def test_a_missing_sidecar_is_named(cluster):
    with pytest.raises(kvferry.Error, match=r"no sidecar answers at .*/missing"):
        kvferry.status(f"{cluster.folder}/missing")


def test_a_frozen_sidecar_costs_the_timeout_and_answers_after_its_thaw(cluster):
    sidecar = cluster.sidecar(transport="tcp")
    sidecar.freeze()
    with pytest.raises(kvferry.Error, match=r"the timeout of 0\.2 s has passed"):
        kvferry.status(sidecar.socket, timeout=0.2)
    sidecar.thaw()
    assert kvferry.status(sidecar.socket, timeout=30)["address"] == sidecar.address
