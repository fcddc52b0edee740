"""The scheduler's decisions, on vLLM's own requests and with no engine."""

import pytest
import torch
from rig import tiny
from rig.engine import TO_PREFILL
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

import kvferry
from kvferry.client.ticket import ticket_id, ticket_tokens
from kvferry.vllm.commands import Cancel, Hold, Load, Offer, Reject, Release
from kvferry.vllm.groups import CacheGroup, Caches
from kvferry.vllm.scheduler.consumer import Consumer
from kvferry.vllm.scheduler.producer import Producer
from kvferry.vllm.scheduler.prompts import digest_of
from kvferry.vllm.scheduler.requests import Kin
from vllm import SamplingParams

FULL = Caches([CacheGroup(0, "full", 16, 1, {})], 1)
HYBRID = Caches([*FULL.groups, CacheGroup(1, "state", 16, 1, {})], 2)
BLOCKS = [[1, 2, 3]]


def request(params, name="cmpl-x-0-0123abcd", length=40, sampling=None, **fields):
    extra = {"kv_transfer_params": params}
    options = SamplingParams(max_tokens=8, extra_args=extra, **(sampling or {}))
    return Request(name, list(range(length)), options, None, **fields)


def ticket(tokens=40):
    return kvferry.new_ticket("prefill", ["127.0.0.1:1"], tokens)


def image(name, offset=4, length=8):
    return [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, length))]


def kinds(half):
    return [type(command) for command in half.take_commands()]


def arrived(caches, *requests):
    consumer = Consumer(caches)
    for one in requests:
        consumer.arrive(one)
    return consumer


def prefill(producer, one, completed=True, beyond=0):
    producer.arrive(one)
    one.num_computed_tokens = one.num_prompt_tokens + beyond
    return producer.finish(one, BLOCKS, completed=completed)


def new_producer(caches):
    return Producer(caches, "prefill", ["127.0.0.1:1"], manager=None)


@pytest.mark.parametrize(
    ("request_id", "child", "prompt_index"),
    [
        ("cmpl-abc-0-0123abcd", None, 0),
        ("cmpl-abc-0-01234567", None, 0),
        ("cmpl-abc-12-01234567", None, 12),
        ("3_cmpl-7_x-9-1-0123abcd", 3, 1),
        ("cmpl-line\nbreak-2-0123abcd", None, 2),
        ("cmpl-abc-2", None, 2),
        ("0_chatcmpl-abc-5-0123abcd", 0, 0),
        ("5f0c-11-0123abcd", None, 0),
    ],
)
def test_kinship_is_read_from_the_ends_of_an_id(request_id, child, prompt_index):
    kin = Kin.of(request_id)
    assert (kin.child, kin.prompt_index) == (child, prompt_index)


def adapter(folder, name="a", number=1, **options):
    return LoRARequest(name, number, str(tiny.save_lora(folder, "layers.0", **options)))


def test_everything_that_changes_the_pages_changes_the_name(tmp_path):
    variants = [
        {},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        {"lora_request": adapter(tmp_path / "one")},
        {"lora_request": adapter(tmp_path / "other weights", seed=3)},
        {"lora_request": adapter(tmp_path / "other scale", alpha=16)},
        {"mm_features": image("cat")},
        {"mm_features": image("dog")},
        {"mm_features": image("cat", offset=5)},
        {"prompt_embeds": torch.zeros(40, 4, dtype=torch.bfloat16)},
        {"prompt_embeds": torch.ones(40, 4, dtype=torch.bfloat16)},
    ]
    names = {digest_of(request(None, **v), 40).token_ids.compute() for v in variants}
    assert len(names) == len(variants)


def test_the_name_ignores_where_an_adapter_is_and_what_lies_past_the_ticket(tmp_path):
    one = request(None, lora_request=adapter(tmp_path / "here"))
    there = adapter(tmp_path / "there", "b", 2)
    other = request(None, lora_request=there, mm_features=image("cat", 32))
    assert digest_of(one, 32) == digest_of(other, 32)


def test_samples_of_one_prompt_share_one_offer_and_one_ticket():
    producer = new_producer(FULL)
    ends = [prefill(producer, request(TO_PREFILL, f"{n}_cmpl-x-0-0123abcd")) for n in (1, 0, 2)]
    assert [lent for lent, _ in ends] == [True, False, False]
    assert len({ticket_id(one) for _, one in ends} - {None}) == 1
    assert kinds(producer) == [Offer]


@pytest.mark.parametrize(
    ("one", "completed"),
    [
        (request(None), True),
        (request(TO_PREFILL), False),
        (request(TO_PREFILL, "cmpl-x-1-0123abcd"), True),
    ],
    ids=["not asked", "aborted", "second prompt"],
)
def test_nothing_is_offered_whose_ticket_would_reach_nobody(one, completed):
    producer = new_producer(FULL)
    assert prefill(producer, one, completed) == (False, None)
    assert kinds(producer) == []


def test_a_hybrid_prefill_stops_before_the_last_token():
    one = request(TO_PREFILL)
    _, given = prefill(new_producer(HYBRID), one)
    assert (ticket_tokens(given), one.num_tokens, one.max_tokens) == (39, 39, 1)


@pytest.mark.parametrize(
    ("fields", "beyond"),
    [
        ({"length": 1}, 0),
        ({"sampling": {"prompt_logprobs": 1}}, 0),
        ({"mm_features": image("cat", offset=32)}, 0),
        ({}, 1),
    ],
    ids=["one token", "prompt logprobs", "ends in an image", "ran on"],
)
def test_a_state_from_the_wrong_point_is_never_offered(fields, beyond):
    one = request(TO_PREFILL, **fields)
    assert prefill(new_producer(HYBRID), one, beyond=beyond) == (False, None)


