"""A fetch gives bytes that were computed for exactly those tokens, or it gives fewer tokens."""

import json
from dataclasses import replace

import numpy as np
import pytest

import kvferry
from harness import SMALL, Cluster, wait_for
from harness.operate import Scrape, observed
from harness.reuse import PATIENT, Engine, engines, prompt
from harness.routes import ROUTES, went_by

WIDE = replace(SMALL, layers=4, heads=4, cell_bytes=24)
MLA = replace(WIDE, heads=1, cell_bytes=72)


@pytest.fixture(scope="module", params=["local", *ROUTES])
def route(request):
    with Cluster() as cluster:
        source, asker = engines(cluster, request.param, 1024, staging_size="2MiB")
        yield request.param, cluster, source, asker
        cluster.wait_idle()


@pytest.fixture(scope="module")
def sidecars():
    with Cluster() as cluster:
        yield cluster, *(cluster.sidecar(transport="tcp", **PATIENT) for _ in range(3))
        cluster.wait_idle()


@pytest.fixture
def pair(sidecars):
    cluster, far, near, _ = sidecars
    source, asker = Engine(cluster, far, "kv_producer"), Engine(cluster, near)
    yield source, asker
    source.close()
    asker.close()


@pytest.mark.parametrize("tokens", [16, 1000, 12_000])
def test_the_whole_blocks_of_a_shared_prompt_arrive_exact(route, tokens):
    name, _, source, asker = route
    token_ids = prompt(tokens)
    source.serve(token_ids)
    asker.sees(token_ids, [source.source])
    outcome = asker.fetch(token_ids + prompt(40), [source.source])
    assert (outcome.valid_tokens, outcome.reason) == (tokens // 16 * 16, None)
    assert outcome.transport == "local" if name == "local" else went_by(outcome, name)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (replace(WIDE, tp_size=4), replace(WIDE, order="BLNHC")),
        (WIDE, replace(WIDE, tp_size=2, block_tokens=48)),
        (replace(WIDE, tp_size=2, block_tokens=64), replace(WIDE, pp_size=2, block_tokens=8)),
        (replace(WIDE, pp_size=2, block_tokens=24), replace(WIDE, block_tokens=16)),
        (replace(WIDE, block_tokens=1), replace(WIDE, block_tokens=32)),
        (replace(MLA, tp_size=2), replace(MLA, tp_size=3, block_tokens=32)),
        (replace(MLA, tp_size=2, dcp_size=2), MLA),
    ],
    ids=["tp4-1", "tp1-2", "64-8", "24-16", "1-32", "mla", "dcp"],
)
def test_unequal_parallelism_and_block_sizes_meet(route, theirs, ours):
    _, cluster, far, near = route
    source = Engine(cluster, [far.sidecar, near.sidecar], "kv_producer", theirs, 512)
    asker = Engine(cluster, near.sidecar, "kv_consumer", ours)
    token_ids = prompt(500)
    source.serve(token_ids)
    expected = 500 // source.span * source.span // asker.span * asker.span
    asker.sees(token_ids, [source.source], expected)
    assert asker.fetch(token_ids, [source.source]).valid_tokens == expected
    source.close()
    asker.close()


@pytest.mark.parametrize("theirs", ["kv_producer", "kv_consumer"])
@pytest.mark.parametrize("ours", ["kv_producer", "kv_consumer"])
def test_any_role_shares_and_fetches(sidecars, theirs, ours):
    cluster, far, near, _ = sidecars
    source = Engine(cluster, far, theirs, on_load_failure="fail")
    asker = Engine(cluster, near, ours, on_load_failure="fail")
    token_ids = prompt(64)
    source.serve(token_ids)
    asker.sees(token_ids, [source.source])
    assert asker.fetch(token_ids, [source.source]).valid_tokens == 64


