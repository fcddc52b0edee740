"""Senders and receivers on real sidecars, driven as a scheduler would, for cases that engines on
one CPU cannot be made to reach: unfinished passes, LoRA, media, replicas, and one rank's fault.
"""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rig.halves import ROOM, VOCABULARY, Side, cause, req, until
from sglang.srt.disaggregation.base import KVPoll

import kvferry
from harness import SMALL, cells, fill, free_port, wait_for
from kvferry.sglang import directory, polls
from kvferry.sglang.epochs import Epochs
from kvferry.sglang.receiver import Receiver
from kvferry.sglang.rooms import Rooms
from kvferry.sglang.sender import Sender
from kvferry.sglang.stages import Stages

BLOCKS = np.array([5, 3, 9])


@pytest.fixture
def address():
    port = free_port()
    with contextlib.closing(directory.Server("127.0.0.1", port)):
        yield f"127.0.0.1:{port}"


@pytest.fixture
def sides(cluster, address):
    prefill, decode = map(Side, cluster.pair("tcp", policy="fail"))
    directory.register(address, prefill.manager.replica, 0, 1, 5)
    fill(prefill.rank, SMALL.layers, BLOCKS, seed=1)
    return prefill, decode


def meet(prefill, decode, address, **fields):
    """Up to where prefill may start."""
    sender, receiver = Sender(prefill.manager), Receiver(decode.manager, address)
    sender.begin(req(**fields))
    receiver.begin(req(**fields), False)
    until(receiver, polls.WAITING_FOR_INPUT)
    assert sender.poll() == polls.BOOTSTRAPPING
    receiver.send_metadata(BLOCKS, 1)
    until(sender, polls.WAITING_FOR_INPUT)
    sender.init(len(BLOCKS), 0)
    prefill.buffers.output_ids[0, 0], prefill.buffers.bootstrap_room[0, 0] = 42, ROOM
    return sender, receiver


def send(sender, blocks, last=False):
    sender.send(blocks, [] if last else None)


def test_prompts_that_decode_has_whole_take_turns_at_the_spare_page(sides, address):
    prefill, decode = sides
    halves = []
    for index in range(2):
        request = req(bootstrap_room=ROOM + index)
        sender, receiver = Sender(prefill.manager), Receiver(decode.manager, address)
        sender.begin(request)
        receiver.begin(request, False)
        until(receiver, polls.WAITING_FOR_INPUT)
        receiver.send_metadata(BLOCKS[:0], index, decode_prefix_len=len(request.origin_input_ids))
        halves.append((sender, receiver))
    for index, (sender, receiver) in enumerate(halves):
        assert receiver.poll() == polls.TRANSFERRING
        until(sender, polls.WAITING_FOR_INPUT)
        # A prompt that waits for its turn takes none of prefill's blocks.
        assert index or halves[1][0].poll() == polls.BOOTSTRAPPING
        sender.init(len(BLOCKS), index)
        prefill.buffers.bootstrap_room[index, 0] = ROOM + index
        send(sender, BLOCKS, last=True)
        assert until(receiver, polls.SUCCESS, polls.BROKEN) == polls.SUCCESS, cause(receiver)


def test_the_answers_are_sglangs():
    theirs = ("Failed", "Bootstrapping", "WaitingForInput", "Transferring", "Success")
    ours = ("FAILED", "BOOTSTRAPPING", "WAITING_FOR_INPUT", "TRANSFERRING", "SUCCESS")
    assert [getattr(KVPoll, name) for name in theirs] == [getattr(polls, name) for name in ours]


@pytest.mark.parametrize(
    ("other", "agreed"),
    [
        (polls.TRANSFERRING, polls.TRANSFERRING),
        (polls.SUCCESS, polls.FAILED),
        (polls.BROKEN, polls.FAILED),
    ],
)
def test_one_ranks_failure_waits_for_the_others(other, agreed):
    said = []
    polls.agree(lambda mine, _: said.extend(mine) or mine, [other], None)
    assert polls.agree(lambda mine, _: [min(mine + said)], [polls.BROKEN], None) == [agreed]


