"""The real binary on real verbs. The scenarios are in guest.py, and share one boot."""

from pathlib import Path

import pytest

from rdma import guest, machine


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    return machine.run(Path(guest.__file__), tmp_path_factory.mktemp("rdma"), timeout=3600)


@pytest.mark.parametrize("scenario", [scenario.__name__ for scenario in guest.SCENARIOS])
def test_on_soft_roce(console, scenario):
    print(console)
    assert f"passed: {scenario}" in console
    assert "no sidecar panicked" in console
