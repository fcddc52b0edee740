"""No expired, replayed, foreign or malformed ticket loads, and each gets its own reason."""

import json
import socket
from dataclasses import replace

import pytest

import kvferry
from harness import SMALL, Cluster, Handoff, fill, free_port, wait_for

STATUS = {"recompute": "recompute", "fail": "failed"}


@pytest.fixture(scope="module", params=["local", "nixl", "tcp"])
def ranks(request):
    with Cluster() as cluster:
        producer, consumer = cluster.pair(request.param)
        failing = cluster.attach(consumer.sidecar, "kv_consumer")
        yield cluster, producer, {"recompute": consumer, "fail": failing}


@pytest.fixture(params=STATUS)
def case(ranks, request):
    """An offered prompt, and a check that a load of it is refused before any byte is written."""
    cluster, producer, consumers = ranks
    handoff = Handoff(producer, consumers[request.param], 100, context=b"lora-a").offered()

    def refused(reason, **changes):
        outcome = handoff.load(**changes).result(30)
        assert (outcome.status, outcome.reason) == (STATUS[request.param], reason), changes
        assert outcome.valid_tokens == 0
        assert handoff.canary_lives()
        return outcome.message

    yield handoff, refused
    producer.release(handoff.ticket)
    cluster.wait_idle()
    handoff.released()


def changed(ticket, **fields):
    return {**ticket, "kvferry": {**ticket["kvferry"], **fields}}


def test_malformed_tickets_are_named_and_leave_the_lease_alone(case):
    handoff, refused = case
    good, deep, circular = handoff.ticket, [], []
    for _ in range(100_000):
        deep = [deep]
    circular.append(circular)
    junk = [None, {}, [], "", 7, {"do_remote_prefill": True}, json.dumps(good)[:40], object()]
    junk += [{"kvferry": value} for value in (None, [], "x", {})]
    junk += [{**good, "x": value} for value in (deep, circular, "y" * 300_000, {1, 2}, "\ud800")]
    junk += [{**good, "x": json.loads("[" * 40 + "]" * 40)}]
    for name in good["kvferry"]:
        junk.append({"kvferry": {k: v for k, v in good["kvferry"].items() if k != name}})
        junk += [changed(good, **{name: value}) for value in (None, True, {}, [], "", -1, 0, 1.5)]
    junk += [changed(good, num_tokens=n) for n in (1 << 40, 10**400, float("nan"), float("inf"))]
    junk += [
        changed(good, version=2),
        changed(good, addresses=[good["kvferry"]["addresses"][0]] * 2000),
    ]
    for address in (1, "127.0.0.1", "127.0.0.1:0", "127.0.0.1:70000", "::1:80", "a b:1", "x\n:1"):
        junk.append(changed(good, addresses=[address]))
    for ticket in junk:
        handoff.consumer.hold("held", ticket)
        handoff.consumer.release(ticket)
        assert "ticket" in refused("bad_ticket", ticket=ticket)
    assert handoff.load().result(30).status == "loaded"


def test_a_ticket_survives_added_keys_and_integers_turned_into_floats(case):
    handoff, _ = case
    ticket = json.loads(json.dumps(changed(handoff.ticket, later=[1])), parse_int=float)
    assert handoff.load(ticket={**ticket, "remote_host": None}).result(30).status == "loaded"
    handoff.check()


def test_another_prompts_ticket_writes_nothing_and_stays_good_for_its_own(case):
    handoff, refused = case
    tokens = handoff.token_ids
    for other in ([-1, *tokens[1:]], [*tokens[:-1], -1], tokens[:99], tokens[::-1], []):
        refused("prompt_mismatch", token_ids=other)
    for context in (b"", b"lora-b", b"lora-a\0"):
        refused("prompt_mismatch", context=context)
    for count in (99, 101, 1 << 24):
        refused("prompt_mismatch", ticket=changed(handoff.ticket, num_tokens=count))
    assert handoff.load(token_ids=[-1] * 100, cached_tokens=100).result(30).status == "loaded"
    assert handoff.load().result(30).status == "loaded"
    handoff.check()


def test_a_ticket_loads_once(case, ranks):
    handoff, refused = case
    assert handoff.load().result(30).status == "loaded"
    handoff.write_canary()
    refused("lease_gone")
    for consumer in ranks[2].values():
        again = consumer.load("again", handoff.ticket, handoff.target, handoff.token_ids, b"lora-a")
        assert again.result(30).reason == "lease_gone"


