"""Real engines whose shapes differ, on tiny hybrid models, under the policy `fail`.

Each answer is compared with that of the decode engine doing its own prefill. The models run in
float32, where a different order of additions moves a logprob by about 2e-6.
"""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from rig import tiny
from rig.engine import completion
from rig.fleet import Tiny

from harness import wait_for
from kvferry import params

TOLERANCE = 1e-3
_seeds = itertools.count()

WINDOW_PAIRS = [("tp1", "tp2"), ("tp2", "tp1"), ("pp2", "tp2"), ("tp2", "pp2")]
# Around the window of 96 and the blocks of 32. At 191, the oldest token that decode attends to is
# the last of its block.
WINDOW_LENGTHS = [2, 31, tiny.WINDOW, 191, 192, 193, 700]


def new_prompt(length):
    return random.Random(next(_seeds)).choices(range(3, tiny.VOCABULARY), k=length)


def distance(answer, expected):
    """The largest difference in a logprob, over the likeliest tokens at each position."""
    ours, theirs = (one["choices"][0]["logprobs"]["top_logprobs"] for one in (answer, expected))
    return max(
        abs(logprob - other.get(token, min(other.values())))
        for one, other in zip(ours, theirs, strict=True)
        for token, logprob in one.items()
    )


def own_prefill(engine, prompt):
    # The salt keeps this run and the handoff out of each other's prefix cache.
    return engine.complete(prompt, cache_salt=f"own-{next(_seeds)}")


def check_handoff(prefill, decode, prompt, cached=0):
    before = decode.transferred()
    answer = decode.complete(prompt, prefill.prefill(prompt))
    # Decode computes the last token itself.
    wait_for(lambda: decode.transferred() - before == len(prompt) - 1 - cached)
    assert distance(answer, own_prefill(decode, prompt)) < TOLERANCE


def check_concurrent_handoff(prefill, decode):
    identity = params.identity_of(ticket := prefill.prefill(prompt := new_prompt(2)))
    decode.complete(prompt, ticket)
    # One token has nothing to hand over, and the other takes three chunks.
    for prompt in (new_prompt(1), new_prompt(700)):
        before, bodies = decode.transferred(), params.for_both(completion(prompt), identity)
        with ThreadPoolExecutor(2) as pool:
            post = lambda engine, body: engine.http.post("/v1/completions", json=body)  # noqa: E731
            _, answer = (
                one.raise_for_status() for one in pool.map(post, (prefill, decode), bodies)
            )
        assert distance(answer.json(), own_prefill(decode, prompt)) < TOLERANCE
        assert decode.transferred() - before == len(prompt) - 1


def check_swap_is_noticed(prefill, decode, layer):
    prompt = new_prompt(193)
    ticket = prefill.prefill(prompt)
    prefill.call_workers("swap_two_heads", layer)
    assert distance(decode.complete(prompt, ticket), own_prefill(decode, prompt)) > 10 * TOLERANCE


class TestWindow:
    @pytest.fixture
    def engines(self, stage):
        fleet = stage(Tiny.window)
        yield fleet.engines
        fleet.wait_idle()

    @pytest.mark.parametrize(("prefill", "decode"), WINDOW_PAIRS)
    def test_unequal_engines_hand_off(self, engines, prefill, decode):
        for length in WINDOW_LENGTHS:
            check_handoff(engines[prefill], engines[decode], new_prompt(length))
        check_concurrent_handoff(engines[prefill], engines[decode])

    @pytest.mark.parametrize("cached", [64, 256])
    def test_a_prompt_partly_cached_on_decode_loads_the_rest(self, engines, cached):
        prompt = new_prompt(300)
        engines["tp2"].complete(prompt[: cached + 1], max_tokens=1)
        check_handoff(engines["tp1"], engines["tp2"], prompt, cached)

    def test_what_a_load_leaves_in_the_prefix_cache_is_right(self, engines):
        decode, prompt = engines["tp2"], new_prompt(300)
        decode.complete(prompt, engines["tp1"].prefill(prompt))
        for length in range(193, 300, 32):
            shorter = prompt[:length] + new_prompt(3)
            assert distance(decode.complete(shorter), own_prefill(decode, shorter)) < TOLERANCE

    def test_a_failed_load_fails_that_request_alone(self, engines):
        prefill, decode, prompt = engines["tp2"], engines["pp2"], new_prompt(200)
        ticket = prefill.prefill(prompt)
        assert decode.post(new_prompt(200), ticket).status_code == 500
        assert distance(decode.complete(prompt, ticket), own_prefill(decode, prompt)) < TOLERANCE

    @pytest.mark.parametrize("layer", [0, 1], ids=["window", "full"])
    def test_swapping_two_heads_exceeds_the_tolerance(self, engines, layer):
        name = f"model.layers.{layer}.self_attn.attn"
        check_swap_is_noticed(engines["tp1"], engines["tp2"], name)


class TestState:
    @pytest.fixture
    def engines(self, stage):
        fleet = stage(Tiny.state)
        yield fleet.engines
        fleet.wait_idle()

    @pytest.mark.parametrize(("prefill", "decode"), [("tp1", "tp2"), ("tp2", "tp1")])
    def test_unequal_engines_hand_off(self, engines, prefill, decode):
        for length in (2, 3, 129, 700):
            check_handoff(engines[prefill], engines[decode], new_prompt(length))
        check_concurrent_handoff(engines[prefill], engines[decode])

    def test_swapping_two_heads_exceeds_the_tolerance(self, engines):
        check_swap_is_noticed(engines["tp1"], engines["tp2"], "model.layers.0.mixer")
