"""Runs the files of checks on each version of vLLM, in a process of its own."""

from pathlib import Path

import pytest
from rig.checks import VERSIONS, run_checks


@pytest.mark.parametrize("version", VERSIONS)
def test_the_connector_runs_under_the_real_scheduler(version):
    run_checks(version, Path(__file__).parent.glob("*_checks.py"))


@pytest.mark.long
@pytest.mark.parametrize("version", VERSIONS)
def test_the_real_caches_of_each_family_are_handed_off_and_reused(version):
    run_checks(version, [Path(__file__).with_name("families_on_stand_in.py")])
