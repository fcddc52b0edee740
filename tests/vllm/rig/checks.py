"""Running files of checks on one version of vLLM, in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

#: Each version, and the folder of this environment that has it, if it is not the installed one.
VERSIONS = {"0.32.0": None, "0.36.0": "newest"}


def run_checks(version, files, **more):
    env = os.environ | {"TEST_VLLM_VERSION": version, "VLLM_TARGET_DEVICE": "cpu", **more}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    if folder := VERSIONS[version]:
        env["PYTHONPATH"] = str(Path(sys.prefix) / folder)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", *files]
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1200)
    assert run.returncode == 0, run.stdout[-20_000:] + run.stderr[-5000:]
