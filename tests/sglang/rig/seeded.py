"""Tiny seeded models, and Transformers' own pass as the judge of what engines say with them."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rig.engine import logprobs, request

VOCABULARY = 512
TOLERANCE = 1e-3


def seeded(kind, seed=0, **fields):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.1}
    config = AutoConfig.for_model(kind, vocab_size=VOCABULARY, **sizes | fields)
    return AutoModelForCausalLM.from_config(config).eval()


def save(model, site, name="model"):
    model.save_pretrained(path := Path(site.folder) / name)
    return path


def send_both(prefill, decode, body):
    body = prefill.room() | body
    return prefill.send(body), decode.send(body)


def assert_serves(model, prefill, decode, tokens, new_tokens=4, **fields):
    """Returns what decode's reply says about the request."""
    prefilled, decoded = send_both(prefill, decode, request(tokens, new_tokens, **fields))
    steps = logprobs(decoded)
    assert prefilled.result().is_success
    with torch.no_grad():
        said = [step[0][1] for step in steps]
        expected = model(torch.tensor([tokens + said])).logits[0].log_softmax(-1)
    for step, row in zip(steps, expected[len(tokens) - 1 : -1], strict=True):
        wanted = [row[token].item() for _, token in step]
        assert [value for value, _ in step] == pytest.approx(wanted, abs=TOLERANCE)
    decode.wait_idle()
    return decoded.result().json()["meta_info"]
