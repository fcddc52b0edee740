"""Reuse of windows and rings between vLLM's real schedulers. test_schedulers.py runs these.

The stand-in for the model checks each position that attention would read.
"""

import random

import pytest
from reuse_checks import hold, reusing, takes, whole
from rig.pair import new_prompt
from rig.stepped import BLOCK, WINDOW, answer

pytest_plugins = ["rig.pair"]

HYBRID = {"kinds": ("full", "window"), "blocks": 64}


@pytest.mark.parametrize(
    ("kinds", "replayed"),
    [(("window",), 0), (("window", "ring"), 0), (("ring",), 0), (("replayed",), WINDOW)],
    ids=str,
)
def test_a_chat_goes_on_from_the_end_of_its_last_answer(pair, kinds, replayed):
    engines = [reusing(pair, kinds=("full", *kinds), blocks=64) for _ in range(2)]
    history = hold(pair, engines[0], new_prompt(37), 60)
    for source, asker in (engines, engines[::-1]):
        prompt = history + new_prompt(9)
        assert takes(pair, asker, source.hint, prompt) == whole(len(history) - 1) - replayed
        history = hold(pair, asker, prompt, 50)


def test_an_answers_window_leaves_only_its_last_blocks_in_the_prefix_cache(pair):
    engine = reusing(pair, **HYBRID)
    hold(pair, engine, new_prompt(5), 12 * BLOCK)
    blocks = engine.scheduler.kv_cache_manager.block_pool.blocks
    assert sum(one.block_hash is not None for one in blocks) == 12 + WINDOW // BLOCK


@pytest.mark.parametrize("cached", [0, 4 * BLOCK])
def test_a_source_killed_mid_fetch_fails_no_request_under_the_policy_fail(pair, cached):
    source, asker = reusing(pair, **HYBRID), reusing(pair, **HYBRID)
    prompt = hold(pair, source, new_prompt(14 * BLOCK))
    hold(pair, asker, prompt[: cached + 1])
    source.proxy.allow(data=512)
    name = asker.add(prompt, source.hint)
    pair.until(source.proxy.held)
    source.sidecar.kill()
    source.proxy.cut()
    assert pair.serves(asker, name) == len(prompt) - cached
    source.sidecar.start()


def test_small_caches_that_preempt_and_fetch_from_each_other_stay_right(pair):
    engines, rng = [reusing(pair, **HYBRID | {"blocks": 30}) for _ in range(2)], random.Random(0)
    chats = [new_prompt(rng.randrange(20, 40)) for _ in range(4)]
    for turn in range(4):
        asker, source = engines[turn % 2], engines[1 - turn % 2]
        for name in [asker.add(chat, source.hint, 30) for chat in chats]:
            pair.serves(asker, name)
        chats = [chat + answer(chat, 30) + new_prompt(rng.randrange(1, 9)) for chat in chats]
    assert sum(engine.stats["fetches/fetched/none"] for engine in engines)
