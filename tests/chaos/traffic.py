"""The router: it keeps requests flowing between every pair of engines, and tallies their ends."""

import contextlib
import multiprocessing
import os
import threading
import time
import traceback
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait

import kvferry
from chaos import engine
from chaos.engine import BLOCK, MOST_TOKENS, Job

# Forking from a process that has the imports makes a restart cost milliseconds.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["chaos.engine", "chaos.run"])
#: Far beyond every timeout of the run, and any delay of a busy machine.
HANG_SECONDS = 90


class EngineProcess:
    def __init__(self, node, role, order, tp_size):
        self.node, self.name, self.tp_size = node, f"{role}-{node.index}", tp_size
        self._arguments = (node.sidecar.socket, self.name, role, order, node.has_cache, tp_size)
        self.pipe = self.process = None
        self.attached, self.audited = False, None

    def start(self):
        self.pipe, theirs = _processes.Pipe()
        self.process = _processes.Process(
            target=engine.main, args=(theirs, *self._arguments), daemon=True
        )
        self.process.start()
        theirs.close()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def tell(self, delay, method, argument):
        if self.attached:
            self.pipe.send((delay, method, argument))


@dataclass(eq=False)
class Request:
    job: Job
    lane: "Lane"
    #: When its load is submitted.
    begins: float
    #: Nothing but a fault should stop it.
    plain: bool
    #: One for each consumer rank, with its time.
    outcomes: list = field(default_factory=list)
    over: bool = False

    @property
    def loaded(self):
        return self.over and {outcome.status for outcome, _ in self.outcomes} == {"loaded"}


@dataclass(eq=False)
class Lane:
    """One request at a time, from one producer to one consumer."""

    producer: EngineProcess
    consumer: EngineProcess
    request: Request | None = None
    rests_until: float = 0
    #: When the latest request that loaded began.
    last_loaded: float = 0


