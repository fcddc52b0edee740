"""Nothing listens but what was asked for, whatever the environment says.

Each host has two interfaces and loopback, and UCX is told nothing that a test does not name.
"""

import importlib.metadata
import json
import subprocess
from pathlib import Path

import pytest

from harness import BINARY, Handoff, wait_for
from harness.network import NETWORK, PORT
from harness.operate import doctor, kvferry
from harness.pki import Authority
from harness.ports import Recorder, hosts_of, listening, preload
from harness.routes import NO_GPU

METRICS = "127.0.0.1:9400"
#: What engines' environments have.
INHERITED = [
    {},
    {"UCX_TLS": "all", "UCX_NET_DEVICES": "all"},
    {"UCX_TLS": r"tcp,\tcp,tcp:aux,cma,cuda_copy", "UCX_NET_DEVICES": "front,fabric,lo"},
    {"UCX_TLS": "^cuda_ipc", "UCX_NET_DEVICES": "^lo", "UCX_MM_ERROR_HANDLING": "n"},
    {"NIXL_TELEMETRY_ENABLE": "y", "NIXL_TELEMETRY_EXPORTER": "prometheus"},
]
ONLY_TCP = {"UCX_TLS": "tcp,cuda_copy", "UCX_NET_DEVICES": "all"}


def bare(host, env=None):
    """A prefix that runs a command on the host with these variables, and not the harness's."""
    variables = [f"{name}={value}" for name, value in (env or {}).items()]
    return [*host.prefix, "env", "-u", "UCX_NET_DEVICES", *variables]


def start(cluster, host, env=None, port=PORT, **flags):
    usual = {"listen": f"{host.ip}:{port}", "peer_allow": NETWORK, "staging_size": "4MiB"}
    return cluster.sidecar(prefix=bare(host, env), **usual | flags)


def load(cluster, source, target):
    ranks = cluster.attach(source, "kv_producer"), cluster.attach(target, "kv_consumer")
    handoff = Handoff(*ranks, 2000).offered()
    outcome = handoff.check_loaded(handoff.load())
    return outcome.transport, outcome.fabric


def tls(cluster):
    return Authority(cluster.folder).issue("DNS:kvferry.test") | {"tls_name": "kvferry.test"}


@pytest.fixture
def tried_first(tmp_path):
    """NIXL by a path that does not look like its wheel's, which a process of its own then tries."""
    files = importlib.metadata.files("nixl-cu12")
    library = next(file for file in files if file.name == "libnixl_capi.so").locate()
    (tmp_path / "nixl").symlink_to(library.parent)
    return tmp_path / "nixl"


@pytest.mark.parametrize("env", [*INHERITED, ONLY_TCP], ids=str)
def test_auto_listens_only_where_it_was_told_and_keeps_shared_memory(cluster, env):
    here, there = cluster.network(2).hosts
    there.be_another_machine(cluster.folder)
    first = start(cluster, here, env, metrics=METRICS)
    second, far = start(cluster, here, env, PORT + 1), start(cluster, there, env)
    asked = sorted([first.address, second.address, METRICS]), [far.address]
    assert (listening(here.run), listening(there.run)) == asked
    within = ("tcp", "tcp") if env == ONLY_TCP else ("nixl", "shm")
    assert load(cluster, first, second) == load(cluster, second, first) == within
    assert load(cluster, first, far) == load(cluster, far, first) == ("tcp", "tcp")
    assert (listening(here.run), listening(there.run)) == asked
    assert "unused environment" not in first.log()
    assert ("UCX_TLS=tcp,cuda_copy" in first.status()["nixl"]) == (env == ONLY_TCP)


@pytest.mark.parametrize("apart", ["machine", "pod"])
def test_auto_takes_tcp_without_alarm_where_shared_memory_does_not_reach(cluster, apart):
    far, near = cluster.network(2).hosts
    if apart == "machine":
        far.be_another_machine(cluster.folder)
    else:
        far.prefix = [*far.prefix, "unshare", "--ipc"]
    source, target = start(cluster, far), start(cluster, near)
    for _ in range(2):
        assert load(cluster, source, target) == ("tcp", "tcp")
    assert [transport for transport, _ in target.paths()] == ["tcp"]
    assert "fallback" not in target.log() and "a path is down" not in target.log()


