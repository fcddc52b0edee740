"""Moves one request between two of SGLang's pools, with a real sidecar and no engine.

What must arrive is what the pools tell SGLang's own backends to copy: an address and the length of
an item for each buffer.
"""

import contextlib
import ctypes
import random

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import StateType

from harness import free_port
from kvferry.sglang import directory, polls
from kvferry.sglang.blocks import BlockLists
from kvferry.sglang.layout import share_pool
from kvferry.sglang.receiver import Receiver
from kvferry.sglang.sender import Sender
from rig.halves import ROOM, Side, cause, even_shard, req, until
from rig.pools import PAGES, SLOTS

WINDOW = 100
#: By class: what lists its buffers, and what their items are numbered by.
_LISTED = {
    "DSATokenToKVPool": {"state": "page", "compress_tail": "row"},
    "SWAKVPool": {"state": "window"},
    "HybridLinearKVPool": {"state": "slot"},
    "QSATokenToKVPool": {
        "state": "slot",
        "qsa_compressed_state": "page",
        "qsa_pending_state": "row",
    },
    "MiniMaxSparseKVPool": {"index_k_state": "page"},
    "MiniMaxM3Nvfp4KVPool": {"index_k_state": "page"},
    "DeepSeekV4TokenToKVPool": {"state": "window", "request_state": "row"},
}
_SCALES = ("kv_scale", "k_scale", "v_scale", "native_k_scale", "native_v_scale")


def _listed(pool):
    if type(pool).__name__ == "MLATokenToKVPoolFP4":
        # Its list gives a page twice the length that it has.
        yield _buffers(pool, ["kv"]), "page"
    else:
        yield pool.get_contiguous_buf_infos(), "page"
    for name, by in _LISTED.get(type(pool).__name__, {}).items():
        yield getattr(pool, f"get_{name}_buf_infos")(), by
    # SGLang's backends leave some of these behind, though its attention reads them.
    yield _buffers(pool, _SCALES), "page"
    yield _buffers(getattr(pool, "full_kv_pool", None), _SCALES), "page"
    yield _buffers(getattr(pool, "swa_kv_pool", None), _SCALES), "window"
    yield _buffers(getattr(pool, "index_kv_pool", None), ["k", "v"]), "page"


def _buffers(pool, names):
    found = [one for name in names for one in getattr(pool, f"{name}_buffer", None) or ()]
    items = [one.nbytes // (pool.size // pool.page_size + 1) for one in found]
    return [one.data_ptr() for one in found], [one.nbytes for one in found], items


class Half(Side):
    """One rank, with one request's pages, window, slot and row."""

    def __init__(self, cluster, role, pool, draft=None):
        self.pools, page = [pool, *filter(None, [draft])], pool.page_size
        shard = even_shard(4, 2, window_tokens=WINDOW)
        drafter = draft and (draft, even_shard(6, 1, window_tokens=WINDOW))
        regions, layout = share_pool(pool, shard, getattr(pool, "mamba_pool", None), drafter)
        rank = cluster.attach(cluster.sidecars[0], role, layout, regions=regions)
        super().__init__(rank, page_size=page, lists=BlockLists.for_layout(layout))
        rng = random.Random(role)
        self.pages, (slot, row, *window) = (rng.sample(range(1, n), 4) for n in (PAGES, SLOTS))
        self.own = {"window": window[: -(-WINDOW // page)], "slot": [slot], "row": [row]}
        given = {StateType.SWA: np.array(self.own["window"]), StateType.MAMBA: [np.array(slot)]}
        given[StateType.QSA_PENDING] = np.array([row])
        self.state_indices = [given[kind] for kind in self.manager.kv_args.state_types]

    def memory(self, indices):
        return [
            np.ctypeslib.as_array((ctypes.c_uint8 * item).from_address(address + index * item))
            for pool in self.pools
            for infos, by in _listed(pool)
            for address, length, item in zip(*infos, strict=True)
            for index in indices[by]
            if length
        ]

    def lent(self, first_page=0):
        return self.memory(self.own | {"page": self.pages[first_page:]})

    def whole(self):
        return self.memory(dict.fromkeys(self.own, range(1, SLOTS)) | {"page": range(1, PAGES)})


def hand_over(cluster, make, make_decode=None, cached_pages=0):
    cluster.sidecar(transport="tcp")
    prefill = Half(cluster, "kv_producer", *make())
    decode = Half(cluster, "kv_consumer", *(make_decode or make)())
    rng, page = np.random.default_rng(0), prefill.manager.page_size
    for item in prefill.whole():
        item[:] = rng.integers(1, 256, len(item), np.uint8)
    for item in decode.whole():
        item[:] = 0
    port = free_port()
    with contextlib.closing(directory.Server("127.0.0.1", port)):
        directory.register(f"127.0.0.1:{port}", prefill.manager.replica, 0, 1, 30)
        sender, receiver = Sender(prefill.manager), Receiver(decode.manager, f"127.0.0.1:{port}")
        sender.begin(req(origin_input_ids=range(4 * page)))
        receiver.begin(req(origin_input_ids=range(4 * page)), False)
        until(receiver, polls.WAITING_FOR_INPUT)
    pages = np.array(decode.pages[cached_pages:])
    receiver.send_metadata(pages, 1, decode.state_indices, decode_prefix_len=cached_pages * page)
    until(sender, polls.WAITING_FOR_INPUT, polls.FAILED)
    sender.init(4, 0)
    prefill.buffers.bootstrap_room[0, 0] = ROOM
    prefill.buffers.output_hidden_states[0] = torch.arange(16)
    sender.send(np.array(prefill.pages[:3]), None)
    sender.send(np.array(prefill.pages[3:]), prefill.state_indices)
    until(receiver, polls.SUCCESS, polls.BROKEN)
    return prefill, decode, receiver


def assert_moves(cluster, make, cached_pages=0):
    """All that SGLang would copy arrives, and nothing else."""
    prefill, decode, receiver = hand_over(cluster, make, cached_pages=cached_pages)
    assert receiver.poll() == polls.SUCCESS, cause(receiver)
    sent, got = (np.concatenate(half.lent(cached_pages)) for half in (prefill, decode))
    assert np.array_equal(sent, got)
    assert np.count_nonzero(np.concatenate(decode.whole())) == len(sent)
    assert decode.buffers.output_hidden_states[1].tolist() == list(range(16))
