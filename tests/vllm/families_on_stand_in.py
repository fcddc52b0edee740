"""Handoffs and reuse with real caches of models that need a GPU. test_schedulers.py runs these."""

import pytest
from reuse_checks import hold, rest, reusing, takes
from rig.engine import TO_PREFILL
from rig.pair import new_prompt
from rig.stepped import NEWEST, answer

from harness import wait_for

pytest_plugins = ["rig.pair"]

# vLLM widens a block until it has room for a state, so small states make short tests.
DELTA_NETS = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
KIMI = {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "short_conv_kernel_size": 4}
INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 2048, "compress_ratio": 4}
FAMILIES = {
    "deepseek_v3": {},
    "deepseek_v4": {},
    "deepseek_v41": {},
    "gpt_oss": {},
    "kimi_linear": {"linear_attn_config": KIMI | {"head_dim": 128, "num_heads": 2}},
    "nemotron_h": {"mamba_num_heads": 16},
    "qwen3_next": DELTA_NETS,
    "qwen4_exp_text": DELTA_NETS,
}
# Each version needs a GPU to build what the other has here.
if NEWEST:
    FAMILIES["qwen4_exp_text"] = DELTA_NETS | {f"indexer_{key}": n for key, n in INDEXER.items()}
else:
    FAMILIES |= {"deepseek_v32": {}, "minimax_m3_vl": {}}
#: The tokens that vLLM computes again after any hit.
REPLAYED = {"deepseek_v41": 128}
DRAFTER = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_max": 2}


def engine_of(pair, family, role="kv_both", **options):
    return reusing(pair, role, family=family, settings=FAMILIES[family], **options)


def chat(pair, family, **options):
    """For each turn after the first, the tokens of its history that prefill computed."""
    prefill, decode = (
        engine_of(pair, family, f"kv_{role}", **options) for role in ("producer", "consumer")
    )
    block, history, again = prefill.block, [], []
    for new, generated in ((block + 150, block + 3), (221, block), (150, 2)):
        prompt = history + new_prompt(new)
        first = prefill.add(prompt, TO_PREFILL)
        ticket = pair.finish(prefill, first).kv_transfer_params
        assert pair.serves(decode, decode.add(prompt, ticket, generated)) == 1
        again.append(prefill.computed[first] - new)
        history = prompt + answer(prompt, generated)
        rest(pair)
    return block, again[1:]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_computes_only_what_is_new_and_one_block(pair, family):
    block, again = chat(pair, family)
    assert max(again) <= block + REPLAYED.get(family, 0)


@pytest.mark.parametrize("family", ["gpt_oss", "kimi_linear", "qwen3_next"])
def test_no_end_point_has_a_rejected_draft_in_it(pair, family):
    block, again = chat(pair, family, speculative_config=DRAFTER)
    assert max(again) <= block


@pytest.mark.parametrize("family", ["deepseek_v4", "kimi_linear", "qwen4_exp_text"])
def test_the_cache_serves_an_edited_history_to_the_next_engine(pair, family):
    source = engine_of(pair, family, flags={"cache_size": "256MiB"})
    block, sidecar = source.block, source.sidecar
    history = hold(pair, source, new_prompt(2 * block + 5), block)
    wait_for(lambda: not sidecar.cache()["waiting_blocks"], "the copies")
    source.close()
    pair.engines.remove(source)
    asker = engine_of(pair, family)
    for same, reused in ((2 * block - 1, 0), (3 * block - 1, 2 * block), (3 * block, 3 * block)):
        assert asker.scheduler.reset_prefix_cache()
        assert takes(pair, asker, source.hint, history[:same] + new_prompt(9)) == reused
        rest(pair)
