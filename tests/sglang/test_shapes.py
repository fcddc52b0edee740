"""Real engines of unequal shapes, serving a tiny seeded model against Transformers' own pass."""

from types import SimpleNamespace

import pytest
from rig.engine import PAGE, Engine, prompt, refusal, request
from rig.seeded import VOCABULARY, assert_serves, save, seeded, send_both

from harness import wait_for

pytestmark = pytest.mark.long

CHUNK = 64


@pytest.fixture(scope="module")
def fleet(site, stack):
    """Decode has TP 2 and pages of 32. One prefill has two stages, and the other TP 2."""
    model = seeded("llama")
    path = save(model, site)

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


@pytest.mark.parametrize("shape", ["staged", "split"])
@pytest.mark.parametrize("length", [23, 3 * CHUNK + 5])
def test_unequal_engines_meet(fleet, shape, length):
    prefill, tokens = getattr(fleet, shape), prompt(length, VOCABULARY)
    # The second time, prefill sends the pages that it has cached before it computes the rest.
    for cached in (0, length // PAGE * PAGE):
        assert assert_serves(fleet.model, prefill, fleet.decode, tokens)["cached_tokens"] == cached
    prefill.wait_idle()


@pytest.mark.parametrize("shape", ["staged", "split"])
@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_all_ranks_agree_on_an_abort_between_chunks(fleet, shape, side):
    prefill, body = getattr(fleet, shape), request(prompt(12 * CHUNK, VOCABULARY))

    def loading():
        loads = fleet.decode.sidecar.status()["loads"]
        return len(loads) == 2 and all(load["valid_tokens"] for load in loads)

    with prefill.slowed(0.3):
        prefilled, decoded = send_both(prefill, fleet.decode, body)
        wait_for(loading, "a chunk to reach both ranks")
        (prefill if side == "prefill" else fleet.decode).abort(body)
        cause = "lease_gone" if side == "prefill" else "the request was aborted"
        assert f"kvferry: {cause}" in refusal(decoded)
    assert "abort" in prefilled.result().text.lower() or "released" in refusal(prefilled)
    prefill.wait_idle()
    assert_serves(fleet.model, prefill, fleet.decode, prompt(40, VOCABULARY))


def test_engines_of_any_shape_meet_again_after_an_update(fleet, site):
    """This one goes last, since it leaves other weights."""
    path = save(model := seeded("llama", seed=1), site, "new")
    asked, update = (
        prompt(3 * CHUNK + 5, VOCABULARY),
        {"model_path": str(path), "flush_cache": False},
    )

    def every_stage_is_renamed():
        names = [rank["model"] for rank in fleet.staged.sidecar.status()["ranks"]]
        return len(names) == 2 and before not in names

    before = fleet.staged.sidecar.status()["ranks"][0]["model"]
    for prefill in (fleet.staged, fleet.split):
        assert_serves(fleet.model, prefill, fleet.decode, asked)
        prefill.post("/update_weights_from_disk", **update).raise_for_status()
        if prefill is fleet.staged:
            # SGLang answers once the first stage is done.
            wait_for(every_stage_is_renamed, "the last stage's update")
        prefilled, decoded = send_both(prefill, fleet.decode, request(prompt(40, VOCABULARY)))
        assert "the weights differ" in refusal(decoded)
        prefilled.result()
    fleet.decode.post("/update_weights_from_disk", **update).raise_for_status()
    for prefill in (fleet.staged, fleet.split):
        assert_serves(model, prefill, fleet.decode, asked)
