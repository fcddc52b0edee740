"""How a request's two halves meet: both derive the same tickets from its bootstrap room.

Prefill must not start before decode has blocks for the prompt, or each engine could fill up with
requests that the other has not admitted. So a room has a second, empty lease, its *gate*. Decode
holds the gate while the request queues, and opens it by releasing it.
"""

from __future__ import annotations

import hashlib
import json
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from kvferry.client.errors import Error
from kvferry.client.ticket import Ticket, new_ticket
from kvferry.client.tokens import Digest, Tokens
from kvferry.sglang.directory import Replica
from kvferry.sglang.epochs import Epochs, stamp_of

_MAX_ROOMS = 1 << 16
# These change what a token attends to, or how it is embedded. Older versions lack some.
_STRUCTURE = ("token_type_ids", "multi_item_delimiter_indices", "decision_layout")


@dataclass(frozen=True)
class Claim:
    """A ticket, and the prompt that it is good for."""

    ticket: Ticket
    digest: Digest


@dataclass(frozen=True)
class Visit:
    """One request's use of a room."""

    room: int
    #: How many used the room before. The samples of one request all come with the same room.
    turn: int
    token_ids: Tokens
    context: bytes
    epoch: int

    def claims(self, prefill: Replica) -> tuple[Claim, Claim]:
        """The prompt's, and the gate's."""
        engine_id, addresses, tokens = prefill.engine_id, prefill.addresses, len(self.token_ids)
        name = f"{engine_id} {self.room} {self.turn}"
        pages = new_ticket(engine_id, addresses, tokens, derive_from=name)
        gate = new_ticket(engine_id, addresses, 1, derive_from=f"{name} gate")
        # The rank's thread computes both, so the scheduler's hashes no long prompt.
        whole, first = (
            self.token_ids.digest(tokens, self.context),
            Tokens(self.token_ids[:1].tolist()),
        )
        of_gate = Digest(1, lambda: first.digest(1, whole.compute()).compute())
        return Claim(pages, whole), Claim(gate, of_gate)


class Rooms:
    """Counts the uses of recent rooms. All ranks see the same requests in the same order."""

    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs
        self._turns: OrderedDict[Hashable, int] = OrderedDict()

    def enter(self, req: Any, prefill: str = "") -> Visit:
        room = req.bootstrap_room
        # To SGLang a room of 0 means "nothing has arrived", and a larger one overflows its buffers.
        if type(room) is not int or not 0 < room < 1 << 63:
            raise Error(f"bootstrap_room is {room!r}; it must be from 1 to 2**63 - 1")
        turn = self._turns.pop((prefill, room), 0)
        self._turns[prefill, room] = turn + 1
        if len(self._turns) > _MAX_ROOMS:
            self._turns.popitem(last=False)
        tokens = Tokens(req.origin_input_ids)
        return Visit(room, turn, tokens, context_of(req), stamp_of(req).epoch)

    def spans_a_change(self, visit: Visit) -> bool:
        return visit.epoch != self._epochs.now


def context_of(req: Any) -> bytes:
    """All but the tokens that decides a prompt's keys and values, or who may share them."""
    stamp = stamp_of(req)
    context: dict[str, Any] = {"salt": stamp.salt, "key": stamp.key, "lora": stamp.adapter}
    context |= {name: getattr(req, name, None) for name in _STRUCTURE}
    if req.multimodal_inputs is not None:
        context["media"] = [[item.hash, item.offsets] for item in req.multimodal_inputs.mm_items]
    if req.input_embeds is not None:
        context["embeds"] = _hash(req.input_embeds)
    if (overrides := req.positional_embed_overrides) is not None:
        context["overrides"] = [_hash(overrides.embeds), overrides.positions]
    present = {key: value for key, value in context.items() if value}
    return json.dumps(present, default=str).encode() if present else b""


def _hash(embeddings: object) -> str:
    values = torch.as_tensor(embeddings).detach().to("cpu", torch.float32).contiguous()
    return hashlib.sha256(values.numpy()).hexdigest()
