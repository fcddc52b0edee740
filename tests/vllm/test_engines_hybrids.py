"""Reuse and the cache under real engines with windows or states, behind vllm-router.

Prefill has TP 2 and decode TP 1. Each answer is compared with that of an engine with no connector.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
from rig import tiny
from rig.engine import kvferry_config
from rig.fleet import EXTENDED, LONG_TTL, PATIENT, UNCOMPILED, Fleet
from rig.keeping import ENV, Keeping
from rig.prompts import tokens_of
from rig.reusing import new_prompt

from harness.fleet import fleet

#: vLLM widens a block until it has room for a state.
BLOCKS = {"window": 32, "state": 128}


class Hybrids(Keeping):
    def __init__(self, stack, folder, kind):
        Fleet.__init__(self, stack, folder)
        model, self.block = tiny.save(kind, folder / "model"), BLOCKS[kind]
        flags = {"dtype": "float32", "block_size": self.block, "kv_cache_memory_bytes": 32 << 20}
        flags |= {"skip_tokenizer_init": True, "max_num_batched_tokens": 256}
        flags |= {"worker_extension_cls": "rig.chunked_states.Extension"}
        sidecars = fleet(self.cluster, 2, cache_size="128MiB", lease_ttl=LONG_TTL, **PATIENT)
        extra = {"reuse": True, "reuse_min_tokens": 1, "handoff_at_checkpoint": True}
        parts = (
            ("prefill", "kv_producer", EXTENDED | UNCOMPILED, 2),
            ("decode", "kv_consumer", ENV, 1),
        )
        for (name, role, env, tp), sidecar in zip(parts, sidecars, strict=True):
            own = {"kv_transfer_config": kvferry_config(role, sidecar.socket, **extra)}
            self.add(name, model, env, tensor_parallel_size=tp, **own | flags).sidecar = sidecar
        self.prefill, self.decode = self.pair = list(self.engines.values())
        self.single = self.add("single", model, ENV, **flags)
        self.wait_ready()

    @classmethod
    def window(cls, stack, folder):
        return cls(stack, folder, "window")

    @classmethod
    def state(cls, stack, folder):
        return cls(stack, folder, "state")

    def ask(self, server, prompt):
        """The history after the answer, and the tokens that prefill computed."""
        before = self.prefill.computed()
        self.wait_kept()
        answer, _ = self.computes(
            self.decode, prompt, lambda one: server.complete(one, max_tokens=150)
        )
        self.wait_kept()
        return prompt + tokens_of(answer), self.prefill.computed() - before - 4


@pytest.fixture(scope="module", params=[Hybrids.window, Hybrids.state], ids=BLOCKS)
def engines(stage, request):
    return stage(request.param)


def test_each_turn_computes_only_what_is_new_even_after_both_engines_were_killed(engines):
    history = []
    for turns in (4, 2):
        with engines.router(*engines.pair) as router:
            for _ in range(turns):
                history, computed = engines.ask(router, history + new_prompt(140))
                assert computed <= 140 + engines.block
        engines.wait_idle()
        if turns == 4:
            for engine in engines.pair:
                engine.kill()
            with ThreadPoolExecutor() as threads:
                list(threads.map(lambda engine: engine.restart(), engines.pair))


def test_an_edited_history_is_reused_up_to_the_last_end_point_before_the_edit(engines):
    block, prefill = engines.block, engines.prefill
    prompt = new_prompt(2 * block + 5)
    history = prompt + tokens_of(engines.decode.complete(prompt, max_tokens=3 * block))
    engines.wait_kept()
    for same, reused in ((5 * block - 1, 2 * block), (5 * block, 5 * block), (2 * block - 1, 0)):
        prefill.http.post("/reset_prefix_cache").raise_for_status()
        edited = history[:same] + new_prompt(9)
        assert engines.computes(prefill, edited, prefill.complete)[1] == len(edited) - reused


def test_decode_has_the_prompts_end_point_in_its_own_cache_after_a_handoff(engines):
    decode, prompt = engines.decode, new_prompt(3 * engines.block + 1)
    decode.complete(prompt, engines.prefill.prefill(prompt))
    loaded = decode.transferred()
    assert engines.computes(decode, prompt + new_prompt(5), decode.complete)[1] == 6
    assert decode.transferred() == loaded
