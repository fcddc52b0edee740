"""Pools that vLLM's own allocator lays out, described by the connector and moved by a real sidecar.

They are host tensors described as a GPU's would be. That covers the shapes which vLLM for CPU does
not run, and says nothing of the GPU kernels that would read them.
"""

import itertools
import random
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum as Mamba
from vllm.v1.kv_cache_interface import (
    CircularBufferSpec,
    FullAttentionSpec,
    KVCacheTensor,
    KVQuantMode,
    MambaSpec,
    MLAAttentionSpec,
    compute_layout_strides,
    create_kv_cache_views,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

import kvferry
from kvferry.tensors import Placement, share
from kvferry.vllm.groups import CacheGroup, Caches
from kvferry.vllm.worker.layout import WHOLE, Built, Shard, Share, describe
from kvferry.vllm.worker.state import Projection

LAYERS, BLOCKS, TOKENS, HEAD_SIZE = 2, 24, 150, 8
_engines = itertools.count()


@dataclass(frozen=True)
class Shape:
    order: str = "LBHNC"
    block: int = 16
    kernel_block: int | None = None
    tp: int = 1
    pp: int = 1
    dcp: int = 1
    interleave: int = 1
    pcp: int = 1
    made_with: tuple = ()


def dealt(heads):
    """What is read from a layer whose projection has so many heads."""
    return lambda rank, tp: {"share": Share(rank * min(heads, tp) // tp, min(heads, tp))}


def unknown(rank, tp):
    return {}


def attention(heads, **fields):
    def spec(shape):
        local = max(1, heads // shape.tp)
        common = {"num_kv_heads": local, "head_size": HEAD_SIZE, "dtype": torch.bfloat16}
        return FullAttentionSpec(block_size=shape.block, **common | fields)

    return SimpleNamespace(spec=spec, heads=heads, kind="full", built=dealt(heads), settings={})


def latent():
    def spec(shape):
        sizes = {"num_kv_heads": 1, "head_size": 24, "max_tp_shards": 1}
        return MLAAttentionSpec(block_size=shape.block, dtype=torch.bfloat16, **sizes)

    return SimpleNamespace(spec=spec, heads=1, kind="full", built=unknown, settings={})


def pools(model, shape):
    """Each rank's shard, layer views, layout and regions."""
    spec, order = model.spec(shape), KVCacheLayout[shape.order]
    for pp_rank, pcp_rank, tp_rank in itertools.product(
        *map(range, (shape.pp, shape.pcp, shape.tp))
    ):
        count = LAYERS // shape.pp
        indices = range(pp_rank * count, (pp_rank + 1) * count)
        names = [f"model.layers.{index}.self_attn.attn" for index in indices]
        raw = torch.zeros(count * BLOCKS * spec.page_size_bytes, dtype=torch.int8)
        strides = compute_layout_strides(spec, BLOCKS, count, order)
        placed = KVCacheTensor(len(raw), names, *strides[:2])
        views = create_kv_cache_views(raw, spec, BLOCKS, order, placed, shape.kernel_block)
        regions, places = share(views)
        shard = Shard(
            device="cuda",
            num_blocks=BLOCKS,
            layers=LAYERS,
            built={
                name: Built(kernel="KERNEL", path=name, **model.built(tp_rank, shape.tp))
                for name in names
            },
            tp_rank=tp_rank,
            tp_size=shape.tp,
            pp_rank=pp_rank,
            pp_size=shape.pp,
            pcp_rank=pcp_rank,
            pcp_size=shape.pcp,
            dcp_rank=(tp_rank * shape.pcp + pcp_rank) % shape.dcp,
            dcp_interleave=shape.interleave,
            **model.settings,
        )
        group = CacheGroup(0, model.kind, shape.block, shape.dcp, dict.fromkeys(names, spec))
        layout, _ = describe(Caches([group], 1), dict(zip(names, places, strict=True)), shard)
        yield SimpleNamespace(
            shard=shard,
            views={i: view.view(torch.uint8) for i, view in zip(indices, views, strict=True)},
            layout=replace(layout, made_with=dict(shape.made_with)),
            regions=regions,
        )


@pytest.fixture
def hand_off(sidecar):
    """Fills the producer's pools and loads the consumer's. Gives each pool with its outcome."""
    ranks = []

    def attach(pool, engine, role):
        fields = {"layout": pool.layout, "regions": pool.regions, "model": "m", "role": role}
        ranks.append(kvferry.attach(sidecar.socket, engine_id=engine, **fields))
        return ranks[-1]

    def run(model, source, target, fill):
        prefill, decode, prompt = f"p{next(_engines)}", f"d{next(_engines)}", range(TOKENS)
        ours, theirs = (random.Random(seed).sample(range(BLOCKS), BLOCKS) for seed in (1, 2))
        if model.kind != "full":
            ours, theirs = ours[:1], theirs[:1]
        addresses = [sidecar.address] * source.tp * source.pp * source.pcp
        ticket = kvferry.new_ticket(prefill, addresses, TOKENS)
        for pool in pools(model, source):
            for view, index, values in fill(pool, source, ours):
                view[index] = values
            lists = [ours] * len(pool.layout.groups)
            attach(pool, prefill, "kv_producer").offer("r", ticket, lists, prompt)
        loads = []
        for pool in pools(model, target):
            lists = [theirs] * len(pool.layout.groups)
            load = attach(pool, decode, "kv_consumer").load("r", ticket, lists, prompt)
            loads.append((pool, load))
        outcomes = [load.result(60) for _, load in loads]
        for (pool, _), outcome in zip(loads, outcomes, strict=True):
            if outcome.status == "loaded":
                for view, index, values in fill(pool, target, theirs):
                    assert torch.equal(view[index], values)
        return outcomes

    yield run
    for rank in ranks:
        rank.close()


def noise(*size):
    return torch.randint(1, 256, size, dtype=torch.uint8, generator=torch.manual_seed(0))


def tokens_of(model):
    """Where a rank keeps its share of one prompt's cells, by vLLM's rules, and their bytes."""

    def fill(pool, shape, blocks):
        tokens = torch.arange(TOKENS)
        tokens = tokens[tokens // shape.interleave % shape.dcp == pool.shard.dcp_rank]
        local = torch.arange(len(tokens))
        slots = torch.tensor(blocks)[local // shape.block] * shape.block + local % shape.block
        first = pool.shard.tp_rank * model.heads // shape.tp
        for layer, view in pool.views.items():
            _, heads, cells, size = view.shape
            values = noise(LAYERS, TOKENS, model.heads, size)[layer, tokens, first : first + heads]
            yield view, (slots // cells, slice(None), slots % cells), values

    return fill


def refused(outcomes, cause):
    named = any(one.reason == "incompatible" and cause in one.message for one in outcomes)
    return named and {one.status for one in outcomes} == {"failed"}


def all_loaded(outcomes):
    return [(o.status, o.message) for o in outcomes] == [("loaded", "")] * len(outcomes)


@pytest.mark.parametrize(
    ("model", "source", "target"),
    [
        *((attention(4), Shape("LBNHC", tp=2), Shape(order.name)) for order in KVCacheLayout),
        (attention(4), Shape(block=48), Shape("BLNHC", block=64, tp=4)),
        (attention(2), Shape(tp=8), Shape(tp=4, pp=2)),
        (attention(2), Shape(pp=2), Shape(tp=4, dcp=2, interleave=4)),
        (latent(), Shape(tp=4, dcp=4), Shape(tp=2, block=64)),
        (attention(4, page_size_padded=4096), Shape(), Shape("LBNHC", tp=2)),
        (attention(4), Shape("LBNHC", block=64, kernel_block=16), Shape(tp=4)),
        (attention(4), Shape(block=64, kernel_block=16), Shape(block=64, kernel_block=16, tp=4)),
        (attention(4, dtype=torch.uint8), Shape(), Shape(tp=2)),
        (attention(4, dtype=torch.uint8), Shape("LBNHC", tp=2), Shape("LBNHC", tp=2, pp=2)),
    ],
    ids=lambda value: "" if isinstance(value, SimpleNamespace) else None,
)
def test_every_cell_arrives_where_vllm_keeps_it(hand_off, model, source, target):
    assert all_loaded(hand_off(model, source, target, tokens_of(model)))
    assert all_loaded(hand_off(model, target, source, tokens_of(model)))


@pytest.mark.parametrize(
    ("model", "source", "target"),
    [
        (attention(4, dtype=torch.uint8), Shape(), Shape(block=32)),
        (attention(4, dtype=torch.uint8), Shape("LBNHC"), Shape("LBNHC", tp=2)),
        (attention(4, dtype=torch.uint8), Shape("LBNHC"), Shape("LBHNC")),
        (attention(2, num_head_slots=2, kv_quant_mode=KVQuantMode.NVFP4), Shape(), Shape(tp=2)),
    ],
)
def test_packed_pages_that_cannot_be_rearranged_are_incompatible(hand_off, model, source, target):
    outcomes = hand_off(model, source, target, lambda *_: ())
    assert "incompatible" in {outcome.reason for outcome in outcomes}
    assert {outcome.status for outcome in outcomes} == {"failed"}


@pytest.mark.parametrize(
    ("model", "source"),
    [
        (attention(4), Shape(tp=2, pcp=2, pp=2)),
        (latent(), Shape(pcp=4, dcp=4)),
        (latent(), Shape(tp=2, pcp=2, dcp=4)),
    ],
    ids=["copies", "DCP over PCP", "DCP over both"],
)
def test_prefill_may_be_context_parallel(hand_off, model, source):
    assert all_loaded(hand_off(model, source, Shape(tp=4), tokens_of(model)))


def test_what_pages_were_made_with_is_compared_where_both_sides_say(hand_off):
    model = attention(4, dtype=torch.uint8)
    old, new = (Shape(made_with=(("packed by", version),)) for version in ("old", "new"))
    for source, target in ((new, new), (Shape(), new), (new, Shape())):
        assert all_loaded(hand_off(model, source, target, tokens_of(model)))
    (outcome,) = hand_off(model, old, new, lambda *_: ())
    assert outcome.reason == "incompatible"
    assert 'packed by "old"' in outcome.message and 'packed by "new"' in outcome.message
    with pytest.raises(kvferry.Error, match="made_with"):
        hand_off(model, Shape(made_with=(("long", "x" * 1025),)), new, lambda *_: ())


def test_a_ring_moves_whole_to_a_ring_of_its_size(hand_off):
    def spec(shape):
        sizes = {"num_kv_heads": 2, "head_size": HEAD_SIZE, "head_size_v": 0}
        return CircularBufferSpec(block_size=shape.block, dtype=torch.bfloat16, **sizes)

    def fill(pool, _, blocks):
        for layer, view in pool.views.items():
            yield view, blocks[0], noise(LAYERS, *view.shape[1:])[layer]

    model = SimpleNamespace(spec=spec, heads=2, kind="ring", settings={})
    model.built = lambda *_: {"share": WHOLE}
    for order in KVCacheLayout:
        assert all_loaded(hand_off(model, Shape(order.name, 8, tp=2), Shape(block=8, tp=4), fill))
    (outcome,) = hand_off(model, Shape(block=8), Shape(block=16), fill)
    assert outcome.reason == "incompatible" and "ring of 8" in outcome.message
    model.built = unknown
    assert all_loaded(hand_off(model, Shape(block=8, tp=2), Shape(block=8, tp=2), fill))
    assert refused(hand_off(model, Shape(block=8, tp=2), Shape(block=8), fill), "only at TP 2")


def test_heads_that_were_not_established_load_only_from_the_equal_rank(hand_off):
    model = attention(4)
    model.built = unknown
    for shape in Shape(tp=2), Shape(tp=8), Shape(tp=8, dcp=2):
        assert all_loaded(hand_off(model, shape, replace(shape, pp=2), tokens_of(model)))
    # Both count four heads, so the count alone would not keep them apart.
    assert refused(hand_off(model, Shape(tp=2), Shape(tp=4), lambda *_: ()), "only at TP 2")


def test_a_format_is_that_of_the_layer_itself(hand_off):
    def model(cache_dtype, **fields):
        found = attention(4, **fields)
        found.built = lambda *_: {"share": WHOLE, "cache_dtype": cache_dtype}
        return found

    def format_of(model):
        return next(pools(model, Shape())).layout.groups[0].format

    fp8 = {"dtype": torch.uint8, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR}
    assert format_of(model("fp8", **fp8)) == format_of(model("fp8_e4m3", **fp8))
    # The cells of all these are of one size.
    unlike = [
        model("fp8", **fp8, head_size=16),
        model("fp8_e5m2", **fp8, head_size=16),
        model("auto"),
        model("auto", dtype=torch.float16),
        model("auto", head_size=12, head_size_v=4),
        model("auto", head_size=4, head_size_v=12),
    ]
    assert len({format_of(one) for one in unlike}) == len(unlike)


def test_caches_that_vllm_names_alike_on_two_stages_are_kept_apart():
    name, spec = "model.layers.1.self_attn.attn", attention(4).spec(Shape())
    shape = BLOCKS, 4, 16, 4 * HEAD_SIZE
    place = Placement(0, 0, shape, torch.empty(shape).stride())

    def named(stage, **fields):
        built = {name: Built(kernel="KERNEL", share=WHOLE, **fields)}
        sizes = {"num_blocks": BLOCKS, "layers": 4, "draft_layers": 1, "pp_size": 2}
        shard = Shard(device="cuda", built=built, pp_rank=stage, **sizes)
        caches = Caches([CacheGroup(0, "full", 16, 1, {name: spec})], 1)
        (layer,) = describe(caches, {name: place}, shard)[0].groups[0].layers
        return layer.index, layer.cache

    assert named(0, path=name) == (1, 0)
    others = [
        named(1, path="model.layers.3.self_attn.attn"),
        named(1, path="model.layers.0.self_attn.attn", drafts=True),
        named(0),
        named(1),
    ]
    assert len({(1, 0), *others}) == 5


def test_packed_pages_under_dcp_are_refused_with_the_setting_that_fixes_it():
    shape = Shape(tp=2, dcp=2)
    with pytest.raises(kvferry.Error, match="--cp-kv-cache-interleave-size 16"):
        next(pools(attention(1, dtype=torch.uint8), shape))
    assert next(pools(attention(1, dtype=torch.uint8), replace(shape, interleave=16)))


ROWS = 3
# The convolution's projections, and the state's shape.
STATES = {
    "mamba1": (Mamba.MAMBA1, [Projection(32, 3)], (96, 4)),
    "mamba2": (Mamba.MAMBA2, [Projection(8, 6), *[Projection(4, 5)] * 2], (8, 6, 5)),
    "one group": (Mamba.MAMBA2, [Projection(8, 6), *[Projection(1, 5, True)] * 2], (8, 6, 5)),
    "gdn": (Mamba.GDN_ATTN, [*[Projection(4, 5)] * 2, Projection(8, 6)], (8, 6, 5)),
}


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("name", STATES)
def test_a_state_is_shared_out_by_head(hand_off, name, channels_first):
    kind, read, recurrent = STATES[name]
    projections = [(one.heads * one.width, not one.replicated) for one in read]

    def spec(shape):
        channels = sum(size // shape.tp if split else size for size, split in projections)
        conv = (channels, ROWS) if channels_first else (ROWS, channels)
        shapes = conv, (recurrent[0] // shape.tp, *recurrent[1:])
        dtypes = torch.bfloat16, torch.float32
        return MambaSpec(shape.block, shapes, dtypes, page_size_padded=4096, mamba_type=kind)

    def fill(pool, shape, blocks):
        def mine(whole, split=True):
            return whole.chunk(shape.tp)[pool.shard.tp_rank] if split else whole

        for layer, view in pool.views.items():
            sizes = [size for size, _ in projections]
            wholes = noise(LAYERS, sum(sizes), ROWS, 2)[layer].split(sizes)
            conv = torch.cat([mine(w, s) for w, (_, s) in zip(wholes, projections, strict=True)])
            conv = conv if channels_first else conv.transpose(0, 1)
            page = torch.cat([conv.flatten(), mine(noise(LAYERS, *recurrent, 4)[layer]).flatten()])
            yield view, (blocks[0], 0, 0, slice(len(page))), page

    settings = {"channels_first": channels_first}
    model = SimpleNamespace(spec=spec, heads=1, kind="state", settings=settings)
    model.built = lambda *_: {"projections": read}
    assert all_loaded(hand_off(model, Shape(tp=1), Shape(tp=4), fill))
    assert all_loaded(hand_off(model, Shape(tp=4), Shape(tp=2, block=32), fill))

    # A layer that was not read, or whose page is not what was read, moves whole.
    for wrong in [], [*read, Projection(4, 1)]:
        model.built = lambda *_, wrong=wrong: {"projections": wrong}
        assert all_loaded(hand_off(model, Shape(tp=2), Shape(tp=2), fill))
        assert refused(hand_off(model, Shape(tp=4), Shape(tp=2), fill), "only at TP 4")
