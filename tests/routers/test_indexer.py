"""Dynamo's indexer behind the relay, with a test publisher for an engine."""

import dataclasses
from contextlib import closing

from stage.indexer import Indexer
from stage.manual import Shell

import kvferry
from harness import SMALL
from harness.events import Publisher, relay_status, removed, stored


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
