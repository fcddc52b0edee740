"""Real engines whose API is SGLang's Rust server, behind the unchanged router."""

import pytest
from rig.engine import Engine, Router, prompt, request
from rig.seeded import VOCABULARY, assert_serves, save, seeded

pytestmark = pytest.mark.long


def test_both_engines_hand_off_under_the_rust_server(site):
    model = seeded("llama")
    options = {"model": save(model, site), "env": {"SGLANG_RUST_SERVER": "1"}}
    options |= {"skip_tokenizer_init": True, "chunked_prefill_size": 64}
    with (
        Engine(site, "prefill", site.sidecar(transport="tcp"), **options) as prefill,
        Engine(site, "decode", site.sidecar(transport="tcp"), **options) as decode,
    ):
        assert all("Rust server listen" in one.wait_ready().log() for one in (prefill, decode))
        for length in (1, 23, 197):
            assert_serves(model, prefill, decode, prompt(length, VOCABULARY))
        with Router(site, prefill, decode) as router:
            body = request(prompt(100, VOCABULARY))
            assert len(router.wait_ready().logprobs(body)) == 4
