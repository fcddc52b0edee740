"""Handoffs between vLLM's real schedulers, through real sidecars. test_schedulers.py runs these."""

import pytest
from rig.pair import both, new_prompt
from rig.stepped import BLOCK, WINDOW
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from harness import free_port
from kvferry import dispatch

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


def test_a_request_that_decode_rejects_is_soon_freed_and_one_that_queues_is_not(pair):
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
