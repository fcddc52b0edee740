"""Real engines whose weights, settings and adapters differ, or change while they serve."""

import base64
import copy
import json
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from rig.engine import PAGE, Engine, prompt, refusal, request
from rig.seeded import VOCABULARY, assert_serves, save, seeded, send_both
from safetensors.torch import save_file

from harness import wait_for

CHUNK = 64
RANK = 8
KEYS = "model.layers.0.self_attn.k_proj.weight"
NORM = "model.layers.0.input_layernorm.weight"
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048}
LORA = {"enable_lora": True, "lora_backend": "torch_native", "max_lora_rank": RANK}
LORA |= {"lora_target_modules": "qkv_proj", "main": "patched_server"}


def start(site, stack, mode, path, **flags):
    flags |= {"skip_tokenizer_init": True, "chunked_prefill_size": CHUNK}
    return stack.enter_context(Engine(site, mode, site.sidecar(transport="tcp"), path, **flags))


@pytest.fixture(scope="module")
def started(site, stack):
    """The two read equal weights from different paths, and have different lengths."""
    old, new = (seeded("llama", seed, num_hidden_layers=2) for seed in (0, 1))
    paths = {old: save(old, site, "old"), new: save(new, site, "new")}
    (link := Path(site.folder) / "current").symlink_to(paths[old])
    old.save_pretrained(copied := Path(site.folder) / "copy", max_shard_size="1MB")
    prefill = start(site, stack, "prefill", link, **LORA)
    cached = {"disaggregation_decode_enable_radix_cache": True}
    decode = start(site, stack, "decode", f"{copied}/", context_length=1024, **cached, **LORA)
    both = prefill.wait_ready(), decode.wait_ready()
    return SimpleNamespace(
        old=old, new=new, paths=paths, link=link, prefill=prefill, decode=decode, both=both
    )


@pytest.fixture
def fleet(started):
    """Every test leaves engines that a whole checkpoint brings back together."""
    yield started
    for engine in started.both:
        engine.wait_idle()
        load(engine, started.paths[started.old])
    assert_serves(started.old, *started.both, tokens())


def tokens(length=3 * PAGE + 5):
    return prompt(length, VOCABULARY)


def call(engine, path, **body):
    reply = engine.post(path, **body)
    assert reply.is_success, reply.text


def load(engine, path, **more):
    call(engine, "/update_weights_from_disk", model_path=str(path), **more)


def serialized(tensors):
    """By value, where SGLang's own serializer would share this process's memory."""

    return base64.b64encode(pickle.dumps(tensors)).decode()


def send_tensors(engine, *buckets, **more):
    call(engine, "/begin_weight_update")
    for bucket in buckets:
        payload = [serialized([(name, tensor.detach()) for name, tensor in bucket])]
        call(engine, "/update_weights_from_tensor", serialized_named_tensors=payload, **more)
    call(engine, "/end_weight_update")


def mismatch(prefill, decode, **fields):
    prefilled, decoded = send_both(prefill, decode, body := request(tokens(), **fields))
    said = refusal(decoded)
    # With another prompt, it would wait for its lease to expire.
    prefill.abort(body)
    prefilled.result()
    return said


def assert_weights_differ(prefill, decode):
    assert "kvferry: incompatible: the weights differ" in mismatch(prefill, decode)


def changed(model, name, tensor):
    model = copy.deepcopy(model)
    model.get_parameter(name).data.copy_(tensor)
    return model


def test_equal_weights_hand_off_from_any_path_and_at_any_length(fleet):
    assert_serves(fleet.old, *fleet.both, tokens())


@pytest.mark.parametrize("first", [0, 1])
def test_engines_meet_again_once_both_are_updated(fleet, first):
    load(fleet.both[first], fleet.paths[fleet.new])
    assert_weights_differ(*fleet.both)
    load(fleet.both[1 - first], fleet.paths[fleet.new])
    assert_serves(fleet.new, *fleet.both, tokens())


def test_pages_of_older_weights_are_not_used_though_no_cache_is_flushed(fleet):
    asked = tokens()

    def cached_tokens(model):
        # `assert_serves` flushes decode, so a request that does not goes last.
        said = assert_serves(model, *fleet.both, asked)["cached_tokens"]
        assert all(one.result().is_success for one in send_both(*fleet.both, request(asked)))
        return said

    assert [cached_tokens(fleet.old) for _ in range(2)] == [0, 3 * PAGE]
    for engine in fleet.both:
        load(engine, fleet.paths[fleet.new], flush_cache=False)
    assert [cached_tokens(fleet.new) for _ in range(2)] == [0, 3 * PAGE]


def test_a_request_that_spans_an_update_is_not_handed_off(fleet):
    asked = tokens(12 * CHUNK)

    def growing():
        return any(lease["ready_tokens"] for lease in fleet.prefill.sidecar.status()["leases"])

    with fleet.prefill.slowed(0.3):
        prefilled, decoded = send_both(*fleet.both, request(asked))
        wait_for(growing, "a chunk to be lent")
        for engine in fleet.both:
            call(engine, "/pause_generation", mode="in_place")
    for engine in fleet.both:
        load(engine, fleet.paths[fleet.new], flush_cache=False)
        call(engine, "/continue_generation")
    assert "kvferry: " in refusal(decoded)
    prefilled.result()
    assert_serves(fleet.new, *fleet.both, asked)


