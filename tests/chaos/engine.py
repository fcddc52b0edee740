"""An engine process that trusts nothing: it checks every byte, and reuses blocks at once.

A producer poisons blocks the moment that it gets them back, and those that it has not yet
computed. A consumer covers blocks with a canary the moment that a load ends, and looks at the
canary again before it reuses them.
"""

import heapq
import itertools
import logging
import threading
import time
import traceback
from collections import deque
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import kvferry

LAYERS, HEADS, BLOCK, WORDS = 2, 2, 16, 32
MOST_TOKENS = 1536
NUM_BLOCKS = 768
CANARY, POISON = np.uint64(0xCACACACACACACACA), np.uint64(0xDEADDEADDEADDEAD)
# [layer, block, head, token, word]. A prompt's pages are these, XORed with its key.
BASE = np.random.default_rng(0).integers(
    0, 1 << 64, (LAYERS, MOST_TOKENS // BLOCK, HEADS, BLOCK, WORDS), np.uint64
)


@dataclass(frozen=True)
class Job:
    """One request, as one engine is told of it."""

    id: str
    ticket: dict
    #: Stands for the prompt, and decides its pages.
    key: int
    tokens: int
    #: The producer's: the tokens that are ready at each step of prefill.
    steps: tuple = ()
    #: Whether a producer with no free blocks waits for some, or gives the ticket up.
    waits: bool = False
    #: The consumer's.
    cached: int = 0
    must_fail: bool = False

    @property
    def token_ids(self):
        return np.full(self.tokens, self.key >> 1)


def _blocks(tokens):
    return -(-tokens // BLOCK)


class Shard:
    """One rank, with its pool."""

    def __init__(self, socket, name, role, order, reuse, tp_rank, tp_size):
        layout = kvferry.Layout(LAYERS, HEADS, BLOCK, WORDS * 8, "raw", order, tp_rank, tp_size)
        self.rank = kvferry.attach(
            socket,
            engine_id=name,
            role=role,
            model="chaos",
            layout=layout,
            num_blocks=NUM_BLOCKS,
            on_load_failure="recompute",
            reuse=reuse,
            timeout=120,
        )
        self.reuse = reuse
        self.layers = [self.rank.layer(index).view(np.uint64) for index in range(LAYERS)]
        self.heads = slice(tp_rank * HEADS // tp_size, (tp_rank + 1) * HEADS // tp_size)
        self.blank = POISON if role == "kv_producer" else CANARY
        self.free = deque()
        #: The blocks that are lent to the sidecar, by request id.
        self.lent = {}
        self.give_back(np.random.default_rng(tp_rank).permutation(NUM_BLOCKS).tolist())

    def take(self, job):
        blocks = self.lent[job.id] = [self.free.popleft() for _ in range(_blocks(job.tokens))]
        self.check_blank(blocks, "a late write: a free block lost its canary")
        return blocks

    def share(self, job, blocks):
        if self.reuse:
            self.rank.share(blocks, job.token_ids)

    def give_back(self, blocks):
        if self.reuse:
            self.rank.evict(blocks)
        for layer in self.layers:
            layer[blocks] = self.blank
        self.free.extend(blocks)

    def check_blank(self, blocks, what):
        assert all((layer[blocks] == self.blank).all() for layer in self.layers), what

    def pages(self, job, layer, part):
        return BASE[layer, part, self.heads] ^ np.uint64(job.key)

    def cache(self, job, blocks):
        """Writes a consumer's cached tokens, as bytes that no producer has."""
        for index, layer in enumerate(self.layers):
            layer[blocks] = self.as_cached(job, index, layer[blocks])

    def as_cached(self, job, layer, pages):
        """The first of a prompt's pages, with `cache`'s bytes in place of its cached tokens."""
        cached = np.arange(len(pages) * BLOCK).reshape(-1, 1, BLOCK, 1) < job.cached
        return np.where(cached, ~self.pages(job, layer, slice(len(pages))), pages)

    def check(self, job, blocks, outcome):
        what = f"{job} ended as {outcome}"
        valid = outcome.valid_tokens
        assert job.cached <= valid <= job.tokens, f"impossible valid_tokens: {what}"
        if outcome.status != "fetched":
            assert (outcome.status == "loaded") == (valid == job.tokens), f"a wrong status: {what}"
            assert (outcome.status == "recompute") == bool(outcome.reason), f"no cause: {what}"
        assert valid == job.cached or not job.must_fail, f"a foreign or spent ticket loaded: {what}"
        assert valid == job.cached or (outcome.transport and outcome.fabric), f"no route: {what}"
        part = slice(_blocks(valid))
        for index, layer in enumerate(self.layers):
            got, expected = layer[blocks], self.as_cached(job, index, self.pages(job, index, part))
            if job.must_fail:
                blank = self.as_cached(job, index, np.full_like(got, self.blank))
                assert np.array_equal(got, blank), f"a foreign or spent ticket wrote: {what}"
            if valid % BLOCK:
                # Only a whole load zeroes the rest of its last block.
                rest = np.s_[:, valid % BLOCK :]
                expected[-1][rest] = 0 if valid == job.tokens else got[part][-1][rest]
            assert np.array_equal(got[part], expected), f"wrong bytes: {what}"


class Engine:
    """Does what the router's messages say. Each names a method."""

    def __init__(self, pipe, socket, name, role, order, reuse, tp_size):
        self.pipe, self.lock = pipe, threading.RLock()
        ranks = range(tp_size)
        self.shards = [Shard(socket, name, role, order, reuse, n, tp_size) for n in ranks]
        self.producing = role == "kv_producer"
        self.timers, self.order = [], itertools.count()

    def run(self):
        while True:
            busy = self.timers or (self.producing and any(shard.lent for shard in self.shards))
            message = self.pipe.recv() if self.pipe.poll(0.005 if busy else None) else None
            with self.lock:
                if message:
                    delay, method, *arguments = message
                    self.later(delay, partial(getattr(self, method), *arguments))
                self.collect()
                while self.timers and self.timers[0][0] <= time.monotonic():
                    heapq.heappop(self.timers)[2]()

    def later(self, delay, action):
        heapq.heappush(self.timers, (time.monotonic() + delay, next(self.order), action))

    def collect(self):
        for shard in self.shards:
            for end in shard.rank.poll_released():
                assert end.request_id in shard.lent, f"a lease ended twice: {end}"
                shard.give_back(shard.lent.pop(end.request_id))
                self.pipe.send(("released", end.cause))

    def offer(self, job):
        if any(len(shard.free) < _blocks(job.tokens) for shard in self.shards):
            return self.later(0.02, partial(self.offer, job)) if job.waits else self.release(job)
        for shard in self.shards:
            shard.take(job)
            self.prefill(shard, job, 0)

    def prefill(self, shard, job, step):
        if (blocks := shard.lent.get(job.id)) is None:
            return
        ready = job.steps[step]
        part = slice(_blocks(job.steps[step - 1]) if step else 0, _blocks(ready))
        for index, layer in enumerate(shard.layers):
            layer[blocks[part]] = shard.pages(job, index, part)
        if step == 0:
            shard.rank.offer(job.id, job.ticket, blocks, job.token_ids, ready_tokens=ready)
        else:
            shard.rank.extend(job.id, blocks, ready)
        if ready < job.tokens:
            self.later(0.04, partial(self.prefill, shard, job, step + 1))
        else:
            shard.share(job, blocks)

    def flash(self, job):
        """Shares a prompt, and poisons it about when its sidecar is copying it."""
        for shard in self.shards:
            if len(shard.free) >= _blocks(job.tokens):
                blocks = shard.take(job)
                for index, layer in enumerate(shard.layers):
                    layer[blocks] = shard.pages(job, index, slice(len(blocks)))
                shard.share(job, blocks)
                time.sleep(job.key % 2000 * 1e-6)
                shard.give_back(shard.lent.pop(job.id))

    def fetch(self, job):
        for shard in self.shards:
            future = shard.rank.fetch(job.id, shard.take(job), job.token_ids)
            future.add_done_callback(partial(self.loaded, shard, job))

    def hold(self, job):
        for shard in self.shards:
            shard.rank.hold(job.id, job.ticket, job.token_ids)

    def load(self, job):
        for shard in self.shards:
            blocks = shard.take(job)
            shard.cache(job, blocks[: _blocks(job.cached)])
            # A spent ticket must bring nothing, so it is given nothing to fetch instead.
            arguments = job.id, job.ticket, blocks, job.token_ids, b"", job.cached
            future = shard.rank.load(*arguments, or_fetch=([], b""))
            future.add_done_callback(partial(self.loaded, shard, job))

    def loaded(self, shard, job, future):
        """Runs on the client's thread, so that the canary is there as soon as it can be."""
        now = time.monotonic()
        with self.lock:
            try:
                blocks = shard.lent.pop(job.id)
                shard.check(job, blocks, future.result())
                if shard.reuse and not job.cached:
                    shard.share(replace(job, tokens=future.result().valid_tokens), blocks)
                    time.sleep(job.key % 2000 * 1e-6)
                shard.give_back(blocks)
                self.pipe.send(("outcome", job.id, future.result(), now))
            except Exception:
                self.pipe.send(("violation", traceback.format_exc()))

    def cancel(self, job):
        for shard in self.shards:
            shard.rank.cancel(job.id)

    def release(self, job):
        self.shards[0].rank.release(job.ticket)

    def audit(self, number):
        """Answers once the engine is attached, and has all its blocks back untouched."""
        if self.timers or any(shard.lent or not shard.rank.attached for shard in self.shards):
            return self.later(0.02, partial(self.audit, number))
        for shard in self.shards:
            shard.check_blank(slice(None), "a late write: a free block lost its canary")
        self.pipe.send(("audited", number))


def main(pipe, *arguments):
    logging.getLogger("kvferry").setLevel(logging.ERROR)
    try:
        engine = Engine(pipe, *arguments)
        pipe.send(("attached",))
        engine.run()
    except EOFError:
        pass
    except Exception:
        pipe.send(("violation", traceback.format_exc()))
