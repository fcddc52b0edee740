import json
import os
import re
import signal
import statistics

import pytest

from harness import free_port

TINY = "--rounds 2 --tokens 40 --page-size 8KiB --transport tcp"
ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]


def cases(start, args):
    return json.loads(start(f"bench --json {args}").finish().out)["cases"]


def serve(start, args=""):
    server = start(f"bench --serve 127.0.0.1:0 {args}")
    found = server.wait_until(lambda: re.search(r"on (\S+:\d+) until", server.err), "its address")
    return server, found[1]


def test_the_table_has_every_transport_and_progress_stays_out_of_it(start):
    run = start("bench --rounds 2 --tokens 64 --page-size 4KiB").finish()
    header, *rows = run.out.split("\n\n")[1].splitlines()
    assert all(title in header for title in ("fabric", "GB/s", "p50", "p99", "CPU", "peak memory"))
    assert [row.split()[0] for row in rows] == ["local", "tcp", "nixl"]
    assert "round 2 of 2" in run.err and "round 2 of 2" not in run.out


def test_a_sweep_runs_every_combination_and_its_figures_follow_from_its_rounds(start):
    found = cases(
        start, "--rounds 3 --tokens 1,17 --concurrency 1,3 --page-size 8KiB --transport tcp"
    )
    combinations = {(case["tokens"], case["concurrency"]) for case in found}
    assert combinations == {(1, 1), (1, 3), (17, 1), (17, 3)}
    for case in found:
        seconds = case["round_seconds"]
        assert len(seconds) == 3
        assert case["bytes"] == case["tokens"] * case["concurrency"] * 32 * 512
        assert case["gb_per_s"] == pytest.approx(case["bytes"] / statistics.median(seconds) / 1e9)
        assert 0 < case["p50_ms"] <= case["p99_ms"] == pytest.approx(max(seconds) * 1e3)


def test_presets_move_their_models_bytes(start):
    found = cases(start, f"{TINY} --preset llama-3-8b,llama-3-70b,deepseek-v3 --tp 2")
    assert [case["bytes"] // 40 for case in found] == [128 << 10, 320 << 10, 2 * 61 * 1152]


def test_unequal_tp_moves_the_same_bytes_in_as_many_loads(start):
    found = cases(start, f"{TINY} --tp 8,2:8,2,8:2")
    assert [case["loads"] for case in found] == [8, 8, 2, 2]
    assert {case["bytes"] for case in found} == {40 << 17}


def test_every_order_meets_another(start):
    pairs = [f"{a}:{b}" for a, b in zip(ORDERS, ORDERS[1:] + ORDERS[:1], strict=True)]
    found = cases(start, f"{TINY} --tp 1:2 --order {','.join(pairs)}")
    assert ["{producer}:{consumer}".format(**case["order"]) for case in found] == pairs


def test_peak_memory_leaves_the_pools_out(start):
    (case,) = cases(start, "--rounds 1 --tokens 8192 --page-size 32KiB --transport local")
    assert case["cpu_seconds_per_gb"] > 0
    assert 1 << 20 < case["peak_bytes"]["consumer"] < case["bytes"]


def test_a_server_outlives_its_drivers(start):
    server, address = serve(start)
    killed = start(f"bench --connect {address} --rounds 10000 --page-size 4KiB --transport tcp")
    killed.wait_until(lambda: "round 1 of" in killed.err, "a round")
    assert len(server.processes("serve")) == 1
    killed.process.kill()
    server.wait_until(lambda: not server.processes("serve"), "its sidecar to stop")
    found = cases(start, f"--connect {address} --rounds 1 --tokens 64 --page-size 4KiB")
    assert [case["transport"] for case in found] == ["tcp", "nixl"]
    server.process.send_signal(signal.SIGINT)
    server.finish(130)


def test_a_server_names_the_flag_that_would_let_a_driver_in(start):
    _, address = serve(start, "--peer-allow 127.0.0.2")
    assert "--peer-allow 127.0.0.1" in start(f"bench --connect {address}").finish(1).err


def test_a_sidecar_that_dies_ends_the_run_with_no_figures(start):
    run = start("bench --rounds 10000 --page-size 4KiB --transport local")
    run.wait_until(lambda: "round 1 of" in run.err, "a round")
    os.kill(*run.processes("serve"), signal.SIGKILL)
    assert re.search("sidecar_lost|a sidecar has died", run.finish(1).err)
    assert run.out == ""


@pytest.mark.parametrize(
    ("args", "code", "advice"),
    [
        ("--tp 3", 1, "8 heads cannot be shared evenly by 3"),
        ("--tp 2:x", 2, "PRODUCER:CONSUMER"),
        ("--order NHD", 2, "LBHNC, LBNHC"),
        ("--page-size 100", 1, "from 512 bytes"),
        ("--tokens 1,2,3,4,5 --concurrency 1,2,3,4,5", 1, "more than 64 cases"),
        ("--tokens 16000000 --concurrency 99 --page-size 1MiB --transport tcp", 1, "of memory"),
        ("--staging-size 1KiB --transport local", 1, "at least 1MiB"),
        ("--connect 127.0.0.1:{port}", 1, "bench --serve"),
        ("--connect 127.0.0.1:{port} --transport local", 1, "one machine"),
        ("--serve 127.0.0.1:0 --tokens 5", 2, "cannot be used with"),
    ],
)
def test_a_mistake_is_named(start, args, code, advice):
    assert advice in start(f"bench {args.format(port=free_port())}").finish(code).err
