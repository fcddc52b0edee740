"""Handoffs between vLLM's real schedulers, through real sidecars. test_schedulers.py runs these."""

from types import SimpleNamespace

import pytest
from rig.pair import both, new_prompt
from rig.stepped import BLOCK, WINDOW
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from harness import free_port, wait_for
from kvferry import params, tensors
from kvferry.client import dispatch
from kvferry.vllm import settings
from kvferry.vllm.scheduler import media

pytest_plugins = ["rig.pair"]


@pytest.mark.parametrize("multi", [False, True], ids=["alone", "MultiConnector"])
@pytest.mark.parametrize("kinds", [("full",), ("full", "ring")], ids=["full", "ring"])
def test_decode_computes_only_the_last_token(pair, kinds, multi):
    prefill = pair.engine("kv_producer", kinds=kinds, multi=multi)
    decode = pair.engine("kv_consumer", kinds=kinds, multi=multi)
    assert type(prefill.scheduler).__name__ == "AsyncScheduler"
    identity = pair.identity(prefill)
    for length in (2, BLOCK, BLOCK + 1, 150):
        prompt = new_prompt(length)
        assert pair.serves(decode, decode.add(prompt, pair.ticket(prefill, prompt), 3)) == 1
        prompt, (short, long) = new_prompt(length), both(identity)
        prefill.add(prompt, short)
        assert pair.serves(decode, decode.add(prompt, long, 3)) == 1
    # Part of this one is in decode's prefix cache, and no ring ever is.
    prompt = prompt[:100] + new_prompt(30)
    assert pair.serves(decode, decode.add(prompt, pair.ticket(prefill, prompt))) == 1


@pytest.mark.parametrize(("added", "computed"), [(5, 9 + WINDOW), (27, 31 + WINDOW), (28, 1)])
def test_a_window_that_is_not_cached_is_loaded_whole_or_replayed(pair, added, computed):
    """Decode has 96 tokens cached. The stand-in checks each position that attention would read."""
    kinds = ("full", "replayed")
    prefill, decode = (pair.engine(role, kinds=kinds) for role in ("kv_producer", "kv_consumer"))
    prompt = new_prompt(100)
    assert pair.serves(decode, decode.add(prompt, pair.ticket(prefill, prompt))) == 1
    prompt += new_prompt(added)
    assert pair.serves(decode, decode.add(prompt, pair.ticket(prefill, prompt), 3)) == computed


@pytest.fixture
def blind(pair, monkeypatch):
    """A prefill engine, and a decode that is given no media and would rather recompute."""
    prefill = pair.engine("kv_producer")
    monkeypatch.setattr(settings, "_gets_no_media", lambda config: True)
    return prefill, pair.engine("kv_consumer", "recompute")


def with_image(pair, prefill, start=20, length=40):
    """A prompt and its ticket. The stand-in has no encoder, so only prefill's names tell of one."""
    prompt = new_prompt(100)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(media, "media_of", lambda *_: [("cat", start, length)])
        return prompt, pair.ticket(prefill, prompt)


def fails_uncomputed(pair, decode, name):
    return (pair.finish(decode, name).finish_reason, decode.computed[name]) == (
        FinishReason.ERROR,
        0,
    )


def test_a_decode_without_the_media_never_computes_their_placeholders(pair, blind):
    prefill, decode = blind
    prompt, ticket = with_image(pair, prefill)
    params.release(prefill.sidecar.socket, ticket)
    assert fails_uncomputed(pair, decode, decode.add(prompt, ticket))
    # vLLM loads nothing for these, even with a good ticket.
    for uncached in ({"skip_reading_prefix_cache": True}, {"prompt_logprobs": 1}):
        name = decode.add(*with_image(pair, prefill), sampling=uncached)
        assert fails_uncomputed(pair, decode, name)
    # The last token, which decode always computes, is a placeholder.
    prompt, ticket = with_image(pair, prefill, start=60)
    assert fails_uncomputed(pair, decode, decode.add(prompt, ticket))


def test_a_decode_without_the_media_fails_a_load_that_breaks_within_them(pair, blind):
    prefill, decode = blind
    prompt, (short, long) = new_prompt(250), both(pair.identity(prefill))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(media, "media_of", lambda *_: [("cat", 4, 240)])
        prefilling = prefill.add(prompt, short)
    name = decode.add(prompt, long | {media.TOLD: '[["cat", 4, 240]]'})
    for _ in range(3):
        prefill.step()
    pair.engines.remove(prefill)
    pair.until(lambda: sum(one["valid_tokens"] for one in decode.sidecar.status()["loads"]))
    prefill.scheduler.finish_requests(prefilling, RequestStatus.FINISHED_ABORTED)
    pair.engines.append(prefill)
    assert fails_uncomputed(pair, decode, name)


