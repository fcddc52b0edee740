"""Real engines exchange pages only if the same weights and settings computed them."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from rig import tiny
from rig.engine import TO_PREFILL
from rig.oracle import Oracle
from rig.prompts import logprobs
from rig.reusing import new_prompt
from rig.rivals import LENGTH, Rivals, check_own, reload, update_in_place, wait_shared

from harness import wait_for

ATTENTION = "model.layers.0.self_attn"
ADAPTED = {"model": "adapted"}


class Checkpoints(Rivals):
    """`old` and `moved` have the same weights. `new` was started from `old`'s path."""

    def __init__(self, stack, folder):
        super().__init__(stack, folder)
        self.first, self.second = (tiny.save("dense", folder / str(n), seed=n) for n in (0, 1))
        current, copy = folder / "current", tiny.save("dense", folder / "copy", shard="300KB")
        current.symlink_to(self.first)
        lora = {"enable_lora": True, "env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}}
        self.old = self.rival("old", current, **lora)
        self.moved = self.rival(
            "moved", f"{copy}/", max_model_len=512, tensor_parallel_size=2, **lora
        )
        self.wait_ready()
        current.unlink()
        current.symlink_to(self.second)
        self.new = self.rival("new", current)
        # vLLM runs no plugin in this one's workers unless the connector has it do so.
        self.staged = self.rival("staged", copy, pipeline_parallel_size=2, env={"VLLM_PLUGINS": ""})
        self.wait_ready()
        self.staged.call_workers("warm_up")


@pytest.fixture
def fleet(stage):
    fleet = stage(Checkpoints)
    yield fleet
    fleet.wait_idle()


@pytest.fixture
def changing(fleet):
    yield fleet
    for engine in (fleet.old, fleet.moved):
        update_in_place(engine, fleet.first)


def test_a_link_to_other_weights_is_another_model(fleet):
    fleet.check_refused(fleet.old, fleet.new, "the weights differ")


def test_equal_weights_match_at_any_path_length_and_parallelism(fleet):
    fleet.check_match(fleet.old, fleet.moved)
    fleet.check_match(fleet.moved, fleet.staged)


def test_reloaded_weights_match_only_engines_that_have_them(changing):
    fleet, old, moved = changing, changing.old, changing.moved
    cached = new_prompt(LENGTH)
    assert fleet.hands_off(old, moved, cached)[0] == "loaded"
    update_in_place(old, fleet.second)
    fleet.check_refused(old, moved, "the weights differ")
    # Both caches still have this prompt's blocks, from the first weights.
    assert fleet.hands_off(old, fleet.new, cached)[0] == "loaded"
    moved.call_workers("load_as_a_trainer", str(fleet.second))
    assert fleet.fetches(old, moved, cached)
    fleet.check_match(old, moved)
    assert Oracle(fleet.second).gave(cached, moved.complete(cached))


def test_a_spent_ticket_brings_no_page_of_older_weights(changing):
    fleet, prompt = changing, new_prompt(LENGTH)
    ticket = fleet.moved.prefill(prompt)
    fleet.old.complete(prompt, ticket)
    wait_shared(fleet.moved)
    update_in_place(fleet.old, fleet.second)
    with fleet.old.logging("with 0 valid tokens: lease_gone"):
        check_own(fleet.old, prompt, fleet.old.complete(prompt, ticket))


def test_a_lease_ends_with_the_weights_that_made_it(changing):
    fleet, prompt = changing, new_prompt(LENGTH)
    ticket = fleet.old.prefill(prompt)
    wait_for(lambda: fleet.old.sidecar.status()["leases"])
    reload(fleet.old, fleet.second)
    with fleet.new.logging("with 0 valid tokens: lease_gone"):
        check_own(fleet.new, prompt, fleet.new.complete(prompt, ticket))


def test_a_load_that_the_change_interrupts_starts_again(changing):
    fleet, prompt = changing, new_prompt(500)
    ticket = fleet.moved.prefill(prompt)
    fleet.moved.proxy.allow(data=200 << 10)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(fleet.old.complete, prompt, ticket)
        wait_for(fleet.moved.proxy.held, "the load to be under way")
        reload(fleet.old, fleet.second)
        assert Oracle(fleet.second).gave(prompt, answer.result())
    fleet.moved.proxy.open()


def test_a_request_that_runs_across_the_change_gives_no_page_away(changing):
    fleet, prompt = changing, new_prompt(LENGTH)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(fleet.old.complete, prompt, TO_PREFILL, max_tokens=500)
        wait_for(lambda: fleet.old.metric("num_requests_running"))
        update_in_place(fleet.old, fleet.second, mode="keep")
        assert reply.result()["kv_transfer_params"] is None
    wait_shared(fleet.old)
    assert fleet.hands_off(fleet.old, fleet.new, prompt)[0] == "loaded"


def test_an_edit_leaves_an_engine_alone_until_it_has_a_version(changing):
    fleet, old, moved = changing, changing.old, changing.moved
    with old.logging("matches only itself"):
        old.call_workers("scale_norms", "2")
        fleet.check_refused(old, moved, "edited")
    moved.call_workers("scale_norms", "2")
    assert fleet.hands_off(old, moved)[0] == "incompatible"
    for engine in (old, moved):
        engine.http.post("/update_weight_version", json={"new_version": "2"}).raise_for_status()
    fleet.check_match(old, moved)


def test_the_same_weights_after_a_deep_sleep_keep_their_name(fleet):
    fleet.old.http.post("/sleep?level=2").raise_for_status()
    fleet.old.http.post("/wake_up?tags=weights").raise_for_status()
    fleet.old.http.post("/weight_checker", json={"action": "reset"}).raise_for_status()
    reload(fleet.old, fleet.first)
    fleet.old.http.post("/wake_up").raise_for_status()
    fleet.check_match(fleet.old, fleet.moved)


@pytest.fixture
def adapter(fleet, tmp_path):
    folder = tiny.save_lora(tmp_path / "adapter", ATTENTION, heads=2)
    yield folder
    for engine in (fleet.old, fleet.moved):
        unload(engine)


def load(engine, folder, **fields):
    body = {"lora_name": "adapted", "lora_path": str(folder)} | fields
    engine.http.post("/v1/load_lora_adapter", json=body).raise_for_status()


def unload(engine):
    engine.http.post("/v1/unload_lora_adapter", json={"lora_name": "adapted"}).raise_for_status()


@pytest.mark.parametrize("in_place", [False, True], ids=["unloaded", "in place"])
@pytest.mark.parametrize("first", ["old", "moved"])
def test_an_adapter_replaced_under_its_name_and_path_is_another(fleet, adapter, first, in_place):
    engines, prompt = (fleet.old, fleet.moved), new_prompt(LENGTH)

    def answer():
        return logprobs(
            fleet.moved.complete(prompt, fleet.old.prefill(prompt, **ADAPTED), **ADAPTED)
        )

    for engine in engines:
        load(engine, adapter)
    before = answer()
    tiny.save_lora(adapter, ATTENTION, seed=3, heads=2)
    for engine in engines:
        if not in_place:
            unload(engine)
        load(engine, adapter, load_inplace=in_place)
    for engine in sorted(engines, key=lambda one: one.name != first):
        assert engine.http.post("/reset_prefix_cache").json()["success"]
        fleet.hands_off(*engines, prompt, **ADAPTED)
        fleet.wait_idle()
    assert answer() != before
    fleet.check_match(*engines, **ADAPTED)


def test_an_adapter_is_known_by_its_content_at_any_path(fleet, adapter, tmp_path):
    load(fleet.old, adapter)
    load(fleet.moved, shutil.copytree(adapter, tmp_path / "copy"))
    fleet.check_match(fleet.old, fleet.moved, **ADAPTED)


def test_an_adapter_whose_files_have_changed_under_it_exchanges_nothing(fleet, adapter):
    for engine in (fleet.old, fleet.moved):
        load(engine, adapter)
    tiny.save_lora(adapter, ATTENTION, seed=3, heads=2)
    unload(fleet.moved)
    load(fleet.moved, adapter)
    prompt = new_prompt(LENGTH)
    assert fleet.old.prefill(prompt, **ADAPTED) is None
    answer = fleet.old.complete(prompt, fleet.moved.prefill(prompt, **ADAPTED), **ADAPTED)
    check_own(fleet.old, prompt, answer, **ADAPTED)
    assert not fleet.fetches(fleet.old, fleet.moved, **ADAPTED)


YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4,
    "original_max_position_embeddings": 512,
}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 512}
LONG_ROPE |= {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}


class Settings(Rivals):
    def __init__(self, stack, folder):
        super().__init__(stack, folder)
        model, named = tiny.save("dense", folder / "model"), {"extra": {"model": "mine"}}
        self.named = self.rival("named", model, **named)
        self.yarn = self.rival("yarn", model, hf_overrides={"rope_parameters": YARN}, **named)
        self.other = self.rival("other", model, hf_overrides={"rms_norm_eps": 0.1}, **named)
        stretched = tiny.save("dense", folder / "longrope", rope_parameters=LONG_ROPE)
        self.short = self.rival("short", stretched, max_model_len=512)
        self.long = self.rival("long", stretched)
        self.wait_ready()


def test_the_setting_model_stands_only_for_the_weights(stage):
    fleet = stage(Settings)
    assert fleet.named.sidecar.status()["ranks"][0]["model"] == "mine"
    fleet.check_refused(fleet.named, fleet.other, "rms_norm_eps", "1e-06", "0.1")
    fleet.check_refused(fleet.named, fleet.yarn, "rope_parameters.rope_type", "default", "yarn")


def test_what_an_engine_derives_from_its_length_counts(stage):
    fleet = stage(Settings)
    fleet.check_refused(fleet.short, fleet.long, "the setting `rotary_embedding.")
