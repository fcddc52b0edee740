"""`kvferry run`: a sidecar and an engine under one process."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import kvferry as client
from harness import BINARY, wait_for
from harness.operate import kvferry
from harness.pages import SMALL

#: Has a worker that ignores SIGTERM in a session of its own, and offers a ticket for each line.
ENGINE = f"""
import json, os, signal, subprocess, sys
import kvferry
from kvferry import Layout

signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
worker = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)
options = dict(engine_id="e", model="test-model", layout={SMALL!r}, num_blocks=8, timeout=0)
rank = kvferry.attach(role="kv_producer", **options)
rank.layer(0)[0] = 42
print(json.dumps([os.environ["KVFERRY_SOCKET"], os.getpid(), worker.pid]), flush=True)
for line in sys.stdin:
    if line.startswith("requests "):
        rank.report_progress(int(line.split()[1]))
        continue
    ticket = kvferry.new_ticket("e", [rank.address], 16)
    rank.offer(line, ticket, [0], [1] * 16)
    print(json.dumps(ticket), flush=True)
os._exit(3)
"""


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


class Run:
    def __init__(self, *flags):
        command = [BINARY, "run", "--transport", "tcp", *flags, "--", sys.executable, "-c", ENGINE]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, bufsize=0, start_new_session=True, **pipes)
        self.socket, self.engine, self.worker = json.loads(self.process.stdout.readline())

    def sidecar(self):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(self.socket)
            return probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)

    def status(self):
        try:
            return client.status(self.socket)
        except client.Error:
            return {"ready": False, "ranks": []}

    def report(self, requests):
        self.process.stdin.write(b"requests %d\n" % requests)
        wait_for(lambda: not requests or self.status()["ranks"][0]["requests"] == requests)

    def offer(self):
        self.process.stdin.write(os.urandom(8).hex().encode() + b"\n")
        return json.loads(self.process.stdout.readline())


@pytest.fixture
def run():
    runs = []
    yield lambda *flags: runs.append(Run(*flags)) or runs[-1]
    for one in runs:
        with one.process:
            one.process.kill()


@pytest.fixture
def load(cluster):
    consumer = cluster.attach(cluster.sidecar(transport="tcp"), "kv_consumer")

    def check(ticket):
        consumer.layer(0)[0] = 0
        outcome = consumer.load("r", ticket, [0], [1] * 16).result(30)
        assert outcome.status == "loaded" and (consumer.layer(0)[0] == 42).all(), outcome

    return check


def test_an_engine_finds_its_sidecar_outlives_it_and_leaves_nothing_behind(run, load):
    run = run()
    load(run.offer())
    first, address = run.sidecar(), run.status()["address"]
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: not is_alive(first) and run.status()["ranks"], "the engine to attach again")
    assert run.status()["address"] == address
    wait_for(lambda: run.offer() and run.status()["leases"], "the rank to notice")
    load(run.offer())

    second = run.sidecar()
    run.process.stdin.close()
    assert run.process.wait(30) == 3
    assert not any(map(is_alive, [second, run.engine, run.worker]))
    assert not Path(run.socket).parent.exists()


def test_sigterm_reaches_the_engine_only_once_its_leases_have_ended(run, load):
    run = run("--lease-ttl", "5m", "--drain-timeout", "5m")
    ticket = run.offer()
    wait_for(lambda: run.status()["leases"])
    run.process.terminate()
    os.killpg(run.process.pid, signal.SIGTERM)
    wait_for(lambda: not run.status()["ready"], "the drain")
    assert is_alive(run.engine)
    load(ticket)
    assert run.process.wait(30) == 7


def test_sigterm_waits_for_the_requests_that_the_engine_has_and_takes_their_offers(run, load):
    run = run("--lease-ttl", "5m", "--drain-timeout", "5m")
    run.report(2)
    run.process.terminate()
    wait_for(lambda: not run.status()["ready"], "the drain")
    load(run.offer())
    left = lambda: kvferry("drain", "--socket", run.socket).stdout  # noqa: E731
    wait_for(lambda: "left: 2" in left())
    assert is_alive(run.engine)
    run.report(0)
    assert run.process.wait(30) == 7


def test_a_request_that_never_ends_keeps_the_engine_only_until_the_deadline(run):
    run = run("--drain-timeout", "1500ms")
    run.report(1)
    run.process.terminate()
    assert run.process.wait(30) == 7


def test_a_frozen_sidecar_is_replaced_and_hears_of_the_engines_requests(run, load):
    run = run("--stall-timeout", "1s")
    run.report(3)
    first = run.sidecar()
    os.kill(first, signal.SIGSTOP)
    wait_for(lambda: not is_alive(first), "the sidecar to be killed", 90)
    wait_for(lambda: [one["requests"] for one in run.status()["ranks"]] == [3], "its successor")
    load(run.offer())


def test_a_lease_that_nobody_loads_keeps_the_engine_only_until_the_deadline(run):
    run = run("--lease-ttl", "5m", "--drain-timeout", "200ms")
    run.offer()
    run.process.terminate()
    assert run.process.wait(30) == 7


def test_sigkill_takes_the_sidecar_the_engine_and_its_workers_along(run, cluster):
    run = run("--socket", f"{cluster.folder}/run.sock")
    family = [run.sidecar(), run.engine, run.worker]
    run.process.kill()
    wait_for(lambda: not any(map(is_alive, family)), "all of them to end")


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["sh", "-c", 'test -S "$SGLANG_KVFERRY_SOCKET"'], 0),
        (["sh", "-c", "kill -KILL $$"], 137),
        (["/nowhere"], 127),
    ],
)
def test_the_exit_status_is_a_shells(command, status):
    assert kvferry("run", "--transport", "tcp", "--", *command).returncode == status


def test_the_sidecar_has_the_settings_of_flags_variables_and_the_file(cluster, tmp_path):
    (tmp_path / "a.toml").write_text('transport = "tcp"\nadvertise = ["localhost:1", "[::1]:2"]')
    env = {"KVFERRY_CONFIG": str(tmp_path / "a.toml"), "KVFERRY_LOG_FORMAT": "json"}
    engine = ["sh", "-c", f'cd / && {BINARY} status --json && echo "$KVFERRY_SOCKET" >&2']
    done = kvferry("run", "--socket", "s", "--", *engine, env=env, cwd=cluster.folder)
    status = json.loads(done.stdout)
    assert (status["transport"], status["address"]) == ("tcp", "localhost:1")
    assert '"advertise":"localhost:1,[::1]:2"' in done.stderr
    assert f"\n{cluster.folder}/s\n" in done.stderr


def test_no_engine_starts_without_its_own_sidecar(cluster):
    taken = cluster.sidecar(transport="tcp").socket
    done = kvferry("run", "--transport", "tcp", "--socket", taken, "--", "echo", "started")
    assert (done.returncode, done.stdout) == (1, "")
    assert "in use by a running sidecar" in done.stderr


def test_on_a_terminal_the_engine_reads_it_and_gets_one_interrupt():
    engine = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print(input().upper(), flush=True)
signal.sigwait([signal.SIGINT])
sys.exit(6 if signal.sigtimedwait([signal.SIGINT], 0.5) else 5)
"""
    keyboard, terminal = pty.openpty()
    run = [BINARY, "run", "--transport", "tcp", "--", sys.executable, "-c", engine]
    command = ["env", "--default-signal", "setsid", "--ctty", *run]
    process = subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE)
    try:
        os.write(keyboard, b"hello\n")
        assert process.stdout.readline() == b"HELLO\n"
        os.write(keyboard, b"\x03")
        assert process.wait(30) == 5
    finally:
        with process:
            process.kill()
        os.close(keyboard)
        os.close(terminal)


def test_the_python_client_needs_no_socket():
    engine = """
import kvferry
layout = kvferry.Layout(layers=1, heads=1, block_tokens=16, cell_bytes=8, format="bytes")
rank = kvferry.attach(
    engine_id="e", role="kv_producer", model="m", layout=layout, num_blocks=4, reuse=True
)
rank.share([0], range(16))
with kvferry.Finder(engine_id="e") as finder:
    while not finder.lookup(range(16), [kvferry.new_source("e", [rank.address])]).result().tokens:
        pass
print(kvferry.status()["ranks"][0]["engine_id"])
"""
    done = kvferry("run", "--transport", "tcp", "--", sys.executable, "-c", engine)
    assert (done.returncode, done.stdout) == (0, "e\n"), done.stderr
