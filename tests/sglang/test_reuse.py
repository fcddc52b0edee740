"""Real engines that reuse through SGLang's linker, on tiny seeded models."""

from contextlib import ExitStack

import pytest
from rig.engine import PAGE, REUSE, Engine, Router, logprobs, prompt, request
from rig.seeded import VOCABULARY, assert_right, save, seeded, with_states, with_windows

from harness import wait_for
from harness.fleet import fleet

pytestmark = pytest.mark.long

LINKED = REUSE | {
    "env": {"SGLANG_KVFERRY_REUSE_MIN_TOKENS": "1"},
    "skip_tokenizer_init": True,
    "chunked_prefill_size": 64,
    "main": "patched_server",
}
# Without a GPU, SGLang caches states only in pages of one token.
STATES = {"page_size": 1, "disable_overlap_schedule": True, "max_mamba_cache_size": 64}
MODELS = {
    "attention": (lambda: seeded("llama"), {}),
    "windows": (with_windows, {"swa_full_tokens_ratio": 0.5}),
    "states": (with_states, STATES | {"mamba_radix_cache_strategy": "no_buffer"}),
}


class Chat:
    """Prefill at TP 2 and decode at TP 1 behind the router, and then a plain engine."""

    def __init__(self, site, stack, kind):
        make, self._flags = MODELS[kind]
        self._site, self._stack, self.model = site, stack, make()
        self._path, self.sidecars = (
            save(self.model, site, kind),
            fleet(site, 2, cache_size="256MiB"),
        )
        self.page = self._flags.get("page_size", PAGE)

    def engine(self, mode, sidecar, **flags):
        flags = LINKED | self._flags | flags
        return self._stack.enter_context(Engine(self._site, mode, sidecar, self._path, **flags))

    def start(self):
        radix = {"disaggregation_decode_enable_radix_cache": True}
        self.prefill = self.engine("prefill", self.sidecars[0], tp_size=2)
        self.decode = self.engine("decode", self.sidecars[1], **radix)
        engines = self.prefill.wait_ready(), self.decode.wait_ready()
        self.router = self._stack.enter_context(Router(self._site, *engines)).wait_ready()

    def ask(self, server, tokens):
        """The history after the answer, and the tokens that were computed for the prompt."""
        sent = server.send(request(tokens, 40))
        said = assert_right(self.model, tokens, logprobs(sent))
        for sidecar in self.sidecars:
            wait_for(lambda s=sidecar: not s.cache()["waiting_blocks"], "the copies")
        return tokens + said, len(tokens) - sent.result().json()["meta_info"]["cached_tokens"]

    def turn(self, server, history, new=21):
        after, computed = self.ask(server, history + prompt(new, VOCABULARY))
        assert new <= computed <= new + self.page
        return after


@pytest.mark.parametrize("kind", MODELS)
def test_a_chat_computes_only_what_is_new_through_a_flush_and_the_death_of_its_engines(site, kind):
    with ExitStack() as stack:
        chat = Chat(site, stack, kind)
        chat.start()
        histories = [chat.turn(chat.router, [], 90)]
        for number in range(3):
            histories.append(chat.turn(chat.router, histories[-1]))
            if number == 1:
                wait_for(chat.prefill.flush, "prefill's cache to be emptied")
        stack.close()
        plain = chat.engine(None, chat.sidecars[0]).wait_ready()
        chat.turn(plain, chat.turn(plain, histories[-1]))

        wait_for(plain.flush, "the cache to be emptied")
        edited = histories[1] + prompt(30, VOCABULARY)
        assert 30 <= chat.ask(plain, edited)[1] <= 30 + chat.page
        salted = plain.send(request(edited, cache_salt="another")).result()
        assert salted.json()["meta_info"]["cached_tokens"] == 0
        plain.wait_idle()
