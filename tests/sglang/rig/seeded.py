"""Tiny seeded models, and Transformers' own pass as the judge of what engines say with them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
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
    assert_right(model, tokens, steps)
    decode.wait_idle()
    return decoded.result().json()["meta_info"]


def assert_right(model, tokens, steps):
    """Returns the answer's tokens."""
    with torch.no_grad():
        said = [step[0][1] for step in steps]
        expected = model(torch.tensor([tokens + said])).logits[0].log_softmax(-1)
    for step, row in zip(steps, expected[len(tokens) - 1 : -1], strict=True):
        wanted = [row[token].item() for _, token in step]
        assert [value for value, _ in step] == pytest.approx(wanted, abs=TOLERANCE)
    return said


def with_windows():
    layers = ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]
    return seeded("gemma3_text", head_dim=64, sliding_window=40, layer_types=layers)


def with_states():
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    linear |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = seeded(
        "qwen3_next", head_dim=64, shared_expert_intermediate_size=32, **linear, **experts
    )
    model.config.full_attention_interval = 4
    for name, weight in model.named_parameters():
        # A state that fades slowly still matters many tokens later.
        if name.endswith("A_log"):
            weight.data.fill_(-3)
    return model


def with_drafter(site):
    """The drafter is the target's one layer over again, so it guesses well if it has its cache.

    Returns the target, and the flags.
    """
    model = seeded("llama", num_hidden_layers=1)
    # EAGLE's first layer has no norm, and these embeddings need none.
    embeddings = model.model.embed_tokens.weight.data
    embeddings /= embeddings.square().mean(-1, keepdim=True).sqrt()
    weights = {n: w for n, w in model.model.state_dict().items() if "input_layernorm" not in n}
    del weights["norm.weight"]
    weights |= {"fc.weight": torch.eye(256, 512), "fc.bias": torch.zeros(256)}
    draft = save(model, site, "draft")
    save_file(weights, draft / "model.safetensors")
    config = draft / "config.json"
    config.write_text(config.read_text().replace("LlamaForCausalLM", "LlamaForCausalLMEagle"))
    flags = {"algorithm": "EAGLE", "draft_model_path": draft, "num_steps": 1, "eagle_topk": 1}
    flags = {f"speculative_{name}": value for name, value in flags.items()}
    return model, flags | {"speculative_num_draft_tokens": 2}
