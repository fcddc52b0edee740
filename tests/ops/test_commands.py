"""`status --watch`, `release` and `doctor`."""

import json
import os
import subprocess

import pytest

from harness import BINARY, Handoff, free_port, operate
from harness.operate import kvferry
from harness.pki import Authority
from harness.routes import NO_GPU
from kvferry.client.ticket import new_ticket
from kvferry.client.tokens import Tokens


def test_watch_follows_a_sidecar_through_a_restart_and_ends_with_its_reader(cluster):
    handoff = Handoff(*cluster.pair("local"), 16).offered()
    sidecar = handoff.producer.sidecar
    command = [BINARY, "status", "--socket", sidecar.socket, "--json", "--watch", "20ms"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
        frames = map(json.loads, watch.stdout)
        assert next(frames)["leases"][0]["request_id"] == handoff.request_id
        sidecar.kill()
        assert any("error" in frame for frame in frames)
        sidecar.start()
        assert any(frame["ready"] for frame in frames)
    assert watch.returncode == 0


@pytest.mark.parametrize(
    "command",
    ["demo", "status", "status --json", "drain", "completions bash", "run --print-config", "help"],
)
def test_a_command_whose_reader_has_left_ends_quietly(cluster, command):
    env = {**os.environ, "KVFERRY_SOCKET": cluster.sidecar(transport="tcp").socket}
    reader, writer = os.pipe()
    os.close(reader)
    options = {"env": env, "stdout": writer, "stderr": subprocess.PIPE, "timeout": 120}
    run = subprocess.run([BINARY, *command.split()], **options)
    os.close(writer)
    assert (run.returncode, run.stderr) == (0, b"")


@pytest.mark.parametrize("form", ["argument", "standard input", "reply in a file"])
def test_release_ends_a_lease_through_any_sidecar(cluster, tmp_path, form):
    handoff = Handoff(*cluster.pair("tcp"), 16).offered()
    file, text = tmp_path / "reply.json", json.dumps(handoff.ticket)
    file.write_text(json.dumps({"kv_transfer_params": handoff.ticket}), "utf-16")
    argument = {"argument": text, "standard input": "-", "reply in a file": file}[form]
    run = kvferry("release", "--socket", handoff.consumer.sidecar.socket, argument, input=text)
    assert run.returncode == 0, run.stderr
    assert handoff.released() == "released"


def test_release_says_why_it_cannot(cluster):
    handoff = Handoff(*cluster.pair("local"), 16)
    producer = handoff.producer
    handoff.ticket = new_ticket(producer.engine_id, [producer.address], 16, derive_from="r")
    release = ["release", "--socket", producer.sidecar.socket]
    for ticket, words in [
        ("ticket", "not JSON"),
        ("{}", "bad_ticket"),
        (json.dumps(new_ticket("e", [f"127.0.0.1:{free_port()}"], 1)), "peer_unreachable"),
        (json.dumps(handoff.offered().ticket), "needs its prompt"),
    ]:
        run = kvferry(*release, input=ticket)
        assert run.returncode == 1 and words in run.stderr
    digest = Tokens(handoff.token_ids).digest(16).compute().hex()
    assert kvferry(*release, "--digest", digest, input=ticket).returncode == 0
    assert handoff.released() == "released"


def doctor(*flags, **options):
    return {one["check"]: one for one in operate.doctor("--no-transfer", *flags, **options)}


def test_doctor_ends_with_a_real_transfer_even_where_only_dev_shm_is_writable():
    *_, transfer = operate.doctor("--transport", "nixl", env=NO_GPU | {"TMPDIR": "/proc"})
    assert (transfer["check"], transfer["verdict"]) == ("transfer", "ok"), transfer
    assert transfer["found"].startswith("host: 16 MiB right, by nixl over ")
    assert "between machines its limit is" in transfer["found"]


@pytest.mark.parametrize(
    ("transport", "ours"), [("tcp", "auto"), ("nixl", "auto"), ("auto", "auto"), ("nixl", "nixl")]
)
def test_doctor_names_the_path_that_a_load_takes(cluster, transport, ours):
    producer = cluster.attach(cluster.sidecar(transport=transport), "kv_producer")
    findings = doctor("--peer", producer.address, "--transport", ours)
    assert {"nixl", "ucx", "rdma", "driver", "gpudirect", "memlock"} <= findings.keys()
    assert findings["nixl"]["found"].endswith("libnixl_capi.so")
    assert ("tcp/lo" in findings["ucx"]["found"]) == (ours == "nixl")
    consumer = cluster.attach(cluster.sidecar(transport=ours), "kv_consumer")
    outcome = Handoff(producer, consumer, 16).offer().load().result(30)
    assert findings["path"]["found"].endswith(f"{outcome.transport} over {outcome.fabric}")


def test_doctor_finds_each_fault_and_gives_its_fix(cluster, tmp_path):
    peer = cluster.sidecar(transport="tcp").address
    identity = Authority(tmp_path).issue()
    guarded = cluster.sidecar(transport="tcp", **identity).address
    for flags, env, check, fix in [
        ("--transport nixl --nixl-library /nowhere", {}, "nixl", "pip install"),
        ("--transport nixl", {"UCX_TLS": "nothing"}, "ucx", "UCX_TLS"),
        ("--gpu-nics 0=absent", {}, "settings", "choose among"),
        (f"--peer 127.0.0.1:{free_port()}", {}, "peer", "sidecar runs"),
        (f"--peer {peer}", {"KVFERRY_PEER_ALLOW": "127.0.0.2"}, "peer", "add its network"),
        (f"--peer {peer} --transport nixl", {}, "path", "--transport auto"),
        (f"--peer {guarded}", {}, "peer", "TLS"),
    ]:
        finding = doctor(*flags.split(), env=env)[check]
        assert finding["verdict"] == "fail" and fix in finding["fix"], finding

    file = tmp_path / "kvferry.toml"
    lines = [f'{key} = "{value}"\n' for key, value in {"lease_ttl": "1s", **identity}.items()]
    file.write_text("".join(lines))
    assert "mutual TLS" in doctor("--config", file, "--peer", guarded)["peer"]["found"]
    assert "fix:" in kvferry("doctor", "--peer", guarded).stdout
