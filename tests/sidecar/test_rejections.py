"""Neither engine waits for a request that the other has turned away, or never got."""

import pytest

import kvferry
from harness import Cluster, Handoff, wait_for

#: Longer than any wait here.
TTL = "10m"


@pytest.fixture(scope="module", params=["local", "tcp"])
def pair(request):
    with Cluster() as cluster:
        yield cluster.pair(request.param, lease_ttl=TTL)
        cluster.wait_idle()


def derived(producer, consumer):
    handoff = Handoff(producer, consumer, 100)
    handoff.ticket = kvferry.new_ticket(
        producer.engine_id, [producer.address], 100, derive_from=handoff.request_id
    )
    return handoff


def age_ms(handoff):
    loads = handoff.consumer.sidecar.status()["loads"]
    return next(one["age_ms"] for one in loads if one["request_id"] == handoff.request_id)


@pytest.mark.parametrize("before_the_offer", [False, True])
def test_decodes_rejection_ends_a_lease_without_its_prompt(pair, before_the_offer):
    handoff = derived(*pair)
    if not before_the_offer:
        handoff.offered()
    handoff.consumer.reject(handoff.ticket)
    if before_the_offer:
        handoff.offer()
    assert handoff.released() == "released"
    assert "rejected its request" in handoff.load().result(30).message


def test_a_rejection_by_another_spares_a_load_that_has_begun(pair):
    witness, handoff = derived(*pair).offered(), derived(*pair).offered(ready_tokens=64)
    future = handoff.load()
    wait_for(handoff.progress)
    for one in (handoff, witness):
        one.consumer.reject(one.ticket)
    assert witness.released() == "released"
    handoff.producer.extend(handoff.request_id, handoff.source, 100)
    handoff.check_loaded(future)


@pytest.mark.parametrize("before_the_load", [False, True])
def test_prefills_rejection_ends_the_load(pair, before_the_load):
    handoff = derived(*pair)
    if before_the_load:
        handoff.producer.reject(handoff.ticket)
    future = handoff.load()
    handoff.producer.reject(handoff.ticket)
    outcome = future.result(30)
    assert outcome.reason == "lease_gone" and "will not prefill it" in outcome.message
    assert handoff.canary_lives()


@pytest.mark.parametrize("ticket", [None, "text", {"kvferry": {"id": 7}}])
def test_a_rejection_of_what_is_no_ticket_does_no_harm(pair, ticket):
    handoff = Handoff(*pair, 16)
    for rank in pair:
        rank.reject(ticket)
    handoff.check_loaded(handoff.offer().load())


def test_a_load_waits_through_a_long_step_but_not_for_an_engine_that_has_caught_up(cluster):
    sidecar = cluster.sidecar(transport="tcp", lease_ttl=TTL)
    consumer = cluster.attach(sidecar, "kv_consumer")
    engines = ("idle", "stepping", "in one step", "promising nothing")
    producers = {name: cluster.attach(sidecar, "kv_producer") for name in engines}
    for name, rank in producers.items():
        requests = int(name in ("stepping", "in one step"))
        rank.report_progress(requests, offers_on_arrival=name != "promising nothing")
    wait_for(lambda: sum(one["requests"] for one in sidecar.status()["ranks"]) == 2)
    handoffs = {name: derived(rank, consumer) for name, rank in producers.items()}
    handoffs["ordinary ticket"] = Handoff(producers["idle"], consumer, 100)
    for number, handoff in enumerate(handoffs.values()):
        handoff.target = list(range(8 * number, 8 * number + 7))
    futures = {name: handoff.load() for name, handoff in handoffs.items()}

    def has_given_up():
        producers["stepping"].report_progress(1, offers_on_arrival=True)
        return futures["idle"].done() and futures["stepping"].done()

    wait_for(has_given_up)
    wait_for(lambda: age_ms(handoffs["ordinary ticket"]) > 4000)
    for name in ("idle", "stepping"):
        assert "rejected its request or never got it" in futures[name].result().message
        # A request that does come late pins nothing.
        assert handoffs[name].offer().released() == "released"
    for name in ("in one step", "promising nothing", "ordinary ticket"):
        handoffs[name].offer().check_loaded(futures[name])
