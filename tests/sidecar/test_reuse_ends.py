"""Reuse and the cache with windows and states, whose prefixes end only at end points."""

import pytest

import kvferry
from harness import CANARY, wait_for
from harness.fleet import fleet, keeping
from harness.hybrid import KINDS, Hybrid
from harness.operate import kvferry as command
from harness.reuse import prompt

MODELS = [KINDS, ("window", "full"), ("full", "state"), ("window",), ("state",)]


@pytest.fixture(params=["shared", "kept"])
def pair(cluster, request):
    """Makes a source and an asker. What the source serves is in its pool alone, or in its cache."""
    far, near = fleet(cluster, [{} if request.param == "kept" else {"cache_size": "0"}, {}])

    def make(source=None, asker=None, **both):
        source = Hybrid(cluster, far, **both | (source or {}))

        def serve(*prompts):
            for token_ids in prompts:
                source.serve(token_ids)
            if request.param == "kept":
                source.clear()

        return serve, Hybrid(cluster, near, **both | (asker or {}))

    return make


@pytest.mark.parametrize("kinds", MODELS, ids="+".join)
@pytest.mark.parametrize("tp", [(2, 1), (1, 2)], ids=str)
def test_a_prefix_ends_at_the_last_end_point_before_an_edit(pair, kinds, tp):
    serve, asker = pair({"tp": tp[0]}, {"tp": tp[1]}, kinds=kinds)
    chat = prompt(300)
    serve(chat[:16], chat[:96], chat[:208])
    for same, expected in ((300, 208), (208, 208), (207, 96), (95, 16), (15, 0)):
        edited = chat[:same] + prompt(300 - same)
        assert asker.rank.lookup(edited).result(30) == expected
        assert asker.fetch(edited) == expected


def test_tokens_that_end_inside_a_block_make_no_end_point(pair):
    serve, asker = pair()
    serve(tokens := prompt(100))
    assert asker.fetch(tokens) == 0


def test_an_end_point_must_be_whole_blocks_of_the_askers(pair):
    serve, asker = pair({"window_block": 4}, {"block": 32})
    chat = prompt(200)
    serve(chat[:64], chat[:112])
    assert asker.fetch(chat) == 64


def test_an_end_point_far_into_a_long_prompt_is_found(pair):
    serve, asker = pair(num_blocks=640)
    serve((tokens := prompt(9700))[:9600])
    assert asker.fetch(tokens) == 9600


def test_a_group_that_is_left_out_is_not_touched(pair):
    serve, asker = pair(left_out=[1])
    serve(tokens := prompt(64))
    assert asker.fetch(tokens) == 64
    assert (asker.rank.layer(1) == CANARY).all()


def test_an_exact_fetch_takes_all_or_nothing_and_ignores_ids_before_the_window(pair):
    serve, asker = pair()
    serve((chat := prompt(160))[:128])
    assert asker.fetch(chat, exact=True) == 0
    full, window, state = asker.take(128)
    lists = [full, [unused := asker.take(1)[1][0]] * 5 + window[5:], state]
    with pytest.raises(kvferry.Error, match="exact=True"):
        asker.rank.fetch("r", lists, chat[:128])
    with pytest.raises(kvferry.Error, match="whole blocks"):
        asker.rank.fetch("r", lists, chat[:127], exact=True)
    assert asker.rank.fetch("r", lists, chat[:128], exact=True).result(30).valid_tokens == 128
    asker.check(lists, chat[:128])
    assert (asker.rank.layer(1)[unused] == CANARY).all()


def test_a_fetch_goes_on_from_cached_tokens_inside_the_window(pair):
    serve, asker = pair()
    serve(chat := prompt(128))
    lists = asker.take(128)
    asker.compute(chat[:112], lists)
    assert asker.rank.fetch("r", lists, chat, cached_tokens=112).result(30).valid_tokens == 128
    asker.check(lists, chat)


