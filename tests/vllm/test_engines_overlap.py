"""Concurrent dispatch on real engines: each chunk of a prompt moves while the next is computed."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rig.engine import completion
from rig.fleet import BLOCK
from rig.prompts import logprobs, new_prompt

from harness import wait_for
from kvferry import params

PATH = "/v1/completions"
LONG = 5 * BLOCK + 1
policies = pytest.mark.parametrize("policy", ["fail", "recompute"])


@pytest.fixture
def both(fleet):
    """Makes prefill's and decode's bodies for a prompt."""
    identity = params.identity_of(ticket := fleet.chunked.prefill(new_prompt(2)))
    params.release(fleet.consumer_sidecar.socket, ticket)
    fleet.wait_idle()
    return lambda prompt, **fields: params.for_both(completion(prompt, **fields), identity)


@pytest.fixture
def send():
    with ThreadPoolExecutor() as pool:
        yield lambda engine, body: pool.submit(engine.http.post, PATH, json=body)


def wait_landed(fleet, tokens):
    loads = lambda: [one["valid_tokens"] for one in fleet.consumer_sidecar.status()["loads"]]  # noqa: E731
    wait_for(lambda: loads() == [tokens], f"{tokens} tokens to land", timeout=120)


def sequential(fleet, decode, prompt):
    salt = {"cache_salt": "sequential"}
    return logprobs(decode.complete(prompt, fleet.chunked.prefill(prompt, **salt), **salt))


def check_broken(fleet, decode, policy, prompt, response, lines, intact):
    assert f"with {intact} valid tokens" in lines()
    if policy == "fail":
        assert response.status_code == 500
    else:
        assert fleet.agrees(prompt, response.raise_for_status().json())
        computed = re.findall(r" ([1-9]\d*) context tokens", lines())
        assert sum(map(int, computed)) == len(prompt) - intact


def test_behind_vllm_router_most_of_a_prompt_moves_before_prefill_ends(fleet, send):
    decode, prompt = fleet.decode["fail"], new_prompt(LONG)
    with fleet.router(fleet.chunked, decode) as router:
        # The router learns prefill's identity from its first reply.
        with fleet.transferring(decode, 10):
            router.complete(new_prompt(10))
        with fleet.transferring(decode, LONG):
            with fleet.stopping_at(4 * BLOCK):
                answer = send(router, completion(prompt))
                wait_landed(fleet, 4 * BLOCK)
                assert [one["ready_tokens"] for one in fleet.leases()] == [4 * BLOCK]
            answer = answer.result().raise_for_status().json()
    # They are float32. The router parses and prints them, which can change a float64's last bit.
    exact = lambda steps: [{k: np.float32(v) for k, v in one.items()} for one in steps]  # noqa: E731
    assert exact(logprobs(answer)) == exact(sequential(fleet, decode, prompt))


def test_decode_may_come_before_or_after_prefill(fleet, both, send):
    decode, prompts = fleet.decode["fail"], [new_prompt(BLOCK + 1) for _ in range(2)]
    (first, its_decode), (second, early_decode) = map(both, prompts)
    with fleet.transferring(decode, sum(map(len, prompts))):
        send(fleet.chunked, first).result().raise_for_status()
        answers = [send(decode, its_decode).result()]
        waiting = send(decode, early_decode)
        wait_landed(fleet, 0)
        send(fleet.chunked, second).result().raise_for_status()
        answers.append(waiting.result())
    for prompt, answer in zip(prompts, answers, strict=True):
        assert logprobs(answer.json()) == sequential(fleet, decode, prompt)


def test_a_request_id_loads_nothing_without_its_prompt(fleet, both, send):
    decode, prompt = fleet.decode["fail"], new_prompt(100)
    short, long = both(prompt)
    send(fleet.chunked, short).result().raise_for_status()
    with decode.logging("prompt_mismatch"):
        assert send(decode, long | {"prompt": new_prompt(100)}).result().status_code == 500
    with fleet.transferring(decode, 100):
        assert fleet.agrees(prompt, send(decode, long).result().json())


@policies
def test_an_aborted_prefill_leaves_decode_the_rest_under_either_policy(fleet, both, send, policy):
    decode, prompt = fleet.decode[policy], new_prompt(LONG)
    short, long = both(prompt)
    with decode.logging("lease_gone") as lines:
        with fleet.stopping_at(BLOCK), fleet.chunked.sending(short):
            response = send(decode, long)
            wait_landed(fleet, BLOCK)
        response = response.result()
    intact = int(re.search(r"with (\d+) valid tokens", lines())[1])
    assert BLOCK <= intact < LONG - 1
    check_broken(fleet, decode, "recompute", prompt, response, lines, intact)


@policies
def test_a_sidecar_killed_during_prefill_leaves_an_intact_prefix(fleet, both, send, policy):
    decode, prompt = fleet.decode[policy], new_prompt(2 * BLOCK + 1)
    short, long = both(prompt)
    with fleet.stopping_at(BLOCK), decode.logging("peer_lost") as lines:
        reply, response = send(fleet.chunked, short), send(decode, long)
        wait_landed(fleet, BLOCK)
        fleet.producer_sidecar.kill()
        response = response.result()
    assert reply.result().is_success
    check_broken(fleet, decode, policy, prompt, response, lines, BLOCK)
    fleet.restart_producer_sidecar()


def test_a_preempted_prefill_ends_its_load_and_still_answers(fleet, both, send):
    decode, prompt = fleet.decode["fail"], new_prompt(LONG)
    short, long = both(prompt)
    before = fleet.chunked.metric("num_preemptions_total")
    # It takes at least three of prefill's seven blocks, and the long prompt needs six.
    neighbour = completion(new_prompt(2 * BLOCK + 1), max_tokens=600)
    with decode.logging("lease_gone") as lines, fleet.chunked.sending(neighbour):
        wait_for(lambda: fleet.chunked.metric("kv_cache_usage_perc") > 0.4, timeout=120)
        response = send(decode, long)
        wait_landed(fleet, 0)
        reply = send(fleet.chunked, short)
        response = response.result()
    assert reply.result().is_success
    assert fleet.chunked.metric("num_preemptions_total") > before
    intact = int(re.search(r"with (\d+) valid tokens", lines())[1])
    assert 0 < intact <= 4 * BLOCK
    check_broken(fleet, decode, "recompute", prompt, response, lines, intact)


def test_a_request_that_queues_on_prefill_for_longer_than_the_ttl_still_loads(fleet, both, send):
    decode, prompt = fleet.decode["fail"], new_prompt(8)
    short, long = both(prompt)
    fleet.restart_producer_sidecar(lease_ttl="5s")
    with fleet.occupied(fleet.chunked):
        reply, answer = send(fleet.chunked, short), send(decode, long)
        ages = lambda: [one["age_ms"] for one in fleet.consumer_sidecar.status()["loads"]]  # noqa: E731
        wait_for(lambda: answer.done() or max(ages(), default=0) > 7000)
        assert not answer.done() and not reply.done()
    assert fleet.agrees(prompt, answer.result().raise_for_status().json())


def test_a_prompt_that_decode_has_cached_ends_the_lease_while_prefill_goes_on(fleet, both, send):
    decode, prompt = fleet.decode["fail"], new_prompt(2 * BLOCK + 1)
    decode.complete(prompt)
    short, long = both(prompt)
    with fleet.stopping_at(BLOCK):
        reply = send(fleet.chunked, short)
        wait_for(lambda: [one for one in fleet.leases() if one["ready_tokens"]])
        assert send(decode, long).result().is_success
        wait_for(lambda: not fleet.leases())
    assert reply.result().is_success


def test_siblings_share_the_derived_ticket(fleet, both, send):
    decode, prompts = fleet.decode["fail"], [new_prompt(BLOCK + 9), new_prompt(9)]
    short, long = both(prompts, n=2, temperature=1, top_k=1)
    with fleet.transferring(decode, BLOCK + 9):
        reply, answer = send(fleet.chunked, short | {"n": 2}), send(decode, long)
        choices = answer.result().raise_for_status().json()["choices"]
    assert reply.result().is_success and len(choices) == 4
    assert all(fleet.agrees(prompts[one["index"] // 2], {"choices": [one]}) for one in choices)
