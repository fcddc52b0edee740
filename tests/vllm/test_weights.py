"""The name of a model's weights and its settings, on small PyTorch modules and with no engine."""

import importlib.util
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from rig import tiny
from safetensors.torch import load_file, save_file

import kvferry
from kvferry import adapters, lora
from kvferry.client import checkpoint
from kvferry.identity import TARGET, Naming, Part, code_fields, fields_of, rotary_fields
from kvferry.vllm.worker.identity import scale_fields
from kvferry.weights import Weights

# The first is sampled, and the others are read whole.
SHAPES = {"big.weight": (600, 512), "small.weight": (8, 8), "small.bias": (8,)}


def tensors(seed):
    generator = torch.manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.big, self.small = torch.nn.Linear(512, 600, bias=False), torch.nn.Linear(8, 8)

    def load_weights(self, weights):
        loaded = set()
        for name, tensor in weights:
            old = self.get_parameter(name).data
            old.copy_(torch.where(tensor.isnan(), old, tensor))
            loaded.add(name)
        return loaded


class Engine:
    def __init__(self, first=None, model=None, made_up=None):
        self.model, self._naming = Model(), Naming(model, made_up)
        self.weights, self.version = Weights(self.model), None
        if first is not None:
            self.model.load_weights(first.items() if isinstance(first, dict) else first(self))
        self.weights.start()
        self.identity()

    def identity(self):
        return self._naming.identity([Part({TARGET: self.weights.read()}, [])], self.version)

    def after(self, change):
        self.weights.expect_change()
        with torch.no_grad():
            change(self.model)
        return self.identity()

    def load(self, weights):
        return self.after(lambda model: model.load_weights(iter(weights.items())))


def from_files(*paths, then=lambda: None):
    def read(engine):
        engine.weights.add_files(list(map(str, paths)))
        then()
        for path in paths:
            yield from load_file(path).items()

    return read


def test_a_checkpoint_has_one_name_in_memory_and_in_any_number_of_files(tmp_path):
    weights, (whole, first, rest) = tensors(0), (tmp_path / name for name in "abc")
    save_file(weights, whole, {"saved by": "someone"})
    save_file({"small.bias": weights["small.bias"]}, first)
    save_file({name: one for name, one in weights.items() if "weight" in name}, rest)
    starts = weights, from_files(whole), from_files(rest, first)
    assert len({Engine(start).identity().model for start in starts}) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int32, torch.bool])
@pytest.mark.parametrize("shape", [(), (0,), (3, 5), (999, 1001)])
@pytest.mark.parametrize("name", ["layers.1.weight", "layers.1.experts.17.weight"])
def test_any_tensor_has_the_same_digest_in_a_file_and_in_memory(tmp_path, dtype, shape, name):
    tensor = (torch.randn(shape, generator=torch.manual_seed(0)) * 9).to(dtype)
    save_file({name: tensor}, tmp_path / "file")
    in_memory = checkpoint.digest_tensor(name, tensor, checkpoint.sample_tensor(name, tensor))
    assert checkpoint.read_files([tmp_path / "file"]) == {name: in_memory}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("at", [0, -1])
def test_the_ends_of_every_tensor_count(name, at):
    changed = tensors(0)
    changed[name].view(-1)[at] += 1
    assert Engine(changed).identity() != Engine(tensors(0)).identity()


def test_a_tensors_name_shape_and_type_count(tmp_path):
    data = torch.arange(16, dtype=torch.float32)
    names = set()
    for one in ({"a": data}, {"b": data}, {"a": data.view(4, 4)}, {"a": data.view(torch.int32)}):
        save_file(one, tmp_path / "model.safetensors")
        names.add(adapters.name_weights(str(tmp_path), None, None, None))
    assert len(names) == 4


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\2\0\0\0\0\0\0\0[]"])
def test_a_file_that_is_no_checkpoint_is_named(tmp_path, content):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(kvferry.Error, match=r"model\.safetensors"):
        adapters.name_weights(str(tmp_path), None, None, None)


