"""Real engines on a tiny LLaVA, and on a tiny MiMo with its MTP drafter, in float32."""

import random
from collections import Counter

import pytest
from rig import llava, tiny
from rig.engine import kvferry_config
from rig.fleet import EXTENDED, LONG_TTL, NO_WORKER_PROCESS, UNCOMPILED, Fleet
from rig.prompts import logprobs

from harness import wait_for
from kvferry import params

CHAT = "/v1/chat/completions"
BLOCK = 32
ENVIRONMENT = EXTENDED | NO_WORKER_PROCESS | UNCOMPILED
SMALL = {"dtype": "float32", "block_size": BLOCK, "max_model_len": 512}
SMALL["kv_cache_memory_bytes"] = 8 << 20


class Models(Fleet):
    """`uncached` has neither a processor cache nor a prefix cache. `dynamo` has both.

    `blind` has no encoder.
    """

    def __init__(self, stack, folder):
        super().__init__(stack, folder)
        sidecar = self.sidecar = self.cluster.sidecar(lease_ttl=LONG_TTL)
        config = kvferry_config("kv_both", sidecar.socket)
        lenient = kvferry_config("kv_both", sidecar.socket, "recompute")
        child = config | {"kv_connector": "NixlConnector"}
        child["kv_connector_module_path"] = "kvferry.vllm.dynamo"
        multi = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        multi["kv_connector_extra_config"] = {"connectors": [child]}

        def add(name, model, config, **flags):
            return self.add(name, model, ENVIRONMENT, kv_transfer_config=config, **SMALL | flags)

        model = llava.save(folder / "llava")
        off = {"mm_processor_cache_gb": 0, "no_enable_prefix_caching": True}
        self.uncached = add("uncached", model, config, skip_mm_profiling=True, **off)
        self.dynamo = add("dynamo", model, multi, skip_mm_profiling=True)
        self.blind = add("blind", model, lenient, language_model_only=True)
        self.wait_ready()


class Drafting(Fleet):
    def __init__(self, stack, folder):
        super().__init__(stack, folder)
        config = kvferry_config("kv_both", self.cluster.sidecar(lease_ttl=LONG_TTL).socket)
        self.mtp = self.add(
            "mtp",
            tiny.save_mtp(folder / "mtp"),
            ENVIRONMENT,
            kv_transfer_config=config,
            **SMALL,
            speculative_config={"method": "mtp", "num_speculative_tokens": 1},
            no_enable_prefix_caching=True,
            skip_tokenizer_init=True,
            worker_extension_cls="rig.extension.Extension",
        )
        self.wait_ready()


@pytest.fixture
def fleet(stage):
    fleet = stage(Models)
    yield fleet
    fleet.wait_idle()


def chat(seed, **image):
    content = [llava.image(seed) | image, {"type": "text", "text": "What is this?"}]
    body = {"model": "model", "messages": [{"role": "user", "content": content}]}
    return body | {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": True}


def ask(engine, body):
    return engine.http.post(CHAT, json=body, timeout=600)


def likelihoods(response):
    choice = response.raise_for_status().json()["choices"][0]
    return pytest.approx([token["logprob"] for token in choice["logprobs"]["content"]], abs=1e-3)


def check_handoff(fleet, decode, body, reply, alone):
    with fleet.transferring(decode, reply["usage"]["prompt_tokens"]):
        answer = likelihoods(ask(decode, params.for_decode(body, reply)))
    assert answer.expected == likelihoods(ask(fleet.uncached, alone))
    return answer


@pytest.mark.parametrize(("prefill", "seed"), [("uncached", 1), ("dynamo", 3)])
def test_an_image_is_known_by_its_content_with_the_processor_cache_off(fleet, prefill, seed):
    body, other, decode = chat(seed), chat(seed + 1), fleet.uncached
    reply = ask(fleet.engines[prefill], params.for_prefill(body)).raise_for_status().json()
    with decode.logging("prompt_mismatch"):
        assert ask(decode, params.for_decode(other, reply)).status_code == 500
    answer = check_handoff(fleet, decode, body, reply, alone=body)
    assert answer.expected != likelihoods(ask(decode, other))


def test_under_dynamos_name_decode_may_have_a_placeholder_for_the_image(fleet):
    body, placeholder = chat(5), chat(6, uuid="unique-to-this-request")
    reply = ask(fleet.uncached, params.for_prefill(body)).raise_for_status().json()
    check_handoff(fleet, fleet.dynamo, placeholder, reply, alone=body)
    wait_for(lambda: fleet.dynamo.metric("kvferry_loads_total", '"loaded"'), "the statistics")


def test_a_decode_with_no_encoder_is_given_only_tokens_and_keeps_images_apart(fleet):
    answers = []
    for seed in (7, 8):
        body = chat(seed) | {"return_token_ids": True}
        reply = ask(fleet.uncached, params.for_prefill(body)).raise_for_status().json()
        # The two prompts have the same tokens, which fill several blocks of decode's cache.
        with fleet.transferring(fleet.blind, len(tokens := reply["prompt_token_ids"])):
            answer = fleet.blind.complete(tokens, reply["kv_transfer_params"])
        answers.append(answer["choices"][0]["logprobs"]["token_logprobs"])
        assert answers[-1] == likelihoods(ask(fleet.uncached, body))
    assert answers[0] != pytest.approx(answers[1], abs=1e-3)


def test_a_decode_with_no_encoder_fails_what_it_cannot_load_even_under_recompute(fleet):
    body = chat(9) | {"return_token_ids": True}
    reply = ask(fleet.uncached, params.for_prefill(body)).raise_for_status().json()
    params.release(fleet.sidecar.socket, ticket := reply["kv_transfer_params"])
    with fleet.blind.logging("was not given the media"):
        assert fleet.blind.post(reply["prompt_token_ids"], ticket).status_code == 500


def test_an_mtp_drafters_pages_move_with_the_models(stage, tmp_path):
    fleet = stage(Drafting)
    engine = fleet.mtp
    prompt = random.Random(0).choices(range(3, tiny.VOCABULARY), k=4 * BLOCK + 1)
    with fleet.transferring(engine, len(prompt)):
        answer = engine.complete(prompt, engine.prefill(prompt))
    assert engine.metric("spec_decode_num_drafts_total")
    (pages,) = engine.call_workers("list_pages", "model.layers.2.self_attn.attn", str(tmp_path))
    assert list(Counter(pages).values()).count(2) >= 4
    expected = logprobs(engine.complete(prompt))
    assert logprobs(answer) == [pytest.approx(step, abs=1e-3) for step in expected]
    fleet.wait_idle()
