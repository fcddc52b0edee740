"""Finds the GPU, keeps the suite within its time, and writes the report."""

import os
import time
from pathlib import Path

import pytest

from gpu.find import gpu_names
from gpu.report import Report
from gpu.rig import Engines, Rig

#: Rehearses the suite with host pools. It says nothing about a GPU.
ON_HOST = os.environ.get("TEST_KVFERRY_DEVICE") == "host"
CASE_SECONDS = 90
# No case starts after this, so that the suite ends within eight minutes whatever hangs.
SUITE_SECONDS = 420
REPORT = Report(Path(os.environ.get("TEST_KVFERRY_REPORT", "gpu-report.md")).resolve())
STARTED = time.monotonic()


def pytest_configure(config):
    config.addinivalue_line("markers", "gpus(count): the GPUs without which a case cannot exist")


def pytest_collection_modifyitems(config, items):
    try:
        gpus = [] if ON_HOST else gpu_names()
    except OSError as error:
        pytest.exit(str(error), 1)
    REPORT.subject = f"On {', '.join(gpus)}." if gpus else "A rehearsal on host pools: no GPU ran."
    for item in list(items):
        needs = max((mark.args[0] for mark in item.iter_markers("gpus")), default=0)
        if needs > len(gpus):
            items.remove(item)
            config.hook.pytest_deselected(items=[item])
            REPORT.left_out.append(f"`{item.name}` needs {needs} GPU{'s' * (needs > 1)}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    left = SUITE_SECONDS + 20 - (time.monotonic() - STARTED)
    item.add_marker(pytest.mark.timeout(max(1, min(CASE_SECONDS, left))))


def pytest_runtest_setup():
    if time.monotonic() - STARTED > SUITE_SECONDS:
        pytest.fail("not run: earlier cases used up the suite's time", pytrace=False)


def pytest_runtest_logreport(report):
    REPORT.add(report)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line("\n".join([*REPORT.figures, f"The report is {REPORT.path}"]))


@pytest.fixture(scope="session")
def engines():
    engines = Engines()
    yield engines
    for engine in engines.values():
        engine.kill()


@pytest.fixture
def rig(engines):
    with Rig(engines, "host" if ON_HOST else "cuda:0") as rig:
        yield rig


@pytest.fixture
def note():
    """Puts a figure in the report. No figure fails a case."""
    return REPORT.figures.append
