"""The node's cache under real engines: evictions, sleeps and resets."""

from contextlib import closing

import pytest
from rig.keeping import BLOCKS, Keeping
from rig.reusing import BLOCK, new_prompt, whole

from harness.events import Router


@pytest.fixture
def fleet(stage):
    fleet = stage(Keeping)
    yield fleet
    fleet.wait_idle()


def push_out(engine):
    for _ in range(2):
        engine.complete(new_prompt((BLOCKS - 3) * BLOCK), max_tokens=1)


def computed_by(fleet, engine, prompt):
    return fleet.computes(engine, prompt, engine.complete)[1]


def test_a_turn_computes_only_what_is_new_after_evictions_everywhere(fleet):
    history = fleet.turn([], new=200)
    for _ in range(2):
        for engine in fleet.pair:
            push_out(engine)
        hits = sum(engine.sidecar.cache()["hit_blocks"] for engine in fleet.pair)
        kept, history = len(history) // BLOCK, fleet.turn(history)
        assert sum(engine.sidecar.cache()["hit_blocks"] for engine in fleet.pair) >= hits + kept


def test_a_replica_with_no_ticket_reuses_what_the_other_has_evicted(fleet):
    prompt = new_prompt(6 * BLOCK + 5)
    fleet.prefill.complete(prompt)
    push_out(fleet.prefill)
    fleet.wait_kept()
    assert computed_by(fleet, fleet.decode, prompt) == 5
    salted = lambda prompt: fleet.decode.complete(prompt, cache_salt="another")  # noqa: E731
    assert fleet.computes(fleet.decode, prompt, salted)[1] == len(prompt)


@pytest.mark.parametrize(
    "calls, is_cleared",
    [
        (["/sleep", "/wake_up"], False),
        (["/reset_prefix_cache"], False),
        (["/reset_prefix_cache?reset_external=true"], True),
        (["/pause", "/resume"], True),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_only_a_reset_that_is_meant_for_the_connector_clears_the_cache(fleet, calls, is_cleared):
    prompt = new_prompt(4 * BLOCK + 5)
    fleet.decode.complete(prompt)
    fleet.wait_kept()
    for call in calls:
        fleet.decode.http.post(call).raise_for_status()
    assert computed_by(fleet, fleet.decode, prompt) == (len(prompt) if is_cleared else 5)


def test_routers_hear_of_kept_blocks_under_the_engines_own_hashes(fleet):
    prompt = new_prompt(3 * BLOCK + 5)

    def stored(medium):
        blocks = ((key, said) for key, said in router.blocks.items() if key[0] == medium)
        starts = range(0, whole(len(prompt)), BLOCK)
        ours = [prompt[start : start + BLOCK] for start in starts]
        return {block: said for (_, block), said in blocks if said[1] in ours}

    with closing(Router(fleet.events)) as router:
        fleet.decode.complete(prompt)
        while len(stored("CPU")) < 3:
            router.receive()
        assert stored("CPU") == stored("GPU")
        push_out(fleet.decode)
        while stored("GPU"):
            router.receive()
        assert len(stored("CPU")) == 3