@pytest.mark.parametrize("transport", ["auto", "rdma", "tcp"])
def test_no_port_is_open_even_for_a_moment(cluster, tmp_path, tried_first, transport):
    (host,), recorder = cluster.network(1).hosts, Recorder(tmp_path)
    options = {"env": INHERITED[1] | NO_GPU | recorder.env, "nixl_library": tried_first}
    if transport == "rdma":
        refusal = start(cluster, host, transport="rdma", start=False, **options).refusal()
        assert "would go over TCP" in refusal
    else:
        start(cluster, host, transport=transport, **options)
    assert list(recorder.by_process().values()) == [{host.ip}]


def test_run_confines_its_sidecar_and_leaves_the_engine_its_variables(cluster):
    (host,) = cluster.network(1).hosts
    engine = ["sh", "-c", "ss -Hlntu; echo $UCX_TLS $UCX_NET_DEVICES >&2"]
    flags = ["--listen", f"{host.ip}:{PORT}", "--staging-size", "4MiB"]
    run = kvferry("run", *flags, "--", *engine, prefix=bare(host, INHERITED[1]))
    assert listening(lambda _: run.stdout) == [f"{host.ip}:{PORT}"]
    assert "NIXL is ready" in run.stderr and "all all" in run.stderr


def test_nixl_is_not_loaded_if_it_cannot_be_confined(cluster, tmp_path):
    source = """#include <pthread.h>
        #include <unistd.h>
        __attribute__((constructor)) void start(void) {
            pthread_t thread;
            pthread_create(&thread, 0, (void* (*)(void*))pause, 0);
        }"""
    (host,) = cluster.network(1).hosts
    sidecar = start(cluster, host, preload(tmp_path / "thread.so", source))
    assert listening(host.run) == [sidecar.address]
    assert "LD_PRELOAD" in sidecar.status()["nixl"]


@pytest.mark.parametrize("env", [INHERITED[0], INHERITED[1], INHERITED[3], ONLY_TCP], ids=str)
def test_nixl_listens_only_on_the_interface_of_listen_and_says_so(
    cluster, tmp_path, tried_first, env
):
    hosts, recorder = cluster.network(2).hosts, Recorder(tmp_path)
    options = {"transport": "nixl", "nixl_library": tried_first}
    hosts[0].be_another_machine(cluster.folder)
    ends = [start(cluster, host, env | recorder.env, **options) for host in hosts]
    # The consumer also opens an inbox for this.
    assert load(cluster, *ends) == ("nixl", "tcp")
    for host, sidecar in zip(hosts, ends, strict=True):
        assert hosts_of(listening(host.run)) == {host.ip}
        assert f"ports of its own at {host.ip}, " in sidecar.log()
        assert "read and write every pool" in sidecar.log()
    # Each has had a trial.
    assert list(recorder.by_process().values()) == [{host.ip} for host in hosts for _ in range(2)]