@pytest.mark.parametrize("group", range(3), ids=KINDS)
def test_the_eviction_of_any_block_that_it_needs_ends_an_end_point(cluster, group):
    source, asker = (Hybrid(cluster, one) for one in fleet(cluster, 2, cache_size="0"))
    chat = prompt(128)
    source.serve(chat[:32])
    lists = source.serve(chat)
    source.rank.evict(lists[1][:5], 1)
    assert asker.fetch(chat) == 128
    source.rank.evict(lists[group][-3:][:1], group)
    assert asker.fetch(chat) == 32


def test_a_later_share_may_add_only_an_end_point_and_an_eviction_undoes_one_that_waits(cluster):
    source, asker = (Hybrid(cluster, one) for one in fleet(cluster, 2, cache_size="0"))
    full, window, state = source.compute(chat := prompt(128))
    source.rank.share([full, [], []], chat, request_id="r")
    for evicts, expected in ((True, 0), (False, 128)):
        written = []
        options = {"request_id": "r", "first_token": 128, "written": written.__len__}
        source.rank.share([[], window, state], [], **options)
        source.settle()
        assert source.rank.send_shares() and asker.fetch(chat) == 0
        source.rank.evict(state if evicts else [], 2)
        written.append(True)
        assert not source.rank.send_shares()
        source.settle()
        assert asker.fetch(chat) == expected


def test_attention_and_its_end_point_may_be_kept_by_different_sidecars(cluster):
    first, second, asker = (Hybrid(cluster, one) for one in fleet(cluster, 3))
    full, _, _ = first.compute(chat := prompt(128))
    first.rank.share([full, [], []], chat)
    lists, written = second.compute(chat), []
    second.rank.share(lists, chat, written=written.__len__)
    second.rank.evict(lists[0], 0)
    written.append(True)
    second.rank.send_shares()
    for engine in (first, second):
        engine.settle()
        engine.clear()
    assert (first.sidecar.cache()["blocks"], second.sidecar.cache()["blocks"]) == (8, 1)
    assert asker.fetch(chat) == 128


@pytest.mark.parametrize("kinds", MODELS, ids="+".join)
def test_a_drain_hands_end_points_on(cluster, kinds):
    leaving, heir = fleet(cluster, 2)
    source, chat = Hybrid(cluster, leaving, tp=2, kinds=kinds), prompt(128)
    source.serve(chat[:16])
    source.serve(chat)
    assert command("drain", "--wait", "--socket", leaving.socket).returncode == 0
    leaving.kill()
    asker = Hybrid(cluster, heir, kinds=kinds)
    assert (asker.fetch(chat), asker.fetch(chat[:100])) == (128, 16)


def test_end_points_that_save_less_than_their_room_go_first(cluster):
    """One takes the room of 49 tokens."""
    engine, chat = Hybrid(cluster, sidecar := keeping(cluster)), prompt(192)
    for tokens in (16, 32, 64, 80, 160, 176, 192):
        engine.serve(chat[:tokens])
    wait_for(lambda: sidecar.cache()["spare_blocks"] == 3, "those at 16, 32 and 80 to be spare")


def test_a_fetch_whose_source_dies_leaves_nothing_valid(cluster):
    far = keeping(cluster, start=False)
    proxy = cluster.proxy(far)
    far.flags["advertise"] = proxy.address
    far.start()
    source = Hybrid(cluster, far, num_blocks=1024)
    asker = Hybrid(cluster, keeping(cluster), num_blocks=1024)
    source.serve(chat := prompt(16_000))
    lists = asker.take(len(chat))
    asker.compute(chat[:32], lists)
    proxy.allow(data=1 << 20)
    fetch = asker.rank.fetch("r", lists, chat, [source.source], cached_tokens=32)
    wait_for(proxy.held, "the fetch to be under way")
    far.kill()
    proxy.cut()
    assert (fetch.result(60).valid_tokens, fetch.result().reason) == (0, "peer_lost")
