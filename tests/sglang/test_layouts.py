"""SGLang's own pools, shared by the plugin and moved by a real sidecar, with no engine."""

from dataclasses import replace

import pytest
import torch
from rig.halves import even_shard
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool

import kvferry
from kvferry.sglang.layout import share_pool

SLOTS = 256
TOKENS = 75
COMMON = {"size": SLOTS, "dtype": torch.bfloat16, "device": "cpu", "enable_memory_saver": False}


def attention(shard, page_size=16, kind=MHATokenToKVPool, **options):
    heads, layers = shard.heads[0].held, shard.layers // shard.pp_size
    options = {"head_num": heads, "head_dim": 8, "start_layer": shard.pp_rank * layers, **options}
    return kind(page_size=page_size, layer_num=layers, **COMMON | options)


def latent(shard, page_size=16):
    layers = shard.layers // shard.pp_size
    sizes = {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "start_layer": shard.pp_rank * layers}
    return MLATokenToKVPool(page_size=page_size, layer_num=layers, **COMMON, **sizes)


def buffers(pool):
    """Each layer's model-wide index, and its buffers as SGLang indexes them."""
    parts = [pool.kv_buffer] if hasattr(pool, "kv_buffer") else [pool.k_buffer, pool.v_buffer]
    return enumerate(zip(*parts, strict=True), pool.start_layer)


class Side:
    def __init__(self, cluster, role, make, layers=4, heads=4, tp=1, pp=1, **options):
        self.engine_id, self.ranks = role, []
        unknown = {"heads": {}, "latents": ()} if options.pop("unknown", False) else {}
        for shard in (
            even_shard(layers, heads, t, tp, p, pp) for p in range(pp) for t in range(tp)
        ):
            pool = make(shard, **options)
            regions, layout = share_pool(pool, replace(shard, **unknown))
            rank = cluster.attach(
                cluster.sidecars[0], role, layout, regions=regions, engine_id=role
            )
            self.ranks.append((rank, pool, shard))
        page = pool.page_size
        self.blocks = (torch.randperm(SLOTS // page)[: -(-TOKENS // page)] + 1).tolist()
        self.slots = (torch.tensor(self.blocks)[:, None] * page + torch.arange(page)).flatten()

    def cells(self):
        """Each buffer, the place of the prompt in it, and what belongs there."""
        slots = self.slots[:TOKENS]
        for _, pool, shard in self.ranks:
            for index, parts in buffers(pool):
                for number, part in enumerate(parts):
                    heads = 1 if len(parts) == 1 else shard.heads[index].total
                    seeded = torch.Generator().manual_seed(2 * index + number)
                    whole = torch.rand(TOKENS, heads, part.shape[-1], generator=seeded)
                    first = shard.tp_rank * heads // shard.tp_size
                    paged = (slots // pool.page_size, slice(None), slots % pool.page_size)
                    share = whole[:, first : first + part.shape[1]].to(part.dtype)
                    yield part, paged if part.dim() == 4 else slots, share


def hand_over(cluster, make, producer, consumer):
    cluster.sidecar(transport="tcp")
    source = Side(cluster, "kv_producer", make, **producer)
    target = Side(cluster, "kv_consumer", make, **consumer)
    for part, place, share in source.cells():
        part[place] = share
    tokens = list(range(TOKENS))
    ticket = kvferry.new_ticket(source.engine_id, [r.address for r, *_ in source.ranks], TOKENS)
    for rank, *_ in source.ranks:
        rank.offer("r", ticket, source.blocks, tokens)
    loads = [rank.load("r", ticket, target.blocks, tokens) for rank, *_ in target.ranks]
    return target, [load.result(30) for load in loads]


def assert_exact(target, outcomes):
    assert [outcome.message for outcome in outcomes if outcome.status != "loaded"] == []
    assert all(torch.equal(part[place], share) for part, place, share in target.cells())


@pytest.mark.parametrize("make", [attention, latent])
@pytest.mark.parametrize(
    ("producer", "consumer"),
    [
        ({"tp": 4}, {"tp": 1}),
        ({"tp": 1}, {"tp": 2}),
        ({"tp": 2}, {"tp": 8}),
        ({"tp": 8}, {"tp": 2}),
        ({"tp": 2, "pp": 2, "page_size": 1}, {"tp": 4, "page_size": 32}),
    ],
)
def test_unequal_pools_meet(cluster, make, producer, consumer):
    assert_exact(*hand_over(cluster, make, producer, consumer))


def test_head_major_pages_meet_token_major_ones(cluster, monkeypatch):
    def make(shard):
        monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", str(int(shard.tp_size == 2)))
        return attention(shard)

    target, outcomes = hand_over(cluster, make, {"tp": 1}, {"tp": 2})
    assert target.ranks[0][1].kv_cache_layout == "hnd"
    assert_exact(target, outcomes)


def test_eighty_layers_with_keys_and_values_apart_are_shared(cluster):
    shape = {"layers": 80, "v_head_dim": 16}
    assert_exact(*hand_over(cluster, attention, shape, shape))


def test_more_allocations_than_a_packet_carries_are_refused():
    shard = even_shard(127, 1)
    with pytest.raises(kvferry.Error, match="254 allocations"):
        share_pool(attention(shard, v_head_dim=16), shard)


def test_another_data_type_is_incompatible(cluster):
    _, (outcome,) = hand_over(cluster, attention, {}, {"dtype": torch.float16})
    assert outcome.reason == "incompatible"
    assert "bfloat16" in outcome.message


@pytest.mark.parametrize("make", [attention, latent])
def test_the_pools_own_addresses_follow_it(make):
    pool = make(shard := even_shard(2, 2))
    share_pool(pool, shard)
    assert set(pool.data_ptrs.tolist()) == {p.data_ptr() for _, ps in buffers(pool) for p in ps}


def test_a_pool_of_another_kind_is_refused_by_name():
    class PoolWithScales(MHATokenToKVPool):
        pass

    with pytest.raises(kvferry.Error, match="not a PoolWithScales"):
        share_pool(attention(shard := even_shard(2, 2), kind=PoolWithScales), shard)


@pytest.mark.parametrize("make", [attention, latent])
def test_heads_that_are_not_known_go_only_to_the_same_rank(cluster, make):
    shape = {"heads": 8, "tp": 2, "unknown": True}
    assert_exact(*hand_over(cluster, make, shape, shape))
    second = replace(even_shard(4, 1, 1, 2), heads={}, latents=())
    (group,) = share_pool(make(even_shard(4, 1, 1, 2)), second)[1].groups
    assert (group.first_head, group.heads) == (1, 2)


@pytest.mark.parametrize("make", [attention, latent])
def test_heads_that_are_not_known_need_equal_tp(cluster, make):
    _, (outcome,) = hand_over(cluster, make, {"tp": 2, "unknown": True}, {"unknown": True})
    assert outcome.reason == "incompatible"
    assert "at TP 2" in outcome.message