@pytest.mark.parametrize(
    ("listen", "env", "opened"),
    [
        (["127.0.0.9"], {}, ["127.0.0.1"]),
        (["10.77.1.50"], {}, ["10.77.1.1"]),
        (["10.77.9.1"], {}, ["10.77.1.1"]),
        (["[fd00::1]"], {}, ["fd00::1"]),
        (["10.77.1.1"], {"UCX_TCP_AF_PRIO": "inet6"}, ["10.77.1.1"]),
        (["10.77.8.1"], {}, ["10.77.8.1"]),
        (["10.77.1.1", "10.77.2.1"], {}, ["10.77.1.1", "10.77.2.1"]),
        (["10.77.1.1", "10.77.2.1"], {"UCX_NET_DEVICES": "fabric,lo"}, ["10.77.2.1"]),
        (["0.0.0.0"], {}, ["10.77.1.1", "10.77.2.1", "127.0.0.1"]),
        (["0.0.0.0"], {"UCX_NET_DEVICES": "fabric"}, ["10.77.2.1"]),
    ],
    ids=str,
)
def test_nixl_finds_the_interface_of_any_address_and_logs_where_it_really_listens(
    cluster, listen, env, opened
):
    (host,) = cluster.network(1).hosts
    host.run(
        "ip address add 10.77.1.50/24 dev front",
        "ip address add 10.77.9.1/24 dev front label front:1",
        "ip address add fd00::1/64 dev front nodad",
        "ip link add bridge0 up type bridge",
        "ip link add inner up master bridge0 type veth peer name outer",
        "ip link set outer up",
        "ip address add 10.77.8.1/24 dev bridge0",
    )
    wait_for(lambda: "state UP" in host.run("ip link show bridge0"), "the bridge")
    asked = [f"{address}:{PORT}" for address in listen]
    sidecar = start(cluster, host, env, transport="nixl", listen=asked, advertise="node.test:1")
    assert hosts_of(set(listening(host.run)) - set(asked)) == set(opened)
    assert f"ports of its own at {' '.join(opened)}, " in sidecar.log()


def test_nixl_does_not_use_an_interface_that_only_a_variable_names_and_says_why(cluster):
    hosts, env = cluster.network(2).hosts, {"UCX_NET_DEVICES": "fabric"}
    hosts[0].be_another_machine(cluster.folder)
    ends = [start(cluster, host, env, transport="nixl") for host in hosts]
    assert listening(hosts[0].run) == [ends[0].address]
    assert "give --listen an address on it" in ends[0].log()
    ranks = map(cluster.attach, ends, ("kv_producer", "kv_consumer"))
    outcome = Handoff(*ranks, 100).offered().load().result(30)
    assert outcome.reason == "transport_error" and "--listen" in outcome.message, outcome


@pytest.mark.parametrize("step", [1, -1], ids=["from-auto", "from-nixl"])
@pytest.mark.parametrize("has_tls", [False, True])
def test_auto_meets_nixl_on_the_ports_of_listen(cluster, step, has_tls):
    hosts, flags = cluster.network(2).hosts, tls(cluster) if has_tls else {}
    hosts[0].be_another_machine(cluster.folder)
    auto = start(cluster, hosts[0], **flags)
    ends = auto, start(cluster, hosts[1], transport="nixl", **flags)
    assert load(cluster, *ends[::step]) == ("tcp", "tcp")
    assert listening(hosts[0].run) == [auto.address]


@pytest.mark.parametrize("step", [1, -1], ids=["from-auto", "from-nixl"])
def test_auto_meets_nixl_over_shared_memory_within_a_host(cluster, step):
    ends = [cluster.sidecar(transport=name, staging_size="4MiB") for name in ("auto", "nixl")]
    assert load(cluster, *ends[::step]) == ("nixl", "shm")


def test_nixl_writes_over_tcp_where_shared_memory_has_only_messages(cluster):
    (host,), env = cluster.network(1).hosts, {"UCX_TLS": "^cma"}
    ends = [start(cluster, host, env, port, transport="nixl") for port in (PORT, PORT + 1)]
    assert load(cluster, *ends) == ("nixl", "tcp")


def test_a_producer_keeps_no_shared_memory_of_consumers_that_have_died(cluster):
    source = cluster.sidecar(staging_size="4MiB")

    def segments():
        maps = Path(f"/proc/{source.pid}/maps").read_text()
        return maps.count("/SYSV") + maps.count("ucx_shm")

    before, target = segments(), cluster.sidecar(staging_size="4MiB")
    assert load(cluster, source, target) == ("nixl", "shm")
    target.kill()
    wait_for(lambda: segments() == before, "its segments to be unmapped", timeout=60)


