"""Finds the GPU, picks the checks or the figures, keeps them within their time, and reports."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from gpu.find import can_change_user, gpu_names, has_imex_channel
from gpu.report import Report
from gpu.rig import Engines, Rig

#: "host" and "stand-in" are rehearsals, which say nothing about a GPU.
DEVICE = os.environ.get("TEST_KVFERRY_DEVICE", "cuda")
CASE_SECONDS = 90
# No case starts after this, so that a run ends within ten minutes whatever hangs.
SUITE_SECONDS = 540
REPORT = Report()
STARTED = time.monotonic()


def pytest_addoption(parser):
    parser.addoption("--figures", action="store_true", help="measure, in place of the checks")


def pytest_configure(config):
    usual = "gpu-figures.md" if config.getoption("figures") else "gpu-report.md"
    REPORT.path = Path(os.environ.get("TEST_KVFERRY_REPORT", usual)).resolve()
    config.addinivalue_line("markers", "figures: it runs with --figures, and only then")
    config.addinivalue_line(
        "markers", "needs(what): a key of `machine`, without which it cannot run"
    )
    if DEVICE == "stand-in":
        from cuda_stand_in import library, tensor

        folder = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder))
        os.environ.update(library.Control(folder).env, STAND_IN_IMEX="1")
        tensor.driver()


def machine(gpus):
    return {
        "a GPU": len(gpus) > 0,
        "two GPUs": len(gpus) > 1,
        "a real GPU": DEVICE == "cuda",
        "an IMEX channel": DEVICE == "stand-in" or (DEVICE == "cuda" and has_imex_channel()),
        "root, to become another user": can_change_user(),
    }


def pytest_collection_modifyitems(config, items):
    try:
        gpus = [] if DEVICE == "host" else gpu_names()
    except OSError as error:
        pytest.exit(str(error), 1)
    rehearsal = f"A rehearsal on {DEVICE} pools: no GPU ran."
    REPORT.subject = f"On {', '.join(gpus)}." if DEVICE == "cuda" else rehearsal
    has = machine(gpus)
    for item in list(items):
        is_wanted = bool(item.get_closest_marker("figures")) == config.getoption("figures")
        lacking = [mark.args[0] for mark in item.iter_markers("needs") if not has[mark.args[0]]]
        if is_wanted and lacking:
            REPORT.left_out.append(f"`{item.name}` needs {lacking[0]}")
        if lacking or not is_wanted:
            items.remove(item)
            config.hook.pytest_deselected(items=[item])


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
    engines.start()
    yield engines
    for engine in engines.values():
        engine.kill()


@pytest.fixture
def rig(engines):
    with Rig(engines, "host" if DEVICE == "host" else "cuda:0", DEVICE != "cuda") as rig:
        yield rig
    if DEVICE == "stand-in":
        violations = Path(os.environ["STAND_IN_DIR"], "violations")
        assert not violations.exists(), violations.read_text()


@pytest.fixture
def note():
    """Puts a figure in the report. No figure fails a case."""
    return REPORT.figures.append
