"""Sweeps every model family on each version of vLLM, in a process of its own.

families.toml names each family under its verdict, so one that stops being checked fails this test.
"""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

tomllib = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")

HERE = Path(__file__).parent


@pytest.mark.long
@pytest.mark.parametrize(("version", "folder"), [("0.32", None), ("0.36", "newest")])
def test_each_family_is_described_as_its_ranks_hold_it(tmp_path, version, folder):
    paths = [Path(sys.prefix) / folder] if folder else []
    paths += [HERE, HERE.parents[1] / "python"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}
    env |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CACHE_ROOT": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "rig.sweep", tmp_path / "verdicts.json"]
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1200)
    assert run.returncode == 0, run.stderr[-5000:]
    check(version, json.loads((tmp_path / "verdicts.json").read_text()))


def check(version, found):
    pins = tomllib.loads((HERE / "families.toml").read_text())
    expected = {}
    for table in pins["all"], pins.get(version, {}):
        expected |= {kind: verdict for verdict, kinds in table.items() for kind in kinds.split()}
    found = dict.fromkeys(expected, ("absent", "")) | found
    assert {kind: one for kind, one in found.items() if one[0] != expected.get(kind)} == {}
