"""For each way of being slow, the outcome, `status` and the log name the phase and the peer."""

import json
import re
import subprocess
import time
from dataclasses import replace

import pytest

import kvferry
from harness import BINARY, SMALL, Handoff, wait_for
from harness.links import MIB, Linked, rate
from harness.midway import MANY_CHUNKS, acquainted, midway, staged
from harness.operate import Scrape, observed
from harness.operate import kvferry as command
from harness.reuse import Engine, engines, prompt
from harness.routes import every_route

PHASES = {"connect", "wait_for_offer", "queue", "transfer"}
FLAGS = {"slow_load": "500ms", "stall_timeout": "30s", "log_format": "json"}


def longest(seconds):
    assert seconds.keys() == PHASES
    return max(seconds, key=seconds.get)


def slow_lines(sidecar, request_id=None):
    lines = [json.loads(line) for line in sidecar.log().splitlines() if " was slow" in line]
    return [line for line in lines if request_id in (None, line["span"]["request_id"])]


def spend(handoff, phase, seconds=1.0):
    """Waits until `status` has put this much of a running load down to a phase, and returns it."""

    def reached():
        loads = handoff.consumer.sidecar.status()["loads"]
        mine = (one for one in loads if one["request_id"] == handoff.request_id)
        return next((one for one in mine if one["seconds"][phase] >= seconds), None)

    return wait_for(reached, f"{seconds} s of {phase}")


def check_named(sidecar, request_id, outcome, phase, peer):
    assert longest(outcome.seconds) == phase, outcome
    status = sidecar.status()
    entry = status["recent"][0]
    assert entry == status["slow"][0]
    assert (entry["request_id"], entry["peer"]) == (request_id, peer)
    assert (entry["status"], entry["seconds"]) == (outcome.status, outcome.seconds)
    (line,) = slow_lines(sidecar, request_id)
    assert (line["phase"], line["peer"]) == (phase, peer)
    text = command("status", "--socket", sidecar.socket).stdout
    assert re.search(f'"{request_id}".*\\n.* from {peer}\\n +{phase} ', text), text


@pytest.mark.parametrize("transport", ["tcp", "nixl-writes"])
def test_a_slow_link_is_transfer(cluster, transport):
    pair = Linked(cluster, transport, rate(50), ["front"], **FLAGS | {"slow_load": "1s"})
    handoff = pair.handoff(12)
    outcome = handoff.check_loaded(handoff.load())
    check_named(pair.sidecar, handoff.request_id, outcome, "transfer", pair.producer.address)
    assert pair.sidecar.status()["recent"][0]["bytes"] == 12 * MIB


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_a_late_offer_is_wait_for_offer(cluster, transport):
    handoff = Handoff(*cluster.pair(transport, **FLAGS), 100)
    began = time.monotonic()
    future = handoff.load()
    assert spend(handoff, "wait_for_offer")["peer"] == handoff.producer.address
    outcome = handoff.offer().check_loaded(future)
    assert 1 <= sum(outcome.seconds.values()) <= time.monotonic() - began
    sidecar, peer = handoff.consumer.sidecar, handoff.producer.address
    check_named(sidecar, handoff.request_id, outcome, "wait_for_offer", peer)


def test_the_wait_for_a_growing_lease_is_wait_for_offer(cluster):
    handoff = Handoff(*cluster.pair("tcp", **FLAGS), 100).offered(ready_tokens=64)
    future = handoff.load()
    assert spend(handoff, "wait_for_offer")["valid_tokens"] > 0
    handoff.producer.extend(handoff.request_id, handoff.source, 100)
    assert longest(handoff.check_loaded(future).seconds) == "wait_for_offer"


