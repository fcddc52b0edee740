"""Ends that speak different protocol versions refuse each other by name."""

import grpc
import pytest

import kvferry
from harness import Handoff


def test_a_client_of_another_version_is_refused(cluster, monkeypatch):
    monkeypatch.setattr("kvferry.link._VERSION", 99)
    with pytest.raises(kvferry.Error, match=r"version .* client speaks 99 .* sidecar speaks 1"):
        cluster.attach(cluster.sidecar(transport="tcp"), "kv_producer")


def test_every_call_from_a_peer_of_another_version_is_refused(cluster):
    def first_field(body):
        return b"\x0a" + bytes([len(body)]) + body

    version, words = b"\x08\x63", "producer's sidecar speaks 2 and the consumer's speaks 99"
    keyed, sidecar = first_field(version), cluster.sidecar(transport="tcp")
    with grpc.insecure_channel(sidecar.address, [("grpc.enable_http_proxy", 0)]) as channel:
        for method, request in (("Renew", keyed), ("Release", keyed), ("Slots", version)):
            with pytest.raises(grpc.RpcError) as error:
                channel.unary_unary(f"/kvferry.v1.Peer/{method}")(request, timeout=30)
            assert words in error.value.details()
        session = channel.stream_stream("/kvferry.v1.Peer/Session")
        (answer,) = session(iter([first_field(keyed)]), timeout=30)
        assert b"incompatible" in answer and words.encode() in answer


def test_a_ticket_of_another_version_is_refused(cluster):
    handoff = Handoff(*cluster.pair("local"), 16)
    handoff.ticket["kvferry"]["version"] = 2
    outcome = handoff.load().result(30)
    assert outcome.reason == "bad_ticket" and "has version 2" in outcome.message