def test_nothing_is_lent_while_a_pass_may_still_write_it(sides, address):
    prefill, decode = sides
    prefill.finished = decode.finished = False
    sender, receiver = meet(prefill, decode, address)
    send(sender, BLOCKS[:1])
    assert receiver.poll() == polls.TRANSFERRING
    assert [lease["ready_tokens"] for lease in prefill.rank.sidecar.status()["leases"]] == [0]
    assert not decode.rank.sidecar.status()["loads"]

    prefill.finished = decode.finished = True
    sender._early_send_wait_event = SimpleNamespace(query=lambda: False)
    send(sender, BLOCKS[1:2])
    receiver.poll()
    wait_for(
        lambda: [load for load in decode.rank.sidecar.status()["loads"] if load["valid_tokens"]]
    )
    assert [lease["ready_tokens"] for lease in prefill.rank.sidecar.status()["leases"]] == [16]

    send(sender, BLOCKS[2:], last=True)
    until(receiver, polls.SUCCESS)
    until(sender, polls.SUCCESS)
    assert decode.buffers.output_ids[1, 0] == 42
    assert np.array_equal(*(cells(side.rank, SMALL.layers, BLOCKS) for side in sides))


def test_a_last_chunk_with_no_new_page_still_brings_the_first_token(sides, address):
    sender, receiver = meet(*sides, address)
    send(sender, BLOCKS)
    send(sender, BLOCKS[:0], last=True)
    until(receiver, polls.SUCCESS)
    assert sides[1].buffers.output_ids[1, 0] == 42


def test_a_last_chunk_waits_for_the_event_that_sglang_names(sides, address):
    sender, receiver = meet(*sides, address)
    finished = []
    sender._next_send_wait_event = SimpleNamespace(query=lambda: bool(finished))
    send(sender, BLOCKS, last=True)
    assert sender.poll() == polls.TRANSFERRING
    assert not any(lease["ready_tokens"] for lease in sides[0].rank.sidecar.status()["leases"])
    finished.append(True)
    until(sender, polls.SUCCESS)
    until(receiver, polls.SUCCESS)


@pytest.mark.parametrize(
    ("said", "verdict"),
    [
        ([polls.SUCCESS, None], polls.TRANSFERRING),
        ([polls.BROKEN, polls.TRANSFERRING], polls.TRANSFERRING),
        ([polls.SUCCESS, polls.BROKEN], polls.BROKEN),
        ([polls.SUCCESS, polls.SUCCESS], polls.SUCCESS),
    ],
)
def test_the_first_stage_waits_for_every_stages_lease(said, verdict):
    assert Stages(SimpleNamespace(collect=lambda _: said)).verdict("r") == verdict


@pytest.mark.parametrize(
    ("table", "value", "named"),
    [
        ("output_ids", VOCABULARY, "outside the vocabulary"),
        ("output_topk_index", -1, "outside the vocabulary"),
        ("bootstrap_room", 8, "another room"),
    ],
)
def test_auxiliary_rows_that_would_trip_sglang_fail_the_request(
    sides, address, table, value, named
):
    sender, receiver = meet(*sides, address)
    getattr(sides[0].buffers, table)[0, 0] = value
    send(sender, BLOCKS, last=True)
    until(receiver, polls.BROKEN)
    assert named in cause(receiver)
    assert not sides[1].buffers.output_ids.any()


def test_auxiliary_buffers_of_another_shape_fail_the_request(sides, address):
    sender, receiver = meet(Side(sides[0].rank, hidden=32), sides[1], address)
    send(sender, BLOCKS, last=True)
    until(receiver, polls.BROKEN)
    assert "incompatible: prefill's auxiliary buffers have other shapes" in cause(receiver)


