"""A source that evicts and overwrites its blocks as fast as it can, and an asker to race it.

The source is a process of its own, so that it never waits for the asker's interpreter.
"""

import contextlib
import itertools
import os
import random
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace

import kvferry
from harness.cluster import Cluster
from harness.hybrid import Hybrid
from harness.pages import SMALL
from harness.reuse import Engine, prompt
from harness.sidecar import ROOT, wait_for

BLOCKS, AT_ONCE = 32, 4
PROMPT = prompt(BLOCKS * SMALL.block_tokens, seed=0)
#: The other prompt's every byte. The wanted one has no such byte.
FOREIGN = 0xEE


def churn(source):
    rank, blocks = source.rank, source.serve(PROMPT)
    layers = [rank.layer(index) for index in range(SMALL.layers)]
    right, rng = [layer[:].copy() for layer in layers], random.Random(0)
    parent = os.getppid()
    while os.getppid() == parent:
        block = rng.choice(blocks)
        rank.evict([block])
        for layer in layers:
            layer[block] = FOREIGN
        rank.share([block], range(SMALL.block_tokens))
        # Each answer shows that the sidecar keeps up. An index far behind would offer nothing.
        source.lookup([0])
        rank.evict([block])
        for layer, pages in zip(layers, right, strict=True):
            layer[block] = pages[block]
        rank.share(blocks, PROMPT)
        for _ in range(rng.choice([1, 1, 1, 2, 20])):
            source.lookup([0])


def churn_cache(source):
    """Has its cache drop the prompt and keep it again, and overwrites it while that copy runs."""
    rank, blocks = source.rank, source.compute(PROMPT)
    layers = [rank.layer(index) for index in range(SMALL.layers)]
    right, rng = [layer[:].copy() for layer in layers], random.Random(0)
    parent, socket = os.getppid(), source.sidecar.socket

    def wait_now_and_then(turn):
        """Copies have the lowest priority, so on a busy machine they would lose every race."""
        while turn % 4 == 0 and kvferry.status(socket, 30)["cache"]["waiting_blocks"]:
            time.sleep(0.001)

    for turn in itertools.takewhile(lambda _: os.getppid() == parent, itertools.count()):
        rank.evict(blocks)
        for layer, pages in zip(layers, right, strict=True):
            layer[:] = pages
        rank.share(blocks, PROMPT)
        # By its answer the sidecar has read the share, and its copy is about to begin.
        source.lookup([0])
        wait_now_and_then(turn)
        lost = blocks[rng.choice([0, rng.randrange(BLOCKS), BLOCKS]) :]
        rank.evict(lost)
        for layer in layers:
            layer[lost] = FOREIGN
        for _ in range(rng.choice([2, 5, 20])):
            source.lookup([0])
        rank.evict(blocks)
        for layer in layers:
            layer[:] = FOREIGN
        rank.share(blocks, [turn] * len(PROMPT))
        for _ in range(3):
            source.lookup([0])
        wait_now_and_then(turn)


def churn_ends(source):
    """Overwrites a prompt's window or state, and puts it back. Its cache loses both too."""
    rank, lists = source.rank, source.compute(PROMPT)
    right = [rank.layer(group)[:].copy() for group in range(len(lists))]
    parent, rng = os.getppid(), random.Random(0)
    for turn in itertools.takewhile(lambda _: os.getppid() == parent, itertools.count()):
        rank.share(lists, PROMPT)
        for _ in range(rng.choice([1, 1, 2, 20])):
            rank.lookup([0]).result()
        group = rng.choice([1, 2])
        rank.evict(lists[group], group)
        rank.layer(group)[:] = FOREIGN
        for _ in range(rng.choice([1, 5])):
            rank.lookup([0]).result()
        rank.layer(group)[:] = right[group]
        if turn % 2:
            rank.clear_cache()


def race_ends(asker, source, fetches):
    """Goes on until some fetches have won the race and some have lost it."""
    ends = Counter()
    while ends.total() < fetches or not (ends[len(PROMPT), None] and ends[0, "evicted"]):
        assert ends.total() < fetches + 20_000, ends
        asker.clear()
        lists = asker.take(len(PROMPT))
        outcome = asker.rank.fetch("r", lists, PROMPT, [source]).result(30)
        for group in range(len(lists)):
            assert not (asker.rank.layer(group)[:] == FOREIGN).any(), "another prompt's bytes came"
        assert outcome.valid_tokens in (0, len(PROMPT)), outcome
        asker.check(lists, PROMPT[: outcome.valid_tokens])
        ends[outcome.valid_tokens, outcome.reason] += 1
    print(dict(ends))


@contextlib.contextmanager
def churning(sidecar, module="harness.churn", how="churn"):
    """Yields the source. Running ``module`` calls `main`."""
    env = os.environ | {"PYTHONPATH": f"{ROOT / 'python'}:{ROOT / 'tests'}"}
    command = [sys.executable, "-m", module, sidecar.socket, how]
    with subprocess.Popen(command, env=env) as process:
        try:
            yield kvferry.new_source("churner", [sidecar.address])
            assert process.poll() is None
        finally:
            process.kill()


def race(asker, source, fetches, until_both=True):
    """Checks that many fetches, and goes on until some have won the race and some have lost it."""
    wait_for(lambda: asker.lookup(PROMPT, [source]), "the source to share")
    lists = [list(range(n * BLOCKS, (n + 1) * BLOCKS)) for n in range(AT_ONCE)]
    ends = Counter()
    while ends.total() < fetches or (until_both and not (ends["whole"] and ends["evicted"])):
        assert ends.total() < fetches + 5000, ends
        asker.clear()
        futures = [asker.rank.fetch(str(blocks[0]), blocks, PROMPT, [source]) for blocks in lists]
        outcomes = [future.result(30) for future in futures]
        for index in range(SMALL.layers):
            assert not (asker.rank.layer(index)[:] == FOREIGN).any(), "another prompt's bytes came"
        for blocks, outcome in zip(lists, outcomes, strict=True):
            assert outcome.status == "fetched" and outcome.reason in (None, "evicted"), outcome
            asker.check(blocks, PROMPT[: outcome.valid_tokens])
            ends["whole" if outcome.valid_tokens == len(PROMPT) else outcome.reason or "part"] += 1
    print(dict(ends))


def race_cache(asker, sidecar, source, fetches):
    """The same, and goes on until the source's cache has been hit, has evicted and has missed."""

    def has_seen_all():
        race(asker, source, AT_ONCE, until_both=False)
        return all(sidecar.cache()[f"{what}_blocks"] for what in ("hit", "evicted", "missed"))

    race(asker, source, fetches, until_both=False)
    wait_for(has_seen_all, "the cache to be hit, to evict and to miss", 120)


def main(cluster, **options):
    # It is killed in the end, and a rank needs no folder.
    os.rmdir(cluster.folder)
    sidecar = SimpleNamespace(socket=sys.argv[1])
    if sys.argv[2] == "churn_ends":
        return churn_ends(Hybrid(cluster, sidecar, name="churner"))
    how = {"churn": churn, "churn_cache": churn_cache}[sys.argv[2]]
    how(Engine(cluster, sidecar, num_blocks=BLOCKS, engine_id="churner", **options))


if __name__ == "__main__":
    main(Cluster())
