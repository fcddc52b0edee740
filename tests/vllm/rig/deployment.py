"""Prefill, decode and vllm-router as the README starts them, with either connector."""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import httpx

from harness import BINARY, wait_for
from rig import tiny
from rig.engine import SMOL, Engine, Router, stock_config
from rig.fleet import EXTENDED, LONG_TTL, NO_WORKER_PROCESS, UNCOMPILED

#: Of prefill's steps, so that a prompt takes several.
CHUNK = 64
#: Far below any timeout that either connector could wait out here.
PATIENCE = 25
_WORDS = [
    "red",
    "green",
    "blue",
    "stone",
    "river",
    "cloud",
    "apple",
    "seven",
    "north",
    "quiet",
    "ladder",
    "window",
]
#: The fields in which the routes put what was generated.
_GENERATED = ("text", "content", "delta", "token_ids")


def save_models(folder):
    """Two checkpoints of a tiny Llama that can chat, and an adapter for it."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    for seed, name in enumerate(("first", "second")):
        tokenizer.save_pretrained(
            tiny.save("dense", folder / name, seed, vocab_size=len(tokenizer))
        )
    tiny.save_lora(folder / "adapter", "model.layers.0.self_attn", heads=2)
    return folder


def text(seed, words=150):
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def generated(value, is_generated=False):
    """All that a reply says, without its ids, times and counts."""
    if isinstance(value, dict):
        return [
            one
            for key, inner in value.items()
            if key != "type"
            for one in generated(inner, key in _GENERATED)
        ]
    if isinstance(value, list):
        return [one for inner in value for one in generated(inner, is_generated)]
    return [str(value)] if is_generated and value is not None else []


def read(response):
    """The status, and what was generated. An error in a stream counts as a status."""
    if not response.is_success:
        return response.status_code, ""
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")]
    events = [json.loads(line) for line in lines or [response.text or "{}"]]
    if any(isinstance(one, dict) and one.get("error") for one in events):
        return "error", ""
    by_choice = {}
    for event in events:
        for choice in event.get("choices") or [event]:
            by_choice.setdefault(choice.get("index") or 0, []).extend(generated(choice))
    return 200, ["".join(parts) for _, parts in sorted(by_choice.items())]


class Deployment:
    def __init__(self, stack, folder, models, is_stock):
        self.models, self.is_stock = models, is_stock
        self.threads = stack.enter_context(ThreadPoolExecutor(16))
        self.engines = [self._start(stack, folder, role) for role in ("kv_producer", "kv_consumer")]
        self.prefill, self.decode = self.engines
        for engine in self.engines:
            engine.wait_ready()
        self.router = Router([self.prefill], self.decode, folder / "router.log")
        stack.callback(self.router.kill)
        self.router.wait_ready()
        # The router overlaps only once it has had a reply, and first requests are slow.
        assert self.complete("a first request", timeout=300)[0] == 200

    def _start(self, stack, folder, role):
        config, env, under = {"kv_connector": "KvFerryConnector", "kv_role": role}, {}, []
        if self.is_stock:
            config, env = stock_config(role)
        else:
            under = [str(BINARY), "run", "--lease-ttl", LONG_TTL, "--drain-timeout", LONG_TTL, "--"]
        flags = {"dtype": "float32", "block_size": 32, "kv_cache_memory_bytes": 8 << 20}
        flags |= {"enable_lora": True, "enable_scale_out": True}
        flags["worker_extension_cls"] = "rig.extension.Extension"
        if role == "kv_producer":
            flags |= {"max_num_batched_tokens": CHUNK, "max_num_seqs": 2, "max_model_len": 1024}
        # Ours must stop gently even where vLLM itself would abort its requests.
        if self.is_stock or role == "kv_producer":
            flags["shutdown_timeout"] = 60
        env |= EXTENDED | NO_WORKER_PROCESS | UNCOMPILED | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        log = folder / f"{role}.log"
        engine = Engine(self.models / "first", log, env, under, kv_transfer_config=config, **flags)
        stack.callback(engine.kill)
        return engine

    def post(self, path, body, timeout=PATIENCE):
        try:
            return read(self.router.http.post(path, json=body, timeout=timeout))
        except httpx.TransportError as error:
            return type(error).__name__, ""

    def complete(self, prompt, timeout=PATIENCE, **fields):
        body = {"model": "model", "prompt": prompt, "max_tokens": 8, "temperature": 0}
        return self.post("/v1/completions", body | {"ignore_eos": True} | fields, timeout)

    def control(self, engine, path, **body):
        try:
            return engine.http.post(path, json=body or None, timeout=PATIENCE).status_code
        except httpx.TimeoutException:
            return "no return"

    def both(self, path, **body):
        return [self.control(engine, path, **body) for engine in self.engines]

    @contextlib.contextmanager
    def slowed(self, engine, seconds):
        engine.call_workers("dawdle", str(seconds))
        yield
        engine.call_workers("dawdle", "0")

    def send(self, prompt, **fields):
        return self.threads.submit(self.complete, prompt, 2 * PATIENCE, **fields)

    def wait_unpinned(self):
        for engine in self.engines:
            if engine.process.poll() is None:
                free = lambda engine=engine: not engine.metric("kv_cache_usage_perc")  # noqa: E731
                wait_for(free, "every block to be free", PATIENCE)
