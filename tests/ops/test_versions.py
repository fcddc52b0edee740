"""Ends that speak different protocol versions refuse each other by name."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import kvferry
from harness import Handoff
from harness.channels import open_channel


def test_a_client_of_another_version_is_refused(cluster, monkeypatch):
    monkeypatch.setattr("kvferry.client.link._VERSION", 99)
    with pytest.raises(kvferry.Error, match=r"version .* client speaks 99 .* sidecar speaks 1"):
        cluster.attach(cluster.sidecar(transport="tcp"), "kv_producer")


def first_field(body):
    return b"\x0a" + bytes([len(body)]) + body


def with_crc(body):
    return b"\xc5\x3e" + zlib.crc32(body).to_bytes(4, "little") + body


def test_every_call_from_a_peer_of_another_version_is_refused(cluster):
    version, words = b"\x08\x63", "producer's sidecar speaks 4 and the consumer's speaks 99"
    keyed = first_field(version)
    with open_channel(cluster.sidecar(transport="tcp").address) as channel:
        for method, request in (("Renew", keyed), ("Release", keyed), ("Slots", version)):
            call = channel.unary_unary(f"/kvferry.v1.Peer/{method}")
            for sent, expected in ((with_crc(request), words), (request, "not speak version 4")):
                with pytest.raises(grpc.RpcError) as error:
                    call(sent, timeout=30)
                assert expected in error.value.details()
        session = channel.stream_stream("/kvferry.v1.Peer/Session")
        for opening in (with_crc(first_field(keyed)), first_field(keyed)):
            (answer,) = session(iter([opening]), timeout=30)
            assert b"incompatible" in answer and words.encode() in answer


def test_a_call_of_this_version_counts_only_with_its_crc(cluster):
    key = b"\x08\x04" + b"\x12\x01e" + b"\x1a\x10" + bytes(16)
    with open_channel(cluster.sidecar(transport="tcp", lease_ttl="100ms").address) as channel:
        renew = channel.unary_unary("/kvferry.v1.Peer/Renew")
        assert renew(with_crc(first_field(key)), timeout=30) == with_crc(bytes([8, 100]))
        with pytest.raises(grpc.RpcError) as error:
            renew(first_field(key), timeout=30)
        assert error.value.code() == grpc.StatusCode.DATA_LOSS


@pytest.mark.parametrize("hello", [b"\x08\x01", with_crc(b"\x08\x01")], ids=["bare", "checked"])
def test_a_load_from_a_producer_of_another_version_names_both(cluster, hello):
    greet = grpc.unary_unary_rpc_method_handler(lambda *_: hello)
    service = grpc.method_handlers_generic_handler("kvferry.v1.Peer", {"Hello": greet})
    with ThreadPoolExecutor(1) as threads:
        other = grpc.server(threads, [service])
        address = f"127.0.0.1:{other.add_insecure_port('127.0.0.1:0')}"
        other.start()
        try:
            producer = cluster.sidecar(transport="tcp", advertise=address)
            consumer = cluster.sidecar(transport="tcp")
            ranks = cluster.attach(producer, "kv_producer"), cluster.attach(consumer, "kv_consumer")
            outcome = Handoff(*ranks, 16).load().result(30)
        finally:
            other.stop(None).wait()
    assert outcome.reason == "incompatible"
    assert "producer's sidecar speaks 1 and the consumer's speaks 4" in outcome.message


def test_a_ticket_of_another_version_is_refused(cluster):
    handoff = Handoff(*cluster.pair("local"), 16)
    handoff.ticket["kvferry"]["version"] = 2
    outcome = handoff.load().result(30)
    assert outcome.reason == "bad_ticket" and "has version 2" in outcome.message
