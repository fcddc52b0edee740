"""SGLang's pools for indexers, drafters, windows and Mamba, moved by senders and receivers.

What must arrive is what the pools tell SGLang's own backends to copy: an address and the length of
an item for each buffer. The sidecar is real, and there is no engine.
"""

import contextlib
import ctypes
import dataclasses
import random

import numpy as np
import pytest
import torch
from rig.halves import ROOM, Side, cause, even_shard, req, until
from sglang.srt.configs import mamba_utils
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_parallel

import kvferry
from harness import free_port
from kvferry.sglang import directory, polls
from kvferry.sglang.blocks import BlockLists
from kvferry.sglang.layout import share_pool
from kvferry.sglang.receiver import Receiver
from kvferry.sglang.sender import Sender

PAGE, PAGES, SLOTS, WINDOW = 64, 12, 6, 100
TOKENS = 4 * PAGE
COMMON = {"size": PAGE * PAGES, "page_size": PAGE, "dtype": torch.bfloat16, "device": "cpu"}
COMMON |= {"enable_memory_saver": False}


def attention(layers, heads=2, **options):
    return memory_pool.MHATokenToKVPool(
        head_num=heads, head_dim=8, layer_num=layers, **COMMON | options
    )


def sparse(layers, **options):
    sizes = {"kv_lora_rank": 128, "qk_rope_head_dim": 8, "kv_cache_dim": 136, "index_head_dim": 128}
    with get_parallel().override(attn_dcp_size=1):
        return memory_pool.DSATokenToKVPool(layer_num=layers, **COMMON | sizes | options)


def windowed(**options):
    layers = {"swa_attention_layer_ids": [0, 1, 3], "full_attention_layer_ids": [2]}
    return SWAKVPool(size_swa=PAGE * SLOTS, head_num=2, head_dim=8, **layers, **COMMON | options)


def gated_delta(tp=1, sections=(32, 32, 64)):
    sizes = {"intermediate_size": 64, "n_groups": 4, "num_heads": 8, "head_dim": 8, "state_size": 8}
    shape = mamba_utils.Mamba2StateShape.create(tp_world_size=tp, conv_kernel=4, **sizes)
    shape = dataclasses.replace(shape, conv_shard_groups=sections and list(sections))
    return mamba_utils.Mamba2CacheParams(shape=shape, layers=[0, 1, 3])


def kimi(tp=1):
    shape = mamba_utils.KimiLinearStateShape.create(tp_world_size=tp, num_heads=4, head_dim=8)
    return mamba_utils.KimiLinearCacheParams(shape=shape, layers=[0, 1, 3])


def recurrent(params, tp=1, **options):
    states = memory_pool.MambaPool(
        size=SLOTS, spec_state_size=1, cache_params=params, mamba_layer_ids=[0, 1, 3], device="cpu"
    )
    options |= {"head_num": max(1, 2 // tp), "head_dim": 8, "full_attention_layer_ids": [2]}
    return memory_pool.HybridLinearKVPool(mamba_pool=states, **COMMON, **options)


def items(infos, indices):
    """The memory of these items in each buffer."""
    return [
        np.ctypeslib.as_array((ctypes.c_uint8 * item).from_address(address + index * item))
        for address, length, item in zip(*infos, strict=True)
        for index in indices
        if length
    ]


class Half(Side):
    """One rank, with one request's pages, window and slot."""

    def __init__(self, cluster, role, pool, draft=None):
        self.pool, self.draft = pool, draft
        shard = even_shard(4, 2, window_tokens=WINDOW)
        regions, layout = share_pool(
            pool, shard, getattr(pool, "mamba_pool", None), draft and (draft, even_shard(6, 1))
        )
        rank = cluster.attach(cluster.sidecars[0], role, layout, regions=regions)
        super().__init__(rank, page_size=PAGE, lists=BlockLists([g.kind for g in layout.groups]))
        rng = random.Random(role)
        self.pages, slots = rng.sample(range(1, PAGES), 4), rng.sample(range(1, SLOTS), 2)
        given = {StateType.SWA: np.array(slots), StateType.MAMBA: [np.array(slots[0])]}
        self.state_indices = [given[kind] for kind in self.manager.kv_args.state_types]

    def memory(self, pages, states):
        found = []
        for pool in filter(None, (self.pool, self.draft)):
            found += items(pool.get_contiguous_buf_infos(), pages)
            if isinstance(pool, memory_pool.DSATokenToKVPool):
                found += items(pool.get_state_buf_infos(), pages)
        if self.state_indices:
            found += items(self.pool.get_state_buf_infos(), states)
        return found

    def lent(self, first_page=0):
        return self.memory(self.pages[first_page:], np.ravel(self.state_indices).tolist())

    def whole(self):
        return self.memory(range(1, PAGES), range(1, SLOTS))


def hand_over(cluster, make, make_decode=None, cached_pages=0):
    cluster.sidecar(transport="tcp")
    prefill = Half(cluster, "kv_producer", *make())
    decode = Half(cluster, "kv_consumer", *(make_decode or make)())
    rng = np.random.default_rng(0)
    for item in prefill.whole():
        item[:] = rng.integers(1, 256, len(item))
    port = free_port()
    with contextlib.closing(directory.Server("127.0.0.1", port)):
        directory.register(f"127.0.0.1:{port}", prefill.manager.replica, 0, 1, 30)
        sender, receiver = Sender(prefill.manager), Receiver(decode.manager, f"127.0.0.1:{port}")
        sender.begin(req(origin_input_ids=range(TOKENS)))
        receiver.begin(req(origin_input_ids=range(TOKENS)), False)
        until(receiver, polls.WAITING_FOR_INPUT)
    pages = np.array(decode.pages[cached_pages:])
    receiver.send_metadata(pages, 1, decode.state_indices, decode_prefix_len=cached_pages * PAGE)
    until(sender, polls.WAITING_FOR_INPUT, polls.FAILED)
    sender.init(4, 0)
    prefill.buffers.bootstrap_room[0, 0] = ROOM
    prefill.buffers.output_hidden_states[0] = torch.arange(16)
    sender.send(np.array(prefill.pages[:3]), None)
    sender.send(np.array(prefill.pages[3:]), prefill.state_indices)
    until(receiver, polls.SUCCESS, polls.BROKEN)
    return prefill, decode, receiver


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
    prefill, decode, receiver = hand_over(cluster, MODELS[model], cached_pages=cached_pages)
    assert receiver.poll() == polls.SUCCESS, cause(receiver)
    sent, got = (np.concatenate(half.lent(cached_pages)) for half in (prefill, decode))
    assert np.array_equal(sent, got)
    assert np.count_nonzero(np.concatenate(decode.whole())) == len(sent)
    assert decode.buffers.output_hidden_states[1].tolist() == list(range(16))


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
