"""The cache as an operator meets it: its size, its status and its metrics."""

import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from harness import free_port
from harness.fleet import BLOCK_BYTES, fleet, keeping, room_for
from harness.operate import Scrape, kvferry, mounting
from harness.reuse import Engine, prompt


def test_a_size_that_the_machine_cannot_give_is_refused(cluster):
    said = cluster.sidecar(start=False, cache_size="900TB").refusal()
    assert "--cache-size is" in said and "lower --cache-size" in said


@pytest.mark.parametrize(
    "folder, limit, used",
    [("", "memory.max", "anon"), ("/memory", "memory.limit_in_bytes", "total_rss")],
)
def test_a_size_that_the_container_cannot_give_is_refused(cluster, tmp_path, folder, limit, used):
    (tmp_path / "cgroup").write_text("0::/pod/sidecar\n4:memory:/pod/sidecar\n")
    pod = f"/sys/fs/cgroup{folder}/pod"
    prefix = mounting(
        "mount -t tmpfs none /sys/fs/cgroup",
        f"mount --bind {tmp_path}/cgroup /proc/$$/cgroup",
        f"mkdir -p {pod}/sidecar",
        f"echo max >{pod}/sidecar/{limit}",
        f"echo {2 << 30} >{pod}/{limit}",
        f"echo {used} {1 << 30} >{pod}/memory.stat",
    )
    flags = {"prefix": prefix, "transport": "tcp", "staging_size": "16MiB"}
    said = cluster.sidecar(start=False, cache_size="1GiB", **flags).refusal()
    assert "the container's memory limit has only 1 GiB left" in said
    assert cluster.sidecar(cache_size="800MiB", **flags).cache()["limit"] == 800 << 20


def unable_to_lock(tmp_path, swap_kib, pod_swap="max"):
    """A prefix. No capability of a user namespace lifts the limit on locked memory."""
    (tmp_path / "meminfo").write_text(f"MemAvailable: {8 << 20} kB\nSwapTotal: {swap_kib} kB\n")
    (tmp_path / "cgroup").write_text("0::/pod/sidecar\n")
    shown = mounting(
        f"mount --bind {tmp_path}/meminfo /proc/meminfo",
        f"mount --bind {tmp_path}/cgroup /proc/$$/cgroup",
        "mount -t tmpfs none /sys/fs/cgroup",
        "mkdir -p /sys/fs/cgroup/pod/sidecar",
        f"echo {pod_swap} >/sys/fs/cgroup/pod/memory.swap.max",
        "ulimit -l 64",
    )
    return ["unshare", "--map-root-user", *shown]


def test_a_cache_that_could_be_swapped_out_is_refused(cluster, tmp_path):
    options = {"prefix": unable_to_lock(tmp_path, 1024), "env": {"KVFERRY_TRUST_SWAP": "0"}}
    said = keeping(cluster, start=False, **options).refusal()
    assert "swap is on" in said and "IPC_LOCK" in said
    assert keeping(cluster, cache_size="0", **options).status()["ready"]


@pytest.mark.parametrize(
    ("swap_kib", "pod_swap", "trusted"), [(0, "max", "0"), (1024, "0", "0"), (1024, "max", "1")]
)
def test_a_cache_needs_no_lock_without_swap_or_with_trusted_swap(
    cluster, tmp_path, swap_kib, pod_swap, trusted
):
    prefix = unable_to_lock(tmp_path, swap_kib, pod_swap)
    engine = Engine(cluster, keeping(cluster, prefix=prefix, env={"KVFERRY_TRUST_SWAP": trusted}))
    engine.keep(tokens := prompt(1024))
    engine.forget()
    assert engine.fetch(tokens).valid_tokens == 1024


def may_lock_without_limit():
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (5, 18):
        return False
    if resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] == resource.RLIM_INFINITY:
        return True
    trial = "import ctypes, sys; sys.exit(ctypes.CDLL(None).mlockall(1))"
    return subprocess.run(["prlimit", "--memlock=0", sys.executable, "-c", trial]).returncode == 0


def test_kept_pages_are_locked_wherever_that_is_allowed_and_no_others_are(cluster):
    engine = Engine(cluster, sidecar := keeping(cluster))
    engine.keep(prompt(1024))
    memory = Path(f"/proc/{sidecar.pid}/smaps_rollup").read_text()
    locked = int(re.search(r"Locked:\s*(\d+)", memory)[1]) << 10
    assert locked == (64 * BLOCK_BYTES if may_lock_without_limit() else 0)


def test_a_size_with_no_unit_is_refused(cluster):
    assert "give it a unit" in cluster.sidecar(start=False, cache_size="64").refusal()


@pytest.mark.parametrize("zero", ["0", "0GiB", " 0 B"])
def test_zero_is_off_however_it_is_written(cluster, zero):
    sidecar = cluster.sidecar(transport="tcp", cache_size=zero)
    assert "cache: off" in kvferry("status", "--socket", sidecar.socket).stdout


def test_the_printed_config_starts_the_same_sidecar(cluster, tmp_path):
    peers = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    first = cluster.sidecar(start=False, cache_size="1.5 MiB", reuse_from=",".join(peers))
    (tmp_path / "config").write_text(kvferry(*first.command()[1:], "--print-config").stdout)
    status = cluster.sidecar(config=tmp_path / "config").status()
    assert status["cache"]["limit"] == 3 << 19
    assert {one["address"] for one in status["reuse_from"]} == set(peers)


def test_status_and_metrics_show_what_is_kept_hit_and_lost(cluster):
    own = {"metrics": f"127.0.0.1:{free_port()}", "cache_size": room_for(10)}
    sidecar, _ = fleet(cluster, [own, {}])
    engine = Engine(cluster, sidecar)
    engine.keep(prompt(64))
    engine.keep(tokens := prompt(128))
    engine.forget()
    assert engine.fetch(tokens).valid_tokens == 128
    scrape = Scrape(sidecar)
    counts = [scrape("cache_activity_blocks_total", kind=k) for k in ("kept", "hit", "evicted")]
    assert (counts, scrape("cache_blocks")) == ([12, 8, 2], 10)
    assert scrape("cache_bytes") == scrape("cache_limit_bytes") == room_for(10)
    assert scrape("reuse_from_sidecars", state="up") == 1
    said = kvferry("status", "--socket", sidecar.socket).stdout
    for words in ("cache: 10 blocks", "12 kept", "8 hit", "2 evicted", "reuses from: 1 of 1"):
        assert words in said
