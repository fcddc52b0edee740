"""Flags, variables and the file agree, and are read as people write them."""

import re
import subprocess

import pytest

from harness import ROOT, Handoff, free_port
from harness.operate import kvferry, observed, page

CLEAN = """\
# A node's sidecar
socket = "/run/kvferry/kvferry.sock"
socket_mode = "660"
listen = "127.0.0.1:7400"
transport = "tcp"
lease_ttl = "90s"
staging_size = "1GiB"
peer_allow = ["127.0.0.0/8", "::1/128"]
"""


@pytest.fixture
def settings(tmp_path):
    def run(content, *flags, **env):
        file = tmp_path / "kvferry.toml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return kvferry("serve", "--config", file, "--print-config", *flags, env=env)

    return run


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.replace("'", "\u2019").encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.replace(" = ", "\u00a0=\t"),
        CLEAN.replace('"tcp"', "\u201cTCP\u201d"),
        CLEAN.replace("lease_ttl", "lease-ttl"),
        CLEAN.replace("lease_ttl", "KVFERRY_LEASE_TTL"),
        CLEAN.replace('["127.0.0.0/8", "::1/128"]', '"127.0.0.0/8, ::1"'),
        CLEAN.replace("127.0.0.1", "[127.0.0.1]"),
        *(CLEAN.replace('"660"', mode) for mode in ["660", "0o660", '"0660"']),
        *(CLEAN.replace("90s", ttl) for ttl in ["1m 30s", "1.5m", "1.5M", " 90 seconds "]),
        *(CLEAN.replace("1GiB", size) for size in ["1Gi", "1 gib", "1024MiB", "1073741824"]),
        *(CLEAN.replace("1GiB", size) for size in ["+1073741824 Bytes", ".1073741824e10"]),
        *(CLEAN.replace('"1GiB"', size) for size in ["1_073_741_824", '"1.073741824 GB"']),
    ],
    ids=lambda _: "",
)
def test_a_file_saved_or_typed_another_way_gives_the_same_settings(settings, content):
    clean = settings(CLEAN).stdout
    assert 'staging_size = "1073741824"' in clean and 'lease_ttl = "1m 30s"' in clean
    run = settings(content)
    assert run.stdout == clean, run.stderr


@pytest.mark.parametrize(
    "content",
    [CLEAN.encode("utf-16-be"), CLEAN.encode("utf-16") + b"\n", CLEAN.replace("lis", "\u200blis")],
    ids=["UTF-16 with no mark", "two encodings", "an invisible character"],
)
def test_a_file_that_is_not_plain_text_says_how_to_save_it(settings, content):
    run = settings(content)
    assert run.returncode == 1 and "save the file as UTF-8" in run.stderr, run.stderr


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("lease_ttl", "lease_tll", ["line 6", '"lease_tll"', 'nearest is "lease_ttl"']),
        ("staging_size", "staging", ['nearest is "staging_size"']),
        ('"90s"', "90", ["line 6", "with its unit"]),
        ('"90s"', "90s", ["line 6", "in quotes"]),
        ('"90s"', '["90s", "1s"]', ["one value"]),
        ("1GiB", "1,024 MiB", ["line 7", "comma"]),
        ('"tcp"', '"udp"', ["line 5", "auto, nixl, rdma, tcp"]),
        ("127.0.0.1:7400", "::1:7400", ["[::1]:7400"]),
        ("# A node's sidecar", "[serve]", ["remove the line [serve]"]),
        ("# A node's sidecar", 'lease-ttl = "1s"', ["set twice"]),
    ],
)
def test_a_wrong_or_ambiguous_file_names_the_cause(settings, old, new, words):
    run = settings(CLEAN.replace(old, new))
    assert run.returncode == 1
    assert all(word in run.stderr for word in ["kvferry.toml", *words]), run.stderr


def test_flags_win_over_variables_and_variables_over_the_file(settings):
    env = {"KVFERRY_LEASE_TTL": "2s", "KVFERRY_PEER_ALLOW": "127.0.0.2"}
    shown = settings(CLEAN, **env).stdout
    assert 'lease_ttl = "2s"' in shown and 'peer_allow = ["127.0.0.2/32"]' in shown
    shown = settings(CLEAN, "--lease-ttl", "3s", "--peer-allow", "127.0.0.3", **env).stdout
    assert 'lease_ttl = "3s"' in shown and 'peer_allow = ["127.0.0.3/32"]' in shown


def test_variables_may_be_empty_or_quoted_and_a_bad_one_is_named(settings):
    env = {"KVFERRY_METRICS": "", "KVFERRY_LEASE_TTL": '"90s"\r'}
    assert settings(CLEAN, **env).stdout == settings(CLEAN).stdout
    assert "KVFERRY_LEASE_TTL" in settings(CLEAN, KVFERRY_LEASE_TTL="soon").stderr


def test_printed_settings_read_back_the_same(settings, tmp_path):
    shown = settings(CLEAN).stdout
    assert settings(shown).stdout == shown
    env = {"KVFERRY_CONFIG": str(tmp_path / "kvferry.toml")}
    assert kvferry("serve", "--print-config", env=env).stdout == shown


