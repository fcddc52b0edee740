"""A worker's half against a real sidecar, with the device's progress in the test's hands."""

import threading

import pytest
from rig.transfers import transfers

import kvferry
from harness import wait_for
from kvferry.vllm.commands import Cancel, Load, Offer, Prompt, Release
from kvferry.vllm.worker.fences import Fences

PROMPT = Prompt(range(64), b"")
BLOCKS = [[4, 5, 6, 7]]


@pytest.fixture
def new_worker(sidecar):
    """Makes a worker, and the event that says when its device has caught up."""
    workers = []

    def make(role, groups=1, busy=False):
        layout = kvferry.Layout(layers=1, heads=1, block_tokens=16, cell_bytes=8, format="f")
        fields = {"role": role, "model": "m", "layout": layout, "num_blocks": 8}
        rank = kvferry.attach(sidecar.socket, engine_id=role, **fields)
        finished = threading.Event()
        if not busy:
            finished.set()
        workers.append(transfers(rank, finished.is_set, groups))
        return workers[-1], finished

    yield make
    for worker in workers:
        worker.rank.close()


@pytest.fixture
def ticket(sidecar):
    return kvferry.new_ticket("kv_producer", [sidecar.address], 64)


def next_ends(worker):
    return wait_for(lambda: (ends := worker.poll()) and (ends.received or ends.released) and ends)


@pytest.mark.parametrize("late", ["kv_producer", "kv_consumer"])
def test_no_page_moves_before_the_device_has_finished_with_it(sidecar, new_worker, ticket, late):
    workers = {role: new_worker(role, busy=role == late) for role in ("kv_producer", "kv_consumer")}
    (producer, _), (consumer, _) = workers.values()
    producer.rank.layer(0)[:] = 1
    producer.submit([Offer("r", ticket, PROMPT, BLOCKS)])
    consumer.submit([Load("r", ticket, PROMPT, BLOCKS, 0)])
    waiting = "loads" if late == "kv_producer" else "leases"
    wait_for(lambda: sidecar.status()[waiting])
    assert not producer.poll().released and not consumer.poll().received

    # The device's last writes: the forward pass on one side, zeroing on the other.
    producer.rank.layer(0)[:] = 2
    consumer.rank.layer(0)[:] = 0
    workers[late][1].set()
    workers[late][0].submit([])
    assert next_ends(consumer).received == next_ends(producer).released == {"r"}
    assert (consumer.rank.layer(0)[4:] == 2).all()


def test_a_cancel_follows_the_load_that_waits_for_the_device(new_worker, ticket):
    new_worker("kv_producer")
    consumer, finished = new_worker("kv_consumer", busy=True)
    consumer.submit([Load("r", ticket, PROMPT, BLOCKS, 0)])
    consumer.submit([Cancel("r")])
    finished.set()
    assert wait_for(lambda: consumer.poll().received, timeout=10) == {"r"}


def test_a_load_into_blocks_that_no_step_writes_waits_for_none(new_worker, ticket):
    (producer, _), (consumer, _) = new_worker("kv_producer"), new_worker("kv_consumer", busy=True)
    producer.submit([Offer("r", ticket, PROMPT, BLOCKS)])
    consumer.submit([Load("r", ticket, PROMPT, BLOCKS, 0, waits=False)])
    assert next_ends(consumer).received == {"r"}


def test_a_request_counts_for_a_drain_until_the_device_lets_it_be_offered(
    sidecar, new_worker, ticket
):
    producer, finished = new_worker("kv_producer", busy=True)
    producer.submit([Offer("r", ticket, PROMPT, BLOCKS)], requests=0)
    wait_for(lambda: sidecar.status()["ranks"][0]["requests"] == 1)
    finished.set()
    producer.poll()
    wait_for(lambda: sidecar.status()["ranks"][0]["requests"] == 0)
    assert sidecar.status()["leases"]


def test_a_release_needs_no_further_step(new_worker, ticket):
    (producer, _), (consumer, _) = new_worker("kv_producer"), new_worker("kv_consumer", busy=True)
    producer.submit([Offer("r", ticket, PROMPT, BLOCKS)])
    consumer.submit([Release(ticket, PROMPT)])
    assert wait_for(lambda: producer.poll().released, timeout=10) == {"r"}


@pytest.mark.parametrize(
    ("groups", "failed", "invalid"), [(1, set(), {6, 7}), (2, {"r"}, set())], ids=["one", "hybrid"]
)
def test_a_failure_is_reported_in_the_form_that_vllm_accepts(new_worker, groups, failed, invalid):
    consumer, _ = new_worker("kv_consumer", groups)
    consumer.submit([Load("r", {"do_remote_prefill": True}, PROMPT, BLOCKS, 32)])
    ends = next_ends(consumer)
    assert (ends.received, ends.failed, ends.invalid_blocks) == ({"r"}, failed, invalid)
    assert not consumer.poll().received


def test_a_command_that_the_client_refuses_is_still_reported(new_worker, ticket):
    (producer, _), (consumer, _) = new_worker("kv_producer"), new_worker("kv_consumer")
    producer.submit([Offer("r", ticket, PROMPT, [[99]])])
    consumer.submit([Load("r", ticket, PROMPT, [[99]], 0)])
    assert producer.poll().released == {"r"}
    assert consumer.poll().invalid_blocks == {99}


def test_an_offer_waits_for_the_step_that_wrote_its_blocks_and_for_no_later_one():
    # Each fence passes once the device has finished the steps that were queued before it.
    queued, finished = [0], [0]
    fences = Fences(lambda: lambda steps=queued[0]: finished[0] >= steps)
    load = Load("loads", None, PROMPT, BLOCKS, 0)
    offer = Offer("offers", None, PROMPT, BLOCKS, written_in=1)
    for step, commands in ((1, []), (2, []), (3, [load, offer])):
        fences.add(commands, step)
        queued[0] = step
    ready = []
    for finished[0] in range(3):
        ready.append(fences.take_ready())
    assert ready == [[], [offer], [load]]
