"""What one sidecar keeps: that it outlives its engine, whom it serves, and what goes first."""

import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import kvferry
from harness import ROOT, SMALL, wait_for
from harness.fleet import BLOCK_BYTES, keeping, room_for
from harness.operate import kvferry as command
from harness.reuse import Engine, prompt
from harness.sidecar import free_port

WIDE = replace(SMALL, layers=4, heads=4)
MLA = replace(SMALL, heads=1)
SHAPES = {
    "tp1": WIDE,
    "tp2": replace(WIDE, tp_size=2),
    "tp8, heads repeated": replace(WIDE, tp_size=8),
    "pp2 tp2": replace(WIDE, tp_size=2, pp_size=2),
    "dcp2": replace(WIDE, tp_size=8, dcp_size=2, dcp_interleave=4),
    "tokens first": replace(WIDE, order="LBNHC"),
    "blocks of 4": replace(WIDE, block_tokens=4),
    "blocks of 48": replace(WIDE, block_tokens=48, tp_size=2),
}


@pytest.mark.parametrize("kept_by", SHAPES)
def test_a_kept_prefix_serves_any_shape_after_its_engine_has_gone(cluster, kept_by):
    sidecar, tokens = keeping(cluster), prompt(96 * 3 + 1)
    first = Engine(cluster, sidecar, layout=SHAPES[kept_by])
    first.keep(tokens)
    first.forget()
    first.close()
    for shape in SHAPES.values():
        engine = Engine(cluster, sidecar, layout=shape)
        outcome = engine.fetch(tokens)
        assert (outcome.valid_tokens, outcome.transport) == (96 * 3, "local"), shape
        engine.close()
    sidecar.wait_idle()


def test_by_default_nothing_is_kept(cluster):
    sidecar, tokens = keeping(cluster, cache_size="0"), prompt(64)
    engine = Engine(cluster, sidecar)
    engine.keep(tokens)
    engine.forget()
    assert engine.fetch(tokens).valid_tokens == 0
    assert not any(cluster.sidecar().cache().values())


@pytest.mark.parametrize("flag", ["neither", "cache_size", "reuse_from"])
def test_engines_on_one_sidecar_see_each_other_only_if_it_has_either_flag(cluster, flag):
    """The cache is too small for the prompt, so all of it can only be the other engine's."""
    address = f"127.0.0.1:{free_port()}"
    flags = {"neither": {}, "cache_size": {flag: "64KiB"}, "reuse_from": {flag: address}}[flag]
    sidecar = keeping(cluster, **{"listen": address, "cache_size": "0"} | flags)
    first, second = Engine(cluster, sidecar), Engine(cluster, sidecar)
    first.serve(tokens := prompt(320))
    wait_for(lambda: second.rank.lookup(tokens, [first.source]).result(30) == 320, "the share")
    assert second.lookup(tokens) == (0 if flag == "neither" else 320)


def test_an_engine_gets_its_own_prefix_back_after_an_eviction_and_a_sleep(cluster):
    engine, tokens = Engine(cluster, keeping(cluster)), prompt(200)
    engine.keep(tokens)
    engine.forget()
    assert engine.fetch(tokens).valid_tokens == 192
    engine.rank.sleep()
    assert engine.rank.wake()
    assert engine.fetch(tokens).valid_tokens == 192
    assert engine.sidecar.cache()["hit_blocks"] == 24


@pytest.mark.alone
def test_what_a_killed_engine_had_shared_last_is_kept(cluster):
    sidecar = keeping(cluster)
    script = (
        "import os, sys, types\n"
        "from harness import Cluster\n"
        "from harness.reuse import Engine, prompt\n"
        "cluster = Cluster()\n"
        "os.rmdir(cluster.folder)\n"
        "engine = Engine(cluster, types.SimpleNamespace(socket=sys.argv[1]), num_blocks=512)\n"
        "engine.serve(prompt(8192, seed=7))\n"
        "engine.lookup([0])\n"
        "os.kill(os.getpid(), 9)\n"
    )
    env = os.environ | {"PYTHONPATH": f"{ROOT / 'python'}:{ROOT / 'tests'}"}
    run = subprocess.run([sys.executable, "-c", script, sidecar.socket], env=env)
    assert run.returncode == -signal.SIGKILL
    wait_for(lambda: not sidecar.status()["ranks"], "the rank to detach")
    assert Engine(cluster, sidecar, num_blocks=512).fetch(prompt(8192, seed=7)).valid_tokens == 8192


def test_a_prefix_is_found_up_to_where_it_differs_even_inside_a_kept_block(cluster):
    sidecar, tokens = keeping(cluster), prompt(256)
    large = Engine(cluster, sidecar, layout=replace(SMALL, block_tokens=64))
    large.keep(tokens)
    large.forget()
    assert Engine(cluster, sidecar).fetch(tokens[:170] + prompt(50)).valid_tokens == 160


def test_ranks_with_the_same_shard_keep_it_once(cluster):
    sidecar, tokens = keeping(cluster), prompt(160)
    for layout in (replace(MLA, tp_size=4), MLA):
        Engine(cluster, sidecar, layout=layout).keep(tokens)
    assert [sidecar.cache()[name] for name in ("blocks", "kept_blocks")] == [10, 10]


