"""A load uses every link to its producer, outlives any one of them, and goes back to it."""

import pytest

from harness import Handoff, wait_for
from harness.links import MIB, Linked, rate
from harness.network import LINKS, PORT

#: The ticket names the first, so the control connection starts there.
either_link = pytest.mark.parametrize("link", LINKS)


def other(link):
    (found,) = set(LINKS) - {link}
    return found


def break_link(pair, link, fault):
    """Returns what mends it."""
    if fault != "crawl":
        return pair.break_link(link, fault)
    pair.far.shape(link, "tbf rate 200kbit burst 4k latency 20ms")
    return lambda: pair.far.shape(link, rate(100))


def test_one_load_is_spread_over_both_links(cluster):
    pair = Linked(cluster, shape=rate(100))
    pair.load(16)
    shares = [pair.path(link)["bytes"] for link in LINKS]
    assert sum(shares) == 16 * MIB and min(shares) >= 4 * MIB
    assert all(pair.far.sent([link]) >= pair.path(link)["bytes"] for link in LINKS)


@either_link
def test_a_slow_link_gets_a_small_share(cluster, link):
    pair = Linked(cluster, shape=rate(200))
    pair.far.shape(link, rate(10))
    pair.load(24)
    assert pair.path(link)["bytes"] < pair.path(other(link))["bytes"] / 4


@either_link
@pytest.mark.parametrize("fault", ["reset", "silence", "crawl"])
def test_a_load_outlives_one_of_two_links_and_the_mended_link_is_used(cluster, fault, link):
    # The stall timeout is beyond every wait here, so it cannot be what saves the load.
    pair = Linked(cluster, shape=rate(100), stall_timeout="10m")
    handoff = pair.handoff(20)
    future = handoff.load()
    wait_for(lambda: all(pair.path(one)["bytes"] for one in LINKS), "both links to deliver")
    mend = break_link(pair, link, fault)
    assert not future.done(), "the fault came too late"
    # At a crawl, one chunk would take 20 s.
    handoff.check_loaded(future, timeout=15)
    if fault != "crawl":
        assert pair.path(link)["state"] == "down"
    handoff.write_canary()
    cluster.wait_idle()
    mend()
    pair.wait_state(link, "up", timeout=5)
    assert handoff.canary_lives()
    before = pair.path(link)["bytes"]
    wait_for(lambda: pair.load(4) and pair.path(link)["bytes"] > before, "the link's use", 5)


@pytest.mark.parametrize("route", ["tcp", "nixl-reads"])
@pytest.mark.parametrize("fault", ["reset", "silence"])
def test_control_messages_move_to_the_other_link(cluster, route, fault):
    pair = Linked(cluster, route, stall_timeout="10m")
    handoff = Handoff(pair.producer, pair.consumer, 1000).offer(ready_tokens=512)
    future = handoff.load()
    wait_for(lambda: handoff.progress() == 512, "the first tokens")
    break_link(pair, "front", fault)
    # Only a control message can tell the consumer of these tokens, and the producer of the end.
    pair.producer.extend(handoff.request_id, handoff.source, 1000)
    handoff.check_loaded(future)
    assert pair.metric("reconnects_total") >= 1


@pytest.mark.parametrize("route", ["tcp", "nixl-writes", "nixl-reads"])
@pytest.mark.parametrize("fault", ["reset", "silence"])
def test_a_load_starts_while_the_tickets_address_is_down(cluster, route, fault):
    pair = Linked(cluster, route)
    pair.load(1)
    break_link(pair, "front", fault)
    assert pair.producer.address == pair.far.address("front")
    pair.load(4)


def test_a_load_whose_links_are_all_cut_ends_with_its_intact_prefix(cluster):
    pair = Linked(cluster, shape=rate(50), stall_timeout="2s")
    handoff = pair.handoff(32)
    future = handoff.load()
    wait_for(handoff.progress, "some tokens to land")
    pair.far.cut()
    outcome = future.result(30)
    assert (outcome.status, outcome.reason) == ("recompute", "stalled"), outcome
    assert 0 < outcome.valid_tokens < handoff.tokens
    handoff.check(outcome.valid_tokens)


def test_an_advertised_address_outside_the_allow_list_is_never_dialled(cluster):
    far, near = cluster.network(2).hosts
    source = cluster.sidecar(transport="tcp", **far.listening_on(LINKS))
    sidecar = cluster.sidecar(
        transport="tcp", stall_timeout="2s", **near.flags | {"peer_allow": [far.ip, near.ip]}
    )
    ranks = cluster.attach(source, "kv_producer"), cluster.attach(sidecar, "kv_consumer")
    # Every dial of the second address would leave a mark in this table of the kernel's.
    near.run("ip neighbour flush dev fabric nud all")
    handoff = Handoff(*ranks, 2000).offered()
    handoff.check_loaded(handoff.load())
    # It must not be tried even when it is the only way left.
    far.cut(["front"])
    assert Handoff(*ranks, 2000).offered().load().result(30).status == "failed"
    assert near.run("ip -4 neighbour show dev fabric nud all") == ""

    near.run(f"bash -c ': </dev/tcp/{far.address('fabric').replace(':', '/')}'")
    assert near.run("ip -4 neighbour show dev fabric nud all"), "a dial would not have been seen"


@pytest.mark.parametrize("dead", ["refusing", "silent"])
@pytest.mark.parametrize("place", ["first", "last"])
def test_a_dead_address_of_a_name_is_passed_over(cluster, tmp_path, dead, place):
    far, near, nobody = cluster.network(3).hosts
    if dead == "silent":
        nobody.cut()
    hosts = [nobody, far] if place == "first" else [far, nobody]
    (tmp_path / "hosts").write_text("".join(f"{one.ip} prefill.test\n" for one in hosts))
    (tmp_path / "host.conf").write_text("multi on\n")
    near.run(*(f"mount --bind {tmp_path / name} /etc/{name}" for name in ("hosts", "host.conf")))
    assert nobody.ip in near.run("getent ahostsv4 prefill.test")
    # A dial that waited for the dead address would hold the load for as long as this.
    flags = {"transport": "tcp", "stall_timeout": "10m"}
    source = cluster.sidecar(**far.flags | flags | {"advertise": f"prefill.test:{PORT}"})
    sidecar = cluster.sidecar(**near.flags | flags)
    ranks = cluster.attach(source, "kv_producer"), cluster.attach(sidecar, "kv_consumer")
    handoff = Handoff(*ranks, 2000).offered()
    assert handoff.ticket["kvferry"]["addresses"] == [f"prefill.test:{PORT}"]
    handoff.check_loaded(handoff.load())
