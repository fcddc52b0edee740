"""Addresses that swallow their dials do not keep a new, healthy peer waiting."""

import resource
import socket
from contextlib import ExitStack

import pytest

import kvferry
from harness import Handoff
from harness.crowd import TINY, wait_heard


@pytest.fixture
def silent_address():
    """Makes addresses whose connections are never answered."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as listeners:

        def make():
            listener = listeners.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
            return f"127.0.0.1:{listener.getsockname()[1]}"

        yield make


def test_a_new_peer_is_dialled_beside_more_silent_ones_than_there_is_room_for(
    cluster, silent_address
):
    producer, consumer = cluster.pair("tcp", TINY, stall_timeout="5m")
    other = cluster.attach(consumer.sidecar, "kv_consumer", TINY)
    stuck = []
    for n in range(40):
        ticket = kvferry.new_ticket("silent", [silent_address() for _ in range(32)], 1)
        stuck.append(other.load(f"r{n}", ticket, [n], [1]))
    wait_heard(other)

    healthy = Handoff(producer, consumer, 1).offer()
    healthy.check_loaded(healthy.load())
    assert not any(future.done() for future in stuck)


def test_a_wide_ticket_gets_to_its_one_live_sidecar(cluster, silent_address):
    producer, consumer = cluster.pair("tcp", TINY, stall_timeout="5m")
    addresses = [silent_address() for _ in range(40)]
    addresses.insert(20, producer.address)
    # Only the live sidecar can say that it does not know this engine.
    ticket = kvferry.new_ticket("unknown", addresses, 1)
    outcome = consumer.load("wide", ticket, [0], [1]).result(60)
    assert outcome.reason == "lease_gone" and producer.address in outcome.message
