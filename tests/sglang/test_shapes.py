"""Real engines of unequal shapes, serving a tiny seeded model against Transformers' own pass."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from rig.engine import PAGE, Engine, logprobs, prompt, refusal, request
from transformers import AutoConfig, AutoModelForCausalLM

from harness import wait_for

VOCABULARY = 512
CHUNK = 64
TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def fleet(site, stack):
    """Decode has TP 2 and pages of 32. One prefill has two stages, and the other TP 2."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = AutoConfig.for_model(
        "llama", vocab_size=VOCABULARY, initializer_range=0.1, **sizes, **heads
    )
    model, path = AutoModelForCausalLM.from_config(config), Path(site.folder) / "model"
    model.save_pretrained(path)

    def start(mode, **flags):
        sidecar = site.sidecar(transport="tcp")
        flags |= {"skip_tokenizer_init": True, "chunked_prefill_size": CHUNK}
        # The other engines' tests have the overlap scheduler.
        flags["disable_overlap_schedule"] = True
        return stack.enter_context(Engine(site, mode, sidecar, path, **flags))

    engines = {
        "staged": start("prefill", pp_size=2),
        "split": start("prefill", tp_size=2),
        "decode": start("decode", tp_size=2, page_size=32),
    }
    return SimpleNamespace(model=model, **{name: e.wait_ready() for name, e in engines.items()})


def send_both(fleet, prefill, body):
    body = prefill.room() | body
    return prefill.send(body), fleet.decode.send(body)


def assert_serves(fleet, prefill, tokens):
    prefilled, decoded = send_both(fleet, prefill, request(tokens))
    steps = logprobs(decoded)
    assert prefilled.result().is_success
    with torch.no_grad():
        said = [step[0][1] for step in steps]
        expected = fleet.model(torch.tensor([tokens + said])).logits[0].log_softmax(-1)
    for step, row in zip(steps, expected[len(tokens) - 1 : -1], strict=True):
        wanted = [row[token].item() for _, token in step]
        assert [value for value, _ in step] == pytest.approx(wanted, abs=TOLERANCE)
    fleet.decode.wait_idle()
    return decoded.result().json()["meta_info"]["cached_tokens"]


@pytest.mark.parametrize("shape", ["staged", "split"])
@pytest.mark.parametrize("length", [23, 3 * CHUNK + 5])
def test_unequal_engines_meet(fleet, shape, length):
    prefill, tokens = getattr(fleet, shape), prompt(length, VOCABULARY)
    assert assert_serves(fleet, prefill, tokens) == 0
    # Prefill now sends the pages that it has cached before it computes the rest.
    assert assert_serves(fleet, prefill, tokens) == length // PAGE * PAGE
    prefill.wait_idle()


@pytest.mark.parametrize("shape", ["staged", "split"])
@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_all_ranks_agree_on_an_abort_between_chunks(fleet, shape, side):
    prefill, body = getattr(fleet, shape), request(prompt(12 * CHUNK, VOCABULARY))

    def loading():
        loads = fleet.decode.sidecar.status()["loads"]
        return len(loads) == 2 and all(load["valid_tokens"] for load in loads)

    with prefill.slowed(0.3):
        prefilled, decoded = send_both(fleet, prefill, body)
        wait_for(loading, "a chunk to reach both ranks")
        (prefill if side == "prefill" else fleet.decode).abort(body)
        cause = "lease_gone" if side == "prefill" else "the request was aborted"
        assert f"kvferry: {cause}" in refusal(decoded)
    assert "abort" in prefilled.result().text.lower() or "released" in refusal(prefilled)
    prefill.wait_idle()
    assert_serves(fleet, prefill, prompt(40, VOCABULARY))