class Traffic:
    def __init__(self, nodes, route, rng, paths_stay_open):
        self.route, self.rng = (route.transport, route.fabric), rng
        self.paths_stay_open = paths_stay_open
        self.engines = [one for node in nodes for one in (node.producer, node.consumer)]
        self.lanes = [
            Lane(source.producer, target.consumer)
            for source in nodes
            for target in nodes
            for _ in range(1 if source is target else 2)
        ]
        self.lock = threading.RLock()
        self.flowing, self.violation, self.counts = False, None, Counter()
        #: Every request that has begun since somebody last cleared this.
        self.recent = []
        #: The prompts that a cache may have.
        self.shared = deque(maxlen=24 * nodes[0].has_cache)
        for one in self.engines:
            one.start()
        threading.Thread(target=self._run, daemon=True).start()

    def until(self, condition, what):
        deadline = time.monotonic() + HANG_SECONDS
        while True:
            assert self.violation is None, self.violation
            if condition():
                return
            assert time.monotonic() < deadline, f"a hang: waited {HANG_SECONDS} s for {what}"
            time.sleep(0.02)

    def in_flight(self):
        with self.lock:
            return [lane.request for lane in self.lanes if lane.request]

    def kill(self, victim):
        with self.lock:
            victim.process.kill()
            victim.process.join()
            # What it said before it died still counts.
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._hear(victim, *victim.pipe.recv())
            victim.pipe, victim.attached = None, False
            for lane in self.lanes:
                if lane.consumer is victim and lane.request:
                    lane.request.over, lane.request = True, None

    def revive(self, victim):
        with self.lock:
            victim.start()

    def audit(self):
        number = time.monotonic()
        with self.lock:
            for one in self.engines:
                one.tell(0, "audit", number)
        for one in self.engines:
            self.until(lambda one=one: one.audited == number, f"{one.name} to get its blocks back")

    def _run(self):
        try:
            while True:
                pipes = {pipe: one for one in self.engines if (pipe := one.pipe)}
                ready = wait(pipes, 0.03)
                with self.lock:
                    for pipe in ready:
                        if pipes[pipe].pipe is pipe:
                            self._hear(pipes[pipe], *pipe.recv())
                    for lane in self.lanes:
                        rested = not lane.request and lane.rests_until < time.monotonic()
                        if self.flowing and rested and lane.consumer.attached:
                            self._begin(lane)
        except Exception:
            self.violation = self.violation or f"an engine died:\n{traceback.format_exc()}"

    def _hear(self, sender, kind, *details):
        if kind == "violation":
            self.violation = self.violation or f"{sender.name}: {details[0]}"
        elif kind == "attached":
            sender.attached = True
        elif kind == "audited":
            sender.audited = details[0]
        elif kind == "released":
            self.counts[f"lease {details[0]}"] += 1
            if self.paths_stay_open and details[0] == "expired":
                self.violation = f"a lease of {sender.name} expired although a path was open"
        else:
            self._end(*details)

    def _end(self, request_id, outcome, when):
        (request,) = (one for one in self.in_flight() if one.job.id == request_id)
        job, lane = request.job, request.lane
        request.outcomes.append((outcome, when))
        is_fetch = outcome.status == "fetched"
        end = outcome.reason or (
            "miss" if is_fetch and not outcome.valid_tokens else outcome.status
        )
        self.counts[f"{'fetch' if is_fetch else 'load'} {end}"] += 1
        self.counts["tokens checked"] += outcome.valid_tokens
        self.counts["intact prefixes"] += job.cached < outcome.valid_tokens < job.tokens
        local = lane.producer.node is lane.consumer.node
        route = ("local", "memory") if local else self.route
        if not is_fetch and outcome.transport and (outcome.transport, outcome.fabric) != route:
            self.violation = f"a load that should go by {route} ended as {outcome}"
        if self.paths_stay_open and request.plain and outcome.status != "loaded":
            self.violation = f"{job.id} failed although a path was open: {outcome}"
        if len(request.outcomes) < lane.consumer.tp_size:
            return
        request.over, lane.request = True, None
        lane.rests_until = time.monotonic() + (0.05 if request.loaded and not local else 0.25)
        if request.loaded:
            lane.last_loaded = request.begins
            if self.rng.random() < 0.05:
                self._load(lane, replace(job, id=f"{job.id}-replay", must_fail=True), 0, False)

    def _begin(self, lane):
        rng, producer, consumer = self.rng, lane.producer, lane.consumer
        self.counts["requests"] += 1
        tokens = rng.randint(1, MOST_TOKENS)
        addresses = [producer.node.sidecar.address] * producer.tp_size
        cuts = sorted(rng.randrange(0, tokens, BLOCK) for _ in range(rng.choice([0, 0, 1, 4])))
        job = Job(
            id=f"r{self.counts['requests']}",
            ticket=kvferry.new_ticket(producer.name, addresses, tokens),
            key=rng.getrandbits(64),
            tokens=tokens,
            steps=(*cuts, tokens),
            waits=self.paths_stay_open,
            cached=rng.choice([0, 0, 0, rng.randrange(tokens)]),
        )
        if self.shared and rng.random() < 0.5:
            return self._fetch(lane, replace(job, cached=0))
        self.shared.append(job)
        producer.tell(rng.choice([0, 0, 0.03]), "offer", job)
        twist = rng.choice(["cancel", "release", "foreign", "hold", *[None] * 12])
        delay = 0.15 if twist == "hold" else rng.choice([0, 0.01])
        if twist == "hold":
            consumer.tell(0, "hold", job)
        elif twist == "foreign":
            # Such a load leaves the lease alone, so its owner gives it up.
            if self.paths_stay_open:
                producer.tell(0.2, "release", job)
            job = replace(job, key=rng.getrandbits(64), must_fail=True)
        self._load(lane, job, delay, twist in (None, "hold") and producer.attached)
        if twist == "cancel":
            consumer.tell(delay + rng.uniform(0, 0.2), "cancel", job)
        elif twist == "release":
            rng.choice([producer, consumer]).tell(rng.uniform(0, 0.2), "release", job)

    def _fetch(self, lane, job):
        """Fetches more or less of an earlier prompt, or one that is shared for a moment."""
        if self.rng.random() < 0.5:
            job = replace(job, key=self.rng.choice(self.shared).key)
        else:
            lane.producer.tell(0, "flash", job)
        lane.request = Request(job, lane, time.monotonic(), False)
        lane.consumer.tell(0.02, "fetch", job)

    def _load(self, lane, job, delay, plain):
        lane.request = Request(job, lane, time.monotonic() + delay, plain)
        self.recent.append(lane.request)
        lane.consumer.tell(delay, "load", job)
