"""Each part of a vLLM worker's identity, with stand-ins for its configuration and its model."""

from types import SimpleNamespace as Fields

import pytest
import torch

import kvferry
from kvferry.vllm.settings import Settings
from kvferry.vllm.worker import loaded
from kvferry.vllm.worker.identity import Follower
from kvferry.weights import Weights

USUAL = {
    "weight": 1.0,
    "config": {"hidden_size": 8},
    "dtype": torch.bfloat16,
    "quantization": None,
    "non_causal": False,
    "image_size": 64,
    "processor": None,
    "base": 10_000,
    "scale": 1.0,
    "method": "eagle",
    "drafter_config": {"hidden_size": 8},
    "drafter_weight": 1.0,
}


class RotaryEmbedding(torch.nn.Module):
    pass


class Model(torch.nn.Linear):
    def load_weights(self, weights):
        return {name for name, _ in weights}


@pytest.fixture
def identity(monkeypatch):
    def built(weight):
        model = Model(2, 2)
        loaded.weights.append(Weights(model))
        model.load_weights([("weight", torch.full((2, 2), weight))])
        return model

    def identity(**changes):
        given = Fields(**USUAL | changes)
        monkeypatch.setattr(loaded, "weights", [])
        target, drafter = built(given.weight), built(given.drafter_weight)
        target.rope, target.attn = RotaryEmbedding(), torch.nn.Module()
        target.rope.base = given.base
        target.attn.kv_cache_dtype, target.attn._k_scale_float = "fp8", given.scale
        worker = Fields(get_model=lambda: target, get_draft_model=lambda: drafter)
        monkeypatch.setattr(loaded, "worker", worker)
        config = Fields(
            model_config=Fields(
                hf_config=given.config,
                dtype=given.dtype,
                quantization=given.quantization,
                hf_image_processor_config={"size": given.image_size},
                multimodal_config=Fields(mm_processor_kwargs=given.processor),
            ),
            attention_config=Fields(use_non_causal=given.non_causal),
            load_config=Fields(load_format="auto"),
            quant_config=None,
            speculative_config=Fields(
                method=given.method, draft_model_config=Fields(hf_config=given.drafter_config)
            ),
        )
        follower = Follower(config, Settings("socket", None, 1, "kv_both", "fail"))
        found = follower.begin([follower.part()])
        return found.settings | {"model": found.model}

    return identity


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"weight": 2.0}, "model"),
        ({"config": {"hidden_size": 8, "never_seen_before": 1}}, "never_seen_before"),
        ({"dtype": torch.float16}, "--dtype"),
        ({"quantization": "fp8"}, "--quantization"),
        ({"non_causal": True}, "--use-non-causal"),
        ({"image_size": 32}, "image_processor.size"),
        ({"processor": {"fps": 2}}, "--mm-processor-kwargs.fps"),
        ({"base": 500_000}, "rotary_embedding.base"),
        ({"scale": 0.5}, "attn.k_scale"),
        ({"method": "eagle3"}, "drafter.method"),
        ({"drafter_config": {"hidden_size": 4}}, "drafter.hidden_size"),
        ({"drafter_weight": 2.0}, "drafter.weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_part_changes_its_own_field_and_no_other(identity, change, field):
    assert {name for name, _ in identity().items() ^ identity(**change).items()} == {field}


def test_a_worker_that_loaded_its_model_unseen_by_the_plugin_is_refused():
    layers = Fields(static_forward_context={"layer": torch.nn.Module()})
    config = Fields(load_config=Fields(load_format="auto"), compilation_config=layers)
    with pytest.raises(kvferry.Error, match="VLLM_PLUGINS"):
        Follower(config, Settings("socket", None, 1, "kv_both", "fail"))