def test_a_decode_without_the_media_recomputes_what_follows_them(pair, blind):
    prefill, decode = blind
    prompt, ticket = with_image(pair, prefill)
    assert pair.serves(decode, decode.add(prompt, ticket)) == 1
    # The ticket is spent, and the prefix cache has six blocks.
    assert pair.serves(decode, decode.add(prompt, ticket)) == 100 - 6 * BLOCK


def test_a_decode_without_the_media_fails_what_a_reset_preempts(pair, blind):
    prefill, decode = blind
    name = decode.add(*with_image(pair, prefill), max_tokens=100)
    pair.until(lambda: decode.computed[name])
    decode.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    pair.until(decode.idle)
    assert decode.scheduler.reset_prefix_cache(reset_running_requests=True)
    decode.scheduler.set_pause_state(PauseState.UNPAUSED)
    assert pair.finish(decode, name).finish_reason == FinishReason.ERROR
    assert decode.computed[name] == 1


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_sidecar_killed_mid_load_brings_the_engines_policy_to_bear(pair, policy):
    prefill, decode = pair.engine("kv_producer"), pair.engine("kv_consumer", policy, multi=True)
    prompt, (short, long) = new_prompt(250), both(pair.identity(prefill))
    prefill.add(prompt, short)
    name = decode.add(prompt, long)
    for _ in range(5):
        prefill.step()
    pair.engines.remove(prefill)
    landed = lambda: sum(one["valid_tokens"] for one in decode.sidecar.status()["loads"])  # noqa: E731
    pair.until(landed)
    prefill.sidecar.restart()
    pair.engines.append(prefill)
    if policy == "fail":
        assert pair.finish(decode, name).finish_reason == FinishReason.ERROR
    else:
        assert BLOCK < pair.serves(decode, name) < len(prompt)
    status = "failed" if policy == "fail" else "recompute"
    assert [key.split("/")[1] for key in decode.stats if key.startswith("loads/")] == [status]


@pytest.mark.parametrize(
    ("kinds", "computed", "unused"), [(("full",), 3, 3), (("full", "ring"), 66, 65)]
)
def test_a_ticket_that_reaches_too_far_is_used_as_far_as_it_can_be(pair, kinds, computed, unused):
    prefill = pair.engine("kv_producer", kinds=kinds)
    decode = pair.engine("kv_consumer", kinds=kinds, lookahead=4)
    prompt = new_prompt(4 * BLOCK + 2)
    assert pair.serves(decode, decode.add(prompt, pair.ticket(prefill, prompt))) == computed
    assert decode.stats["tokens/unused"] == unused


@pytest.mark.parametrize("kinds", [("full",), ("full", "ring")], ids=["full", "ring"])
@pytest.mark.parametrize("moved", [False, True], ids=["same sidecar", "another address"])
def test_a_request_sent_to_prefills_former_self_is_prefilled_on_decode(pair, moved, kinds):
    prefill, decode = (pair.engine(role, kinds=kinds) for role in ("kv_producer", "kv_consumer"))
    address = f"127.0.0.1:{free_port()}" if moved else prefill.sidecar.address
    prompt, (short, long) = new_prompt(100), both(dispatch.identity("former", [address]))
    pair.serves(decode, decode.add(prompt[: 2 * BLOCK + 1]))
    prefill.add(prompt, short)
    assert pair.serves(decode, decode.add(prompt, long)) == len(prompt) - 2 * BLOCK
    # The blocks that the load had were not left in the prefix cache unwritten.
    assert pair.serves(decode, decode.add(prompt)) == len(prompt) % BLOCK
    # The next request names prefill rightly, and so ends the first one's lease too.
    prompt, (short, long) = new_prompt(9), both(pair.identity(prefill))
    prefill.add(prompt, short)
    assert pair.serves(decode, decode.add(prompt, long)) == 1


def test_a_request_that_decode_rejects_is_freed_and_one_that_queues_is_not(pair):
    prefill, decode = pair.engine("kv_producer"), pair.engine("kv_consumer")
    identity = pair.identity(prefill)
    prompt, (kept, its_decode), (short, long) = new_prompt(BLOCK), both(identity), both(identity)
    pair.finish(prefill, prefill.add(prompt, kept))
    pair.finish(prefill, prefill.add(new_prompt(5 * BLOCK), short))
    decode.scheduler.finish_requests(
        decode.add([0], long, rejected=True), RequestStatus.FINISHED_ABORTED
    )
    pair.until(lambda: prefill.pinned() == 1)
    assert pair.serves(decode, decode.add(prompt, its_decode)) == 1


def test_two_caches_that_are_full_of_what_the_other_has_queued_go_on(pair):
    prefill, decode = pair.engine("kv_producer", blocks=16), pair.engine("kv_consumer", blocks=16)
    identity = pair.identity(prefill)
    pair.settle()
    requests = [(new_prompt(10 * BLOCK), *both(identity)) for _ in range(2)]
    replies = [prefill.add(prompt, short) for prompt, short, _ in requests]
    names = [decode.add(prompt, long) for prompt, _, long in reversed(requests)]
    assert [pair.serves(decode, name) for name in names] == [10 * BLOCK, 1]
    # A router that waits for this reply is given no ticket that has already ended.
    assert pair.finish(prefill, replies[1]).kv_transfer_params is None


