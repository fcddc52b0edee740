"""Logs and traces follow a request through both sidecars, and give nothing away."""

import fcntl
import json
import os
import re
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import Handoff, free_port, wait_for
from harness.operate import Scrape, observed
from kvferry.client.tokens import Tokens

FORGERY = 'x"}\n2030-01-01T00:00:00Z ERROR forged\r\x1b[2J\u2028'


def test_json_lines_carry_the_request_and_trace_through_both_sidecars(cluster):
    handoff = Handoff(*cluster.pair("tcp", log="kvferry=debug", log_format="json"), 100).offer()
    assert handoff.load(request_id="decode-1").result(30).status == "loaded"

    def spans():
        lines = "".join(sidecar.log() for sidecar in cluster.sidecars).splitlines()
        found = {
            one["span"]["name"]: one["span"] for one in map(json.loads, lines) if "span" in one
        }
        return found if len(found) == 3 else None

    found = wait_for(spans)
    assert {name: span["request_id"] for name, span in found.items()} == {
        "lease": handoff.request_id,
        "serve": "decode-1",
        "load": "decode-1",
    }
    assert len({span["trace_id"] for span in found.values()}) == 1


def test_json_lines_have_the_engine_id_as_it_was_given(cluster):
    sidecar = cluster.sidecar(transport="tcp", log_format="json")
    cluster.attach(sidecar, "kv_producer", engine_id="prefill-0").close()
    wait_for(lambda: "detached" in sidecar.log())
    lines = map(json.loads, sidecar.log().splitlines())
    assert [line["engine"] for line in lines if "engine" in line] == ["prefill-0"] * 2


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_log_that_nobody_reads_holds_up_no_load_and_no_exit(cluster, kind):
    if kind == "pipe":
        reader, writer = os.pipe()
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    else:
        reader, writer = (end.detach() for end in socket.socketpair())
    sidecar = observed(cluster, start=False, log="debug", log_format="json")
    sidecar.process = subprocess.Popen(sidecar.command(), stdout=writer, stderr=writer)
    os.close(writer)
    ranks = [cluster.attach(sidecar, role) for role in ("kv_producer", "kv_consumer")]

    def overflow():
        before = Scrape(sidecar)("log_lines_dropped_total")
        while Scrape(sidecar)("log_lines_dropped_total") == before:
            loads = [ranks[1].load(f"bad-{n}", None, [], [1]) for n in range(1000)]
            assert {load.result(30).reason for load in loads} == {"bad_ticket"}
        handoff = Handoff(*ranks, 100).offer()
        handoff.check_loaded(handoff.load())

    with open(reader) as log:
        overflow()
        notice = next(line for line in map(json.loads, log) if "lines" in line)
        assert "were dropped" in notice["message"] and notice["lines"] > 0
        overflow()
        sidecar.process.terminate()
        assert sidecar.process.wait(30) == 0


def test_a_warning_keeps_its_request_id_when_only_warnings_are_logged(cluster):
    handoff = Handoff(*cluster.pair("local", log="warn"), 16)
    handoff.load(ticket=None).result(30)
    assert re.search(f"{handoff.request_id}.*bad_ticket", handoff.consumer.sidecar.log())


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_no_log_holds_a_secret_or_a_forged_line(cluster, log_format):
    options = {"transport": "tcp", "log": "trace", "log_format": log_format}
    producer, consumer = (
        cluster.attach(cluster.sidecar(**options), role, engine_id=role + FORGERY, model=FORGERY)
        for role in ("kv_producer", "kv_consumer")
    )
    handoff = Handoff(producer, consumer, 100)
    handoff.request_id, handoff.token_ids = FORGERY, [987654321] * 100
    body = handoff.offer().ticket["kvferry"]
    for change in ({"addresses": [FORGERY]}, {"engine_id": FORGERY}, {"num_tokens": FORGERY}):
        assert handoff.load(ticket={"kvferry": body | change}).result(30).reason
    assert handoff.load(context=b"other").result(30).reason == "prompt_mismatch"
    assert [handoff.load().result(30).reason for _ in range(2)] == [None, "lease_gone"]
    digest = Tokens(handoff.token_ids).digest(100).compute()
    for sidecar in cluster.sidecars:
        sidecar.process.terminate()
        sidecar.process.wait(30)
        log = sidecar.log_path.read_bytes().decode()
        assert "forged" in log and not re.search(r"[\r\x1b]|^2030", log, re.M)
        for secret in (body["id"], "987654321", digest.hex(), str(list(digest))[1:30]):
            assert secret not in log
        if log_format == "json":
            assert all("forged" not in json.loads(line)["level"] for line in log.split("\n")[:-1])


@pytest.fixture
def collector():
    spans = []

    class Collector(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/v1/traces":
                spans.extend(body["resourceSpans"][0]["scopeSpans"][0]["spans"])
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def test_a_handoff_is_one_exported_trace(cluster, collector):
    endpoint, spans = collector
    handoff = Handoff(*cluster.pair("tcp", otlp_endpoint=endpoint, slow_load="1ms"), 100)
    future = handoff.load()
    wait_for(lambda: any(one["age_ms"] > 1 for one in handoff.consumer.sidecar.status()["loads"]))
    outcome = handoff.offer().check_loaded(future)
    wait_for(lambda: len(spans) == 3, "three spans")
    lease, load, serve = sorted(spans, key=lambda span: span["name"])
    assert lease["traceId"] == load["traceId"] == serve["traceId"]
    assert re.fullmatch("[0-9a-f]{32} [0-9a-f]{16}", f"{load['traceId']} {load['spanId']}")
    assert serve["parentSpanId"] == load["spanId"]
    assert int(load["startTimeUnixNano"]) < int(load["endTimeUnixNano"])
    attributes = {one["key"]: one["value"] for one in load["attributes"]}
    assert attributes["request_id"] == {"stringValue": handoff.request_id}
    assert attributes["valid_tokens"] == {"intValue": "100"}
    for phase, seconds in outcome.seconds.items():
        assert attributes[f"seconds.{phase}"] == {"doubleValue": pytest.approx(seconds)}
    assert attributes["peer"] == {"stringValue": handoff.producer.address}
    # It was slow, which is no error.
    assert "phase" in attributes and load["status"]["code"] == 0

    assert handoff.load(request_id="again").result(30).reason == "lease_gone"
    wait_for(lambda: len(spans) == 5, "two more")
    assert [span["status"]["code"] for span in spans[3:]] == [2, 2]


def test_an_absent_collector_costs_only_a_warning(cluster):
    ranks = cluster.pair("local", otlp_endpoint=f"http://127.0.0.1:{free_port()}")
    assert Handoff(*ranks, 100).offer().load().result(30).status == "loaded"
    wait_for(lambda: "spans are dropped" in ranks[0].sidecar.log())