def test_an_address_answered_by_another_sidecar_or_by_nobody_is_named(case, ranks):
    handoff, refused = case
    stranger = ranks[0].sidecar(transport="tcp")
    ranks[0].attach(stranger, "kv_producer")
    refused("lease_gone", ticket=changed(handoff.ticket, addresses=[stranger.address]))
    refused("lease_gone", ticket=changed(handoff.ticket, engine_id="nobody"))
    nobody = f"127.0.0.1:{free_port()}"
    assert nobody in refused("peer_unreachable", ticket=changed(handoff.ticket, addresses=[nobody]))


def test_a_producer_cannot_load_and_a_consumer_cannot_offer(case):
    handoff, _ = case
    arguments = "r", handoff.ticket, handoff.source, handoff.token_ids, handoff.context
    outcome = handoff.producer.load(*arguments).result(30)
    assert (outcome.status, outcome.reason) == ("failed", "wrong_role")
    with pytest.raises(kvferry.Error, match="kv_consumer cannot offer"):
        handoff.consumer.offer(*arguments)


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        ({"layout": replace(SMALL, format="fp8_e4m3")}, ["format", "bfloat16", "fp8_e4m3"]),
        ({"layout": replace(SMALL, layers=2)}, ["layers", "has 3", "has 2"]),
        ({"layout": replace(SMALL, layers=4)}, ["layers", "has 3", "has 4"]),
        ({"layout": replace(SMALL, heads=4)}, ["heads", "has 2", "has 4"]),
        ({"layout": replace(SMALL, cell_bytes=64)}, ["cell_bytes", "128", "64"]),
        ({"model": "other-model"}, ["model", "test-model", "other-model"]),
    ],
)
def test_another_model_or_format_is_incompatible_with_both_values_named(ranks, ours, words):
    cluster, producer, consumers = ranks
    consumer = cluster.attach(consumers["fail"].sidecar, "kv_consumer", **ours)
    handoff = Handoff(producer, consumer, 100).offer()
    outcome = handoff.load().result(30)
    assert (outcome.status, outcome.reason) == ("failed", "incompatible")
    assert all(word in outcome.message for word in words), outcome.message
    assert handoff.canary_lives()
    assert handoff.released() == "released"


@pytest.mark.parametrize("transport", ["local", "nixl", "tcp"])
def test_an_expired_ticket_never_loads_its_refilled_blocks(cluster, transport):
    handoff = Handoff(*cluster.pair(transport, lease_ttl="200ms"), 100).offer()
    assert handoff.released() == "expired"
    fill(handoff.producer, SMALL.layers, handoff.source, seed=0)
    outcome = handoff.load().result(30)
    assert (outcome.reason, outcome.valid_tokens) == ("lease_gone", 0)
    assert "expired" in outcome.message
    assert handoff.canary_lives()
    assert handoff.offer().released() == "refused"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
def test_no_ticket_causes_a_connection_outside_the_allow_list(cluster, host):
    sidecar = cluster.sidecar(transport="tcp", peer_allow="127.0.0.2/32")
    consumer = cluster.attach(sidecar, "kv_consumer")
    with socket.create_server(("127.0.0.1", 0)) as bait:
        ticket = kvferry.new_ticket("e", [f"{host}:{bait.getsockname()[1]}"], 1)
        consumer.hold("held", ticket)
        consumer.release(ticket)
        assert (
            consumer.load("cached", ticket, [0], [1], cached_tokens=1).result(30).status == "loaded"
        )
        assert consumer.load("r", ticket, [0], [1]).result(30).reason == "peer_not_allowed"
        wait_for(lambda: sidecar.log().count("not delivered") == 2)
        sidecar.wait_idle()
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_consumer_outside_the_producers_allow_list_gets_nothing(cluster):
    producer = cluster.attach(
        cluster.sidecar(transport="tcp", peer_allow="127.0.0.2"), "kv_producer"
    )
    handoff = Handoff(
        producer, cluster.attach(cluster.sidecar(transport="tcp"), "kv_consumer"), 100
    )
    outcome = handoff.offered().load().result(30)
    assert outcome.reason == "peer_unreachable"
    assert "--peer-allow" in outcome.message
    assert handoff.canary_lives()
