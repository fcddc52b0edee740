"""SGLang's pools for indexers, drafters, windows and Mamba, moved by senders and receivers."""

import pytest
import torch
from rig.halves import cause, even_shard
from rig.moving import WINDOW, assert_moves, hand_over
from rig.pools import PAGE, attention, gated_delta, kimi, recurrent, sparse, windowed

import kvferry
from kvferry.sglang.layout import share_pool

MODELS = {
    "eagle": lambda: (attention(4), attention(1, heads=1)),
    "a drafter deeper than its target": lambda: (attention(4), attention(6, heads=1)),
    "indexer": lambda: (sparse(4),),
    "shared indexers and mtp": lambda: (
        sparse(4, skip_topk_layers=[False, True, False, True]),
        sparse(1),
    ),
    "windows": lambda: (windowed(),),
    "gated delta": lambda: (recurrent(gated_delta()),),
    "mamba and mtp": lambda: (recurrent(gated_delta(sections=None)), attention(1, heads=1)),
    "kimi": lambda: (recurrent(kimi(), use_mla=True, kv_lora_rank=16, qk_rope_head_dim=8),),
}


@pytest.mark.parametrize("cached_pages", [0, 2])
@pytest.mark.parametrize("model", MODELS)
def test_all_that_sglang_would_copy_arrives_and_nothing_else(cluster, model, cached_pages):
    assert_moves(cluster, MODELS[model], cached_pages)


def test_a_drafter_that_prefill_lacks_fails_the_request(cluster):
    *_, receiver = hand_over(cluster, lambda: (attention(4),), MODELS["eagle"])
    assert "incompatible: no producer rank holds" in cause(receiver)


def move_states(cluster, make, producer_tp, consumer_tp, sections):
    """Each rank's states are its share of each section of the same whole ones."""
    sidecar, tokens = cluster.sidecar(transport="tcp"), list(range(PAGE))
    whole = recurrent(make(1)).mamba_pool

    def ranks(role, tp):
        for rank in range(tp):
            pool = recurrent(make(tp), tp)
            regions, layout = share_pool(pool, even_shard(4, 2, rank, tp), pool.mamba_pool)
            attached = cluster.attach(sidecar, role, layout, regions=regions, engine_id=role)
            axis, cache = 1 + whole.conv_slice_axis, whole.mamba_cache
            conv = [s.chunk(tp, axis)[rank] for s in cache.conv[0][:, 1].split(sections, axis)]
            shares = torch.cat(conv, axis), cache.temporal[:, 1].chunk(tp, 1)[rank]
            own = pool.mamba_pool.mamba_cache
            yield attached, len(layout.groups), (own.conv[0], own.temporal), shares

    whole.mamba_cache.conv[0].normal_(), whole.mamba_cache.temporal.normal_()
    sources = list(ranks("kv_producer", producer_tp))
    ticket = kvferry.new_ticket("kv_producer", [rank.address for rank, *_ in sources], PAGE)
    for rank, groups, states, shares in sources:
        for state, share in zip(states, shares, strict=True):
            state[:, 2] = share
        rank.offer("r", ticket, [[2]] * groups, tokens)
    targets = list(ranks("kv_consumer", consumer_tp))
    loads = [rank.load("r", ticket, [[5]] * groups, tokens) for rank, groups, *_ in targets]
    return targets, [load.result(60) for load in loads]


@pytest.mark.parametrize(("producer_tp", "consumer_tp"), [(1, 2), (4, 2)])
@pytest.mark.parametrize(("make", "sections"), [(gated_delta, [32, 32, 64]), (kimi, [32, 32, 32])])
def test_states_meet_at_unequal_tp(cluster, make, sections, producer_tp, consumer_tp):
    targets, outcomes = move_states(cluster, make, producer_tp, consumer_tp, sections)
    assert [outcome.status for outcome in outcomes] == ["loaded"] * consumer_tp
    for *_, states, shares in targets:
        assert all(torch.equal(s[:, 5], share) for s, share in zip(states, shares, strict=True))


def test_a_convolution_with_unnamed_sections_needs_equal_tp(cluster):
    _, outcomes = move_states(cluster, lambda tp: gated_delta(tp, None), 1, 2, [128])
    # The first rank to refuse releases the ticket, so the other may find it gone.
    assert {outcome.reason for outcome in outcomes} - {"lease_gone"} == {"incompatible"}
    assert any("at TP 2" in outcome.message for outcome in outcomes)


def test_a_drafters_windows_move_only_if_they_share_the_targets_pages():
    target, draft, shard = windowed(), windowed(), even_shard(4, 2, window_tokens=WINDOW)
    with pytest.raises(kvferry.Error, match="pages of their own"):
        share_pool(target, shard, draft=(draft, shard))
    target.full_to_swa_index_mapping = draft.full_to_swa_index_mapping = torch.zeros(1)
    _, layout = share_pool(target, shard, draft=(draft, shard))
    assert [group.kind for group in layout.groups] == ["full", "window"] * 2


@pytest.mark.parametrize("options", [{"page_size": 16}, {"size": PAGE}])
def test_a_drafter_with_other_pages_is_refused(options):
    with pytest.raises(kvferry.Error, match="other pages"):
        share_pool(
            attention(4), even_shard(4, 2), draft=(attention(1, **options), even_shard(1, 2))
        )


def test_a_transposed_convolution_is_described_as_it_lies():
    """SGLang keeps it so on CPUs with AMX."""
    pool = recurrent(gated_delta())
    conv = pool.mamba_pool.mamba_cache.conv[0]
    conv.as_strided_(conv.shape, (*conv.stride()[:2], 1, conv.shape[2]))
    _, layout = share_pool(pool, even_shard(4, 2), pool.mamba_pool)
    first = layout.groups[1].layers[0].parts
    step = conv.shape[2] * conv.element_size()
    assert [part.offset - first[0].offset for part in first] == [0, step, 2 * step]