@pytest.mark.parametrize(
    ("line", "flags", "env", "shown"),
    [
        ("", [], {}, "false"),
        ("", ["--trust-fabric"], {}, "true"),
        ("", [], {"KVFERRY_TRUST_FABRIC": "1"}, "true"),
        ("trust_fabric = true", [], {}, "true"),
        ("trust_fabric = true", ["--trust-fabric=false"], {}, "false"),
        ("trust_fabric = true", [], {"KVFERRY_TRUST_FABRIC": "no"}, "false"),
    ],
)
def test_a_switch_is_a_flag_a_variable_and_a_key(settings, line, flags, env, shown):
    assert f"trust_fabric = {shown}\n" in settings(f"{CLEAN}\n{line}", *flags, **env).stdout


def test_every_flag_has_its_variable_and_is_in_the_manual():
    text = kvferry("serve", "--help").stdout
    manual = (ROOT / "docs/reference/configuration.md").read_text()
    flags = re.findall(r"^ +--([a-z-]+) \[?<", text, re.M)
    assert len(flags) > 15
    for flag in flags:
        assert f"KVFERRY_{flag.upper().replace('-', '_')}=" in text
        assert f"`--{flag}`" in manual


def test_a_sidecar_runs_by_its_file_and_warns_of_a_misspelt_variable(cluster, tmp_path):
    (tmp_path / "a.toml").write_text('transport = "tcp"\nlease_ttl = "100ms"\n')
    env = {"KVFERRY_LEASE_TLL": "1s", "KVFERRY_PORT": "tcp://127.0.0.1:1"}
    sidecar = cluster.sidecar(config=tmp_path / "a.toml", env=env)
    rank = cluster.attach(sidecar, "kv_producer")
    assert Handoff(rank, rank, 16).offer().released() == "expired"
    assert sidecar.status()["transport"] == "tcp"
    assert "nearest is KVFERRY_LEASE_TTL" in sidecar.log() and "KVFERRY_PORT" not in sidecar.log()


@pytest.mark.parametrize("transport", ["tcp", "nixl"])
@pytest.mark.parametrize("host", ["[::1]", "localhost"])
def test_ipv6_and_host_names_work_for_every_address(cluster, host, transport):
    address, metrics = (f"{host}:{free_port()}" for _ in range(2))
    far = observed(cluster, listen=address, advertise=address, metrics=metrics, transport=transport)
    near = cluster.sidecar(listen=f"{host}:{free_port()}", transport=transport)
    ranks = cluster.attach(far, "kv_producer"), cluster.attach(near, "kv_consumer")
    handoff = Handoff(*ranks, 100).offer()
    assert ranks[0].address == address
    assert handoff.load().result(30).transport == transport
    handoff.check()
    assert page(far, "/readyz")[0] == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]"])
def test_a_wildcard_needs_an_address_to_advertise(cluster, host):
    alone = ["unshare", "--user", "--map-root-user", "--net"]
    options = {"listen": f"{host}:7400", "prefix": alone, "start": False}
    assert "add --advertise" in cluster.sidecar(**options).refusal()
    assert "wildcard" in cluster.sidecar(advertise=f"{host}:7400", **options).refusal()


def test_a_name_that_resolves_to_loopback_is_warned_of_if_peers_are_elsewhere(cluster, tmp_path):
    (tmp_path / "hosts").write_text("127.0.1.1 node-1\n")
    bind = f'mount --bind {tmp_path}/hosts /etc/hosts && exec "$@"'
    alone = ["unshare", "--user", "--map-root-user", "--net", "--mount", "sh", "-c", bind, "-"]
    options = {"listen": "node-1:7400", "transport": "tcp", "prefix": alone}
    log = cluster.sidecar(peer_allow="10.0.0.0/8", **options).log()
    assert re.search('WARN.*"node-1:7400" resolves to 127.0.1.1:7400.*10.0.0.0/8', log)
    assert "loopback" not in cluster.sidecar(**options).log()


def test_the_longest_socket_path_works_and_a_longer_one_is_refused(cluster):
    sidecar = cluster.sidecar(transport="tcp", start=False)
    sidecar.socket = f"{cluster.folder}/".ljust(104, "s")
    assert "has 104 bytes, and may have 103" in sidecar.refusal()
    sidecar.socket = sidecar.socket[:-1]
    sidecar.start()
    ranks = [cluster.attach(sidecar, role) for role in ("kv_producer", "kv_consumer")]
    handoff = Handoff(*ranks, 16).offer()
    handoff.check_loaded(handoff.load())


def test_bash_completes_a_flag():
    script = kvferry("completions", "bash").stdout
    press_tab = "COMP_WORDS=(kvferry serve --drain) COMP_CWORD=2; _kvferry kvferry --drain serve"
    command = f'{script}\n{press_tab}; echo "${{COMPREPLY[@]}}"'
    run = subprocess.run(["bash"], input=command, capture_output=True, text=True)
    assert run.stdout.strip() == "--drain-timeout"
