"""Dynamo's indexer behind the relay, with a test publisher for an engine."""

import dataclasses
from contextlib import ExitStack, closing

from stage.indexer import Indexer
from stage.manual import Shell

import kvferry
from harness import SMALL
from harness.events import Publisher, batch, relay_status, removed, stored
from harness.fleet import keeping
from harness.reuse import Engine


def test_kept_blocks_match_as_host_memory_after_the_engine_has_removed_them(cluster, folder):
    events = kvferry.Events(publish="tcp://127.0.0.1:5557", replay="tcp://127.0.0.1:5657")
    engine, tokens = Engine(cluster, keeping(cluster), events=events), list(range(100))
    with ExitStack() as own:
        indexer = Indexer(Shell(own, folder, None, ""), SMALL.block_tokens)
        hashes = list(range(1, 7))
        engine.rank.publish_events(batch(stored(hashes, token_ids=tokens[:96])))
        engine.rank.share(engine.compute(tokens), tokens, block_hashes=hashes)
        engine.wait_kept()
        relay_status(engine.sidecar, stored_blocks=6)
        indexer.wait_tiers(tokens, gpu=96, cpu=96)
        engine.rank.publish_events(batch(removed(hashes[2:])))
        indexer.wait_tiers(tokens, gpu=32, cpu=96)
        engine.rank.clear_cache()
        indexer.wait_tiers(tokens, gpu=32, cpu=32)


def test_dcp_events_match_at_the_advertised_block_size_through_a_restart(cluster, stack, folder):
    source, replay = f"ipc://{folder}/source", f"ipc://{folder}/replay"
    publisher = stack.enter_context(closing(Publisher(source, replay)))
    events = kvferry.Events(source, "tcp://127.0.0.1:5557", "tcp://127.0.0.1:5657", replay)
    sidecar, layout = cluster.sidecar(), dataclasses.replace(SMALL, tp_size=2, dcp_size=2)
    cluster.attach(sidecar, "kv_consumer", layout, events=events)
    prompt = list(range(100))
    publisher.send(stored([1, 2, 3], block_size=32, token_ids=prompt[:96]))
    publisher.send(removed([3]))

    relay = relay_status(sidecar, stored_blocks=2, block_size=2 * SMALL.block_tokens)
    indexer = Indexer(Shell(stack, folder, None, ""), relay["block_size"])
    indexer.wait_matched(prompt, 64)

    sidecar.kill()
    publisher.send(removed([2]))
    sidecar.start()
    indexer.wait_matched(prompt, 32)
    publisher.send(stored([2, 3], 1, block_size=32, token_ids=prompt[32:96]))
    indexer.wait_matched(prompt, 96)
