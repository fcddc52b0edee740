"""Reuse between two real engines on a tiny LLaVA. Prefill has the policy `fail`.

A reference answer is an engine's own under a new cache salt, for which nothing can be fetched.
"""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from rig import llava, tiny
from rig.prompts import logprobs, tokens_of
from rig.reusing import BLOCK, Reusing, check_same, new_prompt, offered, wait_offered, whole
from rig.rivals import reload

from harness import wait_for
from kvferry import lora, params

CHAT = "/v1/chat/completions"
_salts = map(str, itertools.count())


class Engines(Reusing):
    def __init__(self, stack, folder):
        super().__init__(stack, folder)
        model = llava.save(folder / "model")
        adapter = tiny.save_lora(folder / "lora", "language_model.model.layers.0.self_attn")
        flags = {"skip_mm_profiling": True, "enable_lora": True, "max_model_len": 1024}
        flags |= {"lora_modules": f"adapted={adapter}"}
        self.prefill = self.engine("prefill", model, "kv_producer", **flags)
        self.decode = self.engine(
            "decode", llava.save(folder / "copy"), "kv_consumer", "recompute", **flags
        )
        self.adapter, self.folder = adapter, folder
        self.wait_ready()

    def turn(self, prompt, generated, context=b"", **fields):
        """Gives the history after a request that goes through both engines."""
        ticket = self.prefill.prefill(prompt, **fields)
        answer = self.decode.complete(prompt, ticket, max_tokens=generated, **fields)
        history = prompt + tokens_of(answer)
        wait_offered(self.prefill, history, whole(len(history) - 1), context)
        return history

    def check_fetches(self, prompt, tokens, **fields):
        with self.transferring(self.prefill, tokens), counted(self.prefill, prompt):
            answer = self.prefill.complete(prompt, **fields)
        self.check_right(prompt, answer, **fields)

    def check_right(self, prompt, answer, **fields):
        with counted(self.prefill, prompt):
            own = self.prefill.complete(prompt, **fields | {"cache_salt": next(_salts)})
        check_same(answer, own)


@contextmanager
def counted(engine, prompt):
    """Waits for a request's tokens to reach the metrics."""
    before = engine.metric("prompt_tokens_total")
    yield
    wait_for(lambda: engine.metric("prompt_tokens_total") >= before + len(prompt), "the metrics")


@pytest.fixture
def fleet(stage):
    fleet = stage(Engines)
    yield fleet
    fleet.wait_idle()


def test_an_edited_history_reuses_only_the_blocks_before_the_edit(fleet):
    history = fleet.turn(new_prompt(BLOCK + 3), 6 * BLOCK)
    edited = history.copy()
    edited[5 * BLOCK - 1] += 1
    fleet.check_fetches(edited, (4 - 1) * BLOCK)
    fleet.check_fetches(history, (7 - 4) * BLOCK)
    assert fleet.prefill.metric("kvferry_tokens_total", '"fetched"') >= 6 * BLOCK


def test_another_salt_or_adapter_reuses_nothing(fleet):
    adapted = {"model": "adapted"}
    context = json.dumps({"lora": lora.name_adapter(str(fleet.adapter))}).encode()
    history = fleet.turn(new_prompt(9), 3 * BLOCK, context, **adapted)
    fleet.check_fetches(history, 0)
    fleet.check_fetches(history, 0, cache_salt="another", **adapted)
    fleet.check_fetches(history, 3 * BLOCK, **adapted)
    with_it, without = (fleet.prefill.complete(history, **one) for one in (adapted, {}))
    assert logprobs(with_it) != logprobs(without)


def body(*seeds):
    words = {"type": "text", "text": "Which of these is the ferry that leaves at noon? " * 7}
    content = [part for seed in seeds for part in (words, llava.image(seed))] + [words]
    chat = {"model": "model", "messages": [{"role": "user", "content": content}]}
    return chat | {"max_tokens": 3, "temperature": 0, "logprobs": True, "ignore_eos": True}


def send(engine, chat):
    reply = engine.http.post(CHAT, json=chat | {"return_token_ids": True})
    return reply.raise_for_status().json()


def steps(reply):
    return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]


