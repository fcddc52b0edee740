"""What goes into an engine's identity, with SGLang's own classes and loaders but no engine."""

import json
from types import SimpleNamespace

import pytest
import torch
from rig.families import as_rank
from rig.halves import req
from rig.seeded import seeded
from sglang.srt.arg_groups.arg_utils import record_fields
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.update_config import adjust_config_with_unaligned_cpu_tp
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.mem_cache.utils import storage_namespace_seed
from sglang.srt.model_loader import loader
from sglang.srt.server_args import ServerArgs

import sglang
from kvferry.sglang import TESTED, identity, updates, versions
from kvferry.sglang.loaded import Loaded
from kvferry.sglang.settings import Settings

DEFAULTS = {field.name: field.default for field in record_fields(ServerArgs)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    seeded("llama", num_hidden_layers=2).save_pretrained(path := tmp_path_factory.mktemp("model"))
    return path


def load(folder, tp_size=1, seed=0, dtype="float32", **config):
    """As a runner on CPU does, with one made-up tensor for a checkpoint, or none without a seed."""
    loaded = Loaded()
    runner = SimpleNamespace(model_config=ModelConfig(str(folder), dtype=dtype, **config))

    def load_model(runner):
        adjust_config_with_unaligned_cpu_tp(runner.model_config, LoadConfig(), tp_size)
        runner.model = loaded.build(loader._initialize_model, runner.model_config, LoadConfig())
        if seed is not None:
            runner.model.load_weights([("model.norm.weight", torch.full((256,), float(seed)))])

    loaded.load_model(load_model, runner)
    return loaded.models[0]


def start(folder, tp_size=1, drafter=None, named=None, flags=(), then=None, **how):
    with as_rank(0, tp_size):
        models = [load(folder, tp_size, **how)]
        if drafter is not None:
            models.append(load(folder, tp_size, **drafter))
        if then:
            then(models[0].runner)
        options = versions.server_options(DEFAULTS | dict(flags))
        return updates.Updates(None, models, options, Settings("", named, 0), lambda _, one: [one])


def differences(folder, first, second):
    one, other = (start(folder, **how).identity for how in (first, second))
    fields = {name for name, _ in one.settings.items() ^ other.settings.items()}
    return fields | ({"weights"} if one.model != other.model else set())


def override(**fields):
    return {"model_override_args": json.dumps(fields)}


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({}, set()),
        # This pads its heads from 4 to 8.
        ({"tp_size": 8}, set()),
        ({"context_length": 512}, set()),
        ({"flags": {"disaggregation_mode": "decode", "page_size": 64}}, set()),
        ({"seed": 1}, {"weights"}),
        ({"dtype": "bfloat16"}, {"--dtype"}),
        (override(rms_norm_eps=0.1), {"rms_norm_eps"}),
        (
            {"then": lambda runner: setattr(runner.model_config, "quantization", "fp8")},
            {"--quantization"},
        ),
        (
            {"flags": {"mm_process_config": {"image": {"max_pixels": 4096}}}},
            {"--mm-process-config.image.max_pixels"},
        ),
        ({"flags": {"enable_mis": True}}, {"--enable-mis"}),
    ],
)
def test_only_what_changes_a_page_tells_engines_apart(folder, other, named):
    assert differences(folder, {}, other) == named


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({}, set()),
        ({"seed": 1}, {"drafter.weights"}),
        (override(rms_norm_eps=0.1), {"drafter.rms_norm_eps"}),
    ],
)
def test_the_drafter_counts(folder, other, named):
    assert differences(folder, {"drafter": {}}, {"drafter": other}) == named


def test_a_position_table_counts_as_it_was_built(folder):
    """Some models size it by --context-length, and LongRoPE's rows depend on its size."""

    def with_length(length):
        factors = {"short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
        scaling = {"rope_type": "longrope", "original_max_position_embeddings": 512, **factors}

        def then(runner):
            runner.model.table = get_rope(64, 64, length, 10000, rope_scaling=scaling)

        return {"then": then}

    assert differences(folder, with_length(512), with_length(512)) == set()
    assert any("mscale" in n for n in differences(folder, with_length(512), with_length(1024)))


def test_kv_scales_count_as_they_were_set(folder, tmp_path):
    def with_scale(scale, name):
        cache = {"dtype": "float8_e4m3fn", "scaling_factor": {"0": {"0": 0.5, "1": scale}}}
        (path := tmp_path / name).write_text(json.dumps({"model_type": "llama", "kv_cache": cache}))
        flags = {"quantization_param_path": str(path)}
        return {"flags": flags, "then": lambda runner: runner.model.load_kv_cache_scales(str(path))}

    assert differences(folder, with_scale(2, "a"), with_scale(2, "b")) == set()
    assert differences(folder, with_scale(2, "a"), with_scale(3, "b")) == {"kv_scales.1"}


def test_weights_that_were_never_seen_match_only_under_a_given_name(folder, caplog):
    named = {"seed": None, "named": "mine"}
    assert differences(folder, named, named) == set()
    assert "matches no other" not in caplog.text
    assert differences(folder, {"seed": None}, {"seed": None}) == {"weights"}
    assert "SGLANG_KVFERRY_MODEL" in caplog.text


def test_dummy_weights_match_those_of_the_same_parallelism(folder):
    dummy = {"seed": None, "flags": {"load_format": "dummy"}}
    assert differences(folder, dummy, dummy) == set()
    assert differences(folder, dummy, dummy | {"tp_size": 2}) == {"weights"}


def test_a_drafter_that_borrows_embeddings_is_not_edited_by_the_targets_update(folder):
    with as_rank(0, 1):
        target, drafter = load(folder), load(folder)
        embeddings = target.runner.model.model.embed_tokens.weight
        drafter.runner.model.model.embed_tokens.weight = embeddings
        drafter.weights.start(target.weights)
        drafter.weights.expect_change()
        embeddings.data.fill_(3)
        assert not drafter.weights.read().edited


def test_a_store_that_outlives_an_engine_keeps_each_identitys_pages_apart(folder):
    def namespace(**how):
        start(folder, flags={"enable_hierarchical_cache": True}, **how).epochs.stamp(asked := req())
        return storage_namespace_seed(asked.extra_key, None)

    assert namespace() == namespace(tp_size=2)
    assert len({namespace(), namespace(seed=1), namespace(dtype="bfloat16")}) == 3


def test_the_flags_are_sglangs():
    """The newest version has them all, and the others only some of those that change a page."""
    wanted = set(updates.STORES) | {"kt_weight_path", "kt_method", "kt_num_gpu_experts"}
    if sglang.__version__ == TESTED[-1]:
        wanted |= {*identity.FLAGS, *identity.DRAFTER_FLAGS}
    assert wanted <= set(DEFAULTS)
