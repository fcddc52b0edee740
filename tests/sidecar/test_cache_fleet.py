"""Caches on several sidecars: finding a prefix, keeping it in one place, and handing it on."""

from dataclasses import replace

import pytest

import kvferry
from harness import SMALL, free_port, wait_for
from harness.fleet import answering, fleet, keeping, room_for, wait_met
from harness.operate import kvferry as command
from harness.reuse import Engine, prompt

TP2 = replace(SMALL, tp_size=2)


def kept(sidecar, cluster, tokens):
    """How many of the tokens one sidecar keeps. It asks from a sidecar that knows no other."""
    asker = Engine(cluster, cluster.sidecar(transport="tcp", lookup_timeout="10s"), num_blocks=1)
    found = [asker.lookup(one, [kvferry.new_source(None, [sidecar.address])]) for one in tokens]
    asker.sidecar.kill()
    return found


@pytest.mark.parametrize("transport", ["tcp", "nixl"])
def test_a_cold_replica_reuses_from_its_first_request(cluster, transport):
    near, far = fleet(cluster, [{"cache_size": "0"}, {}], transport=transport)
    first, shared, evicted = Engine(cluster, far, layout=TP2), prompt(200), prompt(300)
    first.keep(evicted)
    first.forget()
    first.serve(shared)
    second = Engine(cluster, near)
    second.sees(shared)
    for tokens in (shared, evicted):
        outcome = second.fetch(tokens)
        assert (outcome.valid_tokens, outcome.transport) == (len(tokens) // 16 * 16, transport)


@pytest.mark.parametrize("length", [1024, 2048, 4080, 4096, 4112, 9600])
@pytest.mark.parametrize("cache_size", ["0", "16MiB"])
def test_any_part_of_a_long_prompt_is_found_in_the_fleet(cluster, cache_size, length):
    near, far = fleet(cluster, [{"cache_size": "0"}, {"cache_size": cache_size}])
    holder, tokens = Engine(cluster, far, num_blocks=600), prompt(9600)
    holder.keep(tokens[:length])
    if cache_size != "0":
        holder.forget()
    assert Engine(cluster, near, num_blocks=600).fetch(tokens).valid_tokens == length


def test_replicas_with_no_cache_and_one_engine_id_reuse_what_the_other_shares(cluster):
    first, second = (
        Engine(cluster, one, engine_id="vllm") for one in fleet(cluster, 2, cache_size="0")
    )
    first.serve(tokens := prompt(64))
    second.sees(tokens)
    assert second.fetch(tokens).valid_tokens == 64
    assert first.lookup(prompt(64)) == 0


def test_a_name_stands_for_its_addresses_and_a_sidecar_knows_itself_by_any(cluster):
    far, port = keeping(cluster), free_port()
    names = [far.address.replace("127.0.0.1", "localhost"), f"127.0.0.1:{port}"]
    near = keeping(
        cluster, listen=f"127.0.0.1:{port}", advertise=f"localhost:{port}", reuse_from=names
    )
    wait_for(lambda: answering(near) == {far.address}, "the name's address to answer")
    listed = lambda: [one["address"] for one in near.status()["reuse_from"]]  # noqa: E731
    wait_for(lambda: names[1] not in listed(), "the sidecar to know itself")


def test_an_engine_on_two_sidecars_is_kept_by_both_and_needs_both(cluster):
    *pair, other = fleet(cluster, 3)
    first, tokens = Engine(cluster, pair, layout=TP2), prompt(160)
    first.keep(tokens)
    first.forget()
    assert first.fetch(tokens).valid_tokens == 160
    first.close()
    asker = Engine(cluster, other)
    assert asker.fetch(tokens).valid_tokens == 160
    pair[1].kill()
    assert asker.fetch(tokens).valid_tokens == 0


def test_a_fetch_goes_on_from_the_cache_when_its_named_source_has_evicted(cluster):
    near, far = fleet(cluster, 2)
    source, tokens = Engine(cluster, far), prompt(160)
    source.keep(tokens)
    source.forget()
    asker = Engine(cluster, near)
    assert asker.fetch(tokens, [source.source]).valid_tokens == 160
    assert asker.fetch(tokens, [kvferry.new_source("gone", [near.address])]).valid_tokens == 160


def test_a_frozen_sidecar_is_not_asked_until_it_answers_again(cluster):
    near, frozen = fleet(cluster, 2, lookup_timeout="1s", stall_timeout="60s")
    source, asker, tokens = Engine(cluster, frozen), Engine(cluster, near), prompt(64)
    source.keep(tokens)
    frozen.freeze()
    wait_for(lambda: not answering(near), "a probe to find it silent")
    assert "did not answer" in command("status", "--socket", near.socket).stdout
    outcome = asker.fetch(tokens)
    assert (outcome.valid_tokens, outcome.reason, outcome.seconds["connect"]) == (0, None, 0)
    frozen.thaw()
    wait_met([near, frozen])
    assert asker.fetch(tokens).valid_tokens == 64


def push_out(engine, blocks):
    """Keeps so many new blocks, and evicts everything from the engine."""
    engine.keep(prompt(16 * blocks))
    engine.forget()


def test_a_source_lets_go_first_of_what_another_now_keeps(cluster):
    near, far = fleet(cluster, 2, cache_size=room_for(16))
    source, asker, old, moved = (
        Engine(cluster, far),
        Engine(cluster, near),
        prompt(128),
        prompt(128),
    )
    source.keep(old)
    source.keep(moved)
    source.forget()
    blocks = asker.blocks_for(moved)
    assert asker.rank.fetch("r", blocks, moved).result(30).valid_tokens == 128
    asker.rank.share(blocks, moved)
    wait_for(lambda: far.cache()["spare_blocks"] == 8, "the source to be told")
    push_out(source, 8)
    assert kept(far, cluster, [old, moved]) == [128, 0]
    assert [far.cache()[name] for name in ("let_go_blocks", "evicted_blocks")] == [8, 0]


def answer(prefill, decode, tokens):
    """Hands a prompt off, and has decode share it with two more blocks. Returns the history."""
    _, _, blocks = prefill.hand_off(decode, tokens)
    prefill.wait_kept()
    history = tokens + prompt(32)
    more = [block for block in range(decode.num_blocks) if block not in blocks][:2]
    decode.serve(history, blocks=blocks + more, cached=len(blocks))
    return history


def test_after_a_handoff_decode_keeps_the_prefix_while_it_has_room(cluster):
    far, near = keeping(cluster), keeping(cluster)
    answer(Engine(cluster, far, "kv_producer"), Engine(cluster, near), prompt(96))
    wait_for(lambda: far.cache()["spare_blocks"] == 6, "prefill to let go")
    assert [near.cache()[name] for name in ("blocks", "spare_blocks")] == [8, 0]


def test_after_a_handoff_the_end_whose_blocks_stay_longer_keeps_the_whole_history(cluster):
    far, near = keeping(cluster), keeping(cluster, cache_size=room_for(16))
    prefill, decode = Engine(cluster, far, "kv_producer", layout=TP2), Engine(cluster, near)
    push_out(decode, 16)
    push_out(decode, 16)
    history = answer(prefill, decode, prompt(96))
    wait_for(lambda: near.cache()["spare_blocks"] == 8, "decode to let go")
    assert [far.cache()[name] for name in ("received_blocks", "spare_blocks")] == [2 * 2, 0]
    near.kill()
    prefill.forget()
    assert prefill.fetch(history).valid_tokens == 128


@pytest.mark.parametrize("how", ["terminate", "drain"])
def test_a_drain_hands_all_shards_on(cluster, how):
    leaving, *staying = fleet(cluster, 3)
    engine, prompts = Engine(cluster, leaving, layout=TP2), [prompt(160) for _ in range(80)]
    prompts.append(prompts[0][:80] + prompt(80))
    for tokens in prompts:
        engine.keep(tokens)
    if how == "terminate":
        leaving.terminate()
    else:
        assert command("drain", "--wait", "--socket", leaving.socket).returncode == 0
        assert leaving.cache()["handed_on_blocks"] >= 2 * 805
        leaving.kill()
    assert all(one.cache()["received_blocks"] for one in staying)
    asker = Engine(cluster, staying[0])
    assert {asker.fetch(tokens).valid_tokens for tokens in prompts} == {160}


def test_a_rolling_restart_of_every_sidecar_loses_nothing(cluster):
    sidecars = fleet(cluster, 3)
    engines, prompts = [Engine(cluster, one) for one in sidecars], [prompt(96) for _ in range(30)]
    for number, tokens in enumerate(prompts):
        engines[number % 3].keep(tokens)
    for sidecar, engine in zip(sidecars, engines, strict=True):
        engine.close()
        sidecar.terminate()
        sidecar.start()
    wait_met(sidecars)
    asker = Engine(cluster, sidecars[2])
    assert {asker.fetch(tokens).valid_tokens for tokens in prompts} == {96}


def test_partners_inherit_where_there_is_no_reuse_from(cluster):
    far, near = keeping(cluster), keeping(cluster)
    prefill, decode = Engine(cluster, far, "kv_producer"), Engine(cluster, near)
    prefill.hand_off(decode, prompt(16))
    prefill.keep(tokens := prompt(96))
    far.terminate()
    assert decode.fetch(tokens).valid_tokens == 96


def test_a_full_heir_takes_only_what_is_more_recent_than_its_own(cluster):
    leaving, heir = fleet(cluster, [{}, {"cache_size": room_for(16)}])
    theirs, ours, prompts = (
        Engine(cluster, leaving),
        Engine(cluster, heir),
        [prompt(128) for _ in range(4)],
    )
    for engine, tokens in zip([ours, theirs, ours, theirs], prompts, strict=True):
        engine.keep(tokens)
    ours.forget()
    leaving.terminate()
    assert [ours.fetch(tokens).valid_tokens for tokens in prompts] == [0, 0, 128, 128]


def test_free_room_is_used_before_any_heir_drops_a_prefix(cluster):
    leaving, full, empty = fleet(cluster, [{}, {"cache_size": room_for(8)}, {}])
    Engine(cluster, full).keep(prompt(128))
    engine = Engine(cluster, leaving)
    for _ in range(20):
        engine.keep(prompt(32))
    leaving.terminate()
    assert (full.cache()["evicted_blocks"], empty.cache()["blocks"]) == (0, 40)


@pytest.mark.parametrize("by", ["command", "rank"])
def test_no_drain_brings_back_what_was_cleared(cluster, by):
    leaving, heir = fleet(cluster, 2)
    theirs, ours, old, new = Engine(cluster, leaving), Engine(cluster, heir), prompt(64), prompt(64)
    theirs.keep(old)
    if by == "command":
        assert command("cache", "clear", "--socket", heir.socket).returncode == 0
    else:
        ours.rank.clear_cache()
        ours.wait_kept()
    theirs.keep(new)
    leaving.terminate()
    assert [ours.fetch(tokens).valid_tokens for tokens in (old, new)] == [0, 64]


@pytest.mark.parametrize("fault", ["kill", "freeze", "no cache", "drain"])
def test_an_heir_that_cannot_take_anything_costs_nothing_of_the_cache(cluster, fault):
    unfit = {"cache_size": "0"} if fault == "no cache" else {}
    leaving, useless, heir = fleet(cluster, [{}, unfit, {}], stall_timeout="2s")
    engine, prompts = Engine(cluster, leaving), [prompt(32) for _ in range(20)]
    for tokens in prompts:
        engine.keep(tokens)
    if fault == "drain":
        assert command("drain", "--socket", useless.socket).returncode == 0
    elif fault != "no cache":
        getattr(useless, fault)()
    leaving.terminate()
    assert "are left at --drain-timeout" not in leaving.log()
    assert heir.cache()["blocks"] == 40


def test_a_clear_ends_the_fetches_that_are_reading(cluster):
    far = keeping(cluster, start=False)
    proxy = cluster.proxy(far)
    far.flags["advertise"] = proxy.address
    far.start()
    source, tokens = Engine(cluster, far, num_blocks=1024), prompt(16384)
    source.keep(tokens)
    source.forget()
    asker = Engine(cluster, keeping(cluster, stall_timeout="60s"), num_blocks=1024)
    proxy.allow(data=64 << 10)
    blocks = asker.blocks_for(tokens)
    future = asker.rank.fetch("r", blocks, tokens, [kvferry.new_source(None, [proxy.address])])
    wait_for(proxy.held, "the fetch to be under way")
    assert command("cache", "clear", "--socket", far.socket).returncode == 0
    outcome = future.result(30)
    assert outcome.reason == "evicted" and "cleared" in outcome.message
    asker.check(blocks, tokens[: outcome.valid_tokens])
