"""Real engines for models that need a GPU, with a pass that checks what attention reads."""

import itertools
from contextlib import ExitStack
from pathlib import Path

import pytest
from rig import gpu_models
from rig.engine import REUSE, Engine, request
from rig.seeded import send_both

from harness import wait_for
from harness.fleet import keeping

pytestmark = pytest.mark.long

CHUNK = 256
CACHED = {"disaggregation_decode_enable_radix_cache": True}
STATES = {"max_mamba_cache_size": 32, "disable_multimodal": True}
QWEN = STATES | {"disable_radix_cache": True}
#: Each with its page size, prefill's flags and decode's. On CPU, DeepSeek V4 has no TP.
MODELS = {
    "deepseek": (gpu_models.DEEPSEEK, 256, {"pp_size": 2}, {}),
    "latents": (gpu_models.LATENTS, 64, {"tp_size": 2}, CACHED),
    "mamba": (gpu_models.MAMBA, 64, STATES | {"tp_size": 2}, STATES),
    "minimax": (gpu_models.MINIMAX, 128, {"tp_size": 2}, CACHED),
    "qwen": (gpu_models.QWEN, 64, QWEN | {"tp_size": 2, "pp_size": 2}, QWEN),
}
_seeds = itertools.count(10)


def flags_of(site, name):
    config, page, *_ = MODELS[name]
    return {
        "model": gpu_models.save_config(config, Path(site.folder) / name),
        "main": "checked_server",
        "env": {"SGLANG_KVFERRY_MODEL": name},
        "load_format": "dummy",
        "dtype": "bfloat16",
        "page_size": page,
        "chunked_prefill_size": CHUNK,
        "max_total_tokens": 16384,
        "swa_full_tokens_ratio": 0.8,
        "skip_tokenizer_init": True,
        "skip_server_warmup": True,
    }


@pytest.fixture(scope="module", params=MODELS)
def engines(site, request):
    flags, own_flags = flags_of(site, request.param), MODELS[request.param][2:]
    with ExitStack() as stack:
        pair = [
            stack.enter_context(Engine(site, mode, site.sidecar(transport="tcp"), **flags | own))
            for mode, own in zip(("prefill", "decode"), own_flags, strict=True)
        ]
        yield [engine.wait_ready() for engine in pair]


def assert_right(engines, prompts):
    sent = [send_both(*engines, request(one, 6, return_logprob=False)) for one in prompts]
    for tokens, replies in zip(prompts, sent, strict=True):
        prefilled, decoded = (reply.result() for reply in replies)
        assert prefilled.is_success and decoded.is_success, (prefilled.text, decoded.text)
        assert decoded.json()["output_ids"] == tokens[:1] * 6
    assert all("wrong: " not in engine.log() for engine in engines)


@pytest.mark.parametrize("length", [1, 23, 128, CHUNK, CHUNK + 3, 3 * CHUNK + 126])
def test_every_position_that_attention_reads_arrives(engines, length):
    tokens = [next(_seeds)] * length
    # The second time, either engine may have the prompt cached.
    for _ in range(2):
        assert_right(engines, [tokens])


def test_requests_side_by_side_keep_their_own_rings(engines):
    assert_right(engines, [[next(_seeds)] * length for length in range(250, 700, 61)])
    for engine in engines:
        engine.wait_idle()


@pytest.mark.parametrize("name", MODELS)
def test_every_position_that_attention_reads_is_fetched_after_it_was_overwritten(site, name):
    sidecar, seed = keeping(site, cache_size="1GiB"), next(_seeds)

    def cached(tokens):
        reply = engine.send(request(tokens, 6, return_logprob=False)).result().json()
        assert reply["output_ids"] == tokens[:1] * 6 and "wrong: " not in engine.log()
        wait_for(lambda: not sidecar.cache()["waiting_blocks"], "the copies")
        engine.wait_idle()
        return reply["meta_info"]["cached_tokens"]

    flags = flags_of(site, name) | REUSE | (STATES if name in ("mamba", "qwen") else {})
    with Engine(site, None, sidecar, **flags) as engine:
        engine.wait_ready()
        # The second answer passes the end of a page, from which the third prompt goes on.
        for length, reused in ((2 * CHUNK + 9, 0), (4 * CHUNK - 3, 2 * CHUNK), (1100, 4 * CHUNK)):
            assert cached([seed] * length) == reused
            cached([next(_seeds)] * 6 * CHUNK)
