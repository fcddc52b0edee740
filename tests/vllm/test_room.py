"""Runs room_on_stand_in.py, whose CUDA driver no other check's torch may find."""

import subprocess
from pathlib import Path

from rig.checks import run_checks

from harness import ROOT


def test_the_extensible_cache_leaves_the_sidecar_its_room():
    # Only the default suite's environment has the headers that the stand-in is built with.
    build = "from cuda_stand_in.library import build; print(build())"
    python = ROOT / ".venv/bin/python"
    folder = subprocess.check_output([python, "-c", build], cwd=ROOT / "tests", text=True).strip()
    checks = Path(__file__).with_name("room_on_stand_in.py")
    run_checks("0.36.0", [checks], TEST_STAND_IN=folder)