@pytest.mark.parametrize("has_met", [False, True], ids=["first contact", "kept connection"])
def test_a_peer_that_is_frozen_at_the_start_is_connect(cluster, has_met):
    producer, consumer = cluster.pair("tcp", **FLAGS)
    peer = acquainted(cluster, producer, consumer).address if has_met else producer.address
    handoff = Handoff(producer, consumer, 100, address=peer).offered()
    producer.sidecar.freeze()
    future = handoff.load()
    spend(handoff, "connect")
    producer.sidecar.thaw()
    outcome = handoff.check_loaded(future)
    check_named(consumer.sidecar, handoff.request_id, outcome, "connect", peer)


@every_route
def test_a_peer_that_freezes_midway_is_connect(cluster, route):
    producer, consumer = cluster.pair(route, **MANY_CHUNKS | FLAGS)
    handoff, future, proxy = midway(cluster, producer, consumer)
    producer.sidecar.freeze()
    proxy.open()
    spend(handoff, "connect", sum(spend(handoff, "connect", 0)["seconds"].values()) + 2)
    producer.sidecar.thaw()
    outcome = handoff.check_loaded(future)
    check_named(consumer.sidecar, handoff.request_id, outcome, "connect", proxy.address)


def test_a_peer_that_stays_frozen_gets_one_line_too(cluster):
    producer, consumer = cluster.pair("tcp", **FLAGS | {"stall_timeout": "1s"})
    handoff = Handoff(producer, consumer, 100).offered()
    producer.sidecar.freeze()
    assert handoff.load().result(30).reason == "stalled"
    (entry,) = consumer.sidecar.status()["recent"]
    assert (entry["status"], entry["reason"]) == ("recompute", "stalled")
    assert (entry["peer"], longest(entry["seconds"])) == (producer.address, "connect")
    lines = consumer.sidecar.log().splitlines()
    (line,) = (json.loads(line) for line in lines if handoff.request_id in line)
    assert (line["peer"], line["phase"]) == (producer.address, "connect")


def test_a_full_queue_is_queue_and_its_lines_are_limited(cluster):
    pair = Linked(cluster, "tcp", rate(50), ["front"], **FLAGS)
    count, token_ids = 200, list(range(32))
    futures = []
    for number in range(count):
        ticket = kvferry.new_ticket(pair.producer.engine_id, [pair.producer.address], 32)
        blocks = [2 * number, 2 * number + 1]
        pair.producer.offer(f"req-{number}", ticket, blocks, token_ids)
        futures.append(pair.consumer.load(f"req-{number}", ticket, blocks, token_ids))
    assert {future.result(60).status for future in futures} == {"loaded"}
    assert longest(futures[-1].result().seconds) == "queue"

    status = pair.sidecar.status()
    assert (len(status["recent"]), len(status["slow"])) == (64, 16)
    ends = [one["ended_unix_ms"] for one in status["recent"]]
    assert ends == sorted(ends, reverse=True)
    queued = [one for one in status["recent"] if longest(one["seconds"]) == "queue"]
    assert len(queued) > 32 and {one["peer"] for one in queued} == {pair.producer.address}
    lines = [line for line in slow_lines(pair.sidecar) if line["phase"] == "queue"]
    assert {line["peer"] for line in lines} == {pair.producer.address}
    assert len(lines) < 10 < pair.metric("slow_total", kind="load", phase="queue")


def test_a_wait_for_the_producers_slots_is_queue(cluster):
    far = cluster.sidecar(transport="nixl-reads", staging_size="1MiB", **FLAGS)
    near = cluster.sidecar(transport="nixl-reads", **FLAGS)
    producer = cluster.attach(far, "kv_producer", num_blocks=2048)
    hog, consumer = (cluster.attach(near, "kv_consumer", num_blocks=2048) for _ in range(2))
    _, _, proxy = staged(cluster, producer, hog)
    handoff = Handoff(producer, consumer, 100).offered()
    future = handoff.load()
    assert spend(handoff, "queue")["peer"] == far.address
    proxy.open()
    assert longest(future.result(30).seconds) == "queue"


