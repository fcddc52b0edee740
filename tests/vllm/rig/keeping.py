"""Prefill and decode with caches, on a tiny model, beside an engine that has no connector."""

from harness import free_port, wait_for
from harness.fleet import fleet
from rig import tiny
from rig.engine import kvferry_config
from rig.fleet import EXTENDED, LONG_TTL, NO_WORKER_PROCESS, PATIENT, UNCOMPILED, Fleet
from rig.prompts import tokens_of
from rig.reusing import BLOCK, check_same, new_prompt

#: Few enough that one long prompt pushes everything else out of an engine.
BLOCKS = 34
FLAGS = {"dtype": "float32", "block_size": BLOCK, "max_model_len": 32 * BLOCK}
FLAGS |= {"num_gpu_blocks_override": BLOCKS, "kv_cache_memory_bytes": 16 << 20}
FLAGS |= {"skip_tokenizer_init": True}
ENV = EXTENDED | UNCOMPILED | NO_WORKER_PROCESS


class Keeping(Fleet):
    def __init__(self, stack, folder):
        super().__init__(stack, folder)
        model, self.events = tiny.save("dense", folder / "model"), f"tcp://127.0.0.1:{free_port()}"
        sidecars = fleet(self.cluster, 2, cache_size="64MiB", lease_ttl=LONG_TTL, **PATIENT)
        parts = ("prefill", "kv_producer", {}), ("decode", "kv_consumer", {"events": self.events})
        for (name, role, extra), sidecar in zip(parts, sidecars, strict=True):
            config = kvferry_config(role, sidecar.socket, reuse=True, reuse_min_tokens=1, **extra)
            self.add(name, model, ENV, kv_transfer_config=config, **FLAGS).sidecar = sidecar
        self.prefill, self.decode = self.pair = list(self.engines.values())
        self.single = self.add("single", model, ENV, **FLAGS)
        self.wait_ready()

    def wait_kept(self):
        """A request's last block is shared a step after its reply, and this request comes later."""
        for engine in self.pair:
            engine.complete(new_prompt(2), max_tokens=2)
            wait_for(lambda e=engine: not e.sidecar.cache()["waiting_blocks"], "the copies")

    def computes(self, engine, prompt, send):
        """The answer to ``send``, checked against a single engine's, and the tokens computed."""
        total = "prompt_tokens_total"
        before, computed = engine.metric(total), engine.computed()
        answer = send(prompt)
        wait_for(lambda: engine.metric(total) >= before + len(prompt), "the metrics")
        check_same(answer, self.single.complete(prompt, max_tokens=len(tokens_of(answer))))
        return answer, engine.computed() - computed

    def turn(self, history, new=40, generated=70):
        """A chat's next turn, through vllm-router. It returns the history after that."""
        prompt = history + new_prompt(new)
        with self.router(self.prefill, self.decode) as router:
            answer, computed = self.computes(
                self.prefill, prompt, lambda prompt: router.complete(prompt, max_tokens=generated)
            )
        assert new <= computed <= new + BLOCK, f"{computed} tokens were computed"
        self.wait_kept()
        return prompt + tokens_of(answer)