def test_a_continued_share_is_kept_even_if_its_beginning_had_to_go(cluster):
    engine = Engine(cluster, keeping(cluster, cache_size=room_for(16)))
    tokens, other = prompt(160), prompt(256)
    blocks = engine.compute(tokens, blocks=list(range(10)))
    engine.rank.share(blocks[:6], tokens[:96], request_id="chat")
    engine.keep(other, blocks=list(range(10, 26)))
    engine.rank.share(blocks[6:], tokens[96:], request_id="chat", first_token=96)
    engine.wait_kept()
    engine.forget()
    assert engine.fetch(tokens).valid_tokens == 160


def test_the_least_recently_used_goes_first_and_an_end_before_its_beginning(cluster):
    engine = Engine(cluster, keeping(cluster, cache_size=room_for(24)))
    first, second, third, fourth = (prompt(128) for _ in range(4))
    for tokens in (first, second, third):
        engine.keep(tokens)
    engine.forget()
    assert engine.fetch(first).valid_tokens == 128
    engine.keep(fourth[:80])
    engine.forget()
    assert [engine.fetch(one).valid_tokens for one in (first, second, third)] == [128, 48, 128]
    assert engine.sidecar.cache()["evicted_blocks"] == 5


def test_a_prefix_that_is_longer_than_the_cache_keeps_its_beginning(cluster):
    engine, tokens = Engine(cluster, keeping(cluster, cache_size=room_for(20))), prompt(800)
    engine.keep(tokens)
    engine.forget()
    assert engine.fetch(tokens).valid_tokens == 320
    assert engine.sidecar.cache()["missed_blocks"] == 30


def anonymous_bytes(sidecar):
    return (
        int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{sidecar.pid}/status").read_text())[1])
        << 10
    )


def test_memory_moves_between_shards_and_stays_within_the_size(cluster):
    size = 96 << 20
    sidecar = keeping(cluster, cache_size=size)
    # The second's blocks are not whole pages.
    layouts = [replace(SMALL, cell_bytes=cell) for cell in (1024, 1000, 2048)]
    engines = [Engine(cluster, sidecar, layout=one, model=str(one)) for one in layouts]
    before = anonymous_bytes(sidecar)
    for engine in engines:
        for _ in range(10):
            engine.keep(last := prompt(2048))
            assert sidecar.cache()["bytes"] <= size
        engine.forget()
        assert engine.fetch(last).valid_tokens == 2048
        assert 0.9 * size < anonymous_bytes(sidecar) - before < size + (16 << 20)
    assert command("cache", "clear", "--socket", sidecar.socket).returncode == 0
    wait_for(lambda: anonymous_bytes(sidecar) - before < 16 << 20, "the memory to be given back")


def test_many_changes_of_weights_do_not_stop_the_keeping(cluster):
    sidecar, tokens = keeping(cluster), prompt(16)
    for version in range(260):
        engine = Engine(cluster, sidecar, num_blocks=1, model=f"version {version}")
        engine.keep(tokens)
        engine.close()
    assert Engine(cluster, sidecar, model="version 259").fetch(tokens).valid_tokens == 16
    assert sidecar.cache()["blocks"] == 256


def test_other_weights_settings_or_context_find_nothing(cluster):
    sidecar, tokens = keeping(cluster), prompt(64)
    engine = Engine(cluster, sidecar)
    engine.keep(tokens, b"adapter")
    engine.forget()
    assert Engine(cluster, sidecar, model="other").fetch(tokens, None, b"adapter").valid_tokens == 0
    other = Engine(cluster, sidecar, settings={"rope": "other"})
    assert other.fetch(tokens, None, b"adapter").valid_tokens == 0
    for context, found in ((b"", 0), (b"salt", 0), (b"adapter", 64)):
        assert engine.fetch(tokens, None, context).valid_tokens == found
    assert engine.rank.rename("updated")
    assert engine.fetch(tokens, None, b"adapter").valid_tokens == 0


def test_a_rank_clears_its_own_identity_and_the_command_clears_all(cluster):
    sidecar, tokens = keeping(cluster), prompt(64)
    ours, theirs = (Engine(cluster, sidecar, model=name) for name in "ab")
    ours.keep(tokens)
    theirs.keep(tokens)
    theirs.forget()
    ours.rank.clear_cache()
    assert [engine.fetch(tokens).valid_tokens for engine in (ours, theirs)] == [0, 64]
    run = command("cache", "clear", "--socket", sidecar.socket)
    assert (run.returncode, run.stdout.split(",")[0]) == (0, "cleared 4 blocks")
    assert theirs.fetch(tokens).valid_tokens == 0
    assert [sidecar.cache()[name] for name in ("bytes", "cleared_blocks")] == [0, 8]
    ours.keep(tokens)
    assert sidecar.cache()["bytes"] > 4 * BLOCK_BYTES


def test_a_clear_during_a_sleep_is_made_on_waking(cluster):
    engine, tokens = Engine(cluster, keeping(cluster)), prompt(64)
    engine.keep(tokens)
    engine.rank.sleep()
    engine.rank.clear_cache()
    assert engine.rank.wake()
    assert engine.fetch(tokens).valid_tokens == 0


def test_no_engine_may_take_the_name_of_the_cache(cluster):
    with pytest.raises(kvferry.Error, match="name the node's cache"):
        cluster.attach(keeping(cluster), "kv_consumer", engine_id="kvferry-cache:1")
