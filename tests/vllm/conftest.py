import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import Cluster

# This folder cannot be a package, since its name is vLLM's.
sys.path.insert(0, str(Path(__file__).parent))

from rig.fleet import Smol

pytest.register_assert_rewrite("rig.keeping", "rig.pair", "rig.reusing")

#: The files with real engines or schedulers that `scripts/test --vllm --quick` runs.
QUICK = {
    "test_engines_cache.py",
    "test_engines_handoff.py",
    "test_engines_reuse.py",
    "test_schedulers.py",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "long: scripts/test --quick leaves it out")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        name = item.path.name
        if name.startswith(("test_engines_", "test_schedulers")) and name not in QUICK:
            item.add_marker(pytest.mark.long)


@pytest.fixture(scope="session")
def stage(tmp_path_factory):
    """Gives the fleet that a function builds. One runs at a time, for lack of memory."""
    current = {}

    def show(build):
        if build not in current:
            stack.close()
            current.clear()
            # A fleet that did not start fails each of its tests at once.
            current[build] = None
            current[build] = build(stack, tmp_path_factory.mktemp("engines"))
        assert current[build], "these engines did not start; the first error says why"
        return current[build]

    with ExitStack() as stack:
        yield show


@pytest.fixture
def fleet(stage):
    fleet = stage(Smol)
    yield fleet
    try:
        fleet.wait_idle()
    finally:
        fleet.reset()


@pytest.fixture(scope="module")
def sidecar():
    with Cluster() as cluster:
        yield cluster.sidecar()
