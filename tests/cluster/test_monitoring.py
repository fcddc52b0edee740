"""Real Prometheus, promtool, grpcurl and buf, against the sidecar and the files that we ship."""

import json
import shutil
import subprocess
from urllib.error import URLError
from urllib.parse import urlencode

import pytest
import yaml

from harness import ROOT, Handoff, free_port, wait_for
from harness.operate import get, observed
from harness.pki import Authority

MONITORING = ROOT / "deploy/monitoring"


def test_every_alert_has_a_passing_test():
    subprocess.run(["promtool", "test", "rules", MONITORING / "alerts_test.yaml"], check=True)
    (group,) = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    tests = yaml.safe_load((MONITORING / "alerts_test.yaml").read_text())["tests"]
    fired = {c["alertname"] for test in tests for c in test["alert_rule_test"] if c["exp_alerts"]}
    assert fired == {rule["alert"] for rule in group["rules"]}


@pytest.fixture
def prometheus(cluster, tmp_path):
    """Scrapes two new sidecars. Yields a function that calls its API."""
    targets = [observed(cluster).flags["metrics"] for _ in range(2)]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(MONITORING / "alerts.yaml")],
        "scrape_configs": [{"job_name": "kvferry", "static_configs": [{"targets": targets}]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"

    def call(path, **parameters):
        try:
            status, body = get(f"http://{address}/api/v1/{path}?{urlencode(parameters)}")
        except URLError:
            return {}
        assert status in (200, 503), body
        return json.loads(body)["data"] if status == 200 else {}

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command = ["prometheus", *flags, f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            yield call
        finally:
            server.kill()


def test_prometheus_scrapes_a_run_with_faults_and_answers_every_query(cluster, prometheus):
    def query(expression):
        return prometheus("query", query=expression).get("result")

    wait_for(lambda: query("sum(kvferry_ready) == 2"), "the first scrapes", 120)
    far, near = cluster.sidecars
    producer = cluster.attach(far, "kv_producer")
    consumer = cluster.attach(near, "kv_consumer", on_load_failure="recompute")
    handoff = Handoff(producer, consumer, 1000).offer()
    assert [handoff.load().result(30).reason for _ in range(2)] == [None, "lease_gone"]
    handoff = Handoff(producer, consumer, 100).offered()
    assert handoff.load(context=b"other").result(30).reason == "prompt_mismatch"
    far.freeze()
    assert handoff.load().result(30).reason == "stalled"
    far.thaw()
    proxy = cluster.proxy(far)
    handoff = Handoff(producer, consumer, 256, address=proxy.address).offered()
    proxy.flip("data", 100_000)
    assert handoff.load().result(30).status == "loaded"

    for expression in [
        *(f'kvferry_loads_total{{reason="{r}"}} == 1' for r in ("stalled", "prompt_mismatch")),
        'kvferry_load_tokens_total{fate="recompute"} == 1200',
        'kvferry_leases_total{cause="loaded"} == 2',
        "kvferry_checksum_failures_total == 1",
        'kvferry_paths{transport="tcp", state="up"} > 0',
        'ALERTS{alertname="KvferryChecksumsFailing"}',
        'ALERTS{alertname="KvferryLoadsFailing"}',
    ]:
        wait_for(lambda e=expression: query(e), expression, 60)
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            expression = target["expr"].replace("$instance", ".*").replace("$__rate_interval", "5m")
            wait_for(lambda e=expression: query(e), expression)
    assert {rule["health"] for rule in prometheus("rules")["groups"][0]["rules"]} == {"ok"}


def test_grpcurl_lists_and_calls_the_services(cluster, tmp_path):
    def grpcurl(*arguments):
        return subprocess.check_output(["grpcurl", *map(str, arguments)], text=True, timeout=60)

    tls = Authority(tmp_path).issue()
    sidecar = cluster.sidecar(transport="tcp", **tls)
    local = ["-plaintext", f"unix://{sidecar.socket}"]
    peer = ["-cacert", tls["tls_ca"], "-cert", tls["tls_cert"], "-key", tls["tls_key"]]
    peer.append(sidecar.address)
    for door, services in ((local, ["Admin", "Events", "Worker"]), (peer, ["Peer"])):
        listed = [name for name in grpcurl(*door, "list").split() if "reflection" not in name]
        assert listed == ["grpc.health.v1.Health", *(f"kvferry.v1.{name}" for name in services)]
        assert json.loads(grpcurl(*door, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    assert "rpc Attach" in grpcurl(*local, "describe", "kvferry.v1.Worker")
    assert json.loads(grpcurl(*local, "kvferry.v1.Admin/Status"))["address"] == sidecar.address
    assert json.loads(grpcurl(*peer, "kvferry.v1.Peer/Hello"))["version"] == 4


def test_the_proto_check_passes_additions_and_fails_a_break_until_it_is_declared(tmp_path):
    for folder in ("proto", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / ".venv-tools").symlink_to(ROOT / ".venv-tools")
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "-q"], check=True)

    def passes_after(file, old, new):
        path = tmp_path / "proto" / file
        path.write_text(path.read_text().replace(old, new))
        subprocess.run([*git, "add", "proto"], check=True)
        subprocess.run([*git, "commit", "-qm", "Change"], check=True)
        return subprocess.run([tmp_path / "scripts/check-proto"]).returncode == 0

    admin = "kvferry/v1/admin.proto"
    assert passes_after(admin, "", "")
    assert passes_after(admin, "message Empty {}", "message Empty { bool added = 1; }")
    assert not passes_after(admin, "bool added = 1", "bool added = 2")
    assert not passes_after(admin, "// Does nothing.", "// A later commit does not hide it.")
    assert passes_after("BREAKS", "Worker 1,", "Worker 2: renumbered.\nWorker 1,")
