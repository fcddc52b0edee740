"""Engine processes, and their ranks in the shape that the harness expects."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from types import SimpleNamespace

import numpy as np

import kvferry
from harness import CANARY, ROOT, Cluster, scattered, wait_for

_ids = itertools.count(1)
ROLES = ("kv_producer", "kv_consumer")


class EngineError(Exception):
    pass


class Engine:
    """Calling any other attribute calls that method of gpu.engine.Engine, in the process."""

    def __init__(self, env=None):
        python = ROOT / ".venv-gpu/bin/python"
        paths = [ROOT / "python", ROOT / "tests", os.environ.get("PYTHONPATH", ROOT / "tests")]
        ours = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OPENBLAS_NUM_THREADS": "1"}
        env = os.environ | ours | (env or {})
        self.connection, theirs = Pipe()
        self.log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.owes_answer = False
        with theirs:
            self.process = subprocess.Popen(
                [
                    python if python.exists() else sys.executable,
                    "-m",
                    "gpu.engine",
                    str(theirs.fileno()),
                ],
                env=env,
                pass_fds=[theirs.fileno()],
                stdout=self.log,
                stderr=self.log,
            )

    def __getattr__(self, method):
        def call(*arguments, **options):
            self.begin(method, *arguments, **options)
            return self.end()

        return call

    def begin(self, method, /, *arguments, **options):
        self.owes_answer = True
        self.connection.send((method, arguments, options))

    def has_answered(self):
        return self.connection.poll()

    def end(self, timeout=80):
        assert self.connection.poll(timeout), f"the engine did not answer in {timeout} s"
        error, result = self.connection.recv()
        self.owes_answer = False
        if error:
            raise EngineError(error)
        return result

    def kill(self):
        self.process.kill()
        self.process.wait()

    def print_log(self):
        self.log.seek(0)
        if text := self.log.read():
            print(f"--- engine {self.process.pid}\n{text[-5000:]}")
        self.log.seek(0)
        self.log.truncate()


class Engines(dict):
    """Engines by name. torch is slow to start, so they serve one case after another."""

    def __missing__(self, name):
        return self.setdefault(name, Engine())

    def start(self):
        """Starts those that most cases use, so that they import torch side by side."""
        self.update({role: Engine() for role in ROLES if role not in self})

    def reset(self):
        """Replaces any that a case has killed, or left stuck."""
        for name, engine in list(self.items()):
            try:
                assert not engine.owes_answer
                engine.begin("reset")
                engine.end(20)
            except Exception:
                self.pop(name).kill()
            engine.print_log()
        self.start()


class Layer:
    def __init__(self, rank, index):
        self.rank, self.index = rank, index

    @property
    def shape(self):
        return self.rank.shape(self.index)

    def __getitem__(self, blocks):
        return self.rank.read(self.index, blocks)

    def __setitem__(self, blocks, value):
        self.rank.write(self.index, blocks, value)


class Rank:
    """Calling any other attribute calls that method of gpu.engine.Pool, or else of the client."""

    def __init__(self, engine, sidecar, device, layout, num_blocks, misalign, role, **options):
        self.engine, self.sidecar, self.layout = engine, sidecar, layout
        options = {"engine_id": f"gpu-{next(_ids)}", "role": role, "model": "test-model"} | options
        self.num_blocks, self.engine_id = num_blocks, options["engine_id"]
        self.index = engine.attach(device, sidecar.socket, layout, num_blocks, misalign, **options)
        self.address = engine.pool(self.index, "address")

    def __getattr__(self, method):
        of_client = method in ("offer", "cancel", "poll_released", "share", "evict")
        path = ("client", method) if of_client else (method,)
        return lambda *given, **options: self.engine.pool(self.index, *path, *given, **options)

    def layer(self, index):
        return Layer(self, index)

    def load(self, **options):
        self.engine.pool(self.index, "load", **options)
        return SimpleNamespace(result=lambda timeout: self.result(options["request_id"], timeout))

    def fetch(self, request_id, *arguments):
        self.engine.pool(self.index, "fetch", request_id, *arguments)
        return SimpleNamespace(result=lambda timeout: self.result(request_id, timeout))

    def lookup(self, *arguments):
        return SimpleNamespace(result=lambda _: self.engine.pool(self.index, "lookup", *arguments))


class Rig(Cluster):
    """``gpu`` is the device under test: a GPU, or in a rehearsal the stand-in's or "host"."""

    def __init__(self, engines, gpu, is_rehearsal):
        super().__init__()
        self.engines, self.gpu, self.is_rehearsal = engines, gpu, is_rehearsal

    def ends(self, transport, **options):
        """The producer's sidecar and the consumer's."""
        if transport == "local":
            return (self.sidecar(transport="tcp", **options),) * 2
        return tuple(self.sidecar(transport=transport, **options) for _ in range(2))

    def rank(self, sidecar, role, layout, num_blocks=64, device=None, misalign=0, **options):
        """``memory`` among the options is as for `gpu.devices.Gpu.attach`.

        ``process`` names the engine process, if that is not the role's own.
        """
        place = self.engines[options.pop("process", role)], sidecar, device or self.gpu
        return Rank(*place, layout, num_blocks, misalign, role, **{"memory": "malloc"} | options)

    def ranks_on(self, ends, layout, num_blocks=64, devices=(None, None), **options):
        places = zip(ends, ROLES, devices, strict=True)
        return [
            self.rank(end, role, layout, num_blocks, device, **options)
            for end, role, device in places
        ]

    @contextlib.contextmanager
    def engine_with(self, role, env):
        """Meanwhile, that role's engine is a new one with this environment."""
        usual, self.engines[role] = self.engines[role], Engine(env)
        try:
            yield
        finally:
            special, self.engines[role] = self.engines[role], usual
            special.kill()
            special.print_log()

    @contextlib.contextmanager
    def busy(self, is_busy=True):
        """Meanwhile, another process runs matmuls on the GPU."""
        if is_busy:
            self.engines["compute"].start_matmuls(self.gpu)
        yield
        if is_busy:
            self.engines["compute"].stop_matmuls()

    def free_bytes(self):
        return self.engines["kv_producer"].free_bytes(self.gpu)

    def bulk(self, ends, page_bytes, size=None, rehearsed=32 << 20, **options):
        """Pools of about ``size`` bytes, or ``rehearsed`` in a rehearsal, or less on a small GPU.

        By default, enough that a load far outlasts the messages that start and end it.
        """
        size = size or (8 << 30 if ends[0] is ends[1] else 1 << 30)
        if self.is_rehearsal:
            size = rehearsed
        size = min(size, self.free_bytes() // 5)
        layout = kvferry.Layout(
            layers=128, heads=1, block_tokens=16, cell_bytes=page_bytes // 16, format="bfloat16"
        )
        return Bulk(*self.ranks_on(ends, layout, max(1, size // (128 * page_bytes)), **options))

    def close(self):
        try:
            super().close()
        finally:
            self.engines.reset()


class Bulk:
    """Loads of one whole pool into another, with both sides' blocks shuffled."""

    def __init__(self, producer, consumer):
        self.producer, self.consumer, count = producer, consumer, producer.num_blocks
        self.source, self.target = (np.array(scattered(count, count, seed)) for seed in (1, 2))
        self.token_ids = np.arange(count * producer.layout.block_tokens)
        self.bytes = producer.layout.pool(count).region_bytes()[0]
        producer.stamp()

    def offer(self, wait=True, **options):
        """Returns the arguments of its load."""
        request_id, producer = f"request-{next(_ids)}", self.producer
        ticket = kvferry.new_ticket(producer.engine_id, [producer.address], len(self.token_ids))
        producer.offer(request_id, ticket, self.source, self.token_ids, **options)

        def is_leased():
            return any(
                one["request_id"] == request_id for one in producer.sidecar.status()["leases"]
            )

        if wait:
            wait_for(is_leased, "the lease")
        return {
            "request_id": request_id,
            "ticket": ticket,
            "block_ids": self.target,
            "token_ids": self.token_ids,
        }

    def load(self, wait=True):
        """One that must succeed. Returns its outcome and its seconds."""
        outcome, seconds = self.consumer.timed_load(**self.offer(wait))
        assert outcome.status == "loaded", outcome
        return outcome, seconds

    def interrupt(self, fault=None, part=0.0):
        """A load that meets ``fault`` once ``part`` of it has landed: see `interrupted_load`.

        Its last block is never made ready, so it cannot end first. Returns its outcome, and
        whether the fault came while ready blocks were still being copied.
        """
        ready = len(self.token_ids) - self.producer.layout.block_tokens
        # Either may land first, since one kernel's copies run in any order.
        marks = (self.target[int(part * len(self.target))], 0), (self.target[-2], -1)
        self.consumer.fill(CANARY)
        load = self.offer(ready_tokens=ready)
        outcome, was_copying = self.consumer.interrupted_load(CANARY, marks, fault, **load)
        assert outcome.valid_tokens <= ready, outcome
        return outcome, was_copying

    def has_arrived(self):
        return self.consumer.has_stamps(self.target, self.source)
