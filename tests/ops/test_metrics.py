"""Metrics count what happened, with a fixed set of series."""

import re
from contextlib import closing

import kvferry
from harness import ROOT, SMALL, Handoff, wait_for
from harness.events import Publisher, relay_status, stored
from harness.operate import Scrape, observed

TOKEN_BYTES = SMALL.layers * SMALL.heads * SMALL.cell_bytes


def test_metrics_add_up_after_a_run_with_faults(cluster):
    far, near = observed(cluster), observed(cluster)
    producer = cluster.attach(far, "kv_producer")
    consumer = cluster.attach(near, "kv_consumer", on_load_failure="recompute")
    series = len(Scrape(near).samples)

    whole = Handoff(producer, consumer, 1024).offered()
    assert Scrape(far)("active_leases") == Scrape(far)("ranks") == 1
    assert whole.load(cached_tokens=256).result(30).status == "loaded"
    assert whole.released() == "loaded"
    scrape = Scrape(near)
    assert scrape("load_bytes_total", transport="tcp", fabric="tcp") == 768 * TOKEN_BYTES
    assert scrape("load_seconds_count", transport="tcp") == scrape("load_queue_seconds_count") == 1
    assert 0 < scrape("load_queue_seconds_sum") <= scrape("load_seconds_sum")

    assert whole.load().result(30).reason == "lease_gone"
    assert whole.load(ticket={"odd": "label"}).result(30).reason == "bad_ticket"
    proxy = cluster.proxy(far)
    proxy.stop_within_first_chunks()
    broken = Handoff(producer, consumer, 2000, address=proxy.address).offer()
    future = broken.load()
    wait_for(broken.progress)
    assert Scrape(near)("active_loads") == 1
    proxy.refuse()
    valid = future.result(30).valid_tokens
    proxy.open()
    assert broken.released() == "released"

    scrape = Scrape(near)
    assert scrape("loads_total") == 4
    for reason in ("lease_gone", "bad_ticket", "peer_lost"):
        assert scrape("loads_total", status="recompute", reason=reason) == 1
    assert scrape("load_tokens_total", fate="cached") == 256
    assert scrape("load_tokens_total", fate="loaded") == 768 + valid
    assert scrape("load_tokens_total", fate="recompute") == 1024 + 2000 - valid
    assert scrape("active_loads") == scrape("slots_in_use") == 0 < scrape("slots")
    assert len(scrape.samples) == series
    scrape = Scrape(far)
    assert scrape("leases_total", cause="loaded") == scrape("leases_total", cause="released") == 1
    assert scrape("lease_seconds_count") == 2


def test_relayed_events_are_counted_once_however_often_they_are_scraped(cluster):
    sidecar, source = observed(cluster), f"ipc://{cluster.folder}/source"
    events = kvferry.Events(source=source, publish=f"{source}-out", replay=f"{source}-replay")
    cluster.attach(sidecar, "kv_consumer", events=events)
    assert Scrape(sidecar)("event_sources_down") == 1
    with closing(Publisher(source, None)) as publisher:
        publisher.wait_subscribed()
        for batches in (1, 2):
            publisher.send(stored([batches]))
            relay_status(sidecar, batches=batches)
            for scrape in (Scrape(sidecar), Scrape(sidecar)):
                assert scrape("events_total", kind="batch") == scrape("event_blocks") == batches
                assert scrape("event_sources_down") == 0


def test_the_manual_dashboard_and_alerts_name_the_metrics_that_exist(cluster):
    scrape = Scrape(observed(cluster))

    def named(path):
        return set(re.findall(r"(?<![:\w])kvferry_[a-z_]+", (ROOT / path).read_text()))

    for path in ("deploy/monitoring/dashboard.json", "deploy/monitoring/alerts.yaml"):
        assert set() < named(path) <= {sample.name for sample in scrape.samples}
    documented = named("docs/reference/metrics.md")
    assert {name.removesuffix("_total") for name in documented} == scrape.families