@pytest.mark.parametrize("edit", [0, 15, 16, 100, 319])
def test_an_edited_history_reuses_only_the_blocks_before_the_edit(pair, edit):
    source, asker = pair
    history = prompt(320)
    source.serve(history)
    asker.sees(history, [source.source])
    history[edit] += 1
    assert asker.lookup(history, [source.source]) == edit // 16 * 16
    outcome = asker.fetch(history, [source.source])
    assert (outcome.valid_tokens, outcome.reason) == (edit // 16 * 16, None)


def test_the_same_tokens_after_another_beginning_are_not_reused(pair):
    source, asker = pair
    first, second, rest = prompt(16), prompt(16), prompt(64)
    source.serve(first + rest, blocks=[0, 1, 2, 3, 4])
    source.serve(second, blocks=[5])
    asker.sees(second, [source.source])
    assert asker.fetch(second + rest, [source.source]).valid_tokens == 16
    assert asker.fetch(rest, [source.source]).valid_tokens == 0


def test_token_ids_are_any_64_bit_integers(pair):
    source, asker = pair
    token_ids = [-(1 << 63), (1 << 63) - 1, -1, 1 << 32, *prompt(28)]
    source.serve(token_ids)
    asker.sees(np.array(token_ids), [source.source])
    token_ids[3] = 0
    assert asker.lookup(token_ids, [source.source]) == 0


def test_another_context_or_model_reuses_nothing(sidecars, pair):
    cluster, _, near, _ = sidecars
    (source, asker), token_ids = pair, prompt(64)
    source.serve(token_ids, b"salt")
    asker.sees(token_ids, [source.source], context=b"salt")
    assert asker.fetch(token_ids, [source.source], b"salt").valid_tokens == 64
    stranger = Engine(cluster, near, model="other-model")
    for engine, context in ((asker, b""), (asker, b"salt\0"), (stranger, b"salt")):
        assert engine.lookup(token_ids, [source.source], context) == 0
        assert engine.fetch(token_ids, [source.source], context).valid_tokens == 0
        engine.check_untouched(range(128))


def test_another_kv_format_is_named_and_writes_nothing(sidecars, pair):
    cluster, _, near, _ = sidecars
    (source, asker), token_ids = pair, prompt(64)
    source.serve(token_ids)
    asker.sees(token_ids, [source.source])
    other = Engine(cluster, near, layout=replace(SMALL, format="float16"))
    outcome = other.fetch(token_ids, [source.source])
    assert (outcome.valid_tokens, outcome.reason) == (0, "incompatible")
    other.check_untouched(range(128))


def test_an_eviction_holds_from_the_moment_it_returns_and_sharing_again_mends_it(pair):
    (source, asker), token_ids = pair, prompt(160)
    blocks = source.serve(token_ids)
    asker.sees(token_ids, [source.source])
    source.rank.evict([blocks[6]])
    assert asker.lookup(token_ids, [source.source]) == 96
    assert asker.fetch(token_ids, [source.source]).valid_tokens == 96
    source.rank.share(blocks, token_ids)
    asker.sees(token_ids, [source.source])
    source.rank.evict_all()
    assert asker.lookup(token_ids, [source.source]) == 0


def test_an_eviction_overtakes_a_share_that_the_sidecar_has_not_read(cluster):
    (source, asker), token_ids = engines(cluster), prompt(160)
    source.sidecar.freeze()
    blocks = source.serve(token_ids)
    source.compute(prompt(16), blocks=[blocks[4]])
    source.sidecar.thaw()
    asker.sees(token_ids, [source.source], 64)
    assert asker.fetch(token_ids, [source.source]).valid_tokens == 64


def test_an_eviction_on_one_rank_ends_the_prefix_of_its_engine(sidecars):
    cluster, a, b, near = sidecars
    source = Engine(cluster, [a, b], layout=replace(SMALL, tp_size=2))
    asker, token_ids = Engine(cluster, near), prompt(160)
    blocks = source.serve(token_ids)
    asker.sees(token_ids, [source.source])
    source.ranks[1].evict([blocks[3]])
    assert asker.lookup(token_ids, [source.source]) == 48
    assert asker.fetch(token_ids, [source.source]).valid_tokens == 48


def test_a_prefix_that_was_shared_twice_outlives_its_older_copy(pair):
    (source, asker), token_ids = pair, prompt(48)
    source.serve(token_ids[:32], blocks=[0, 1])
    source.serve(token_ids, blocks=[2, 3, 4])
    asker.sees(token_ids, [source.source])
    source.serve(other := prompt(32), blocks=[0, 1])
    asker.sees(other, [source.source])
    assert asker.fetch(token_ids, [source.source]).valid_tokens == 48


@pytest.mark.parametrize("how", ["load", "fetch"])
def test_a_load_or_a_fetch_evicts_the_blocks_that_it_writes(pair, how):
    (prefill, decode), old, new = pair, prompt(96), prompt(64)
    decode.serve(old, blocks=list(range(6)))
    prefill.sees(old, [decode.source])
    blocks = prefill.serve(new)
    decode.sees(new, [prefill.source])
    # Block 0 is said to be cached, so it is neither written nor evicted.
    target = [0, 10, 3, 11]
    if how == "load":
        ticket = kvferry.new_ticket(prefill.name, [prefill.rank.address], 64)
        prefill.rank.offer("r", ticket, blocks, new)
        future = decode.rank.load("r", ticket, target, new, cached_tokens=16)
    else:
        future = decode.rank.fetch("r", target, new, [prefill.source], cached_tokens=16)
    assert future.result(30).valid_tokens == 64
    assert prefill.fetch(old, [decode.source]).valid_tokens == 48


def test_what_was_fetched_can_be_shared_on(sidecars, pair):
    cluster, _, _, third = sidecars
    (source, asker), token_ids = pair, prompt(64)
    source.serve(token_ids)
    asker.sees(token_ids, [source.source])
    assert asker.rank.fetch("r", range(4), token_ids, [source.source]).result(30).valid_tokens == 64
    asker.rank.share(range(4), token_ids)
    last = Engine(cluster, third)
    last.sees(token_ids, [asker.source])
    assert last.fetch(token_ids, [asker.source]).valid_tokens == 64


@pytest.mark.parametrize(("cached", "valid"), [(32, 96), (96, 96), (128, 128)])
def test_cached_blocks_are_untouched_and_count_as_valid(pair, cached, valid):
    (source, asker), token_ids, blocks = pair, prompt(160), list(range(10))
    source.serve(token_ids[:96])
    asker.sees(token_ids, [source.source], 96)
    asker.clear()
    future = asker.rank.fetch("r", blocks, token_ids, [source.source], cached_tokens=cached)
    assert (future.result(30).valid_tokens, future.result().reason) == (valid, None)
    asker.check_untouched(blocks[: cached // 16] + blocks[6:])
    asker.compute(token_ids[: cached // 16 * 16], blocks=blocks[: cached // 16])
    asker.check(blocks, token_ids[:valid])


def test_share_and_fetch_take_what_both_the_ids_and_the_tokens_cover(pair):
    (source, asker), token_ids = pair, prompt(160)
    blocks = source.compute(token_ids)
    source.rank.share(blocks[:4], token_ids)
    asker.sees(token_ids, [source.source], 64)
    source.rank.share(blocks, token_ids[:111])
    asker.sees(token_ids, [source.source], 96)
    assert asker.rank.fetch("r", [7, 8], token_ids, [source.source]).result(30).valid_tokens == 32
    asker.check([7, 8], token_ids[:32])
    assert asker.rank.fetch("r", [], token_ids, [source.source]).result(30).valid_tokens == 0


def test_a_share_is_continued_with_only_its_new_blocks(pair):
    (source, asker), token_ids = pair, prompt(160)
    blocks = source.compute(token_ids, b"lora")
    source.rank.share(blocks, token_ids[:70], b"lora", request_id="chat")
    for n in range(4, 10):
        new = token_ids[16 * n : 16 * n + 16]
        source.rank.share([blocks[n]], new, request_id="chat", first_token=16 * n)
    asker.sees(token_ids, [source.source], context=b"lora")
    assert asker.fetch(token_ids, [source.source], b"lora").valid_tokens == 160


@pytest.mark.parametrize("case", ["unknown request", "wrong place", "after evict_all"])
def test_a_continuation_of_nothing_shares_nothing(pair, case):
    (source, asker), token_ids = pair, prompt(48)
    source.compute(token_ids, blocks=[0, 1, 2])
    source.rank.share([0, 1], token_ids, request_id="chat")
    if case == "after evict_all":
        source.rank.evict_all()
        source.rank.share([0, 1], token_ids)
    name, first = {"unknown request": ("other", 32), "wrong place": ("chat", 48)}.get(
        case, ("chat", 32)
    )
    source.rank.share([2], token_ids[32:], request_id=name, first_token=first)
    # Shares are taken in order, so once this one shows the one before has been passed over.
    source.serve(later := prompt(16), blocks=[9])
    asker.sees(later, [source.source])
    assert asker.lookup(token_ids, [source.source]) == 32
    assert asker.lookup(token_ids[32:], [source.source]) == 0


def groups(*fields):
    """One layer in each group. Groups draw on one set of block ids, a page of 512 bytes each."""

    def group(index, block_tokens=16, **more):
        cell = 512 // block_tokens
        layers = [kvferry.Layer(index, [kvferry.Part(0, 0, cell, 512, 512, cell)])]
        shape = {"num_blocks": 64, "block_tokens": block_tokens, "heads": 1, "format": "bytes"}
        return kvferry.Group(**shape, layers=layers, **more)

    return kvferry.PoolLayout(
        layers=len(fields), groups=[group(n, **one) for n, one in enumerate(fields)]
    )


def test_with_several_groups_a_prefix_ends_where_a_block_of_each_does(sidecars):
    cluster, far, near, _ = sidecars
    layout, token_ids = groups({"block_tokens": 16}, {"block_tokens": 32}), prompt(120)
    ranks = (cluster.attach(one, "kv_consumer", layout, reuse=True) for one in (far, near))
    source, asker = ranks
    source.layer(0)[:] = np.random.default_rng(0).integers(1, 256, source.layer(0).shape)
    source.share([range(8), range(10, 14)], token_ids)
    named = kvferry.new_source(source.engine_id, [source.address])
    wait_for(lambda: asker.lookup(token_ids, [named]).result(30) == 96)
    source.evict([[], [12]])
    outcome = asker.fetch("r", [range(20, 28), range(30, 34)], token_ids, [named]).result(30)
    assert outcome.valid_tokens == 64
    expected = np.zeros_like(asker.layer(0))
    expected[[20, 21, 22, 23, 30, 31]] = source.layer(0)[[0, 1, 2, 3, 10, 11]]
    assert np.array_equal(asker.layer(0), expected)


def test_the_longest_of_several_sources_is_taken(sidecars):
    cluster, a, b, near = sidecars
    sources, token_ids = [Engine(cluster, one) for one in (a, b, near)], prompt(160)
    asker = Engine(cluster, near)
    for source, tokens in zip(sources, (48, 128, 80), strict=True):
        source.serve(token_ids[:tokens])
        asker.sees(token_ids, [source.source], tokens)
    named = [source.source for source in sources]
    assert asker.fetch(token_ids, named).valid_tokens == 128
    with kvferry.Finder(near.socket, asker.name) as finder:
        found = finder.lookup(token_ids, named).result(30)
    assert found.tokens == 128 and found.source["kvferry"]["engine_id"] == sources[1].name
    assert asker.fetch(token_ids, [json.loads(json.dumps(found.source))]).valid_tokens == 128


def test_a_source_may_be_a_ticket_an_address_or_given_alone(pair):
    (source, asker), token_ids = pair, prompt(64)
    source.serve(token_ids)
    asker.sees(token_ids, [source.source])
    ticket = kvferry.new_ticket(source.name, [source.rank.address], 1)
    anyone = kvferry.new_source(None, [source.rank.address])
    for sources in ([ticket], ticket, (anyone,), source.source):
        assert asker.fetch(token_ids, sources).valid_tokens == 64


@pytest.mark.parametrize("tp", [(1, 1), (2, 1), (1, 2), (2, 2)], ids=str)
@pytest.mark.parametrize("local", [False, True])
def test_engines_that_have_met_find_each_other_with_no_source_named(sidecars, tp, local):
    cluster, a, b, c = sidecars
    places = ([a], [a]) if local else ([a, b], [c, b])
    prefill, decode = (
        Engine(cluster, where, role, replace(SMALL, tp_size=size))
        for where, role, size in zip(places, ("kv_producer", "kv_consumer"), tp, strict=True)
    )
    question, answer = prompt(100), prompt(60)
    prefill.serve(question)
    decode.sees(question, [prefill.source])
    assert decode.lookup(question) == 0

    prefill.hand_off(decode, question)
    assert decode.fetch(question).valid_tokens == 96
    decode.serve(question + answer)
    prefill.sees(question + answer)
    assert prefill.fetch(question + answer + prompt(30)).valid_tokens == 160


def test_an_engine_without_reuse_hands_off_and_is_asked_for_nothing(sidecars):
    cluster, far, near, _ = sidecars
    prefill, decode = Engine(cluster, far, "kv_producer", reuse=False), Engine(cluster, near)
    ticket, _, _ = prefill.hand_off(decode, token_ids := prompt(100))
    assert decode.lookup(token_ids) == decode.fetch(token_ids, [ticket]).valid_tokens == 0
    outcome = decode.rank.load("r", ticket, range(7), token_ids).result(30)
    assert (outcome.reason, outcome.valid_tokens) == ("lease_gone", 0)


def test_a_retry_with_a_spent_ticket_takes_what_prefill_still_shares(route):
    _, cluster, prefill, decode = route
    ticket, blocks, _ = prefill.hand_off(decode, token_ids := prompt(1000))

    def retry(engine, token_ids):
        engine.clear()
        target = engine.blocks_for(token_ids)
        outcome = engine.rank.load("retry", ticket, target, token_ids).result(30)
        engine.check(target, token_ids[: outcome.valid_tokens])
        return outcome.status, outcome.reason, outcome.valid_tokens

    assert retry(decode, token_ids) == ("recompute", "lease_gone", 992)
    assert retry(Engine(cluster, decode.sidecar), token_ids) == ("recompute", "lease_gone", 992)
    failing = Engine(cluster, decode.sidecar, on_load_failure="fail")
    assert retry(failing, token_ids) == ("failed", "lease_gone", 0)
    assert retry(decode, prompt(1000))[2] == 0
    prefill.rank.evict([blocks[10]])
    assert retry(decode, token_ids) == ("recompute", "lease_gone", 160)


def test_metrics_count_what_was_found_and_fetched(cluster):
    far, near = (observed(cluster, **PATIENT) for _ in range(2))
    source, asker, token_ids = Engine(cluster, far), Engine(cluster, near), prompt(160)
    series = len(Scrape(near).samples)
    source.serve(token_ids)
    wait_for(lambda: Scrape(far)("shared_blocks") == 10)
    assert asker.lookup(token_ids, [source.source]) == 160
    assert asker.lookup(prompt(160), [source.source]) == 0
    scrape = Scrape(near)
    assert scrape("lookups_total", result="hit") == scrape("lookups_total", result="miss") == 1
    assert scrape("lookup_seconds_count") == 2

    assert asker.fetch(token_ids, [source.source]).valid_tokens == 160
    scrape = Scrape(near)
    assert scrape("fetches_total") == scrape("fetches_total", status="fetched", reason="none") == 1
    assert scrape("reuse_tokens_total", fate="found") >= 160
    assert scrape("reuse_tokens_total", fate="fetched") == 160
    assert scrape("reuse_tokens_total", fate="cut_short") == scrape("loads_total") == 0
    assert scrape("fetch_bytes_total") == 160 * SMALL.layers * SMALL.heads * SMALL.cell_bytes
    assert len(scrape.samples) == series
    assert not far.busy(), "sharing pins nothing"
    source.close()
    wait_for(lambda: Scrape(far)("shared_blocks") == 0)


def test_the_index_is_bounded_by_the_pool(cluster):
    far = observed(cluster, **PATIENT)
    source, asker = Engine(cluster, far, num_blocks=8), Engine(cluster, far)
    for _ in range(50):
        source.serve(token_ids := prompt(128))
    asker.sees(token_ids, [source.source])
    assert Scrape(far)("shared_blocks") == 8


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda rank: rank.evict([128]), "outside the pool"),
        (lambda rank: rank.evict([0, -1]), "outside the pool"),
        (lambda rank: rank.evict([0, 1.5]), "integers"),
        (lambda rank: rank.share([128], range(16)), "outside the pool"),
        (lambda rank: rank.share([[0], [1]], range(16)), "one list for each"),
        (lambda rank: rank.share([0], range(16), "salt"), "context must be bytes"),
        (lambda rank: rank.share([0], [1 << 63] * 16), "64-bit"),
        (lambda rank: rank.share([0], range(16), first_token=16), "request_id"),
        (lambda rank: rank.share([0], range(16), request_id="r", first_token=8), "multiple of 16"),
        (lambda rank: rank.lookup([[1], [2]]), "one prompt"),
        (lambda rank: rank.fetch("r", [3, 3], range(32)), "twice"),
        (lambda rank: rank.fetch("", [3], range(16)), "request id"),
        (lambda rank: rank.fetch("r", [3], range(16), cached_tokens=-1), "cached_tokens"),
        (lambda _: kvferry.new_source("engine", "127.0.0.1:1"), "list"),
        (lambda _: kvferry.new_source(None, ["127.0.0.1:1"] * 2), "one address"),
    ],
)
def test_the_callers_mistakes_are_named(pair, call, words):
    with pytest.raises(kvferry.Error, match=words):
        call(pair[1].rank)


def test_a_rank_without_reuse_says_how_to_get_it(sidecars):
    cluster, far, *_ = sidecars
    rank = cluster.attach(far, "kv_consumer")
    for call in (
        lambda: rank.share([0], range(16)),
        lambda: rank.evict([0]),
        rank.evict_all,
        lambda: rank.lookup(range(16)),
        lambda: rank.fetch("r", [0], range(16)),
    ):
        with pytest.raises(kvferry.Error, match="reuse=True"):
            call()
