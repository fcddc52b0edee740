"""SGLang's auxiliary buffers: the first token, its logprobs, a drafter's start, and counts.

A request has one row in each. The rows travel with the lease's final part.
"""

from __future__ import annotations

import hashlib
from typing import Any

import torch

from kvferry.client.errors import Error

_MAX_BYTES = 1 << 20
_TOKENS = (
    "output_ids",
    "output_token_logprobs_idx",
    "output_top_logprobs_idx",
    "output_topk_index",
)


class Auxiliary:
    def __init__(self, buffers: Any, vocab_size: int) -> None:
        """``buffers`` is SGLang's ``MetadataBuffers``."""
        found = vars(buffers).items()
        self._tables = {name: table for name, table in sorted(found) if torch.is_tensor(table)}
        self._vocab_size = vocab_size
        shapes = [(name, table.dtype, table.shape[1:]) for name, table in self._tables.items()]
        self._schema = hashlib.sha256(repr(shapes).encode()).digest()[:8]
        self._bytes = len(self._schema) + sum(table[0].nbytes for table in self._tables.values())
        if self._bytes > _MAX_BYTES:
            raise Error(
                f"a request's auxiliary buffers take {self._bytes} bytes, but {_MAX_BYTES} can "
                "travel; lower --sampling-mask-max-tokens"
            )

    def pack(self, index: int) -> bytes:
        rows = (table[index].cpu().view(torch.uint8).numpy() for table in self._tables.values())
        return b"".join((self._schema, *rows))

    def unpack(self, packed: bytes, index: int, room: int) -> None:
        """Writes the rows, unless they hold something that SGLang would trip over."""
        if len(packed) != self._bytes or not packed.startswith(self._schema):
            raise Error(
                "prefill's auxiliary buffers have other shapes than decode's; run one version of "
                "SGLang, with the same settings for speculative decoding and sampling masks"
            )
        rows, at = {}, len(self._schema)
        for name, table in self._tables.items():
            end = at + table[0].nbytes
            rows[name] = torch.frombuffer(bytearray(packed[at:end]), dtype=table.dtype)
            at = end
        if rows["bootstrap_room"][0].item() != room:
            raise Error("prefill's auxiliary buffers are those of another room")
        for name in _TOKENS:
            if not 0 <= rows[name].min() <= rows[name].max() < self._vocab_size:
                raise Error(f"prefill's {name} has a token outside the vocabulary")
        for name, table in self._tables.items():
            table[index] = rows[name].view(table.shape[1:])
