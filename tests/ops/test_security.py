"""Only peers that pass every check get bytes, and ranks reach only what is theirs."""

import contextlib
import grp
import os
import shutil
import socket
import ssl
import stat
from dataclasses import replace

import grpc
import pytest

import kvferry
from harness import SMALL, Handoff, wait_for
from harness.channels import open_channel
from harness.operate import Scrape, observed
from harness.pki import Authority

HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


@pytest.fixture
def ours(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def foreign(tmp_path):
    return Authority(tmp_path)


def between(cluster, producer, consumer, layout=SMALL, num_blocks=128):
    """Ranks on two new sidecars with these settings."""
    return [
        cluster.attach(observed(cluster, **options), role, layout, num_blocks)
        for options, role in ((producer, "kv_producer"), (consumer, "kv_consumer"))
    ]


@pytest.mark.parametrize(("transport", "cell_bytes"), [("tcp", 520), ("tcp", 8), ("nixl", 128)])
def test_pages_arrive_exact_under_tls(cluster, ours, transport, cell_bytes):
    options = ({"transport": transport, **ours.issue()} for _ in range(2))
    ranks = between(cluster, *options, replace(SMALL, cell_bytes=cell_bytes), 512)
    for tokens in (1, 8001):
        handoff = Handoff(*ranks, tokens).offer()
        outcome = handoff.load().result(60)
        assert (outcome.status, outcome.transport) == ("loaded", transport), outcome
        handoff.check()
    assert ("TLS does not cover" in ranks[0].sidecar.log()) == (transport == "nixl")


@pytest.mark.parametrize("tls", [False, True])
def test_tls_hides_pages_and_control_messages_from_the_path(cluster, ours, tls):
    producer, consumer = between(cluster, *(ours.issue() if tls else {} for _ in range(2)))
    proxy = cluster.proxy(producer.sidecar)
    proxy.record()
    handoff = Handoff(producer, consumer, 64, address=proxy.address).offer()
    assert handoff.load().result(30).status == "loaded"
    for secret in (producer.engine_id.encode(), handoff.expected[0, 0, 0].tobytes()):
        assert proxy.heard(secret) != tls


def test_a_tls_stream_that_breaks_keeps_its_intact_prefix(cluster, ours):
    producer, consumer = between(cluster, ours.issue(), ours.issue())
    proxy = cluster.proxy(producer.sidecar)
    proxy.stop_within_first_chunks()
    handoff = Handoff(producer, consumer, 2000, address=proxy.address).offer()
    future = handoff.load()
    wait_for(handoff.progress)
    proxy.refuse()
    outcome = future.result(30)
    assert outcome.reason == "peer_lost" and 0 < outcome.valid_tokens < 2000
    handoff.check(outcome.valid_tokens)


@pytest.mark.parametrize("case", ["no certificate", "foreign", "another name", "address"])
def test_a_consumer_that_fails_a_check_gets_no_byte(cluster, ours, foreign, case):
    named = {**ours.issue("DNS:kvferry.test"), "tls_name": "kvferry.test"}
    producer, consumer = {
        "no certificate": (ours.issue(), {}),
        "foreign": (ours.issue(), foreign.issue(trusting=ours)),
        "another name": (named, {**ours.issue("DNS:other.test"), "tls_name": "kvferry.test"}),
        "address": ({**ours.issue(), "peer_allow": "127.0.0.2"}, ours.issue()),
    }[case]
    handoff = Handoff(*between(cluster, producer, consumer), 100).offered()
    outcome = handoff.load().result(30)
    assert (outcome.reason, outcome.valid_tokens) == ("peer_unreachable", 0)
    assert handoff.canary_lives()
    sidecar, check = handoff.producer.sidecar, "address" if case == "address" else "tls"
    wait_for(lambda: "refused a connection" in sidecar.log())
    assert Scrape(sidecar)("refused_connections_total", check=check) >= 1
    assert len(sidecar.status()["leases"]) == 1, "nor could it release the lease"


@pytest.mark.parametrize("case", ["foreign", "another name", "address", "no TLS"])
def test_a_producer_that_fails_a_check_is_not_loaded_from(cluster, ours, foreign, case):
    producer, consumer = {
        "foreign": (foreign.issue(trusting=ours), ours.issue()),
        "another name": (ours.issue("IP:127.0.0.2"), ours.issue()),
        "address": ({}, {"peer_allow": "127.0.0.2"}),
        "no TLS": ({}, ours.issue()),
    }[case]
    handoff = Handoff(*between(cluster, producer, consumer), 100).offered()
    outcome = handoff.load().result(30)
    assert outcome.reason == ("peer_unreachable" if case == "no TLS" else "peer_not_allowed")
    assert ("--peer-allow" if case == "address" else "--tls-") in outcome.message
    assert handoff.canary_lives()


def connect(sidecar):
    host, port = sidecar.address.rsplit(":", 1)
    return socket.create_connection((host, int(port)), timeout=30)


@pytest.mark.parametrize("prefix", [b"", b"KVFERRY1"], ids=["control", "data"])
def test_both_kinds_of_connection_need_a_certificate_from_the_authority(
    cluster, ours, foreign, prefix
):
    sidecar = observed(cluster, **ours.issue())
    for identity, alert in ((None, "CERTIFICATE_REQUIRED"), (foreign.issue(), "UNKNOWN_CA")):
        context = ssl.create_default_context(cafile=ours.cert)
        if identity:
            context.load_cert_chain(identity["tls_cert"], identity["tls_key"])
        with connect(sidecar) as plain:
            plain.sendall(prefix)
            secure = context.wrap_socket(plain, server_hostname="127.0.0.1")
            with secure, pytest.raises(ssl.SSLError, match=alert):
                secure.recv(1)
    with connect(sidecar) as plain, contextlib.suppress(ConnectionResetError):
        plain.sendall(prefix + HTTP2)
        assert plain.recv(100)[:1] in (b"", b"\x15"), "at most a TLS alert"
    wait_for(lambda: Scrape(sidecar)("refused_connections_total", check="tls") == 3)


def test_rotated_certificates_are_used_and_a_half_written_one_is_not(cluster, ours, foreign):
    files = {**ours.issue(), "tls_ca": shutil.copy(ours.cert, f"{cluster.folder}/ca.crt")}
    producer, old = between(cluster, files, ours.issue())
    sidecar, successor = producer.sidecar, foreign.issue()
    shutil.copy(successor["tls_cert"], files["tls_cert"])
    wait_for(lambda: "keeping the previous certificates" in sidecar.log())
    assert Handoff(producer, old, 16).offer().load().result(30).status == "loaded"

    for name in ("tls_ca", "tls_key"):
        shutil.copy(successor[name], files[name])
    wait_for(lambda: "reloaded the certificates" in sidecar.log())
    for identity, status in ((foreign.issue(), "loaded"), (ours.issue(trusting=foreign), "failed")):
        consumer = cluster.attach(observed(cluster, **identity), "kv_consumer")
        assert Handoff(producer, consumer, 16).offer().load().result(30).status == status


def test_wrong_tls_settings_stop_the_start(cluster, ours):
    good = ours.issue()
    for change, words in [
        ({"tls_key": ours.issue()["tls_key"]}, "not a usable pair"),
        ({"tls_ca": good["tls_key"]}, "must hold PEM certificates"),
        ({"tls_cert": f"{cluster.folder}/missing"}, "cannot read --tls-cert"),
        ({"tls_ca": []}, "all of --tls-cert, --tls-key and --tls-ca"),
    ]:
        assert words in cluster.sidecar(start=False, **good | change).refusal()


def test_the_peer_port_has_no_worker_or_admin_call(cluster):
    sidecar = cluster.sidecar(transport="tcp")
    with open_channel(sidecar.address) as channel:
        assert channel.unary_unary("/kvferry.v1.Peer/Hello")(b"", timeout=30)
        for method in ("Worker/Attach", "Admin/Status", "Admin/Release", "Admin/Ping"):
            with pytest.raises(grpc.RpcError) as error:
                channel.unary_unary(f"/kvferry.v1.{method}")(b"", timeout=30)
            assert error.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_both_sockets_get_the_permissions_asked_for(cluster):
    group = 4242 if os.geteuid() == 0 else os.getgid()
    named = grp.getgrnam("daemon") if os.geteuid() == 0 else grp.getgrgid(os.getgid())
    for options, expected in [
        ({}, (0o660, os.getegid())),
        ({"socket_mode": "600", "socket_group": group}, (0o600, group)),
        ({"socket_group": named.gr_name}, (0o660, named.gr_gid)),
    ]:
        path = cluster.sidecar(transport="tcp", **options).socket
        for found in map(os.stat, (path, f"{path}.mem")):
            assert (stat.S_IMODE(found.st_mode), found.st_gid) == expected


def test_an_unknown_group_stops_the_start(cluster):
    assert "getent group" in cluster.sidecar(start=False, socket_group="no-such-group").refusal()


def test_a_rank_cannot_touch_another_engines_leases_or_loads(cluster):
    producer, consumer = cluster.pair("local")
    other = cluster.attach(producer.sidecar, "kv_both")
    handoff = Handoff(producer, consumer, 64).offered(ready_tokens=16)
    future, name = handoff.load(), handoff.request_id
    wait_for(handoff.progress)

    other.cancel(name)
    other.release(kvferry.new_ticket(producer.engine_id, [producer.address], 64))
    other.offer(name, handoff.ticket, [0, 1, 2, 3], handoff.token_ids)
    assert wait_for(other.poll_released)[0].cause == "refused"
    stolen = other.load(name, handoff.ticket, [0, 1, 2, 3], handoff.token_ids).result(30)
    assert (stolen.reason, stolen.valid_tokens) == ("lease_gone", 0)
    other.close()

    producer.extend(name, handoff.source, ready_tokens=64)
    assert future.result(30).status == "loaded"
    handoff.check()
    assert handoff.released() == "loaded"
