"""The heads that the plugin says a rank holds, against those that SGLang's models load."""

import json

import pytest
import torch
from rig.families import as_rank, build, loaded_heads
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
