"""Runs commands in sessions of their own, so that whatever they leave behind can be seen."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import BINARY, wait_for


class Run:
    def __init__(self, folder, args, binary, env):
        self.folder = folder
        self.temp = folder / "t"
        self.temp.mkdir()
        env = {**os.environ, "UCX_NET_DEVICES": "lo", "TMPDIR": str(self.temp), **env}
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            self.process = subprocess.Popen(
                [binary, *args],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env={name: value for name, value in env.items() if value is not None},
                start_new_session=True,
            )

    @property
    def out(self):
        return (self.folder / "out").read_text()

    @property
    def err(self):
        return (self.folder / "err").read_text()

    def processes(self, subcommand=None):
        """The ids of its living processes, itself included."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                state, _, _, session = (entry / "stat").read_text().rsplit(") ", 1)[1].split()[:4]
                if int(session) != self.process.pid or state == "Z":
                    continue
                if subcommand is None or subcommand in (entry / "cmdline").read_text().split("\0"):
                    found.append(int(entry.name))
        return found

    def wait_until(self, condition, what):
        def met():
            assert self.process.poll() is None, self.err
            return condition()

        return wait_for(met, what, timeout=120)

    def leftovers(self):
        return [*self.processes(), *self.temp.iterdir()]

    def finish(self, code=0):
        """Waits for the exit, by which time everything must be gone."""
        assert self.process.wait(240) == code, self.out + self.err
        assert not self.leftovers()
        assert "panicked" not in self.err
        return self


@pytest.fixture
def start():
    """``start("bench --rounds 1", NAME="value")``, where a value of None unsets the variable."""
    runs = []

    def start(args, binary=BINARY, **env):
        runs.append(Run(Path(tempfile.mkdtemp(prefix="cli")), args.split(), binary, env))
        return runs[-1]

    yield start
    for run in runs:
        for pid in run.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        run.process.wait()
        shutil.rmtree(run.folder)