def test_a_link_that_moves_during_the_load_leaves_the_engine_alone(tmp_path):
    link = tmp_path / "current"
    for seed in (0, 1):
        save_file(tensors(seed), tmp_path / str(seed))
    link.symlink_to("0")

    def move():
        link.unlink()
        link.symlink_to("1")

    identity = Engine(from_files(link, then=move)).identity()
    assert identity.is_alone
    assert identity.model not in {Engine(tensors(seed)).identity().model for seed in (0, 1)}


@pytest.mark.parametrize("model", [None, "mine"])
def test_weights_loaded_in_place_have_the_name_of_their_checkpoint(model):
    engine = Engine(tensors(0), model)
    first = engine.identity()
    assert first.model == (model or Engine(tensors(0)).identity().model)
    assert engine.load(tensors(0)) == first
    assert engine.load(tensors(1)) == Engine(tensors(1)).identity()
    some = {"small.bias": tensors(2)["small.bias"]}
    assert engine.load(some) == Engine(tensors(1) | some).identity()
    assert engine.load(tensors(0)) == first


def between_samples(value):
    tensor = tensors(0)["big.weight"]
    tensor.view(-1)[3000] = value
    return tensor


def fail_halfway():
    yield "small.bias", torch.zeros(8)
    raise OSError


def load_and_fail(model):
    with pytest.raises(OSError):
        model.load_weights(fail_halfway())


def patch(value):
    tensor = torch.full(SHAPES["big.weight"], torch.nan)
    tensor.view(-1)[3000] = value
    return [("big.weight", tensor)]


