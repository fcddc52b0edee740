"""Which heads a rank holds, read from vLLM's model classes and checked against their loaders."""

from contextlib import ExitStack

import pytest
import torch
from rig.arrivals import Checkpoint
from rig.families import config_of
from rig.ranks import BLOCKS, configure, rank_of, simulation
from rig.sweep import EQUAL_TP, ESTABLISHED, names_by_stage, sweep
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.llama_eagle import EagleLlamaForCausalLM

import kvferry
from kvferry.tensors import share
from kvferry.vllm.worker.heads import read_share
from kvferry.vllm.worker.layout import Share, describe

TOKENS = 32


@pytest.fixture(scope="module")
def folder():
    with simulation() as folder:
        yield folder


@pytest.mark.parametrize(
    ("kind", "architecture", "verdict"),
    [
        ("llama", "LlamaForCausalLM", ESTABLISHED),
        ("deepseek_v32", "DeepseekV32ForCausalLM", ESTABLISHED),
        ("minicpm3", "MiniCPM3ForCausalLM", ESTABLISHED),
        # Its Mamba2 layers have one group, and are numbered beyond the model's last layer.
        ("falcon_h1", "FalconH1ForCausalLM", ESTABLISHED),
        ("qwen3_next", "Qwen3NextForCausalLM", ESTABLISHED),
        ("lfm2", "Lfm2ForCausalLM", EQUAL_TP),
    ],
)
def test_a_family_is_described_as_its_ranks_hold_it(folder, kind, architecture, verdict):
    assert sweep(folder, kind, architecture) == (verdict, "")


@pytest.fixture(scope="module")
def mimo(folder):
    """For each TP size and rank: its layout, regions, views, and the heads that reached it."""
    config = configure(
        folder, config_of("mimo_v2_flash", "MiMoV2FlashForCausalLM", 2), block_size=16
    )
    assert config.model_config.get_total_num_kv_heads() == 4
    checkpoint, pools = Checkpoint(), {}
    for tp in 1, 2, 8:
        for tp_rank in range(tp):
            with rank_of(config, tp_rank, tp) as rank:
                views, heads = [], []
                for name, spec in rank.specs.items():
                    shape = BLOCKS, spec.num_heads, spec.num_states, spec.state_content_size_bytes
                    views.append(torch.zeros(shape, dtype=torch.uint8))
                    keys, _ = checkpoint.heads(rank, name)
                    first_rows = keys.view(spec.num_heads, -1)[:, 0].long() - 1
                    heads.append(first_rows // spec.head_size)
                regions, places = share(views)
                layout, _ = describe(
                    rank.caches, dict(zip(rank.specs, places, strict=True)), rank.shard
                )
                pools.setdefault(tp, []).append((layout, regions, views, heads))
    assert [len(heads) for heads in pools[1][0][3]] == [4, 8]
    return pools


@pytest.mark.parametrize(("source", "target"), [(8, 8), (8, 2), (2, 8), (8, 1), (1, 8)])
def test_window_layers_with_more_heads_than_the_configuration_says(sidecar, mimo, source, target):
    """Each ticket reads from other replicas, so a head that is taken for its neighbour shows."""
    ours, theirs, prompt = [[0, 1]] * 2, [[2, 3]] * 2, range(TOKENS)

    def pages(view, heads, turn):
        return (heads + 1 + 8 * turn).to(torch.uint8).view(1, -1, 1, 1).expand_as(view[:2])

    with ExitStack() as stack:

        def attach(tp, role):
            for layout, regions, views, heads in mimo[tp]:
                fields = {"layout": layout, "regions": regions, "model": "m", "role": role}
                rank = kvferry.attach(sidecar.socket, engine_id=f"{role}{source}{target}", **fields)
                stack.callback(rank.close)
                yield rank, list(zip(views, heads, strict=True))

        producers, consumers = (
            list(attach(source, "kv_producer")),
            list(attach(target, "kv_consumer")),
        )
        for turn in range(20):
            engine = f"kv_producer{source}{target}"
            ticket = kvferry.new_ticket(engine, [sidecar.address] * source, TOKENS)
            for rank, layers in producers:
                for view, heads in layers:
                    view[:2] = pages(view, heads, turn)
                rank.offer(f"r{turn}", ticket, ours, prompt)
            loads = [rank.load(f"r{turn}", ticket, theirs, prompt) for rank, _ in consumers]
            assert {(one.status, one.message) for one in (load.result(60) for load in loads)} == {
                ("loaded", "")
            }
            for _, layers in consumers:
                for view, heads in layers:
                    assert torch.equal(view[2:4], pages(view, heads, turn))


def test_a_drafter_keeps_its_own_name_at_any_split_into_stages(folder):
    """On two stages, vLLM gives this drafter's layer the name of one of the first stage's."""
    config = configure(folder, config_of("llama", "LlamaForCausalLM", 3))
    drafter = configure(folder, config_of("llama", "LlamaForCausalLM", 1)).model_config
    config = configure(
        folder,
        config.model_config.hf_config,
        speculative_config={"method": "eagle", "model": drafter.model, "num_speculative_tokens": 1},
    )
    (whole,) = names_by_stage(config, 1, EagleLlamaForCausalLM)
    first, second = names_by_stage(config, 2, EagleLlamaForCausalLM)
    assert first + second == whole and [index for index, _ in whole] == [0, 1, 2, 3]


def test_only_a_projection_that_fits_the_cache_establishes_its_heads(folder):
    config = configure(folder, config_of("llama", "LlamaForCausalLM", 1, regrouped=True))
    with rank_of(config, 5, 8) as rank:
        parent = rank.models[0].model.layers[0].self_attn
        assert isinstance(parent.attn, Attention)
        assert read_share(parent.attn, parent, 5, 8) == Share(2, 4)
        assert read_share(parent.attn, None, 5, 8) is None
        # LoRA's wrappers keep the projection as `base_layer`.
        wrapper = torch.nn.Module()
        wrapper.base_layer, parent.qkv_proj = parent.qkv_proj, wrapper
        assert read_share(parent.attn, parent, 5, 8) == Share(2, 4)
        parent.attn.num_kv_heads = 4
        assert read_share(parent.attn, parent, 5, 8) is None
        # A plugin's class gains nothing from a name that vLLM uses.
        namesake = type("Step3TextAttention", (torch.nn.Module,), {})()
        assert read_share(parent.attn, namesake, 5, 8) is None
