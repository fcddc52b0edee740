"""Growing leases on vLLM's own block pool, with no engine."""

from types import SimpleNamespace

import pytest
from rig.engine import TO_PREFILL
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

from kvferry.client import dispatch
from kvferry.vllm.commands import Extend, Load, Offer, Release
from kvferry.vllm.front_end import ROUTERS_ID as PASSED_ON
from kvferry.vllm.groups import CacheGroup, Caches
from kvferry.vllm.scheduler.consumer import Consumer
from kvferry.vllm.scheduler.producer import Producer
from kvferry.vllm.scheduler.writes import Writes
from vllm import SamplingParams

FULL = Caches([CacheGroup(0, "full", 16, 1, {})], 1)
HYBRID = Caches([*FULL.groups, CacheGroup(1, "state", 16, 1, {})], 2)
ADDRESSES = ["127.0.0.1:1", "[::1]:2"]
ROUTERS_ID = f"___prefill_addr_127.0.0.1:8100___decode_addr_127.0.0.1:8200_{'0f' * 16}"


def request(params, name=f"cmpl-{ROUTERS_ID}-0-0123abcd", length=60, **sampling):
    options = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params}, **sampling)
    return Request(name, list(range(length)), options, None)


class Prefill:
    """Schedules one request as vLLM would, on an engine with two workers."""

    def __init__(self, caches=FULL, overlap=True, one=None, invites=True):
        self.block_pool = BlockPool(9, enable_caching=False, hash_block_size=16)
        self.table, self.request = [], one or request(TO_PREFILL)
        self.producer = Producer(caches, "prefill", ADDRESSES, self, overlap, lambda _: invites)
        self.producer.arrive(self.request)
        self.first = self.producer.take_commands()

    def get_blocks(self, _):
        return SimpleNamespace(blocks=[self.table])

    def step(self, tokens=0, preempted=()):
        end = self.request.num_computed_tokens + tokens
        self.table += self.block_pool.get_new_blocks(-(-end // 16) - len(self.table))
        self.producer.growing.step({self.request.request_id: tokens} if tokens else {}, preempted)
        self.request.num_computed_tokens = end
        return self.producer.take_commands()

    def free(self):
        self.block_pool.free_blocks(self.table)
        self.table, self.request.num_computed_tokens = [], 0

    def finish(self, completed=True):
        ids = [[block.block_id for block in self.table]]
        kept, reply = self.producer.finish(self.request, ids, completed=completed)
        assert kept == ("transfer_mode" not in (reply or {}) and completed)
        self.free()
        return reply

    def pinned(self):
        return 8 - self.block_pool.get_num_free_blocks() - len(self.table)


def ready(commands):
    return max((one.ready_tokens for one in commands if isinstance(one, Extend)), default=0)


def test_only_whole_blocks_of_earlier_steps_are_offered():
    prefill = Prefill()
    assert [(type(one), one.ready_tokens) for one in prefill.first] == [(Offer, 0)]
    # A prefix-cache hit, whose block another request may be filling in the same step.
    prefill.request.num_computed_tokens = 16
    assert [ready(prefill.step(tokens)) for tokens in (20, 24, 0)] == [0, 32, 48]
    prefill.finish()
    assert ready(prefill.step()) == 60


@pytest.mark.parametrize("end", ["completed", "aborted", "preempted"])
def test_blocks_stay_out_of_the_pool_until_every_worker_has_seen_the_lease_end(end):
    prefill = Prefill()
    growing, name = prefill.producer.growing, prefill.first[0].request_id
    prefill.step(32)
    prefill.step(28)
    assert not growing.frees_blocks_soon
    if end == "preempted":
        prefill.free()
        assert growing.frees_blocks_soon
    else:
        prefill.finish(completed=end == "completed")
    (last,) = prefill.step(preempted=[prefill.request.request_id] if end == "preempted" else [])
    assert isinstance(last, Extend if end == "completed" else Release)
    growing.ended([name])
    assert prefill.pinned() == (4 if end == "completed" else 2) and growing.busy
    growing.ended([name])
    assert prefill.pinned() == 0 and not growing.busy and not growing.frees_blocks_soon


def test_a_lease_that_ends_early_pins_nothing_more():
    prefill = Prefill()
    prefill.step(32)
    prefill.producer.growing.ended([prefill.first[0].request_id] * 2)
    assert prefill.step(28) == []
    prefill.finish()
    assert prefill.step() == [] and prefill.pinned() == 0


@pytest.mark.parametrize(
    ("overlap", "name", "params", "grows"),
    [
        (True, f"chatcmpl-{ROUTERS_ID}-0123abcd", {}, True),
        (False, f"chatcmpl-{ROUTERS_ID}-0123abcd", {}, False),
        (True, "cmpl-a-clients-own-id-0-0123abcd", {}, False),
        (False, "cmpl-x-0-0123abcd", {"remote_request_id": "asked"}, True),
        (True, "cmpl-x-0-0123abcd", {"remote_request_id": 7}, False),
    ],
)
def test_only_a_router_that_can_dispatch_concurrently_gets_a_derived_ticket(
    overlap, name, params, grows
):
    prefill = Prefill(overlap=overlap, one=request(TO_PREFILL | params, name))
    prefill.step(60)
    reply = prefill.finish()
    assert bool(prefill.first) == ("derived" in reply["kvferry"]) == grows


@pytest.mark.parametrize(
    ("caches", "fields", "tokens"),
    [
        (FULL, {}, 60),
        (HYBRID, {}, 59),
        (HYBRID, {"length": 1}, 0),
        (HYBRID, {"prompt_logprobs": 1}, 0),
    ],
)
def test_decode_derives_the_ticket_that_prefill_offers_or_knows_that_there_is_none(
    caches, fields, tokens
):
    offers = Prefill(caches, one=request(TO_PREFILL, **fields)).first
    to_decode = {"do_remote_prefill": True, "remote_request_id": ROUTERS_ID}
    one = request(to_decode | dispatch.identity("prefill", ADDRESSES), **fields)
    consumer = Consumer(caches)
    consumer.arrive(one)
    assert consumer.tokens_to_load(one, 0) == tokens
    holds = consumer.take_commands()
    assert len(offers) == len(holds) == (1 if tokens else 0)
    for offer, hold in zip(offers, holds, strict=True):
        assert (offer.ticket["kvferry"], offer.prompt) == (hold.ticket["kvferry"], hold.prompt)


@pytest.mark.parametrize(("passed_on", "tokens"), [({}, 0), ({PASSED_ON: ROUTERS_ID}, 60)])
def test_on_a_route_with_ids_of_its_own_both_derive_the_ticket_or_neither(passed_on, tokens):
    offers = Prefill(one=request(TO_PREFILL | passed_on, "resp_1")).first
    to_decode = {"do_remote_prefill": True, "remote_request_id": ROUTERS_ID} | passed_on
    one = request(to_decode | dispatch.identity("prefill", ADDRESSES), "resp_2")
    consumer = Consumer(FULL)
    consumer.arrive(one)
    assert (consumer.tokens_to_load(one, 0), len(offers)) == (tokens, bool(tokens))


def test_a_router_that_was_not_invited_gets_an_ordinary_ticket_for_a_revoked_lease():
    prefill = Prefill(invites=False)
    prefill.producer.revoke(prefill.request)
    prefill.step(60)
    assert "derived" not in prefill.finish()["kvferry"]


@pytest.mark.parametrize(
    ("name", "found"),
    [
        (f"cmpl-{ROUTERS_ID}-0-0123abcd", ROUTERS_ID),
        (f"3_chatcmpl-{ROUTERS_ID}", ROUTERS_ID),
        (ROUTERS_ID[:-1], None),
        (ROUTERS_ID.replace("prefill", "decode"), None),
        ("___prefill_addr____decode_addr_" * 1000, None),
    ],
    ids=range(5),
)
def test_the_routers_id_is_found_inside_an_engines(name, found):
    assert dispatch.routers_id(name) == found


def test_a_load_waits_only_for_steps_that_zero_or_copy_into_its_blocks():
    writes = Writes(steps_in_flight=2)

    def waits(block, tokens=1, zeroed=None, copied=None):
        output = SimpleNamespace(
            new_block_ids_to_zero=zeroed,
            kv_cache_block_copies=copied and [SimpleNamespace(dst_block_id=copied)],
            total_num_scheduled_tokens=tokens,
        )
        return writes.hasten(output, [Load("r", None, None, [[block]], 0)])[0].waits

    assert waits(1, zeroed=[1]) and waits(2, copied=2) and not waits(3, tokens=0)
    assert [waits(1, tokens) for tokens in (0, 0, 1, 1)] == [True, True, True, False]
