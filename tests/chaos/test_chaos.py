"""The short form of the chaos run: each kind of fault, alone and in pairs, on each route."""

import subprocess
import sys
from pathlib import Path


def test_no_fault_causes_a_wrong_byte_a_late_write_a_hang_or_a_leak():
    command = [sys.executable, Path(__file__).parent, "--faults", "84", "--seed", "1"]
    assert subprocess.run(command).returncode == 0
