"""A long prompt is copied and checked in the call, and hashed and sent by the rank's thread."""

import array
import contextlib
import hashlib
import pickle
import struct
import threading
import weakref

import numpy as np
import pytest

import kvferry
from harness import Cluster, Handoff
from harness.reuse import PATIENT, Engine, prompt
from harness.sidecar import wait_for
from kvferry.client.message import Message
from kvferry.v1 import worker_pb2 as pb

LONG = 40_000
TINY = kvferry.Layout(layers=1, heads=1, block_tokens=16, cell_bytes=8, format="bfloat16")
BLOCKS = 4096
MUTABLE = {"list": list, "array": np.array, "array.array": lambda ids: array.array("q", ids)}
FORMS = MUTABLE | {"tuple": tuple, "Tokens": kvferry.Tokens}


@pytest.fixture(scope="module")
def pair():
    with Cluster() as cluster:
        yield cluster.pair("local", TINY, BLOCKS, lease_ttl="10m")
        cluster.wait_idle()


def documented(ids, context=b""):
    """The digest as worker.proto defines it."""
    words = struct.pack(f"<{len(ids)}q", *ids)
    return hashlib.sha256(struct.pack("<Q", len(context)) + context + words).digest()


@contextlib.contextmanager
def busy_hashing(rank):
    """Keeps the rank's thread in the middle of a hash, so that it sends nothing."""
    entered, done = threading.Event(), threading.Event()

    def compute():
        entered.set()
        assert done.wait(30)
        return bytes(32)

    rank.release(kvferry.new_ticket("nobody", [rank.address], 1), kvferry.Digest(1, compute))
    assert entered.wait(30)
    try:
        yield
    finally:
        done.set()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("odd", [7, -1, 1 << 40, -(1 << 63), (1 << 63) - 1])
