"""Encoding a message without copying its long fields, and before its digest is known.

Protobuf reads encodings that follow each other as one merged message. So the library encodes the
short fields, and each long one follows as a message that has only that field.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy.typing as npt
from google.protobuf.message import Message as Fields

from kvferry.client.stream import Later, Piece
from kvferry.client.tokens import DIGEST_BYTES, Digest, Tokens

_LENGTH_DELIMITED = 2


class Message:
    """A ``path`` names a field through those that contain it, as ``offer.blocks.ids`` does."""

    def __init__(self, short: Fields) -> None:
        self._kind = short.DESCRIPTOR
        self.pieces: list[Piece] = [short.SerializeToString()]

    def with_digest(self, path: str, digest: Digest | None) -> Message:
        if digest is None:
            return self
        return self._with(
            path, digest.compute() if digest.known else Later(DIGEST_BYTES, digest.compute)
        )

    def with_tokens(self, path: str, tokens: Tokens) -> Message:
        return self._with(path, tokens.packed)

    def with_arrays(self, path: str, arrays: Iterable[npt.NDArray[Any]]) -> Message:
        """Adds fixed-width numbers, which must not change afterwards.

        Each array gets its own item of any repeated message on the path.
        """
        for numbers in arrays:
            self._with(path, numbers.data.cast("B") if len(numbers) else b"")
        return self

    def _with(self, path: str, value: Piece) -> Message:
        self.pieces += _header(self._kind, path, len(value)), value
        return self


@functools.lru_cache(maxsize=1024)
def _header(kind: Any, path: str, size: int) -> bytes:
    name, _, rest = path.partition(".")
    field = kind.fields_by_name[name]
    inner = _header(field.message_type, rest, size) if rest else b""
    return _varint(field.number << 3 | _LENGTH_DELIMITED) + _varint(len(inner) + size) + inner


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
