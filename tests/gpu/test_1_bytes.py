"""Exact bytes on the routes that test_0_assumptions.py leaves."""

import subprocess
from dataclasses import replace

import pytest

from gpu.cases import convert_at_any_alignment, move_short_and_long
from gpu.exact import LONG, SHORT, move_exactly
from harness import BINARY

TRANSPORTS = ["local", "tcp", "nixl"]
DEVICES = [
    pytest.param((None, None), id="gpu-gpu"),
    pytest.param(("host", None), id="host-gpu"),
    pytest.param((None, "host"), id="gpu-host"),
    pytest.param(("cuda:0", "cuda:1"), id="two-gpus", marks=pytest.mark.needs("two GPUs")),
]


def test_short_and_long_pages_arrive_exact_over_tcp(rig):
    move_short_and_long(rig, "tcp")


@pytest.mark.parametrize("devices", DEVICES[1:])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_short_and_long_pages_arrive_exact(rig, note, request, transport, devices):
    outcome = move_short_and_long(rig, transport, devices=devices)
    if transport == "nixl":
        note(f"{request.node.callspec.id} goes over {outcome.fabric}")


@pytest.mark.parametrize("devices", DEVICES)
def test_checksums_agree_at_both_ends(rig, note, request, devices):
    ends = rig.ends("nixl", checksum="always")
    # Cells of 7 bytes give ranges that end in the middle of a word.
    for layout in (SHORT, LONG, replace(SHORT, cell_bytes=7)):
        outcome = move_exactly(*rig.ranks_on(ends, layout, 256, devices), 3777)
    for sidecar in ends:
        assert "did not match its checksum" not in sidecar.log()
    where = "the host" if outcome.fabric == "tcp" else "each pool's own device"
    note(f"{request.node.callspec.id} goes over {outcome.fabric}, with checksums on {where}")
    rig.wait_idle()


def test_the_kernel_moves_long_pages_too(rig):
    move_exactly(*rig.ranks_on(rig.ends("tcp", gpu_copy="kernel"), LONG, 256), 3777)


def test_layouts_convert_at_any_alignment_between_sidecars(rig):
    convert_at_any_alignment(rig, "auto")


@pytest.mark.parametrize("command", ["demo", "bench --rounds 3 --page-size 32KiB"])
def test_the_commands_run(rig, command):
    device = rig.gpu.split(":")[0]
    subprocess.run([BINARY, *command.split(), "--device", device], check=True, timeout=80)