@pytest.mark.parametrize("trusts", [False, True])
def test_with_tls_auto_keeps_shared_memory_and_says_what_it_does(cluster, trusts):
    (host,), flags = cluster.network(1).hosts, tls(cluster)
    env = INHERITED[1] | {"KVFERRY_TRUST_FABRIC": str(trusts)}
    ends = [start(cluster, host, env, port, **flags) for port in (PORT, PORT + 1)]
    assert load(cluster, *ends) == ("nixl", "shm")
    assert listening(host.run) == [sidecar.address for sidecar in ends]
    log = ends[0].log()
    assert ("--trust-fabric would use them" in log, "TLS does not cover" in log) == (
        not trusts,
        trusts,
    )
    with open(f"/proc/{ends[0].pid}/maps") as maps:
        assert ("libuct_ib" in maps.read()) == trusts


def test_with_tls_auto_does_not_load_libfabric(cluster):
    sidecar = cluster.sidecar(nixl_backend="libfabric", **tls(cluster))
    assert "--trust-fabric" in sidecar.status()["nixl"]


@pytest.mark.parametrize("flags", [[], ["--trust-fabric"]], ids=str)
def test_run_and_doctor_take_trust_fabric(cluster, flags):
    given = [f"--{name.replace('_', '-')}={value}" for name, value in tls(cluster).items()] + flags
    run = kvferry("run", *given, "--", "true")
    assert run.returncode == 0, run.stderr
    assert ("--trust-fabric would use them" in run.stderr) == (not flags)
    (exposure,) = (one for one in doctor("--no-transfer", *given) if one["check"] == "exposure")
    assert ("--trust-fabric" in exposure["fix"]) == (not flags)


@pytest.mark.parametrize(
    ("flags", "opened"),
    [
        ("", []),
        ("--transport nixl", ["127.0.0.1"]),
        (f"--transport nixl --listen 10.77.2.2:{PORT}", ["10.77.2.2"]),
        (f"--transport nixl --peer 10.77.1.1:{PORT}", ["10.77.1.2", "127.0.0.1"]),
    ],
)
def test_doctor_opens_what_the_sidecar_would(cluster, tmp_path, flags, opened):
    (far, near), recorder = cluster.network(2).hosts, Recorder(tmp_path)
    if "--peer" in flags:
        start(cluster, far, transport="nixl")
    prefix = bare(near, {"UCX_NET_DEVICES": "all", "KVFERRY_PEER_ALLOW": NETWORK} | recorder.env)
    findings = doctor("--staging-size", "4MiB", *flags.split(), prefix=prefix)
    assert [one for one in findings if one["verdict"] == "fail"] == []
    # The sidecars of its transfer are on loopback.
    assert recorder.hosts() == {"127.0.0.1", *opened}
    (exposure,) = (one["found"] for one in findings if one["check"] == "exposure")
    assert (f"at {' '.join(opened)}, " if opened else "no port") in exposure


def test_the_demo_stays_on_loopback(cluster, tmp_path):
    (host,), recorder = cluster.network(1).hosts, Recorder(tmp_path)
    demo = kvferry("demo", prefix=bare(host, ONLY_TCP | recorder.env))
    assert demo.returncode == 0, demo.stderr
    assert "nixl, fabric tcp" in demo.stdout and "whoever reaches loopback" in demo.stdout
    assert recorder.hosts() == {"127.0.0.1"}


def test_the_bench_stays_on_the_interfaces_between_its_machines(cluster, tmp_path):
    (far, near), recorder = cluster.network(2).hosts, Recorder(tmp_path)
    env, address = ONLY_TCP | recorder.env, f"{far.ip}:{PORT}"
    command = [*bare(far, env), BINARY, "bench", "--serve", address, "--peer-allow", NETWORK]
    with subprocess.Popen(command) as server:
        try:
            wait_for(lambda: listening(far.run), "the server")
            flags = "--json --rounds 1 --tokens 16 --page-size 4KiB --staging-size 4MiB"
            bench = kvferry("bench", "--connect", address, *flags.split(), prefix=bare(near, env))
        finally:
            server.terminate()
    assert [case["transport"] for case in json.loads(bench.stdout)["cases"]] == ["tcp", "nixl"]
    assert f"whoever reaches the interface that leads to {address}" in bench.stderr
    assert recorder.hosts() == {far.ip, near.ip}
