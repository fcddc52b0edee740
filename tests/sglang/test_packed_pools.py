"""SGLang's pools with block scales, compressed caches and rings, moved by senders and receivers."""

import importlib.util

import pytest
import torch
from rig import pools
from rig.halves import cause, even_shard
from rig.moving import assert_moves, hand_over
from sglang.srt.mem_cache import memory_pool

import kvferry
from kvferry.sglang.layout import share_pool
from kvferry.sglang.pools.deepseek import refuse_dspark

_PACKED_MINIMAX = "sglang.srt.mem_cache.minimax_m3_nvfp4_pool"


def latent_fp4():
    sizes = {"kv_lora_rank": 48, "qk_rope_head_dim": 16, "dtype": torch.float4_e2m1fn_x2}
    return memory_pool.MLATokenToKVPoolFP4(layer_num=4, **pools.COMMON | sizes)


def pooled_keys(page=256):
    options = {"index_kpool": 4, "index_kpool_compress": True, "max_running_requests": pools.SLOTS}
    return pools.sparse(4, **pools.in_pages_of(page), **options)


def packed_minimax(heads=2):
    kind = importlib.import_module(_PACKED_MINIMAX).MiniMaxM3Nvfp4KVPool
    layers = dict.fromkeys(("sparse_layer_ids", "disable_value_sparse_layer_ids"), (0, 1, 2, 3))
    return pools.minimax(kind, heads, dense_layer_ids=[], **layers)


def native_nvfp4(heads=2):
    return pools.quantized("nvfp4", heads, native_scale_layout=True)


MODELS = {
    "nvfp4": lambda: (pools.quantized("nvfp4", native_scale_layout=False),),
    "nvfp4 with native scales": lambda: (native_nvfp4(),),
    "fp4 in blocks of 16": lambda: (pools.quantized("fp4_mx_block16", 2, "triton", "triton"),),
    "fp4 latents": lambda: (latent_fp4(),),
    "mxfp8": lambda: (pools.mxfp8(64),),
    "mxfp8 with interleaved scales": lambda: (pools.mxfp8(128),),
    "mxfp8 with windows": lambda: (
        pools.windowed(head_dim=32, token_to_kv_pool_class=memory_pool.MHATokenToKVPoolMXFP8),
    ),
    "minimax": lambda: (pools.minimax(),),
    "minimax with an indexer's values": lambda: (
        pools.minimax(disable_value_sparse_layer_ids=[2]),
    ),
    "qwen": lambda: (pools.qwen(),),
    "deepseek v4": lambda: (pools.deepseek(),),
    "deepseek v4 in uniform fp8": lambda: (pools.deepseek(flags={"dsv4_attn_backend": "trtllm"}),),
    "deepseek v4 and mtp": lambda: (pools.deepseek(), pools.deepseek([0])),
    "deepseek v4.1": lambda: (pools.deepseek([2, 2, 1, 1], kv_source_layers=[0, 2]),),
}
# Both are new in 0.5.23.
if importlib.util.find_spec(_PACKED_MINIMAX):
    MODELS["minimax in nvfp4"] = lambda: (packed_minimax(),)
    MODELS["pooled keys"] = lambda: (pooled_keys(),)
else:

    def test_keys_that_are_pooled_across_pages_are_refused():
        with pytest.raises(kvferry.Error, match="pools its keys across pages"):
            share_pool(pooled_keys(64), even_shard(4, 1))


def test_dspark_is_refused_for_deepseek_v4_alone():
    refuse_dspark({"speculative_algorithm": "EAGLE"}, pools.deepseek())
    refuse_dspark({"speculative_algorithm": "DSPARK"}, pools.qwen())
    with pytest.raises(kvferry.Error, match="DSpark"):
        refuse_dspark({"speculative_algorithm": "DSPARK"}, pools.deepseek())


@pytest.mark.parametrize("cached_pages", [0, 2])
@pytest.mark.parametrize("model", MODELS)
def test_all_that_attention_reads_arrives_and_nothing_else(cluster, model, cached_pages):
    assert_moves(cluster, MODELS[model], cached_pages)


@pytest.mark.parametrize(
    ("prefill", "decode", "named"),
    [
        ("nvfp4", "nvfp4 with native scales", "for SM100"),
        ("nvfp4", "fp4 in blocks of 16", "fp4_mx_block16"),
        ("deepseek v4", "deepseek v4 in uniform fp8", "uniform fp8"),
    ],
)
def test_other_recipes_are_incompatible(cluster, prefill, decode, named):
    *_, receiver = hand_over(cluster, MODELS[prefill], MODELS[decode])
    assert "incompatible" in (said := cause(receiver)) and named in said


def test_a_window_that_is_replayed_is_refused():
    pool = pools.deepseek()
    pool.request_window = object()
    with pytest.raises(kvferry.Error, match="bounded-replay"):
        share_pool(pool, even_shard(4, 1))


BY_HEAD = {
    "nvfp4": native_nvfp4,
    "fp4 in blocks of 16": lambda heads: pools.quantized(
        "fp4_mx_block16", heads, "triton", "triton"
    ),
    "mxfp8": lambda heads: pools.mxfp8(128, heads),
}
if "minimax in nvfp4" in MODELS:
    BY_HEAD["minimax in nvfp4"] = packed_minimax


def first_page_by_head(pool):
    """Page 1 of each buffer, as ``[row, head, bytes]``."""
    pool = getattr(pool, "main_pool", pool)
    for name in ("{}", "{}_scale", "native_{}_scale"):
        for half in "kv":
            for buffer in getattr(pool, f"{name.format(half)}_buffer", None) or ():
                rows = len(buffer) // (pools.PAGES + 1)
                yield buffer[rows : 2 * rows].view(torch.uint8).view(rows, pool.head_num, -1)


@pytest.mark.parametrize(("producer_tp", "consumer_tp"), [(1, 2), (4, 2)])
@pytest.mark.parametrize("model", BY_HEAD)
def test_scales_follow_their_heads_at_unequal_tp(cluster, model, producer_tp, consumer_tp):
    sidecar = cluster.sidecar(transport="tcp")
    whole = list(first_page_by_head(BY_HEAD[model](4)))
    for buffer in whole:
        buffer.random_(1, 256)

    def ranks(role, tp):
        for rank in range(tp):
            pool = BY_HEAD[model](4 // tp)
            regions, layout = share_pool(pool, even_shard(4, 4, rank, tp))
            attached = cluster.attach(sidecar, role, layout, regions=regions, engine_id=role)
            shares = [buffer.chunk(tp, 1)[rank] for buffer in whole]
            pairs = list(zip(first_page_by_head(pool), shares, strict=True))
            yield attached, [[1]] * len(layout.groups), list(range(pool.page_size)), pairs

    sources, targets = list(ranks("kv_producer", producer_tp)), ranks("kv_consumer", consumer_tp)
    addresses = [rank.address for rank, *_ in sources]
    ticket = kvferry.new_ticket("kv_producer", addresses, len(sources[0][2]))
    for rank, blocks, tokens, pairs in sources:
        for own, share in pairs:
            own[:] = share
        rank.offer("r", ticket, blocks, tokens)
    loads = [(rank.load("r", ticket, ids, tokens), pairs) for rank, ids, tokens, pairs in targets]
    for load, pairs in loads:
        assert load.result(60).status == "loaded", load.result()
        assert all(torch.equal(own, share) for own, share in pairs)
