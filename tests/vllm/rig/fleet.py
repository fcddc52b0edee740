"""Sets of engines and sidecars that many tests share, since an engine is slow to start."""

import functools
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import ROOT, Cluster, wait_for
from rig import tiny
from rig.engine import SMOL, Engine, Router, completion, kvferry_config
from rig.prompts import logprobs, new_prompt, same_start

#: vLLM's block size on CPU.
BLOCK = 128
#: Longer than any wait here, so that no test can take an expiry for a release.
LONG_TTL = "5m"
#: A sidecar's flags, so that a busy machine does not turn a hit into a miss.
PATIENT = {"lookup_timeout": "1400ms"}
# Runs a one-rank engine's worker inside its core process, which starts sooner.
NO_WORKER_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
# vLLM otherwise compiles a helper for logprobs during the first request.
UNCOMPILED = {"TORCHDYNAMO_DISABLE": "1"}
EXTENDED = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": f"{ROOT}/python:{ROOT}/tests/vllm"}


class Fleet:
    def __init__(self, stack: ExitStack, folder: Path):
        self.cluster = stack.enter_context(Cluster())
        self.engines = {}
        self._stack, self._folder = stack, folder

    def add(self, name, model, env=None, **flags):
        engine = self.engines[name] = Engine(model, self._folder / f"{name}.log", env, **flags)
        self._stack.callback(engine.kill)
        return engine

    def wait_ready(self):
        for engine in self.engines.values():
            engine.wait_ready()

    def wait_idle(self):
        """No lease, load or slot is left, and every engine has all of its blocks back."""
        self.cluster.wait_idle()
        for name, engine in self.engines.items():
            wait_for(lambda e=engine: not e.metric("kv_cache_usage_perc"), f"{name}'s blocks")

    @contextmanager
    def router(self, prefill, decode):
        """``prefill`` is an engine, or a list of them."""
        prefills = prefill if isinstance(prefill, list) else [prefill]
        router = Router(prefills, decode, self._folder / "router.log")
        try:
            router.wait_ready()
            yield router
        finally:
            router.kill()

    @contextmanager
    def transferring(self, decode, tokens):
        """vLLM must count this many tokens as transferred during the block."""
        before = decode.transferred()
        yield
        wait_for(lambda: decode.transferred() - before >= tokens, f"{tokens} transferred tokens")
        assert decode.transferred() - before == tokens


class Tiny(Fleet):
    """Engines of unequal shapes for one tiny model, each with a sidecar and in both roles."""

    def __init__(self, stack, folder, kind, shapes, **flags):
        super().__init__(stack, folder)
        model = tiny.save(kind, folder / "model")
        for name, shape in shapes.items():
            sidecar = self.cluster.sidecar(lease_ttl=LONG_TTL)
            self.add(
                name,
                model,
                EXTENDED if shape else EXTENDED | NO_WORKER_PROCESS,
                kv_transfer_config=kvferry_config("kv_both", sidecar.socket, "fail"),
                skip_tokenizer_init=True,
                dtype="float32",
                max_num_batched_tokens=256,
                kv_cache_memory_bytes=32 << 20,
                worker_extension_cls="rig.extension.Extension",
                **shape | flags,
            )
        self.wait_ready()

    @classmethod
    def window(cls, stack, folder):
        shapes = {"tp1": {}, "tp2": {"tensor_parallel_size": 2}}
        shapes["pp2"] = {"pipeline_parallel_size": 2}
        fleet = cls(stack, folder, "window", shapes, block_size=32)
        fleet.engines["pp2"].call_workers("warm_up")
        return fleet

    @classmethod
    def state(cls, stack, folder):
        shapes = {"tp1": {}, "tp2": {"tensor_parallel_size": 2}}
        # vLLM for CPU cannot checkpoint a Mamba2 state.
        return cls(stack, folder, "state", shapes, no_enable_prefix_caching=True)


class Reference:
    """What an engine with no connector answers: at first, and then from its prefix cache."""

    def __init__(self, engine, prompt):
        self._run = lambda: logprobs(engine.complete(prompt))
        self.cold = self._run()

    @functools.cached_property
    def cached(self):
        return self._run()


