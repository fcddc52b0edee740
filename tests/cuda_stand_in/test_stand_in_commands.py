"""`--device cuda`, with the stand-in driver. This proves nothing about hardware."""

import json
import os
import subprocess

from cuda_stand_in.library import Control
from cuda_stand_in.rig import MACHINE
from harness import BINARY, ROOT


def run(tmp_path, *command, **env):
    driver = Control(tmp_path)
    env = os.environ | {"UCX_NET_DEVICES": "lo"} | driver.env | env
    ran = subprocess.run([*MACHINE, *command], env=env, capture_output=True, text=True, timeout=240)
    assert driver.lines("violations") == []
    return ran, driver.lines("calls")


def test_the_demo_hands_off_between_gpu_pools(tmp_path):
    demo, calls = run(tmp_path, BINARY, "demo", "--device", "cuda", STAND_IN_VERSION="13010")
    assert demo.returncode == 0, demo.stderr
    assert "of GPU memory" in demo.stdout
    assert calls.count("cuMemcpyBatchAsync") > 2, "each sidecar makes one to try its GPU"
    assert "nixl, fabric cuda_ipc" in demo.stdout


def test_the_bench_measures_every_transport_between_gpu_pools(tmp_path):
    flags = "--device cuda --json --rounds 1 --tokens 100 --page-size 4KiB --staging-size 8MiB"
    bench, calls = run(tmp_path, BINARY, "bench", *flags.split())
    assert bench.returncode == 0, bench.stderr
    cases = json.loads(bench.stdout)["cases"]
    assert [case["transport"] for case in cases] == ["local", "tcp", "nixl"]
    assert calls.count("cuLaunchKernel") > 10


def test_without_a_gpu_the_demo_and_the_gpu_suite_fail_and_say_so(tmp_path):
    demo, _ = run(tmp_path, BINARY, "demo", "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    assert demo.returncode == 1
    assert "finds no usable GPU" in demo.stderr
    suite, _ = run(tmp_path, ROOT / "tests/gpu/run", CUDA_VISIBLE_DEVICES="")
    assert suite.returncode == 1
    assert "needs an NVIDIA GPU" in suite.stderr