def test_an_image_parts_two_chats_from_where_it_is(fleet):
    fleet.turn(new_prompt(2), 1)
    tokens = send(fleet.decode, body(1, 2))["prompt_token_ids"]
    placeholders = [at for at, token in enumerate(tokens) if token == max(tokens)]
    first, second = whole(placeholders[0]), whole(placeholders[len(placeholders) // 2])
    # The request after it is shared later than it is.
    fleet.turn(new_prompt(2), BLOCK)
    for seeds, fetched in (
        ((3, 2), first),
        ((1, 3), second - first),
        ((1, 2), whole(len(tokens) - 1) - second),
    ):
        with fleet.transferring(fleet.prefill, fetched):
            reply = send(fleet.prefill, body(*seeds))
        own = send(fleet.prefill, body(*seeds) | {"cache_salt": next(_salts)})
        assert steps(reply) == pytest.approx(steps(own), abs=1e-3)

    # A ticket names its images in another way, and a retry must find their blocks all the same.
    ticketed = params.for_decode(body(4), send(fleet.prefill, params.for_prefill(body(4))))
    reply = send(fleet.decode, ticketed)
    assert fleet.decode.http.post("/reset_prefix_cache").json()["success"]
    with fleet.decode.logging(f"with {whole(len(reply['prompt_token_ids']))} valid tokens"):
        assert steps(send(fleet.decode, ticketed)) == pytest.approx(steps(reply), abs=1e-3)


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_source_lost_mid_fetch_fails_no_request(fleet, fault):
    source, prefill, prompt = fleet.decode, fleet.prefill, new_prompt(30 * BLOCK + 1)
    fleet.turn(new_prompt(2), 1)
    source.complete(prompt)
    wait_offered(prefill, prompt, 30 * BLOCK)
    source.proxy.allow(data=64 << 10)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(prefill.complete, prompt)
        wait_for(source.proxy.held, "the fetch to be under way")
        assert not source.metric("kv_cache_usage_perc")
        if fault == "killed":
            source.sidecar.kill()
            source.proxy.cut()
        else:
            source.sidecar.freeze()
        fleet.check_right(prompt, answer.result())
    source.sidecar.restart()
    source.proxy.cut()
    wait_for(lambda: source.sidecar.status()["ranks"], "the rank to attach again")
    assert prefill.metric("kvferry_tokens_total", '"cut_short"')
    # The blocks that the fetch left unwritten are not in the prefix cache as they were.
    fleet.check_fetches(prompt, 0)
    fleet.check_fetches(fleet.turn(new_prompt(2), 2 * BLOCK), 2 * BLOCK)


def test_a_sleep_unshares_everything_and_reuse_works_on_waking(fleet):
    """A worker on CPU keeps its memory, but the engine does all else that it does on a GPU."""
    history = fleet.turn(new_prompt(2), 2 * BLOCK)
    for engine in (fleet.decode, fleet.prefill):
        engine.http.post("/sleep").raise_for_status()
        assert not offered(fleet.prefill, history)
        engine.http.post("/wake_up").raise_for_status()
    fleet.check_fetches(history, 0)
    fleet.check_fetches(fleet.turn(new_prompt(2), 2 * BLOCK), 2 * BLOCK)


def test_a_reset_unshares_everything(fleet):
    history = fleet.turn(new_prompt(2), 2 * BLOCK)
    assert fleet.decode.http.post("/reset_prefix_cache").json()["success"]
    assert not offered(fleet.prefill, history)


def test_an_image_that_older_weights_encoded_is_encoded_again(fleet):
    before = send(fleet.prefill, body(9))
    weights = llava.save(fleet.folder / "new", seed=1)
    for engine in (fleet.prefill, fleet.decode):
        reload(engine, weights)
    # Decode has never seen this image.
    own = send(fleet.decode, body(9) | {"cache_salt": next(_salts)})
    ticketed = params.for_decode(body(9), send(fleet.prefill, params.for_prefill(body(9))))
    with fleet.transferring(fleet.decode, len(own["prompt_token_ids"])):
        assert steps(send(fleet.decode, ticketed)) == pytest.approx(steps(own), abs=1e-3)
    assert fleet.decode.sidecar.status()["recent"][0]["status"] == "loaded"
    assert steps(own) != steps(before)
