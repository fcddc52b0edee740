"""What `status`, `doctor --peer` and the log tell an operator who has only just started them."""

import json
from dataclasses import replace

import pytest

import kvferry as client
from harness import SMALL, Handoff, wait_for
from harness.operate import Scrape, doctor, kvferry, observed
from harness.reuse import engines, prompt

ROUTERS_ID = f"cmpl-___prefill_addr_127.0.0.1:8100___decode_addr_127.0.0.1:8200_{'0f' * 16}-0-12ab"


def test_without_a_socket_it_shows_each_of_this_users_sidecars(cluster):
    sidecars = [cluster.sidecar(transport="tcp") for _ in range(3)]
    # Its socket's file stays.
    dead = sidecars.pop()
    dead.kill()
    found = {one["socket"]: one for one in json.loads(kvferry("status", "--json").stdout)}
    text = kvferry("status").stdout
    assert dead.socket not in found
    for sidecar in sidecars:
        assert found[sidecar.socket]["address"] == sidecar.address
        assert f'socket "{sidecar.socket}"\nkvferry 0.1.0 at {sidecar.address}: ready' in text


def test_with_no_sidecar_it_says_so():
    run = kvferry("status", prefix=["unshare", "--user", "--map-root-user", "--net"])
    assert run.returncode == 1 and "no sidecar here" in run.stderr


def test_rows_fit_a_terminal_and_count_tokens(cluster):
    sidecar = cluster.sidecar(transport="tcp")
    names = {"model": "m" * 200, "engine_id": "prefill-" + "0" * 60}
    producer = cluster.attach(sidecar, "kv_producer", **names)
    consumer = cluster.attach(sidecar, "kv_consumer", **names | {"engine_id": "d" * 60})
    running, done = Handoff(producer, consumer, 200), Handoff(producer, consumer, 100)
    done.request_id, running.request_id = ROUTERS_ID, ROUTERS_ID + "\n"
    done.check_loaded(done.offer().load())
    running.offer(ready_tokens=64).load()
    wait_for(lambda: sidecar.status()["loads"] and sidecar.status()["leases"])
    text = kvferry("status", "--socket", sidecar.socket).stdout
    assert max(map(len, text.splitlines())) <= 80, text
    assert '-0-12ab": loaded' in text and "100 of 100 tokens" in text
    assert "64 of 200 tokens ready" in text and "reuse is off" in text


def test_status_and_the_log_say_whom_reuse_asks_and_what_it_has_saved(cluster):
    source, asker = engines(cluster)
    source.hand_off(asker, prompt(32))
    source.serve(shared := prompt(160))
    asker.sees(shared)
    assert asker.fetch(shared).valid_tokens == 160
    (rank,) = asker.sidecar.status()["ranks"]
    partner = {"engine_id": source.name, "addresses": [source.rank.address]}
    assert (rank["reuse"]["fetched_tokens"], rank["reuse"]["partners"]) == (160, [partner])
    text = kvferry("status", "--socket", asker.sidecar.socket).stdout
    assert "reuse is on: 160 tokens saved" in text and f'asks "{source.name}" at ' in text
    log = asker.sidecar.log()
    assert "reuse=true" in log and f'fetched_tokens=160 asks=["{source.name}"]' in log


def test_an_address_serves_as_a_source_and_what_is_none_is_named(cluster):
    source, asker = engines(cluster)
    source.serve(shared := prompt(64))
    asker.sees(shared, [source.rank.address])
    assert asker.fetch(shared, source.rank.address).valid_tokens == 64
    assert asker.lookup(shared, ["no port"]) == 0
    assert "no port" in asker.sidecar.status()["ranks"][0]["reuse"]["last_failure"]
    assert "no port" in asker.sidecar.log()


def test_prefills_time_makes_no_overlapped_load_slow(cluster):
    sidecar = observed(cluster, slow_load="1s")
    producer, consumer = (cluster.attach(sidecar, role) for role in ("kv_producer", "kv_consumer"))
    handoff = Handoff(producer, consumer, 100)
    handoff.ticket = client.new_ticket(producer.engine_id, [producer.address], 100, derive_from="r")
    future = handoff.offer(ready_tokens=0).load()
    waited = lambda: sum(one["seconds"]["wait_for_offer"] for one in sidecar.status()["loads"])  # noqa: E731
    wait_for(lambda: waited() > 1.5)
    producer.extend(handoff.request_id, handoff.source, 100)
    seconds = handoff.check_loaded(future).seconds
    own, scrape = sum(seconds.values()) - seconds["wait_for_offer"], Scrape(sidecar)
    assert scrape("load_seconds_sum") == pytest.approx(own, abs=1e-6)
    assert scrape("load_queue_seconds_sum") <= own + 1e-6
    assert scrape("phase_seconds_sum", phase="wait_for_offer") > 1.5
    assert (scrape("slow_total"), sidecar.status()["slow"]) == (0, [])
    assert "was slow" not in sidecar.log()


@pytest.mark.parametrize("peers_role", ["kv_producer", "kv_consumer"])
@pytest.mark.parametrize(
    ("changes", "verdict", "named"),
    [
        ({}, "ok", " can "),
        ({"model": "another"}, "fail", "the weights differ"),
        ({"settings": {"dtype": "fp8"}}, "fail", "the setting `dtype` differs"),
        ({"layout": replace(SMALL, format="other")}, "fail", "format differs"),
        ({"layout": replace(SMALL, block_tokens=32)}, "ok", " can "),
    ],
)
def test_doctor_compares_a_peers_engines_with_those_here(
    cluster, peers_role, changes, verdict, named
):
    here, there = cluster.sidecar(transport="tcp"), cluster.sidecar(transport="tcp")
    cluster.attach(there, peers_role)
    (own_role,) = {"kv_producer", "kv_consumer"} - {peers_role}
    cluster.attach(here, own_role, **changes)
    (finding,) = engine_findings("--socket", here.socket, "--peer", there.address)
    assert finding["verdict"] == verdict and named in finding["found"], finding


def test_doctor_says_when_no_engine_could_take_the_other_role(cluster):
    here, there = cluster.sidecar(transport="tcp"), cluster.sidecar(transport="tcp")
    verdicts = []
    for sidecar in (there, here, None):
        (finding,) = engine_findings("--socket", here.socket, "--peer", there.address)
        verdicts.append(finding["verdict"])
        if sidecar:
            cluster.attach(sidecar, "kv_producer")
    assert verdicts == ["note", "note", "warn"]


def engine_findings(*flags):
    findings = doctor("--no-transfer", "--transport", "tcp", *flags)
    return [one for one in findings if one["check"] == "engines"]


@pytest.mark.parametrize("allowed", [False, True])
def test_listening_beyond_loopback_with_no_peer_allowed_is_named(cluster, allowed):
    (host,) = cluster.network(1).hosts
    flags = {"peer_allow": f"{host.ip}/24"} if allowed else {}
    sidecar = cluster.sidecar(
        transport="tcp", listen=f"{host.ip}:7400", prefix=host.prefix, **flags
    )
    assert ("add --peer-allow" in sidecar.log()) != allowed
