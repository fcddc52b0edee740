"""One real vLLM prefills and another decodes, with SmolLM2, over NIXL, under the policy `fail`."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from rig.engine import TO_PREFILL, completion
from rig.fleet import BLOCK
from rig.prompts import logprobs, new_prompt, same_start

from harness import wait_for


@pytest.fixture
def decode(fleet):
    return fleet.decode["fail"]


@pytest.mark.parametrize("blocks", [1, 7])
def test_logprobs_equal_a_single_engines_bit_for_bit(fleet, decode, blocks):
    prompt = new_prompt(blocks * BLOCK + 1)
    with fleet.transferring(decode, len(prompt)):
        answer = decode.complete(prompt, fleet.prefill.prefill(prompt))
    assert logprobs(answer) == fleet.reference(prompt).cached
    assert "over nixl" in decode.log()
    assert decode.metric("kvferry_loads_total", 'status="loaded"') >= 1


def test_each_worker_attached_once_to_a_sidecar_that_started_after_it(fleet):
    assert len(fleet.consumer_sidecar.status()["ranks"]) == 2
    for engine in (fleet.prefill, *fleet.decode.values()):
        assert engine.log().count("kvferry: attached rank") == 1


@pytest.mark.parametrize("length", [100, 2 * BLOCK, 300])
def test_a_prompt_need_not_fill_its_blocks(fleet, decode, length):
    prompt = new_prompt(length)
    with fleet.transferring(decode, length):
        assert fleet.agrees(prompt, decode.complete(prompt, fleet.prefill.prefill(prompt)))


def test_an_answer_to_another_prompt_would_be_noticed(fleet):
    assert not fleet.agrees(new_prompt(100), fleet.prefill.complete(new_prompt(100)))


def test_concurrent_requests_each_get_their_own_pages(fleet, decode):
    prompts = [new_prompt(length) for length in range(110, 230, 20)]
    with fleet.transferring(decode, sum(map(len, prompts))), ThreadPoolExecutor(6) as pool:
        tickets = list(pool.map(fleet.prefill.prefill, prompts))
        answers = list(pool.map(decode.complete, prompts, tickets))
    assert all(map(fleet.agrees, prompts, answers))


@pytest.mark.parametrize(("stream", "word"), [(False, "walrus"), (True, "lantern")])
def test_chat(fleet, decode, stream, word):
    question = f"The password is {word}. What is the password?"
    body = {"model": "model", "temperature": 0, "messages": [{"role": "user", "content": question}]}
    path = "/v1/chat/completions"
    first = fleet.prefill.http.post(
        path, json=body | {"max_tokens": 1, "kv_transfer_params": TO_PREFILL}
    ).json()
    body |= {"max_tokens": 12, "stream": stream, "kv_transfer_params": first["kv_transfer_params"]}
    with fleet.transferring(decode, first["usage"]["prompt_tokens"]):
        response = decode.http.post(path, json=body).raise_for_status()
    if stream:
        *events, done = (line.removeprefix("data: ") for line in response.iter_lines() if line)
        assert done == "[DONE]"
        text = "".join(json.loads(e)["choices"][0]["delta"].get("content") or "" for e in events)
    else:
        text = response.json()["choices"][0]["message"]["content"]
    assert word in text.lower()


def test_a_prompt_partly_cached_on_decode_loads_the_rest(fleet, decode):
    prompt = new_prompt(3 * BLOCK + 1)
    decode.complete(same_start(prompt, BLOCK), max_tokens=1)
    with fleet.transferring(decode, len(prompt) - BLOCK):
        answer = decode.complete(prompt, fleet.prefill.prefill(prompt))
    assert logprobs(answer) == fleet.reference(prompt).cached


def test_a_repeated_prompt_loads_nothing_and_releases_its_ticket(fleet, decode):
    prompt = new_prompt(BLOCK + 1)
    first = decode.complete(prompt, fleet.prefill.prefill(prompt))
    with fleet.transferring(decode, 0):
        assert logprobs(decode.complete(prompt, fleet.prefill.prefill(prompt))) == logprobs(first)


@pytest.mark.parametrize("params", [None, {}, {"do_remote_prefill": False}, TO_PREFILL])
def test_a_request_with_no_ticket_is_prefilled_locally(fleet, decode, params):
    prompt = new_prompt(BLOCK + 1)
    with fleet.transferring(decode, 0):
        answer = decode.complete(prompt, params)
    assert logprobs(answer) == fleet.reference(prompt).cold
    assert answer["kv_transfer_params"] is None


def test_a_ticket_survives_added_keys_and_integers_turned_into_floats(fleet, decode):
    prompt = new_prompt(100)
    ticket = json.loads(json.dumps(fleet.prefill.prefill(prompt)), parse_int=float)
    with fleet.transferring(decode, 100):
        assert fleet.agrees(prompt, decode.complete(prompt, ticket | {"router": [1] * 500_000}))


def test_a_cache_salt_is_part_of_the_prompt(fleet, decode):
    prompt = new_prompt(100)
    ticket = fleet.prefill.prefill(prompt, cache_salt="mine")
    with decode.logging("prompt_mismatch"):
        assert decode.post(prompt, ticket, cache_salt="yours").status_code == 500
    with fleet.transferring(decode, 100):
        assert fleet.agrees(prompt, decode.complete(prompt, ticket, cache_salt="mine"))


@pytest.mark.parametrize("policy", ["fail", "recompute"])
@pytest.mark.parametrize(("count", "n"), [(1, 3), (2, 1), (2, 2)])
def test_siblings_share_one_ticket(fleet, policy, count, n):
    decode, prompts = fleet.decode[policy], [new_prompt(BLOCK + 9) for _ in range(count)]
    # vLLM allows several samples only with a temperature; top_k makes them greedy again.
    sampling = {"n": n, "temperature": 1, "top_k": 1}
    ticket = fleet.prefill.prefill(prompts, **sampling)
    wait_for(lambda: len(fleet.leases()) == 1)
    with fleet.transferring(decode, len(prompts[0])):
        choices = decode.complete(prompts, ticket, **sampling)["choices"]
    assert len(choices) == count * n
    assert all(fleet.agrees(prompts[one["index"] // n], {"choices": [one]}) for one in choices)


@pytest.mark.parametrize(
    ("fields", "status"),
    [({"max_tokens": 10**6}, 400), ({"prompt_logprobs": 1}, 200)],
    ids=["rejected", "prompt logprobs"],
)
def test_a_request_that_will_not_load_frees_prefills_blocks(fleet, decode, fields, status):
    prompt = new_prompt(100)
    ticket = fleet.prefill.prefill(prompt)
    wait_for(fleet.leases)
    with fleet.transferring(decode, 0):
        assert decode.post(prompt, ticket, **fields).status_code == status
    wait_for(lambda: not fleet.leases())


def test_a_prefill_that_is_aborted_lends_nothing(fleet):
    body = completion(new_prompt(100), TO_PREFILL, max_tokens=900)
    with fleet.prefill.sending(body):
        wait_for(lambda: fleet.prefill.metric("num_requests_running"))
    fleet.wait_idle()


def test_a_preempted_request_is_recomputed_without_its_spent_ticket(fleet, decode):
    # Each fits in three blocks and soon needs a fourth. Decode has eleven.
    prompts = [new_prompt(3 * BLOCK - 2) for _ in range(3)]
    tickets = [fleet.prefill.prefill(prompt) for prompt in prompts]
    before = decode.metric("num_preemptions_total")
    with ThreadPoolExecutor(3) as pool:
        answers = list(
            pool.map(lambda p, t: decode.complete(p, t, max_tokens=48), prompts, tickets)
        )
    assert decode.metric("num_preemptions_total") > before
    assert all(map(fleet.agrees, prompts, answers))


def test_a_request_that_queues_for_longer_than_the_ttl_still_loads(fleet, decode):
    ttl, prompt = 3, new_prompt(BLOCK + 1)
    fleet.restart_producer_sidecar(lease_ttl=f"{ttl}s")
    with fleet.transferring(decode, len(prompt)), ThreadPoolExecutor(1) as pool:
        with fleet.occupied(decode):
            answer = pool.submit(decode.complete, prompt, fleet.prefill.prefill(prompt))
            wait_for(fleet.holds)
            time.sleep(2 * ttl)
            assert not answer.done()
        assert fleet.agrees(prompt, answer.result())


def test_a_client_that_hangs_up_in_the_queue_frees_prefills_blocks(fleet, decode):
    prompt = new_prompt(100)
    body = completion(prompt, fleet.prefill.prefill(prompt))
    with fleet.occupied(decode):
        with decode.sending(body):
            wait_for(fleet.holds)
        wait_for(lambda: not fleet.leases() and not fleet.holds())
