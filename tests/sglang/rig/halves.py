"""What a scheduler gives its senders or receivers, for tests that have no engine."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.disaggregation.utils import MetadataBuffers

import kvferry
from harness import SMALL, wait_for
from kvferry.sglang import directory
from kvferry.sglang.auxiliary import Auxiliary
from kvferry.sglang.epochs import Epochs
from kvferry.sglang.heads import Heads
from kvferry.sglang.layout import Shard
from kvferry.sglang.manager import Manager
from kvferry.sglang.rooms import Rooms

ROOM = 7
VOCABULARY = 100


def req(**fields):
    absent = ("cache_salt", "extra_key", "lora_id", "multimodal_inputs", "input_embeds")
    absent += ("positional_embed_overrides", "disagg_prefill_dp_rank", "session")
    given = {"rid": "r", "bootstrap_room": ROOM, "origin_input_ids": range(48), **fields}
    return SimpleNamespace(**dict.fromkeys(absent) | given)


def even_shard(layers, heads, tp_rank=0, tp_size=1, *place, **more):
    """Of a model whose layers all have as many heads."""
    share = Heads(heads, tp_rank * heads // tp_size, max(1, heads // tp_size))
    known = dict.fromkeys(range(layers), share)
    return Shard(layers, known, tp_rank, tp_size, *place, latents=known, **more)


class Side:
    def __init__(self, rank, hidden=16, page_size=SMALL.block_tokens, **place):
        self.rank, self.finished = rank, True
        self.epochs = Epochs({})
        self.buffers = MetadataBuffers(2, hidden, torch.float32, 0)
        self.manager = Manager(
            rank=rank,
            page_size=page_size,
            rooms=Rooms(self.epochs),
            auxiliary=Auxiliary(self.buffers, VOCABULARY),
            fence=lambda: lambda: self.finished,
            gather=lambda value: [value],
            replica=directory.Replica(rank.engine_id, [rank.address]),
            **place,
        )


def until(half, *states):
    return wait_for(lambda: (poll := half.poll()) in states and [poll], f"one of {states}")[0]


def cause(half):
    with pytest.raises(kvferry.Error) as raised:
        half.failure_exception()
    return str(raised.value)