def test_the_digest_is_the_documented_one_at_every_length(form, odd):
    for length in (1, 2047, 2048, 8191, 8192, LONG):
        ids = [*prompt(length - 1), odd]
        tokens = kvferry.Tokens(FORMS[form](ids))
        assert tokens.tolist() == ids
        for count, context in ((length, b""), (length, b"lora"), (length // 2, b"lora")):
            assert tokens.digest(count, context).compute() == documented(ids[:count], context)


def test_tokens_are_sliced_joined_and_pickled_and_a_digest_leaves_them_behind():
    ids = prompt(LONG)
    tokens = kvferry.Tokens(ids)
    assert (tokens[:5] + tokens[-9:] + tokens[9:5]).tolist() == ids[:5] + ids[-9:]
    assert pickle.loads(pickle.dumps(tokens[3:])).tolist() == ids[3:]
    pickled = pickle.dumps(tokens.digest(context=b"salt"))
    assert len(pickled) < 200
    assert pickle.loads(pickled).compute() == documented(ids, b"salt")
    with pytest.raises(TypeError):
        tokens.packed[0] = 1
    with pytest.raises(kvferry.Error, match=f"0 to the prompt's {LONG}"):
        tokens.digest(LONG + 1)


@pytest.mark.parametrize("bad", [0.5, "7", None, [7], 1 << 63, 1 << 64])
def test_one_bad_id_at_the_end_of_a_long_prompt_raises_at_once(pair, bad):
    one = Handoff(*pair, LONG)
    with pytest.raises(kvferry.Error, match="token_ids must be a flat list"):
        one.load(token_ids=[*one.token_ids[:-1], bad])
    with pytest.raises(kvferry.Error, match=r"block ids must be integers|outside the pool"):
        one.load(block_ids=[*one.target[:-1], bad])
    # What the ticket does not cover is not the rank's concern.
    one.check_loaded(one.offer().load(token_ids=[*one.token_ids, bad]))


@pytest.mark.parametrize("form", MUTABLE)
def test_a_long_block_list_is_checked_at_once(pair, form):
    one = Handoff(*pair, LONG)
    for last, cause in ((-1, "-1 is outside"), (BLOCKS, "outside"), (one.target[0], "twice")):
        with pytest.raises(kvferry.Error, match=cause):
            one.load(block_ids=MUTABLE[form]([*one.target[:-1], last]))


@pytest.mark.parametrize("form", MUTABLE)
def test_a_caller_may_change_its_ids_as_soon_as_the_call_returns(pair, form):
    one = Handoff(*pair, LONG).offer()
    blocks, tokens = MUTABLE[form](one.target), MUTABLE[form](one.token_ids)
    with busy_hashing(one.consumer):
        future = one.load(block_ids=blocks, token_ids=tokens)
        blocks[0] = blocks[-1] = tokens[0] = tokens[-1] = 1
    one.check_loaded(future)


def test_the_last_token_and_the_context_of_a_long_prompt_count(pair):
    one = Handoff(*pair, LONG, context=b"salt").offer()
    other = [*one.token_ids[:-1], one.token_ids[-1] + 1]
    short = kvferry.Tokens(one.token_ids).digest(LONG - 1, b"salt")
    for change in ({"token_ids": other}, {"context": b""}, {"token_ids": short, "context": b""}):
        assert one.load(**change).result(30).reason == "prompt_mismatch"
    digest = kvferry.Tokens(one.token_ids).digest(context=b"salt")
    with pytest.raises(kvferry.Error, match="already covers its context"):
        one.load(token_ids=digest)
    one.check_loaded(one.load(token_ids=digest, context=b""))


def test_later_calls_do_not_overtake_one_that_waits_for_its_digest(pair):
    one = Handoff(*pair, LONG)
    with busy_hashing(one.producer):
        one.offer(ready_tokens=0)
        one.producer.extend(one.request_id, one.source, LONG)
    one.check_loaded(one.load())

    one = Handoff(*pair, LONG).offered(ready_tokens=0)
    with busy_hashing(one.consumer):
        future = one.load()
        one.consumer.cancel(one.request_id)
    assert (future.result(30).status, one.released()) == ("cancelled", "released")


def hold_many(rank, count):
    """Holds so many long prompts, and returns how many of them are still in memory."""
    ids, copies = np.arange(LONG), []
    for n in range(count):
        tokens = kvferry.Tokens(ids)
        copies.append(weakref.ref(tokens.packed.obj))
        rank.hold(str(n), kvferry.new_ticket("nobody", [rank.address], LONG), tokens)
    return lambda: sum(copy() is not None for copy in copies)


def test_few_prompts_wait_to_be_hashed_even_if_the_sidecar_is_frozen_or_gone(cluster):
    sidecar = cluster.sidecar(transport="tcp")
    rank = cluster.attach(sidecar, "kv_consumer", TINY, BLOCKS)
    sidecar.freeze()
    with busy_hashing(rank):
        rank.release({"padding": "x" * 200_000})
        rank.release({"padding": "x" * 200_000})
        in_memory = hold_many(rank, 200)
        assert 0 < in_memory() <= 64
    wait_for(lambda: not in_memory(), "the prompts to be hashed")
    sidecar.kill()
    wait_for(lambda: not rank.attached)
    assert not hold_many(rank, 10)()


def test_a_hold_that_was_never_hashed_reaches_the_next_sidecar(cluster):
    one = Handoff(*cluster.pair("tcp", TINY, BLOCKS, lease_ttl="10m"), LONG).offered()
    with busy_hashing(one.consumer):
        one.consumer.hold(one.request_id, one.ticket, one.token_ids)
        one.consumer.sidecar.restart()
    wait_for(lambda: one.consumer.sidecar.status()["holds"], "the hold")
    one.consumer.cancel(one.request_id)
    assert one.released() == "released"


def test_a_message_in_pieces_reads_as_the_whole():
    tokens, blocks = kvferry.Tokens(range(5000)), [np.arange(n, dtype="<u4") for n in (300, 0, 2)]
    fetch = pb.FetchPrefix(request_id="r", prompt=pb.Prompt(context=b"salt"))
    message = Message(pb.WorkerMessage(fetch=fetch)).with_arrays("fetch.blocks.ids", blocks)
    message.with_tokens("fetch.prompt.token_ids", tokens)
    fetch.prompt.token_ids = bytes(tokens.packed)
    fetch.blocks.extend(pb.Blocks(ids=ids.tolist()) for ids in blocks)
    assert pb.WorkerMessage.FromString(b"".join(message.pieces)).fetch == fetch


def test_a_prefix_longer_than_the_streams_window_is_shared_found_and_fetched(cluster):
    sidecar, count = cluster.sidecar(transport="tcp", **PATIENT), 300_000
    source, asker = (Engine(cluster, sidecar, layout=TINY, num_blocks=20_000) for _ in range(2))
    ids = np.array(prompt(count))
    tokens, blocks = kvferry.Tokens(ids), np.arange(count // 16)
    source.rank.layer(0)[blocks] = ids.view(np.uint8).reshape(-1, 1, 16, 8)
    with busy_hashing(source.rank):
        source.rank.share(blocks, ids)
        expected, ids[:] = ids.copy(), 0
    wait_for(lambda: asker.rank.lookup(tokens, source.source).result(30) == count, "the share")
    assert asker.rank.fetch("r", blocks, tokens, source.source).result(30).valid_tokens == count
    assert asker.rank.layer(0)[blocks].tobytes() == expected.tobytes()