def test_a_request_that_prefill_never_gets_costs_decode_seconds(pair):
    prefill, decode = pair.engine("kv_producer"), pair.engine("kv_consumer")
    _, long = both(pair.identity(prefill))
    # The lease's TTL is longer than this waits.
    assert pair.serves(decode, decode.add(new_prompt(40), long)) == 40


def test_a_request_that_prefills_engine_rejects_is_prefilled_on_decode(pair):
    prefill, decode = pair.engine("kv_producer"), pair.engine("kv_consumer")
    prompt, (short, long) = new_prompt(40), both(pair.identity(prefill))
    name = decode.add(prompt, long)
    rejected = prefill.add(prompt, short, rejected=True)
    prefill.scheduler.finish_requests(rejected, RequestStatus.FINISHED_ABORTED)
    assert pair.serves(decode, name) == 40
    assert "which will not prefill it" in decode.sidecar.log()


@pytest.mark.parametrize("kinds", [("full",), ("full", "ring")], ids=["full", "ring"])
@pytest.mark.parametrize("state", ["PAUSED_ALL", "PAUSED_NEW"])
def test_a_paused_prefill_comes_to_rest_and_fails_no_request(pair, state, kinds):
    prefill, decode = (pair.engine(role, kinds=kinds) for role in ("kv_producer", "kv_consumer"))
    identity = pair.identity(prefill)
    requests = [(new_prompt(200), *both(identity)) for _ in range(2)]
    replies = [prefill.add(prompt, short) for prompt, short, _ in requests]
    names = [decode.add(prompt, long) for prompt, _, long in requests]
    for _ in range(3):
        prefill.step()
    pair.engines.remove(prefill)
    pair.until(
        lambda: (
            any(one["valid_tokens"] for one in decode.sidecar.status()["loads"]) or "ring" in kinds
        )
    )
    pair.engines.append(prefill)
    prefill.scheduler.set_pause_state(PauseState[state])
    pair.until(prefill.idle)
    running, queued = (pair.serves(decode, name) for name in names)
    assert queued == 200
    if state == "PAUSED_NEW":
        assert running == 1
    else:
        assert running == 200 if "ring" in kinds else 1 < running < 200
    prefill.scheduler.set_pause_state(PauseState.UNPAUSED)
    for reply in replies:
        pair.serves(prefill, reply)


def test_an_engine_tells_its_sidecar_how_many_requests_it_has(pair):
    decode = pair.engine("kv_consumer")
    requests = lambda: decode.sidecar.status()["ranks"][0]["requests"]  # noqa: E731
    names = [decode.add(new_prompt(8), max_tokens=20) for _ in range(3)]
    decode.step()
    wait_for(lambda: requests() == 3)
    decode.scheduler.finish_requests(names[0], RequestStatus.FINISHED_ABORTED)
    pair.until(decode.idle)
    wait_for(lambda: requests() == 0)


@pytest.mark.parametrize("role", ["kv_consumer", "kv_both"])
def test_a_load_waits_for_decodes_step_only_where_vllm_may_still_write(pair, monkeypatch, role):
    prefill = pair.engine("kv_producer")
    device = SimpleNamespace(caught_up=False)
    monkeypatch.setattr(tensors, "fence", lambda _: lambda: device.caught_up)
    decode, prompt = pair.engine(role), new_prompt(40)
    monkeypatch.undo()
    name = decode.add(prompt, pair.ticket(prefill, prompt))
    decode.step()
    began = bool(decode.connector._worker.transfers._loads) or "loads/loaded/none" in decode.stats
    assert began == hasattr(KVConnectorBase_V1, "has_unordered_loads")
    device.caught_up = True
    assert pair.serves(decode, name) == 1


if hasattr(managers, "DFlashSlidingWindowManager"):

    @pytest.mark.parametrize("chunk", [24, 128])
    def test_a_drafters_window_is_handed_over_though_only_its_tails_have_blocks(pair, chunk):
        options = {"kinds": ("full", "drafted"), "chunk": chunk, "blocks": 64}
        prefill, decode = (pair.engine(role, **options) for role in ("kv_producer", "kv_consumer"))
        identity = pair.identity(prefill)
        for length in (2, WINDOW, WINDOW + 1, 4 * BLOCK + 1, 140, 200):
            prompt = new_prompt(length)
            assert pair.serves(decode, decode.add(prompt, pair.ticket(prefill, prompt), 3)) == 1
            # Both engines have the start of this one cached.
            prompt, (short, long) = prompt + new_prompt(20), both(identity)
            prefill.add(prompt, short)
            assert pair.serves(decode, decode.add(prompt, long, 3)) == 1
