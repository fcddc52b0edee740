"""One `kvferry serve` process."""

import contextlib
import itertools
import os
import random
import re
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import kvferry

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("TEST_KVFERRY_BINARY", ROOT / "target/release/kvferry"))
#: Where each block of ports starts. All lie below the range from which the kernel picks.
_PORT_BLOCKS = range(15_000, 32_000, 200)


def wait_for(condition, what="a condition", timeout=30.0):
    """Polls until ``condition`` returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.005)
    return result


def _own_ports():
    """Goes round a block of ports that no other process of a test run hands out."""
    for first in random.SystemRandom().sample(_PORT_BLOCKS, len(_PORT_BLOCKS)):
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                # An abstract name belongs to the network namespace, as the ports do.
                claim.bind(f"\0kvferry-test-ports-{first}")
            except OSError:
                continue
            yield from itertools.cycle(range(first, first + _PORT_BLOCKS.step))


_ports, _ports_lock = _own_ports(), threading.Lock()


def free_port():
    """A port that stays free while nothing listens on it, as during a restart."""
    with _ports_lock:
        for port in itertools.islice(_ports, _PORT_BLOCKS.step):
            with socket.socket() as probe:
                try:
                    probe.bind(("127.0.0.1", port))
                except OSError:
                    continue
            return port
    raise AssertionError("no free port")


class Sidecar:
    """Keyword arguments become flags: ``lease_ttl="1s"`` is ``--lease-ttl 1s``.

    ``prefix`` goes before the command, such as ``["ip", "netns", "exec", NAME]``.
    """

    def __init__(self, folder, name, *, binary=BINARY, env=None, prefix=(), start=True, **flags):
        self.socket = str(Path(folder) / f"{name}.sock")
        self.log_path = Path(folder) / f"{name}.log"
        self.flags = {"listen": f"127.0.0.1:{free_port()}", **flags}
        self.address = self.flags.get("advertise", self.flags["listen"])
        if isinstance(self.address, list):
            self.address = next(iter(self.address), None)
        # The pages are made up, so a machine that swaps may have them.
        self.env = {**os.environ, "UCX_NET_DEVICES": "lo", "KVFERRY_TRUST_SWAP": "1", **(env or {})}
        self.binary, self.prefix = binary, list(prefix)
        self.process = None
        if start:
            self.start()

    def command(self):
        command = [*self.prefix, str(self.binary), "serve", "--socket", self.socket]
        for name, value in self.flags.items():
            for one in value if isinstance(value, list) else [value]:
                command += [f"--{name.replace('_', '-')}", str(one)]
        return command

    def start(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(self.command(), env=self.env, stdout=log, stderr=log)
        try:
            wait_for(self._answers, "the sidecar to start")
        except BaseException:
            self.kill()
            raise

    def _answers(self):
        assert self.process.poll() is None, f"the sidecar exited:\n{self.log()}"
        try:
            return self.status()["ready"]
        except kvferry.Error:
            return False

    def refusal(self):
        """Runs a sidecar that must not start, and returns what it printed."""
        run = subprocess.run(
            self.command(), env=self.env, capture_output=True, text=True, timeout=60
        )
        assert run.returncode in (1, 2), run
        return run.stderr

    @property
    def pid(self):
        return self.process.pid

    def status(self):
        return kvferry.status(self.socket, timeout=30)

    def cache(self):
        return self.status()["cache"]

    def paths(self):
        """The paths to all its peers, by transport and address."""
        paths = (path for peer in self.status()["peers"] for path in peer["paths"])
        return {(path["transport"], path["address"]): path for path in paths}

    def log(self):
        """All that the sidecar has logged so far, including what it had only queued."""
        wait_for(lambda: not self._is_logging(), "the log to be written")
        return self.log_path.read_text(errors="replace")

    def _is_logging(self):
        if self.process is None or self.process.poll() is not None:
            return False
        for stat in Path(f"/proc/{self.pid}/task").glob("*/stat"):
            with contextlib.suppress(OSError):
                if re.search(r"\(log\) [RD]", stat.read_text()):
                    return True
        return False

    def freeze(self):
        """Returns once every thread has stopped."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def terminate(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.log()

    def restart(self):
        self.kill()
        self.start()

    def busy(self):
        """What is not at zero."""
        status = self.status()
        names = ("leases", "loads", "holds", "slots_in_use", "slots_quarantined")
        return {name: status[name] for name in names if status[name]}

    def wait_idle(self, timeout=30.0):
        try:
            wait_for(lambda: not self.busy(), timeout=timeout)
        except AssertionError:
            raise AssertionError(f"{self.socket} still has {self.busy()}") from None
