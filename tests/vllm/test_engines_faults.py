"""Real vLLM under both policies: the right answer or an error, and then the next request.

The sidecars use the `tcp` transport where a load must be stopped halfway, since all of its bytes
then pass through the test's proxy.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from rig.engine import completion
from rig.fleet import BLOCK
from rig.prompts import logprobs, new_prompt, same_start

from harness import wait_for
from harness.routes import ROUTES


@pytest.fixture(params=["fail", "recompute"])
def policy(request):
    return request.param


@pytest.fixture
def decode(fleet, policy):
    return fleet.decode[policy]


@pytest.fixture
def check(fleet, decode, policy):
    """Checks the response to a failed load, and what the engine does afterwards."""

    def run(prompt, response, intact=0):
        if policy == "recompute":
            expected = fleet.reference(prompt, cached_first=intact)
            assert logprobs(response.raise_for_status().json()) == expected.cold
        else:
            expected = fleet.reference(prompt)
            assert response.status_code == 500
        # With no ticket, the same prompt is served from whatever the prefix cache now holds.
        again = expected.cached if policy == "recompute" else expected.cold
        assert logprobs(decode.complete(prompt)) == again
        fleet.check_serves(decode)

    return run


def test_an_expired_ticket(fleet, decode, check):
    fleet.restart_producer_sidecar(lease_ttl="300ms")
    prompt = new_prompt(BLOCK + 1)
    with fleet.prefill.logging("ended: expired"):
        ticket = fleet.prefill.prefill(prompt)
    with decode.logging("lease_gone"):
        response = decode.post(prompt, ticket)
    fleet.restart_producer_sidecar()
    check(prompt, response)


@pytest.mark.parametrize("longer", [0, 7], ids=["as long", "longer"])
def test_another_prompts_ticket(fleet, decode, check, longer):
    prompt, other = new_prompt(BLOCK + 1), new_prompt(BLOCK + 1 + longer)
    ticket = fleet.prefill.prefill(other)
    with decode.logging("prompt_mismatch"):
        response = decode.post(prompt, ticket)
    # The mistake has not cost the ticket's owner its lease.
    with fleet.transferring(decode, len(other)):
        decode.complete(other, ticket, max_tokens=1)
    check(prompt, response)


def test_a_ticket_that_is_only_the_flag(fleet, decode, check):
    prompt = new_prompt(BLOCK + 1)
    with decode.logging("bad_ticket"):
        response = decode.post(prompt, {"do_remote_prefill": True})
    check(prompt, response)


def test_mistyped_tickets(fleet, decode, policy):
    prompt = new_prompt(20)
    ticket = fleet.prefill.prefill(prompt)
    changes = [{"num_tokens": value} for value in (None, "20", -1, 0.5, 2**62, [20])]
    changes += [{"addresses": "x"}, {"addresses": []}, {"id": {}}, {"engine_id": None}]
    for body in [7, [], *(ticket["kvferry"] | change for change in changes)]:
        with decode.logging("bad_ticket"):
            response = decode.post(prompt, ticket | {"kvferry": body}, max_tokens=1)
        assert response.status_code == (500 if policy == "fail" else 200)
    with fleet.transferring(decode, len(prompt)):
        decode.complete(prompt, ticket, max_tokens=1)


def test_a_frozen_producer(fleet, decode, check):
    # A frozen sidecar may never hear the release, so its lease may have to expire.
    fleet.restart_producer_sidecar(lease_ttl="5s")
    prompt = new_prompt(BLOCK + 1)
    ticket = fleet.prefill.prefill(prompt)
    wait_for(fleet.leases)
    fleet.producer_sidecar.freeze()
    try:
        with decode.logging("stalled"):
            response = decode.post(prompt, ticket)
    finally:
        fleet.producer_sidecar.thaw()
    fleet.wait_idle()
    check(prompt, response)


def test_a_producer_killed_mid_load(fleet, decode, policy, check):
    prompt = new_prompt(7 * BLOCK + 1)
    with ThreadPoolExecutor(1) as pool, decode.logging("peer_lost") as new_lines:
        with fleet.holding_back(prompt) as ticket:
            response = pool.submit(decode.post, prompt, ticket)
            fleet.let_a_block_through()
            fleet.producer_sidecar.kill()
        response = response.result()
    intact = int(re.search(r"with (\d+) valid tokens", new_lines())[1]) // BLOCK * BLOCK
    assert 0 < intact < len(prompt) - 1
    if policy == "recompute":
        computed = wait_for(lambda: re.findall(r" ([1-9]\d*) context tokens", new_lines()))
        assert sum(map(int, computed)) == len(prompt) - intact
    fleet.restart_producer_sidecar()
    check(prompt, response, intact)


def test_decodes_own_sidecar_killed_mid_load_and_restarted(fleet, decode, check):
    prompt = new_prompt(2 * BLOCK + 1)
    with ThreadPoolExecutor(1) as pool, decode.logging("sidecar_lost"):
        with fleet.holding_back(prompt) as ticket:
            response = pool.submit(decode.post, prompt, ticket)
            fleet.let_bytes_through()
            fleet.consumer_sidecar.kill()
        response = response.result()
    fleet.restart_consumer_sidecar()
    check(prompt, response)


def test_a_client_that_hangs_up_mid_load(fleet, decode):
    prompt = new_prompt(2 * BLOCK + 1)
    with (
        fleet.holding_back(prompt) as ticket,
        decode.logging("ended as cancelled"),
        decode.sending(completion(prompt, ticket)),
    ):
        fleet.let_bytes_through()
    fleet.wait_idle()
    assert logprobs(decode.complete(prompt)) == fleet.reference(prompt).cold
    fleet.check_serves(decode)


def test_a_failed_load_spares_the_cached_blocks_that_it_shares(fleet, decode, policy):
    prompt = new_prompt(2 * BLOCK + 1)
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(decode.complete, prompt, max_tokens=40)
        wait_for(lambda: decode.metric("num_requests_running"))
        response = decode.post(same_start(prompt, BLOCK), {"do_remote_prefill": True}, max_tokens=1)
        assert response.status_code == (500 if policy == "fail" else 200)
        assert neighbour.result()["usage"]["completion_tokens"] == 40


@contextmanager
def by_route(fleet, route):
    """NIXL on this route, in small chunks that each need some control messages from the proxy."""
    sidecar, usual = fleet.producer_sidecar, fleet.producer_sidecar.env
    sidecar.env = usual | ROUTES[route].env
    try:
        fleet.restart_producer_sidecar(staging_size="2MiB")
        # Under `auto` NIXL has no TCP, which both of these routes need.
        fleet.consumer_sidecar.flags["transport"] = "nixl"
        fleet.restart_consumer_sidecar()
        yield
    finally:
        sidecar.env = usual
        del fleet.consumer_sidecar.flags["transport"]
        fleet.restart_consumer_sidecar()


@pytest.mark.parametrize("route", ["nixl-writes", "nixl-reads"])
def test_connections_reset_mid_load_change_no_bit_of_the_answer(fleet, route):
    # Under `fail` nothing is recomputed, so a right answer can only have come from the pages.
    decode, proxy, prompt = fleet.decode["fail"], fleet.proxy, new_prompt(7 * BLOCK + 1)

    def valid_tokens():
        return sum(one["valid_tokens"] for one in fleet.consumer_sidecar.status()["loads"])

    def chosen():
        return re.findall(r"chose a transport.*", fleet.consumer_sidecar.log())[-1]

    with by_route(fleet, route), ThreadPoolExecutor(1) as pool:
        ticket = fleet.prefill.prefill(prompt)
        proxy.allow(control=0)
        with fleet.transferring(decode, len(prompt)):
            answer = pool.submit(decode.complete, prompt, ticket)
            try:
                for goal in (BLOCK, 3 * BLOCK):
                    wait_for(lambda goal=goal: valid_tokens() >= goal or proxy.allow(control=128))
                    assert valid_tokens() < len(prompt) - 1
                    assert proxy.reset()
            finally:
                proxy.open()
            answer = answer.result()
        assert "nixl" in chosen() and ROUTES[route].fabric in chosen()
    assert logprobs(answer) == fleet.reference(prompt).cached
    fleet.check_serves(decode)
