"""A fleet is rolled to new weights, one engine at a time, under traffic with reuse."""

import itertools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from rig import tiny
from rig.oracle import Oracle
from rig.prompts import tokens_of
from rig.reusing import Reusing, new_prompt
from rig.rivals import update_in_place

from harness import wait_for

ROLES = {"p0": "kv_producer", "d0": "kv_consumer", "p1": "kv_producer", "d1": "kv_consumer"}
CHATS, TURNS = 3, 4


class Rolling(Reusing):
    """Two engines in each role, all started from one path, and a router's part."""

    def __init__(self, stack, folder):
        super().__init__(stack, folder)
        self.checkpoints = [tiny.save("dense", folder / str(n), seed=n) for n in range(3)]
        self.oracles = list(map(Oracle, self.checkpoints))
        self._current, self._lock = folder / "current", threading.Lock()
        self._current.symlink_to(self.checkpoints[0])
        self._ready, self._busy = set(ROLES), Counter()
        #: By engine, the checkpoints that it may answer with now.
        self._has = dict.fromkeys(ROLES, (0,))
        #: Each request's prompt and answer, and the checkpoints that its decode engine had.
        self.served = []
        for name, role in ROLES.items():
            self.engine(name, self._current, role, "recompute", skip_tokenizer_init=True)
        self.wait_ready()

    def by_restart(self, name, version):
        self._current.unlink()
        self._current.symlink_to(self.checkpoints[version])
        with self._lock:
            self._ready.remove(name)
        wait_for(lambda: not self._busy[name], f"{name}'s requests to end")
        self.engines[name].restart()
        self._has[name] = (version,)
        self._ready.add(name)

    def in_place(self, name, version):
        """The router goes on sending it requests."""
        self._has[name] += (version,)
        update_in_place(self.engines[name], self.checkpoints[version])
        self._has[name] = (version,)

    def serve(self, prompt, rng):
        with self._lock:
            ready = sorted(self._ready)
            prefill, decode = (rng.choice([n for n in ready if n[0] == role]) for role in "pd")
            self._busy.update((prefill, decode))
        ticket, had = self.engines[prefill].prefill(prompt), self._has[decode]
        answer = self.engines[decode].complete(prompt, ticket, max_tokens=40)
        self.served.append((prompt, answer, {*had, *self._has[decode]}))
        with self._lock:
            self._busy.subtract((prefill, decode))
        return tokens_of(answer)

    @contextmanager
    def traffic(self):
        """Gives a function that waits for some more answers."""
        stop, system = threading.Event(), new_prompt(96)

        def chat(seed):
            rng, history = random.Random(seed), system
            for turn in itertools.cycle(range(TURNS)):
                history = (history if turn else system) + new_prompt(20)
                history = history + self.serve(history, rng)
                # The pause leaves the cores to an engine that is starting.
                if stop.wait(0 if len(self._ready) == len(ROLES) else 1):
                    return

        def some(count=2 * CHATS * TURNS):
            goal = len(self.served) + count
            failed = lambda: any(one.done() for one in chats)  # noqa: E731
            wait_for(lambda: len(self.served) >= goal or failed(), "answers", timeout=300)

        with ThreadPoolExecutor(CHATS) as pool:
            chats = [pool.submit(chat, seed) for seed in range(CHATS)]
            try:
                yield some
            finally:
                stop.set()
            for one in chats:
                one.result()


@pytest.mark.parametrize(("way", "version"), [("by_restart", 1), ("in_place", 2)])
def test_no_request_fails_and_each_answer_is_its_own_engines(stage, way, version):
    fleet = stage(Rolling)

    def ends():
        outcomes = (one for e in fleet.engines.values() for one in e.sidecar.status()["recent"])
        return {(o["ended_unix_ms"], o["request_id"]): o["reason"] or o["status"] for o in outcomes}

    during = {}
    with fleet.traffic() as some:
        some()
        for name in ROLES:
            getattr(fleet, way)(name, version)
            some()
            during |= ends()
        some()
    assert "incompatible" in during.values()

    fleet.wait_idle()
    before = ends()
    with fleet.traffic() as some:
        some()
    assert {end for key, end in ends().items() if key not in before} == {"loaded", "fetched"}
    fleet.wait_idle()
    served, fleet.served = fleet.served, []
    errors = [min(fleet.oracles[one].error(*asked) for one in had) for *asked, had in served]
    assert max(errors) < 1e-3
    assert fleet.oracles[version - 1].error(*served[-1][:2]) > 0.1
