import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "vllm")]


@pytest.fixture(scope="session", autouse=True)
def namespace():
    """Some routers listen on every interface, and the manual's ports are fixed."""
    links = subprocess.check_output(["ip", "-brief", "link", "show", "up"], text=True)
    if [line.split()[0] for line in links.splitlines()] != ["lo"]:
        pytest.exit("this suite needs a network namespace of its own: scripts/test --routers", 1)


@pytest.fixture(scope="module")
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def folder(stack, tmp_path_factory):
    """Not pytest's folder, since a socket's path must be short. The logs end up in pytest's."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvf-")))
    kept = tmp_path_factory.mktemp("logs")
    stack.callback(lambda: [shutil.copy(log, kept) for log in folder.glob("*.log")])
    return folder
