"""Real engines with windows, with Mamba layers and with a drafter, each on a tiny seeded model."""

from contextlib import contextmanager

import pytest
from rig.engine import Engine, prompt, refusal, request
from rig.seeded import (
    VOCABULARY,
    assert_serves,
    save,
    send_both,
    with_drafter,
    with_states,
    with_windows,
)

from harness import wait_for

pytestmark = pytest.mark.long

CHUNK = 64


@contextmanager
def pair(site, model, name, **flags):
    path = save(model, site, name)
    flags |= {"skip_tokenizer_init": True, "chunked_prefill_size": CHUNK, "main": "patched_server"}
    with (
        Engine(site, "prefill", site.sidecar(transport="tcp"), path, **flags) as prefill,
        Engine(site, "decode", site.sidecar(transport="tcp"), path, **flags) as decode,
    ):
        yield model, prefill.wait_ready(), decode.wait_ready()


@pytest.fixture(scope="module")
def windows(site):
    model = with_windows()
    with pair(site, model, "windows", swa_full_tokens_ratio=0.5) as started:
        assert "SWAKVPool" in started[2].log()
        yield started


@pytest.fixture(scope="module")
def mamba(site):
    model = with_states()
    with pair(site, model, "mamba", max_mamba_cache_size=32, disable_radix_cache=True) as started:
        assert "Mamba Cache is allocated" in started[2].log()
        yield started


@pytest.fixture(scope="module")
def eagle(site):
    model, flags = with_drafter(site)
    with pair(site, model, "eagle", **flags) as started:
        yield started


@pytest.fixture(params=["windows", "mamba", "eagle"])
def engines(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("length", [1, 23, CHUNK, 3 * CHUNK + 5])
def test_logprobs_are_transformers(engines, length):
    tokens = prompt(length, VOCABULARY)
    # The second time, prefill may have the prompt cached.
    for _ in range(2):
        assert_serves(*engines, tokens)


def test_an_abort_between_chunks_leaves_nothing_behind(engines):
    _, prefill, decode = engines
    body = request(prompt(8 * CHUNK, VOCABULARY))

    def growing():
        return any(lease["ready_tokens"] for lease in prefill.sidecar.status()["leases"])

    with prefill.slowed(0.3):
        _, decoded = send_both(prefill, decode, body)
        wait_for(growing, "a chunk to be lent")
        prefill.abort(body)
        assert "kvferry: lease_gone" in refusal(decoded)
    prefill.wait_idle()
    assert_serves(*engines, prompt(40, VOCABULARY))


def test_the_drafter_gets_its_cache(eagle):
    said = assert_serves(*eagle, prompt(3 * CHUNK + 5, VOCABULARY), 41)
    # Right guesses alone take 20 passes, and wrong ones 40.
    assert said["spec_verify_ct"] <= 28
