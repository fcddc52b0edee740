"""What the connector refuses at start, by name."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1 import kv_cache_interface as vllm

import kvferry
from kvferry.vllm.groups import read_caches
from kvferry.vllm.scheduler.reuse import refuse_unsupported
from kvferry.vllm.settings import read_settings

ATTENTION = {"block_size": 16, "num_kv_heads": 1, "head_size": 8, "dtype": torch.bfloat16}


def config(extra=None, device="cpu", pcp=1, dcp=1, name="e", **model):
    usual = {"runner_type": "generate"}
    return SimpleNamespace(
        kv_transfer_config=SimpleNamespace(
            kv_connector_extra_config={"socket": "s"} if extra is None else extra,
            engine_id=name,
            kv_role="kv_consumer",
            kv_load_failure_policy="fail",
        ),
        device_config=SimpleNamespace(device_type=device),
        model_config=SimpleNamespace(**usual | model),
        parallel_config=SimpleNamespace(
            prefill_context_parallel_size=pcp,
            decode_context_parallel_size=dcp,
        ),
        num_prefill_lookahead_tokens=0,
    )


def caches(*specs, **settings):
    groups = [vllm.KVCacheGroupSpec([f"layers.{n}"], spec) for n, spec in enumerate(specs)]
    return read_caches(config(**settings), vllm.KVCacheConfig(8, [], groups))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"extra": {}}, '"socket"'),
        ({"extra": {"sockett": "s"}}, "sockett"),
        ({"extra": {"socket": "s", "model": 7}}, '"model"'),
        ({"extra": {"socket": "s", "attach_timeout": "soon"}}, "attach_timeout"),
        ({"extra": {"socket": "s", "overlap": "no"}}, "overlap"),
        ({"extra": {"socket": "s", "page_format": 7}}, "page_format"),
        ({"extra": {"socket": "s", "reuse": "yes"}}, '"reuse"'),
        ({"extra": {"socket": "s", "reuse_min_tokens": -1}}, "reuse_min_tokens"),
        ({"device": "tpu"}, "tpu"),
        ({"extra": {"socket": "s", "extensible_cache": "yes"}}, "extensible_cache"),
        ({"pcp": 2}, "--prefill-context-parallel-size"),
        ({"runner_type": "pooling"}, "--runner"),
    ],
)
def test_a_setting_that_cannot_be_served_is_named(settings, named):
    with pytest.raises(kvferry.Error, match=named):
        read_settings(config(**settings))


def test_overlap_is_on_unless_several_engines_may_share_an_address():
    asked = {"socket": "s", "overlap": True}
    found = [
        read_settings(one).overlap
        for one in (config(), config(name="e_dp0"), config(asked, name="e_dp0"))
    ]
    assert found == [True, False, True]


@pytest.mark.parametrize(
    ("specs", "named"),
    [
        ([], "no KV cache"),
        ([vllm.CrossAttentionSpec(**ATTENTION)], "CrossAttentionSpec"),
        ([vllm.ChunkedLocalAttentionSpec(attention_chunk_size=64, **ATTENTION)], "--disable-hyb"),
    ],
)
def test_a_cache_that_cannot_be_transferred_is_named(specs, named):
    with pytest.raises(kvferry.Error, match=named):
        caches(*specs)


def test_dcp_widens_attention_blocks_and_a_state_skips_its_scratch_blocks():
    state = vllm.MambaSpec(16, ((1,),), (torch.float32,), num_speculative_blocks=2)
    full, mamba = caches(vllm.FullAttentionSpec(**ATTENTION), state, dcp=4).groups
    assert (full.span, mamba.span) == (64, 16)
    assert mamba.live_blocks([0, 0, 5, 6, 7]) == [5]
    assert mamba.live_blocks([5]) == [5]


@pytest.mark.parametrize(
    ("specs", "caching", "named"),
    [
        ([vllm.RSWASpec(**ATTENTION, rswa_window=32)], True, "RSWASpec"),
        ([], False, "--enable-prefix-caching"),
    ],
)
def test_reuse_is_refused_for_caches_that_it_cannot_share(specs, caching, named):
    engine, plain = config(), [vllm.MLAAttentionSpec(**ATTENTION)]
    engine.cache_config = SimpleNamespace(enable_prefix_caching=True)
    refuse_unsupported(engine, caches(*plain))
    engine.cache_config.enable_prefix_caching = caching
    with pytest.raises(kvferry.Error, match=named):
        refuse_unsupported(engine, caches(*plain, *specs))
