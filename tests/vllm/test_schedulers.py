"""Runs scheduler_checks.py and reuse_checks.py on each version of vLLM, in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("version", "folder"), [("0.32.0", None), ("0.36.0", "newest")])
def test_the_connector_runs_under_the_real_scheduler(version, folder):
    env = os.environ | {"TEST_VLLM_VERSION": version, "VLLM_TARGET_DEVICE": "cpu"}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    if folder:
        env["PYTHONPATH"] = str(Path(sys.prefix) / folder)
    checks = [str(path) for path in Path(__file__).parent.glob("*_checks.py")]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", *checks]
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1200)
    assert run.returncode == 0, run.stdout[-20_000:] + run.stderr[-5000:]