class Smol(Fleet):
    """SmolLM2: two prefill engines, a decode engine for each policy, and one with no connector.

    They run in float32, since a CPU with no bfloat16 instructions is several times slower in that.
    """

    # Few enough that a test can fill a decode engine's batch, or its cache.
    _SEQUENCES, _BLOCKS = 4, 12

    def __init__(self, stack, folder):
        super().__init__(stack, folder)
        self.producer_sidecar = self.cluster.sidecar(start=False)
        self.consumer_sidecar = self.cluster.sidecar(start=False)
        self.proxy = self.cluster.proxy(self.producer_sidecar)
        self._usual = self.producer_sidecar.flags | {"advertise": self.proxy.address}
        self._usual |= {"transport": "nixl", "lease_ttl": LONG_TTL}

        def add(name, env, role, sidecar, policy=None, **flags):
            config = kvferry_config(role, sidecar.socket, policy, attach_timeout=600)
            return self.add(name, SMOL, env, dtype="float32", kv_transfer_config=config, **flags)

        self.prefill = add("prefill", None, "kv_producer", self.producer_sidecar)
        small = {"max_num_seqs": self._SEQUENCES, "num_gpu_blocks_override": self._BLOCKS}
        small |= {"max_model_len": 1024, "enable_logging_iteration_details": True}
        self.chunked = add(
            "chunked",
            EXTENDED | NO_WORKER_PROCESS,
            "kv_producer",
            self.producer_sidecar,
            **small | {"num_gpu_blocks_override": 8, "max_model_len": 7 * BLOCK},
            max_num_batched_tokens=BLOCK,
            no_scheduler_reserve_full_isl=True,
            worker_extension_cls="rig.extension.Extension",
        )
        consumer = "kv_consumer", self.consumer_sidecar
        self.decode = {
            "fail": add("fail", None, *consumer, **small),
            "recompute": add("recompute", NO_WORKER_PROCESS, *consumer, "recompute", **small),
        }
        self.single = self.add("single", SMOL, NO_WORKER_PROCESS, dtype="float32")
        for engine in (self.prefill, self.chunked, *self.decode.values()):
            engine.wait_for_log("kvferry: attaching")
        self.producer_sidecar.flags = self._usual
        self.producer_sidecar.start()
        self.consumer_sidecar.start()
        self.wait_ready()
        self._limit = folder / "limit"
        self._limit.write_text("")
        self.chunked.call_workers("obey", str(self._limit))

    def reset(self):
        """Undoes what a test did to the sidecars."""
        self.proxy.open()
        producer, consumer = self.producer_sidecar, self.consumer_sidecar
        if producer.flags != self._usual or producer.process.poll() is not None:
            self.restart_producer_sidecar()
        if consumer.process.poll() is not None:
            self.restart_consumer_sidecar()

    def restart_producer_sidecar(self, **flags):
        self.producer_sidecar.flags = self._usual | flags
        self._restart(self.producer_sidecar, ranks=2)

    def restart_consumer_sidecar(self):
        self._restart(self.consumer_sidecar, ranks=len(self.decode))

    def _restart(self, sidecar, ranks):
        sidecar.restart()
        wait_for(lambda: len(sidecar.status()["ranks"]) == ranks, "the ranks to attach again")

    def leases(self):
        return self.producer_sidecar.status()["leases"]

    def holds(self):
        return self.consumer_sidecar.status()["holds"]

    def reference(self, prompt, cached_first=0):
        if cached_first:
            self.single.complete(same_start(prompt, cached_first), max_tokens=1)
        return Reference(self.single, prompt)

    def agrees(self, prompt, answer):
        """Whether a single engine finds the answer's tokens about as likely as they were reported.

        This is for batches, whose shape changes how sums round.
        """
        reported = answer["choices"][0]["logprobs"]
        tokens = [int(token.removeprefix("token_id:")) for token in reported["tokens"]]
        echo = self.single.complete(prompt + tokens, max_tokens=1, echo=True, logprobs=0)
        actual = echo["choices"][0]["logprobs"]["token_logprobs"][len(prompt) : -1]
        pairs = zip(reported["token_logprobs"], actual, strict=True)
        return max(abs(ours - theirs) for ours, theirs in pairs) < 0.5

    def check_serves(self, decode):
        prompt = new_prompt(BLOCK + 1)
        with self.transferring(decode, len(prompt)):
            answer = decode.complete(prompt, self.prefill.prefill(prompt))
        assert logprobs(answer) == self.reference(prompt).cached

    @contextmanager
    def occupied(self, decode):
        """Fills a decode engine's batch, so that other requests queue."""
        body = completion(new_prompt(8), n=self._SEQUENCES, temperature=1, max_tokens=800)
        with decode.sending(body):
            wait_for(lambda: decode.metric("num_requests_running") == self._SEQUENCES)
            yield

    @contextmanager
    def stopping_at(self, position):
        """The chunked prefill engine waits inside the step that would compute this position."""
        self._limit.write_text(str(position))
        try:
            yield
        finally:
            self._limit.write_text("")

    @contextmanager
    def holding_back(self, prompt):
        """Gives a ticket whose load gets only the bytes that the test lets through."""
        self.restart_producer_sidecar(transport="tcp")
        ticket = self.prefill.prefill(prompt)
        self.proxy.allow(data=0)
        try:
            yield ticket
        finally:
            self.proxy.cut()

    def let_bytes_through(self, count=256 << 10):
        goal = self.proxy.passed["data"] + count
        self.proxy.allow(data=count)
        wait_for(lambda: self.proxy.passed["data"] >= goal, "the load to take some bytes")

    def let_a_block_through(self):
        while not any(one["valid_tokens"] for one in self.consumer_sidecar.status()["loads"]):
            self.let_bytes_through()