def test_weights_sent_in_buckets_match_those_from_disk(fleet):
    tensors = list(fleet.new.state_dict().items())
    send_tensors(fleet.prefill, tensors[:7], tensors[7:])
    assert_weights_differ(*fleet.both)
    load(fleet.decode, fleet.paths[fleet.new])
    assert_serves(fleet.new, *fleet.both, tokens())


def test_nothing_is_handed_off_in_the_middle_of_an_update(fleet):
    call(fleet.prefill, "/begin_weight_update")
    assert_weights_differ(*fleet.both)
    call(fleet.prefill, "/end_weight_update")
    assert_serves(fleet.old, *fleet.both, tokens())


def test_an_edit_is_named_only_by_a_new_version(fleet):
    scales = torch.linspace(0.5, 2, 256)
    for engine in fleet.both:
        warnings = engine.log().count("matches no other")
        send_tensors(engine, [(NORM, scales)], load_format="direct")
        assert engine.log().count("matches no other") > warnings
    assert_weights_differ(*fleet.both)
    for engine in fleet.both:
        call(engine, "/update_weight_version", new_version="scaled")
    assert_serves(changed(fleet.old, NORM, scales), *fleet.both, tokens())


def test_one_tensor_does_not_undo_an_edit_of_another(fleet):
    send_tensors(fleet.prefill, [(NORM, torch.zeros(256))], load_format="direct")
    for engine in fleet.both:
        send_tensors(engine, [(KEYS, fleet.new.get_parameter(KEYS))])
    assert_weights_differ(*fleet.both)


def test_a_folder_with_one_tensor_does_not_hide_the_rest(fleet, tmp_path):
    save_file({KEYS: fleet.new.get_parameter(KEYS).data}, tmp_path / "model.safetensors")
    load(fleet.prefill, fleet.paths[fleet.new])
    for engine in fleet.both:
        load(engine, tmp_path)
    assert_weights_differ(*fleet.both)


def test_a_change_that_no_sample_covers_still_counts(fleet):
    embeddings = "model.embed_tokens.weight"
    tensor = fleet.old.get_parameter(embeddings).detach().clone()
    tensor[10, 0] += 1
    send_tensors(fleet.prefill, [(embeddings, tensor)])
    assert_weights_differ(*fleet.both)


def adapter(model, folder, seed):
    """Writes one, and gives its configuration, its tensors and the model with it merged in."""
    generator = torch.Generator().manual_seed(seed)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    config["target_modules"] = ["q_proj", "k_proj", "v_proj"]
    tensors, model = {}, copy.deepcopy(model)
    for name, module in model.named_modules():
        if name.endswith(tuple(config["target_modules"])):
            a, b = (torch.randn(s, generator=generator) / 8 for s in ((RANK, 256), (256, RANK)))
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
            module.weight.data += b @ a
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return config, tensors, model


@pytest.mark.parametrize("first", [0, 1])
def test_an_adapter_is_known_by_its_content(fleet, tmp_path, first):
    name, asked, folder = f"adapter{first}", tokens(), tmp_path / "adapter"
    *_, merged = adapter(fleet.old, folder, 1)
    for engine, path in zip(
        fleet.both, (folder, shutil.copytree(folder, tmp_path / "copy")), strict=True
    ):
        call(engine, "/load_lora_adapter", lora_name=name, lora_path=str(path))
    assert_serves(merged, *fleet.both, asked, lora_path=name)

    config, tensors, merged = adapter(fleet.old, folder, 2)
    call(fleet.both[first], "/unload_lora_adapter", lora_name=name)
    call(fleet.both[first], "/load_lora_adapter", lora_name=name, lora_path=str(folder))
    other, given = fleet.both[1 - first], {"serialized_named_tensors": [serialized(tensors)]}
    call(other, "/unload_lora_adapter", lora_name=name)
    call(other, "/load_lora_adapter_from_tensors", lora_name=name, config_dict=config, **given)
    assert_serves(merged, *fleet.both, asked, lora_path=name)

    # This goes last, since 0.5.21 never unloads an adapter for which a request has failed.
    adapter(fleet.old, folder, 3)
    call(fleet.both[first], "/unload_lora_adapter", lora_name=name)
    call(fleet.both[first], "/load_lora_adapter", lora_name=name, lora_path=str(folder))
    assert "kvferry: prompt_mismatch" in mismatch(*fleet.both, lora_path=name)


@pytest.mark.long
def test_a_repointed_link_is_other_weights_until_the_rest_are_updated(fleet, site, stack):
    fleet.link.unlink()
    fleet.link.symlink_to(fleet.paths[fleet.new])
    late = start(site, stack, "decode", fleet.link).wait_ready()
    assert_weights_differ(fleet.prefill, late)
    load(fleet.prefill, fleet.link)
    assert_serves(fleet.new, fleet.prefill, late, tokens())


@pytest.mark.long
def test_a_given_name_stands_in_for_the_weights_and_nothing_else(fleet, site, stack):
    named = {"env": {"SGLANG_KVFERRY_MODEL": "mine"}}
    override = {"rope_parameters": YARN | {"rope_theta": 10000.0}}
    prefill = start(site, stack, "prefill", fleet.paths[fleet.old], **named)
    decode = start(
        site, stack, "decode", fleet.paths[fleet.new], json_model_override_args=override, **named
    )
    said = mismatch(prefill.wait_ready(), decode.wait_ready())
    assert "incompatible: the setting" in said
    assert all(word in said for word in ("rope_parameters.rope_type", "default", "yarn")), said
    load(prefill, fleet.paths[fleet.new])
    assert_weights_differ(prefill, decode)
