"""Dynamo's frontend and its vLLM workers, with conditional disaggregation."""

from contextlib import suppress

import httpx
from rig.engine import SMOL
from rig.prompts import new_prompt
from stage.manual import Shell, command

from harness import wait_for
from harness.events import relay_status

FLAGS = (
    "--enforce-eager --dtype bfloat16 --max-model-len 1024 "
    f"--kv-cache-memory-bytes {128 << 20} --gpu-memory-utilization 0.05"
)
BLOCK = 128


def test_a_cold_prompt_goes_through_kvferry_and_a_cached_follow_up_skips_prefill(stack, folder):
    shell = Shell(stack, folder, SMOL, FLAGS)
    shell.sidecars()
    prefill, decode, frontend = (
        shell.start(f"dynamo-{name}", port, venv="dynamo", before=command("dynamo-environment"))
        for name, port in (("prefill", 8101), ("decode", 8201), ("frontend", 8001))
    )
    for program in (prefill, decode, frontend):
        program.wait_ready()

    def ask(prompt):
        body = {"model": "model", "prompt": prompt, "max_tokens": 4, "temperature": 0}
        return frontend.http.post("/v1/completions", json=body | {"ignore_eos": True})

    def tokens(engine):
        with suppress(LookupError):
            return int(engine.metric("prompt_tokens_total"))
        return 0

    def knows_both_workers():
        with suppress(httpx.TransportError):
            return ask(new_prompt(8)).is_success and tokens(prefill)

    wait_for(knows_both_workers, "the frontend to find its workers", 300)
    wait_for(lambda: decode.transferred() == tokens(prefill), "the first requests to be counted")

    before, prompt = tokens(prefill), new_prompt(2 * BLOCK + 1)
    cold = ask(prompt).raise_for_status().json()
    counted = lambda: (tokens(prefill), decode.transferred())  # noqa: E731
    wait_for(lambda: counted() == (before + len(prompt),) * 2, "the prompt to be transferred")
    shell.wait_no_lease()
    # The connector's setting and the engine's own --kv-events-config both take effect.
    relay_status(shell.decode_sidecar, block_size=BLOCK, stored_blocks=2)

    def skips_prefill():
        before, served, follow_up = counted(), tokens(decode), prompt + new_prompt(20)
        assert ask(follow_up).raise_for_status().json()["usage"]["completion_tokens"] == 4
        wait_for(lambda: tokens(decode) == served + len(follow_up), "the follow-up to be counted")
        return counted() == before

    # Nothing shows when the frontend has had decode's events.
    wait_for(skips_prefill, "a follow-up that skips prefill")
    before = counted()
    assert ask(prompt).json()["choices"][0]["text"] == cold["choices"][0]["text"]
    assert counted() == before
    shell.wait_no_lease()