def test_of_two_producer_sidecars_the_slow_one_is_named(cluster):
    sidecars = [cluster.sidecar(transport="tcp", **FLAGS) for _ in range(3)]
    halves = replace(SMALL, tp_size=2)
    source = Engine(cluster, sidecars[:2], "kv_producer", halves, reuse=False)
    consumer = cluster.attach(sidecars[2], "kv_consumer")
    for late in (0, 1):
        handoff = Handoff(consumer, consumer, 64)
        handoff.ticket = kvferry.new_ticket(source.name, [one.address for one in source.ranks], 64)
        offer = (handoff.request_id, handoff.ticket, handoff.source, handoff.token_ids)
        source.ranks[1 - late].offer(*offer)
        future = handoff.load()
        spend(handoff, "wait_for_offer")
        source.ranks[late].offer(*offer)
        peer = sidecars[late].address
        check_named(sidecars[2], handoff.request_id, future.result(30), "wait_for_offer", peer)


def test_a_fetch_has_its_phases_and_its_peer(cluster):
    source, asker = engines(cluster, **FLAGS)
    token_ids = prompt(1024)
    source.serve(token_ids)
    asker.sees(token_ids, [source.source])
    proxy = cluster.proxy(source.sidecar)
    proxy.allow(data=0)
    named = [kvferry.new_source(source.name, [proxy.address])]
    future = asker.rank.fetch("fetch-1", asker.blocks_for(token_ids), token_ids, named)
    wait_for(lambda: any(one["seconds"]["transfer"] > 1 for one in asker.sidecar.status()["loads"]))
    proxy.open()
    assert future.result(30).valid_tokens == 1024
    check_named(asker.sidecar, "fetch-1", future.result(), "transfer", proxy.address)


def test_a_fetch_names_a_source_that_never_answers(cluster):
    source, asker = engines(cluster, lookup_timeout="600ms", **FLAGS)
    source.sidecar.freeze()
    outcome = asker.fetch(prompt(64), [source.source])
    assert (outcome.reason, longest(outcome.seconds)) == ("stalled", "connect")
    assert asker.sidecar.status()["recent"][0]["peer"] == source.sidecar.address


def test_quick_loads_are_listed_and_counted_and_not_logged(cluster):
    sidecar = observed(cluster, slow_load="1m")
    ranks = [cluster.attach(sidecar, role) for role in ("kv_producer", "kv_consumer")]
    handoff = Handoff(*ranks, 100).offer()
    seconds = handoff.check_loaded(handoff.load()).seconds
    refused = handoff.load(request_id="x" * 1000, ticket=None).result(30)
    assert refused.seconds == dict.fromkeys(PHASES, 0)

    status = json.loads(command("status", "--json", "--socket", sidecar.socket).stdout)
    assert status["recent"] == sidecar.status()["recent"]
    newest, oldest = status["recent"]
    assert (newest["reason"], newest["peer"]) == ("bad_ticket", "")
    assert len(newest["request_id"]) == 128
    assert (oldest["status"], oldest["reason"], oldest["seconds"]) == ("loaded", "", seconds)
    assert not status["slow"] and not slow_lines(sidecar)
    scrape = Scrape(sidecar)
    for phase in PHASES:
        assert scrape("phase_seconds_count", kind="load", phase=phase) == 1
        assert scrape("phase_seconds_sum", phase=phase) == pytest.approx(seconds[phase])
    assert scrape("load_seconds_sum") == pytest.approx(sum(seconds.values()))
    assert scrape("slow_total") == 0


def test_watch_shows_the_speed_of_each_path(cluster):
    pair = Linked(cluster, "tcp", rate(50), ["front"])
    watch = [BINARY, "status", "--socket", pair.sidecar.socket, "--watch", "500ms"]
    path = f"    tcp to {pair.producer.address}: up, "
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as watching:
        watching.stdout.readline()
        pair.load(12)
        speeds = []
        for line in watching.stdout:
            if line.startswith(f"{path}12 MiB, 0 B/s"):
                break
            speeds += map(float, re.findall(f"^{path}.*, ([0-9.]+) MiB/s", line))
    # The link carries 6 MiB/s, and bytes are counted a checked span at a time.
    assert 1 < max(speeds) < 12
