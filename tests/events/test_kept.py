"""Kept blocks appear in an engine's events as host memory, and only while they are kept."""

import pytest

import kvferry
from harness.events import CLEARED, batch, removed, stored
from harness.fleet import room_for
from harness.reuse import Engine, prompt

FORMS = {
    "maps": lambda event: event,
    "maps with no medium": lambda event: {k: v for k, v in event.items() if k != "medium"},
    "arrays": lambda event: list(event.values()),
    "short arrays": lambda event: list(event.values())[:5],
}


@pytest.fixture
def rig(rig):
    rig.sidecar.flags["cache_size"] = room_for(40)
    rig.sidecar.restart()
    return rig


def attach(rig, **options):
    events = kvferry.Events(publish=rig.endpoints["publish"])
    return Engine(rig.cluster, rig.sidecar, engine_id="decode", events=events, **options)


def publish(engine, *events):
    engine.rank.publish_events(batch(*events))


def serve(engine, hashes, form=FORMS["maps"], is_late=False):
    """Returns what a router should believe of the prompt's blocks."""
    tokens = prompt(16 * len(hashes))
    event = form(stored(hashes, token_ids=tokens))
    if not is_late:
        publish(engine, event)
    engine.rank.share(engine.compute(tokens), tokens, block_hashes=hashes)
    engine.wait_kept()
    if is_late:
        publish(engine, event)
    parents = [None, *hashes]
    return {one: (parents[n], tokens[16 * n : 16 * n + 16]) for n, one in enumerate(hashes)}


def in_medium(router, medium):
    return {block: said for (where, block), said in router.blocks.items() if where == medium}


def until(router, on_gpu, kept):
    while (set(in_medium(router, "GPU")), in_medium(router, "CPU")) != (set(on_gpu), kept):
        router.receive()


@pytest.mark.parametrize("is_late", [False, True], ids=["event first", "share first"])
@pytest.mark.parametrize("form", FORMS)
def test_a_kept_block_outlives_its_removal_and_goes_with_its_eviction(rig, form, is_late):
    engine, router, hashes = attach(rig), rig.router(), [-5, *range(1, 36)]
    first = serve(engine, hashes, FORMS[form], is_late)
    publish(engine, removed(hashes))
    until(router, [], first)
    digests = [bytes([n]) * 32 for n in range(100, 110)]
    second = serve(engine, digests, FORMS[form], is_late)
    until(router, digests, dict(list(first.items())[:30]) | second)
    engine.rank.clear_cache()
    until(router, digests, {})


def test_routers_are_told_again_after_a_clear_and_for_a_successor_with_the_same_weights(rig):
    engine, router = attach(rig), rig.router()
    kept = serve(engine, [1, 2, 3])
    until(router, kept, kept)
    publish(engine, CLEARED)
    until(router, [], kept)
    until(rig.router(), [], kept)
    engine.close()
    until(router, [], {})
    engine = attach(rig)
    until(router, [], kept)
    engine.close()
    publish(attach(rig, model="other"), stored([9]))
    until(router, [9], {})
