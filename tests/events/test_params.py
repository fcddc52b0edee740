"""Bypassing remote prefill, and the helpers for proxies."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

import kvferry
from harness import Handoff
from kvferry import params
from kvferry.client import dispatch

BYPASS = ["something-else", kvferry.BYPASS_REMOTE_PREFILL]
TICKET = kvferry.new_ticket("prefill", ["127.0.0.1:1"], 40) | {"theirs": {"kept": 1}}


@dataclass
class Sampling:
    extra_args: dict | None = None
    max_tokens: int | None = 50
    min_tokens: int = 5
    n: int = 2


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_bypass_loads_nothing_releases_the_ticket_and_is_no_failure(cluster, policy):
    producer, consumer = cluster.pair("tcp", policy=policy, lease_ttl="5m")
    handoff = Handoff(producer, consumer, 100).offered()
    outcome = handoff.load(annotations=BYPASS, cached_tokens=16).result(30)
    assert outcome == kvferry.Outcome("bypassed", 16)
    assert handoff.released() == "released" and handoff.canary_lives()

    for ticket in (None, {"do_remote_prefill": True}):
        outcome = handoff.load(ticket=ticket, block_ids=[], annotations=BYPASS).result(30)
        assert outcome == kvferry.Outcome("bypassed", 0)
    assert consumer.sidecar.status()["bypasses"] == 3
    assert "a load broke" not in consumer.sidecar.log()
    consumer.sidecar.kill()
    assert handoff.load(annotations=BYPASS).result(30).status == "bypassed"


def test_a_bypass_spares_another_prompts_ticket_and_other_annotations_load(cluster):
    handoff = Handoff(*cluster.pair("local"), 100).offered()
    assert handoff.load(token_ids=[0] * 100, annotations=BYPASS).result(30).status == "bypassed"
    assert handoff.load(annotations=BYPASS[:1]).result(30).status == "loaded"
    handoff.check()


def test_a_reply_is_released_through_any_sidecar_without_attaching(cluster):
    producer, consumer = cluster.pair("tcp", lease_ttl="5m")
    handoff = Handoff(producer, consumer, 100).offered()
    socket, reply = consumer.sidecar.socket, {"kv_transfer_params": handoff.ticket}
    params.release(socket, reply)
    assert handoff.released() == "released"
    params.release(socket, handoff.ticket)
    params.release(socket, {"kv_transfer_params": None})
    with pytest.raises(kvferry.Error, match="bad_ticket"):
        params.release(socket, {"kv_transfer_params": {"do_remote_prefill": True}})


def test_bodies_keep_unknown_keys_and_are_not_changed_in_place():
    body = {"messages": [], "stream": True, "stream_options": {}, "max_completion_tokens": 50}
    body |= {"min_tokens": 5, "n": 2, "mine": 1, "kv_transfer_params": {"trace": "t", "kvferry": 0}}
    original = copy.deepcopy(body)

    prefill = params.for_prefill(body)
    asked = prefill.pop("kv_transfer_params")
    one = {"max_tokens": 1, "max_completion_tokens": 1, "n": 1}
    assert prefill == {"messages": [], "stream": False, "mine": 1} | one
    assert (asked["do_remote_decode"], asked["do_remote_prefill"]) == (True, False)
    assert asked["trace"] == "t" and "kvferry" not in asked

    decode = params.for_decode(body, {"choices": [], "kv_transfer_params": TICKET})
    assert decode == original | {"kv_transfer_params": {"trace": "t"} | TICKET}
    local = params.for_decode(body, {"kv_transfer_params": None})["kv_transfer_params"]
    assert local == {"trace": "t", "do_remote_prefill": False, "do_remote_decode": False}
    assert params.for_prefill({"input": "x"})["max_output_tokens"] == 1
    assert body == original


def test_sampling_parameters_keep_unknown_keys_and_are_not_changed_in_place():
    sampling = Sampling({"mine": 1})
    prefill = params.for_prefill(sampling)
    assert (prefill.max_tokens, prefill.min_tokens, prefill.n) == (1, 0, 1)
    assert prefill.extra_args["kv_transfer_params"]["do_remote_decode"]
    decode = params.for_decode(sampling, SimpleNamespace(kv_transfer_params=TICKET))
    assert decode == Sampling({"mine": 1, "kv_transfer_params": TICKET})
    assert sampling == Sampling({"mine": 1})


@pytest.mark.parametrize("request_", [{}, {"kv_transfer_params": "junk"}, Sampling()], ids=str)
def test_a_request_is_marked_as_bypassed_and_keeps_the_mark(request_):
    assert not params.is_bypassed(request_)
    assert params.is_bypassed(params.for_decode(params.bypass(request_), TICKET))
    assert params.is_bypassed({"annotations": BYPASS})
    assert not params.is_bypassed({"annotations": 7})


def test_concurrent_requests_share_a_new_id_and_keep_no_earlier_handoff():
    body = params.for_decode({"max_tokens": 9, "kv_transfer_params": {"trace": "t"}}, TICKET)
    identity = params.identity_of({"kv_transfer_params": TICKET})
    (prefill, decode), (again, _) = (params.for_both(body, identity) for _ in range(2))
    assert (prefill["max_tokens"], decode["max_tokens"]) == (1, 9)
    prefill, decode, again = (one["kv_transfer_params"] for one in (prefill, decode, again))
    assert prefill["remote_request_id"] == decode["remote_request_id"] != again["remote_request_id"]
    assert prefill["do_remote_decode"] and decode["do_remote_prefill"]
    assert decode["trace"] == "t" and "kvferry" not in decode
    ticket = dispatch.derived_ticket(decode, 40)["kvferry"]
    assert ticket == TICKET["kvferry"] | {"id": ticket["id"], "derived": True}
    assert (
        "remote_request_id"
        not in params.for_prefill({"kv_transfer_params": decode})["kv_transfer_params"]
    )
    for reply in (None, {}, {"kvferry": 7}, {"kvferry": {"engine_id": "e", "addresses": "x"}}):
        assert params.identity_of(reply) is None
