"""Real engines that reuse through SGLang's linker, on tiny seeded models."""

from contextlib import ExitStack

import pytest
from rig.engine import PAGE, REUSE, Engine, Router, logprobs, prompt, request
from rig.seeded import (
    VOCABULARY,
    assert_right,
    save,
    seeded,
    with_drafter,
    with_states,
    with_windows,
)

from harness import wait_for
from harness.fleet import fleet, keeping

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
    """Prefill at TP 2 and decode at TP 1 behind the router, or plain engines."""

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
        for number in range(5):
            histories.append(chat.turn(chat.router, histories[-1]))
            if number == 1:
                wait_for(chat.prefill.flush, "prefill's cache to be emptied")
            if number == 2:
                stack.close()
                chat.start()


@pytest.mark.parametrize("kind", MODELS)
def test_a_plain_engine_reuses_up_to_an_edit_and_computes_what_a_dying_source_owed(site, kind):
    with ExitStack() as stack:
        chat = Chat(site, stack, kind)
        far = keeping(site, start=False, cache_size="256MiB")
        proxy = site.proxy(far)
        far.flags["advertise"] = proxy.address
        far.start()
        near = keeping(site, cache_size="0", reuse_from=proxy.address)
        chat.sidecars = [far]
        source, asker = (chat.engine(None, sidecar) for sidecar in (far, near))
        first = chat.turn(source.wait_ready(), [], 90)
        second = chat.turn(source, first, 60)
        wait_for(source.flush, "the source's cache to be emptied")

        edited = second[: len(first) + 30] + prompt(9, VOCABULARY)
        reused = len(edited) - chat.ask(asker.wait_ready(), edited)[1]
        most = len(first) + (-1 if kind in ("windows", "states") else 30)
        assert reused == most // chat.page * chat.page
        salted = asker.send(request(second, cache_salt="another")).result()
        assert salted.json()["meta_info"]["cached_tokens"] == 0

        asker.wait_idle()
        proxy.allow(data=4096)
        sent = asker.send(request(second))
        wait_for(proxy.held, "the fetch to be under way")
        far.kill()
        proxy.cut()
        assert_right(chat.model, second, logprobs(sent))
        assert sent.result().json()["meta_info"]["cached_tokens"] == 0
        asker.wait_idle()


def test_a_drafter_gets_its_pages_with_the_targets(site):
    (model, flags), (sidecar,) = with_drafter(site), fleet(site, 1, cache_size="256MiB")
    tokens = prompt(12 * PAGE + 5, VOCABULARY)
    with Engine(site, None, sidecar, save(model, site, "eagle"), **LINKED | flags) as engine:
        engine.wait_ready().logprobs(request(tokens))
        wait_for(lambda: sidecar.cache()["blocks"] >= 12, "the copies")
        engine.wait_idle()
        # This takes the pages that the prompt had.
        engine.logprobs(request(prompt(20 * PAGE, VOCABULARY)))
        engine.wait_idle()
        assert_right(model, tokens, logprobs(sent := engine.send(request(tokens, 41))))
        said = sent.result().json()["meta_info"]
        # Right guesses alone take 20 passes, and wrong ones 40.
        assert said["cached_tokens"] == 12 * PAGE and said["spec_verify_ct"] <= 28
