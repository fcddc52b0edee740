"""The heads that the plugin says a rank holds, against those that SGLang's models load."""

import json

import pytest
import torch
from rig.families import as_rank, build, loaded_heads
from rig.gpu_models import DEEPSEEK, save_config
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.models.registry import ModelRegistry
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

import kvferry
from kvferry.sglang.heads import read_heads, read_latents
from kvferry.sglang.layout import Shard, share_pool

PAGE = 16
#: MiMo-V2-Flash in small: its configuration says 4 KV heads, and its window layer has 8.
MIMO = {
    "architectures": ["MiMoV2FlashForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hybrid_layer_pattern": [0, 1],
    "moe_layer_freq": [0, 0],
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "layernorm_epsilon": 1e-5,
    "sliding_window_size": PAGE,
    "num_key_value_heads": 4,
    "swa_num_key_value_heads": 8,
    **{f"{kind}num_attention_heads": 16 for kind in ("", "swa_")},
    **{f"{kind}head_dim": 16 for kind in ("", "v_", "swa_", "swa_v_")},
}


def mimo_rank(cluster, folder, role, rank, size):
    """Attached, with each layer's keys, and the heads that its weight loader puts in them."""
    with as_rank(rank, size):
        model, _ = build(folder)
        taken = [heads for heads, _ in loaded_heads(model).values()]
        sizes = {"size": 4 * PAGE, "size_swa": 4 * PAGE, "page_size": PAGE, "head_dim": 16}
        sizes |= {"head_num": len(taken[0]), "swa_head_num": len(taken[1])}
        layers = {"full_attention_layer_ids": [0], "swa_attention_layer_ids": [1]}
        pool = SWAKVPool(
            dtype=torch.bfloat16, device="cpu", enable_memory_saver=False, **sizes, **layers
        )
        shard = Shard(2, read_heads(model), rank, size, window_tokens=PAGE)
    regions, layout = share_pool(pool, shard)
    attached = cluster.attach(cluster.sidecars[0], role, layout, regions=regions, engine_id=role)
    keys = [inner.k_buffer[0][PAGE : 2 * PAGE] for inner in (pool.full_kv_pool, pool.swa_kv_pool)]
    return attached, [(k, 1 + torch.tensor(h)[:, None]) for k, h in zip(keys, taken, strict=True)]


@pytest.mark.parametrize(("producer_tp", "consumer_tp"), [(8, 8), (8, 2), (1, 8)])
def test_layers_with_unequal_heads_arrive_in_place(cluster, tmp_path, producer_tp, consumer_tp):
    (tmp_path / "config.json").write_text(json.dumps(MIMO))
    cluster.sidecar(transport="tcp")
    sources, targets = (
        [mimo_rank(cluster, tmp_path, role, rank, size) for rank in range(size)]
        for role, size in (("kv_producer", producer_tp), ("kv_consumer", consumer_tp))
    )
    ticket = kvferry.new_ticket("kv_producer", [rank.address for rank, _ in sources], PAGE)
    for rank, layers in sources:
        for keys, numbers in layers:
            keys[:] = numbers
        rank.offer("r", ticket, [[1], [1]], list(range(PAGE)))
    loads = [rank.load("r", ticket, [[1], [1]], list(range(PAGE))) for rank, _ in targets]
    assert [load.result(60).status for load in loads] == ["loaded"] * consumer_tp
    assert all((keys == numbers).all() for _, layers in targets for keys, numbers in layers)


def test_every_rank_of_deepseek_v4_has_its_whole_cache(tmp_path):
    with as_rank(1, 2):
        model, _ = build(save_config(DEEPSEEK, tmp_path / "model"))
    assert read_latents(model) == {0, 1, 2, 3}


YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
LATENT = {"rope_parameters": YARN | {"rope_theta": 10000.0}, "moe_layer_freq": 1}
LATENT |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
#: What published checkpoints have, and Transformers' defaults lack.
FIELDS = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "hy_v4"), LATENT),
    "exaone4": {"sliding_window_pattern": "LLLG"},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "hy_v3": {"route_norm": True},
    "minimax_m2": {"scoring_func": "sigmoid"},
}


def families():
    """Each of SGLang's classes for which Transformers has a configuration, and its type."""
    served = set(ModelRegistry.get_supported_archs())
    tables = (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    )
    return {name: kind for table in tables for kind, name in table.items() if name in served}


@pytest.mark.long
def test_every_familys_heads_are_those_that_it_loads(tmp_path):
    built, unknown, latent = {1: set(), 2: set(), 8: set()}, set(), set()
    for name, kind in families().items():
        (folder := tmp_path / name).mkdir()
        config = AutoConfig.for_model(kind).to_dict() | FIELDS.get(kind, {})
        (folder / "config.json").write_text(json.dumps(config | {"architectures": [name]}))
        for rank, size in ((0, 1), (1, 2), (2, 8), (7, 8)):
            with as_rank(rank, size):
                try:
                    model, _ = build(folder)
                except Exception as error:
                    print(f"{name} does not build at TP {size}: {error!r:.200}")
                    continue
                heads, latents, taken = read_heads(model), read_latents(model), loaded_heads(model)
            built[size].add(name)
            for layer, said in heads.items():
                held = list(range(said.first, said.first + said.held))
                assert (held, said.total) == taken[layer], (name, rank, size, layer)
            if latents:
                latent.add(name)
            layers = {one.layer_id for one in model.modules() if isinstance(one, RadixAttention)}
            if layers - heads.keys() - latents:
                unknown.add(name)
    assert all(len(names) >= 60 for names in built.values())
    assert {"DeepseekV3ForCausalLM", "KimiLinearForCausalLM"} <= latent
    # These load only at equal TP.
    assert unknown == {"HrmTextForCausalLM", "ZayaForCausalLM"}
