"""The short form of the chaos run: each kind of fault, alone and in pairs, on each route."""

import subprocess
import sys
from pathlib import Path


def chaos(mix, faults):
    options = ["--mix", mix, "--faults", str(faults), "--seed", "1"]
    return subprocess.run([sys.executable, Path(__file__).parent, *options]).returncode


def test_no_fault_causes_a_wrong_byte_a_late_write_a_hang_or_a_leak():
    assert chaos("all", 117) == 0


def test_no_load_fails_while_only_connections_break():
    assert chaos("breaks", 48) == 0


def test_no_load_fails_while_one_of_two_paths_is_dead_slow_flapping_or_corrupting():
    assert chaos("paths", 33) == 0


def test_no_fault_makes_a_cache_give_a_wrong_byte():
    assert chaos("cache", 72) == 0
