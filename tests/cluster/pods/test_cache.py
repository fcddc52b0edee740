"""Chats go on through a rolling restart, on replicas that find each other by a headless Service."""

import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.manifests import of_kind, render
from cluster.pods.kubernetes import complete, eventually

REPLICAS, CHATS, TURNS, BLOCKS_PER_TURN = 3, 300, 8, 2
ENGINES = "app=engine"


class Chats:
    """They take turns, so each rests for long enough to see its engine replaced."""

    def __init__(self, service):
        self.service, self.counts, self.pods = service, Counter(), set()
        # Their turns are spread out, so that the hit rate is the same at any time.
        self.turns = [(number, number % TURNS) for number in range(CHATS)]
        self.names = itertools.count(CHATS)

    def round(self):
        """Gives each chat a turn, and returns the part of all blocks that was fetched."""
        before = self.counts.copy()
        for place, (name, turn) in enumerate(self.turns):
            blocks = (turn + 1) * BLOCKS_PER_TURN
            reply = complete(self.service, f"chat {name}", None, blocks=blocks)
            assert reply["exact"], reply
            self.counts.update(fetched=reply["fetched"], blocks=blocks)
            self.pods.add(reply["pod"])
            self.turns[place] = (name, turn + 1) if turn + 1 < TURNS else (next(self.names), 0)
            time.sleep(0.02)
        return hit_rate(self.counts - before)


def hit_rate(counts):
    return counts["fetched"] / counts["blocks"]


@pytest.mark.parametrize("more", [[], ["one-container"]], ids=["sidecar", "one-container"])
def test_a_rolling_restart_keeps_nine_tenths_of_the_hit_rate_and_fails_no_request(namespace, more):
    objects = render(
        "sidecar", components=["cache", *more], settings={"KVFERRY_CACHE_SIZE": "1GiB"}
    )
    spec = of_kind(objects, "Deployment")["engine"]["spec"]
    spec["replicas"] = REPLICAS
    for sidecar in spec["template"]["spec"].get("initContainers") or ():
        sidecar["resources"]["requests"]["memory"] = "2Gi"
    namespace.apply(objects)
    chats, done = Chats(namespace.services()["engine"]), threading.Event()

    def keep_up(work):
        while not done.is_set():
            work()

    def have_met():
        container = "engine" if more else "kvferry"
        members = [pod.status(container)["reuse_from"] for pod in namespace.pods(ENGINES)]
        return all(sum(one["answers"] for one in each) == REPLICAS - 1 for each in members)

    with ThreadPoolExecutor() as threads:
        try:
            dns = threads.submit(
                keep_up, lambda: namespace.publish("kvferry-peers") or time.sleep(1)
            )
            eventually(have_met, "the sidecars to meet")
            resting = [f"resting {number}" for number in range(100)]
            for prompt in resting:
                complete(chats.service, prompt, None, blocks=8)
            chats.round()
            steady, before, old = chats.round(), chats.counts.copy(), chats.pods.copy()
            traffic = threads.submit(keep_up, chats.round)
            namespace.kubectl("rollout", "restart", "deployment/engine")
            namespace.rolled_out("deployment/engine")
            eventually(lambda: len(namespace.pods(ENGINES)) == REPLICAS, "the old pods to go")
        finally:
            done.set()
    dns.result()
    traffic.result()
    chats.round()
    during = hit_rate(chats.counts - before)
    rested = sum(complete(chats.service, one, None, blocks=8)["fetched"] for one in resting) / 800
    print(f"hit rates: {steady:.3f} before, {during:.3f} during, {rested:.3f} of resting chats")
    assert len(old) == REPLICAS and len(chats.pods) == 2 * REPLICAS
    assert steady > 0.75 and during >= 0.9 * steady and rested >= 0.9