def test_an_abort_in_decodes_queue_reaches_prefill(cluster, sides, address):
    sender, receiver = Sender(sides[0].manager), Receiver(sides[1].manager, address)
    sender.begin(req())
    receiver.begin(req(), False)
    receiver.abort()
    assert receiver.poll() == polls.FAILED
    until(sender, polls.FAILED)
    assert "decode gave the request up" in cause(sender)
    cluster.wait_idle()


def test_a_stage_runs_an_admitted_request_though_its_lease_has_ended(cluster, sides, address):
    sender, receiver = meet(Side(sides[0].rank, pipelined=True), sides[1], address)
    receiver.abort()
    cluster.wait_idle()
    assert sender.poll() == polls.WAITING_FOR_INPUT
    send(sender, BLOCKS, last=True)
    until(sender, polls.BROKEN)


@pytest.mark.parametrize(("named", "index"), [(None, ROOM % 2), (0, 0)])
def test_decode_finds_prefills_replica(cluster, address, named, index):
    sidecar = cluster.sidecar(transport="tcp")
    replicas = [
        Side(cluster.attach(sidecar, "kv_producer"), replica_index=n, replica_count=2)
        for n in range(2)
    ]
    for n, side in enumerate(replicas):
        directory.register(address, side.manager.replica, n, 2, 5)
    decode = Side(cluster.attach(sidecar, "kv_consumer"))
    sender, receiver = meet(replicas[index], decode, address, disagg_prefill_dp_rank=named)
    send(sender, BLOCKS, last=True)
    until(receiver, polls.SUCCESS)

    astray = Sender(replicas[0].manager)
    astray.begin(req())
    assert astray.poll() == polls.FAILED
    assert "the room names replica 1" in cause(astray)


def test_a_listed_replica_cannot_be_replaced(sides, address):
    with pytest.raises(kvferry.Error, match="409"):
        directory.register(address, directory.Replica("other", ["127.0.0.1:1"]), 0, 1, 5)
    assert directory.Directory().find(address).result(5) == [sides[0].manager.replica]


@pytest.mark.parametrize("late", [False, True])
def test_decode_takes_no_pages_for_a_request_that_spans_a_change(sides, address, late):
    sender, receiver = meet(*sides, address)
    if late:
        send(sender, BLOCKS, last=True)
        until(sender, polls.SUCCESS)
    sides[1].epochs.advance()
    until(receiver, polls.BROKEN)
    assert "weights changed" in cause(receiver)


@pytest.mark.parametrize("streaming", [False, True])
def test_prefill_offers_nothing_that_was_looked_up_before_a_change(sides, streaming):
    """A request may wait for its grammar, and a streaming session keeps its pages."""
    prefill, session = sides[0], SimpleNamespace(streaming=streaming)
    prefill.epochs.stamp(waited := req(session=session))
    prefill.epochs.advance()
    prefill.epochs.stamp(later := req(session=session))
    first, second = Sender(prefill.manager), Sender(prefill.manager)
    first.begin(waited)
    second.begin(later)
    assert first.poll() == polls.FAILED
    assert "weights changed" in cause(first)
    assert second.poll() == (polls.FAILED if streaming else polls.BOOTSTRAPPING)


def test_media_and_embeddings_are_part_of_a_prompt():
    def media(digest):
        return SimpleNamespace(mm_items=[SimpleNamespace(hash=digest, offsets=[(1, 4)])])

    def overrides(value):
        return SimpleNamespace(embeds=torch.full((1, 2), value), positions=[3])

    variants = [{}]
    for n in (1, 2):
        variants += [{"multimodal_inputs": media(n)}, {"input_embeds": [[n, 0.5]]}]
        variants += [{"positional_embed_overrides": overrides(n)}]
        variants += [{name: str(n)} for name in ("cache_salt", "extra_key")]
        lists = ("token_type_ids", "multi_item_delimiter_indices", "decision_layout")
        variants += [{name: [n]} for name in lists]
    contexts = {Rooms(Epochs({})).enter(req(**fields)).context for fields in variants}
    assert len(contexts) == len(variants)