EDITS = {
    "one number": lambda model: model.big.weight[77, 77].add_(1),
    "two rows swapped": lambda model: model.big.weight[:2].copy_(model.big.weight[[1, 0]]),
    "two signs": lambda model: model.big.weight[0, 1:4:2].neg_(),
    "a new parameter": lambda m: setattr(m.small, "bias", torch.nn.Parameter(torch.ones(8))),
    "missed by the sample": lambda m: m.load_weights([("big.weight", between_samples(7))]),
    "a sparse patch": lambda model: model.load_weights(patch(7)),
    "a load that fails": load_and_fail,
    "beside a load": lambda m: (
        m.big.weight.mul_(2),
        m.load_weights([("small.bias", m.big.weight[0, :8])]),
    ),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("model", [None, "mine"])
def test_an_edit_leaves_an_engine_alone_until_it_loads_a_checkpoint(edit, model):
    one, other = (Engine(tensors(0), model) for _ in range(2))
    first = one.identity()
    assert one.after(lambda _: None) == first
    edited = one.after(edit)
    assert edited.is_alone and edited.model not in (first.model, other.after(edit).model)
    assert one.identity() == edited
    assert one.load(tensors(0)) == first


def test_a_version_names_only_the_edits_that_were_made_before_it():
    def versioned(engine, version):
        engine.version = version
        return engine.identity()

    one, other, another = Engine(tensors(0)), Engine(tensors(0)), Engine(tensors(1))
    assert versioned(one, "0") == other.identity()
    for engine in (one, other, another):
        assert engine.after(EDITS["one number"]).is_alone
    named = versioned(one, "1")
    assert not named.is_alone and named == versioned(other, "1") != versioned(another, "1")
    assert versioned(one, "2") == named
    assert one.after(EDITS["one number"]).is_alone


def test_weights_that_were_never_seen_need_a_name_until_all_are_loaded():
    assert Engine().identity().is_alone and Engine().identity() != Engine().identity()
    assert Engine(model="mine").identity() == Engine(tensors(0), "mine").identity()
    one, other = Engine(made_up="dummy at TP 1"), Engine(made_up="dummy at TP 2")
    some = {"big.weight": tensors(0)["big.weight"]}
    assert len({one.identity().model, one.load(some).model, other.load(some).model}) == 3
    assert one.load(tensors(0)) == Engine(tensors(0)).identity()


def test_ranks_with_other_weights_than_their_peers_match_neither():
    readings = [Engine(tensors(seed)).weights.read() for seed in (0, 1)]
    pairs = [(0, 0), (0, 1), (1, 0), (1, 1)]
    parts = ([Part({TARGET: readings[n]}, []) for n in pair] for pair in pairs)
    assert len({Naming().identity(one).model for one in parts}) == len(pairs)


def settings(*stages):
    reading = Engine(tensors(0)).weights.read()
    return Naming().identity([Part({TARGET: reading}, list(one)) for one in stages]).settings


def test_every_field_counts_but_for_those_known_to_touch_no_page():
    config = {"rope": {"theta": 1e4, "none": None}, "new": {3, 1}, "_name_or_path": "/models/a"}
    assert settings(fields_of(config)) == {"rope.theta": "10000", "new": "[1, 3]"}


@pytest.mark.parametrize(
    "large",
    [
        lambda last: {"list": [*range(9999), last]},
        lambda last: {"x" * 999 + str(last): 1},
        lambda last: {"wide": {str(n): n for n in range(999)} | {"z": last}},
        lambda last: {str(n): {str(m): last * (n == 99) for m in range(99)} for n in range(100)},
    ],
    ids=["value", "name", "table", "fields"],
)
def test_settings_past_the_sidecars_bounds_still_count(large, sidecar):
    one, other = (settings(fields_of(large(last))) for last in (1, 2))
    assert one != other
    layout = kvferry.Layout(layers=1, heads=1, block_tokens=1, cell_bytes=8, format="f")
    fields = {"engine_id": "e", "role": "kv_consumer", "model": "m", "num_blocks": 1}
    kvferry.attach(sidecar.socket, layout=layout, settings=one, **fields).close()


def test_position_tables_count_alike_at_any_pipeline_split_and_length():
    class RotaryEmbedding(torch.nn.Module):
        def __init__(self, base, length):
            super().__init__()
            self.base, self.max_position_embeddings = base, length

    def stage(*bases, length=512):
        return rotary_fields(torch.nn.Sequential(*(RotaryEmbedding(b, length) for b in bases)))

    assert settings(stage(10, 20)) == settings(stage(10, length=1024), stage(20))
    assert settings(stage(10, 20)) != settings(stage(10, 30))


def test_frequencies_that_an_engine_has_overwritten_count():
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

    def fields(factor):
        rotary = LlamaRotaryEmbedding(LlamaConfig())
        rotary.inv_freq *= factor
        return dict(rotary_fields(rotary))

    assert fields(1) == fields(1 + 1e-7) != fields(1 / 1.01)


def test_code_that_came_with_a_checkpoint_counts(tmp_path, monkeypatch):
    def code(folder, scale):
        file = tmp_path / folder / "modeling.py"
        file.parent.mkdir()
        file.write_text(f"import torch\nclass Layer(torch.nn.Module):\n    scale = {scale}\n")
        spec = importlib.util.spec_from_file_location(f"transformers_modules.{folder}", file)
        monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[spec.name])
        return dict(code_fields(torch.nn.Sequential(sys.modules[spec.name].Layer())))

    assert code("a", 1) == code("b", 1) != code("c", 2)


def test_the_scales_of_a_quantized_cache_count():
    def scales(dtype, scale):
        layer = torch.nn.Module()
        layer.kv_cache_dtype, layer._k_scale_float, layer._v_scale_float = dtype, scale, 1.0
        return dict(scale_fields(SimpleNamespace(quant_config=None), torch.nn.Sequential(layer)))

    assert scales("fp8", 0.5) == {"0.k_scale": "0.5"}
    assert scales("fp8", 1.0) == scales("auto", 0.5) == {}


def test_an_adapter_is_named_by_its_files_as_they_are_now(tmp_path):
    one, copy = (tiny.save_lora(tmp_path / name, "layers.0") for name in "ab")
    config = json.loads((copy / "adapter_config.json").read_text())
    config |= {"base_model_name_or_path": "/elsewhere"}
    (copy / "adapter_config.json").write_text(json.dumps(config, indent=2))
    first = lora.name_adapter(str(one))
    assert first and first == lora.name_adapter(str(copy))
    assert lora.name_adapter(str(tiny.save_lora(one, "layers.0", seed=3))) not in (first, None)
    (one / "adapter_config.json").write_text("{")
    assert lora.name_adapter(str(one)) is lora.name_adapter("/no\0where") is None