@pytest.mark.parametrize(
    ("caches", "tokens", "length", "cached", "expected"),
    [
        (FULL, 40, 40, 0, 40),
        (FULL, 40, 40, 16, 24),
        (FULL, 33, 33, 32, 0),
        (FULL, 20, 40, 0, 20),
        (FULL, 20, 40, 32, 0),
        (FULL, 99, 40, 16, 24),
        (HYBRID, 39, 40, 16, 23),
        (HYBRID, 40, 40, 0, 0),
    ],
)
def test_a_load_covers_what_the_ticket_has_and_decode_lacks(
    caches, tokens, length, cached, expected
):
    one = request(ticket(tokens), length=length)
    assert arrived(caches, one).tokens_to_load(one, cached) == expected


def test_a_request_loads_once_and_is_then_prefilled_locally():
    one = request(ticket())
    consumer = arrived(FULL, one)
    consumer.tokens_to_load(one, 0)
    consumer.load(one, BLOCKS)
    assert kinds(consumer) == [Load]
    consumer.load_ended(one.request_id)
    assert consumer.tokens_to_load(one, 0) == 0
    consumer.give_up(one)
    assert kinds(consumer) == []
    assert not one.kv_transfer_params["do_remote_prefill"]


def test_a_queuing_request_is_held_once_and_an_abort_ends_the_hold():
    one = request(ticket())
    consumer = arrived(FULL, one)
    assert [kinds(consumer), kinds(consumer)] == [[Hold], []]
    consumer.give_up(one)
    assert kinds(consumer) == [Cancel]


@pytest.mark.parametrize("rejected", [False, True])
def test_a_ticket_is_released_with_its_prompt_or_rejected_without(rejected):
    one = request(ticket(), abort_immediately=rejected)
    consumer = arrived(FULL, one)
    consumer.give_up(one)
    (release,) = consumer.take_commands()
    assert isinstance(release, Reject if rejected else Release)


def test_vllms_stand_in_for_a_failed_request_leaves_the_ticket_to_its_owner():
    shared = ticket()
    failed, stand_in = request(shared), request(shared, "x", abort_immediately=True)
    consumer = arrived(FULL, failed)
    consumer.load(failed, BLOCKS)
    consumer.load_ended(failed.request_id)
    consumer.arrive(stand_in)
    assert kinds(consumer) == [Load]
    # The owner comes, and is rejected.
    consumer.arrive(stand_in)
    assert kinds(consumer) == [Reject]


def test_later_samples_wait_for_the_first_and_later_prompts_do_not():
    shared = ticket()
    names = ("0_cmpl-x-0-0123abcd", "1_cmpl-x-0-0123abcd", "1_cmpl-x-1-4567abcd")
    first, *others = (request(shared, name) for name in names)
    consumer = arrived(FULL, first, *others)
    assert consumer.tokens_to_load(first, 0) == 40
    consumer.load(first, BLOCKS)
    assert [consumer.tokens_to_load(one, 0) for one in others] == [None, 0]
    consumer.load_ended(first.request_id)
    assert [consumer.tokens_to_load(one, 0) for one in others] == [0, 0]
    for one in others:
        consumer.give_up(one)
    assert kinds(consumer) == [Load]


def test_an_offer_names_the_last_step_that_computed_its_request():
    producer, one = new_producer(FULL), request(TO_PREFILL)
    producer.arrive(one)
    for scheduled in ({one.request_id: 20}, {one.request_id: 20}, {"another": 64}):
        producer.step(scheduled, ())
    one.num_computed_tokens = 40
    producer.finish(one, BLOCKS, completed=True)
    assert [offer.written_in for offer in producer.take_commands()] == [2]


@pytest.mark.parametrize("own", [None, image("placeholder")], ids=["only tokens", "placeholder"])
@pytest.mark.parametrize("behind_dynamo", [False, True])
def test_only_behind_dynamo_does_decode_take_prefills_word_for_the_media(own, behind_dynamo):
    producer, consumer = new_producer(FULL), Consumer(FULL, media_from_ticket=behind_dynamo)
    _, reply = prefill(producer, request(TO_PREFILL, mm_features=image("cat")))
    consumer.arrive(request(reply, mm_features=own))
    (offer,), (hold,) = producer.take_commands(), consumer.take_commands()
    assert (offer.prompt == hold.prompt) == behind_dynamo


@pytest.mark.parametrize(
    "told",
    [7, "{", "7", "[7]", "[[[]]]", "[" * 100_000, '[["a", -1, 8]]', '[["a", 0, 1000]]'],
    ids=range(8),
)
def test_media_names_that_cannot_be_read_are_ignored(told):
    one, consumer = request(ticket() | {"kvferry_media": told}), Consumer(FULL, None, True)
    consumer.arrive(one)
    assert [hold.prompt for hold in consumer.take_commands()] == [digest_of(one, 40)]


def test_a_bare_flag_is_no_failure_where_prefill_has_nothing_to_hand_over():
    """llm-d's coordinator sets the flag whether or not prefill has returned a ticket."""
    one = request({"do_remote_prefill": True}, length=1)
    consumer = arrived(HYBRID, one)
    assert consumer.tokens_to_load(one, 0) == 0
    assert kinds(consumer) == []
