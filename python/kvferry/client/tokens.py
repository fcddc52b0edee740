"""A prompt's token ids, read once, and the digest that names them.

Reading a list needs the GIL, so another thread could not do it sooner, and the caller may change
the list once a call returns. So ids are copied at once. Hashing needs no GIL, and is put off.
"""

from __future__ import annotations

import array
import contextlib
import hashlib
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from kvferry.client.errors import Error
from kvferry.client.ids import Integers, TokenIds, read_tokens

DIGEST_BYTES = 32
# Fewer than this are hashed in about the time that it takes to wake another thread.
_HASHED_LATER = 1 << 13
# For fewer than this, NumPy's overhead is more than it saves.
_LONG_LIST = 1 << 11


class Digest:
    """Names so many tokens in their context. It stands for both where no token is sent.

    Made by `Tokens.digest`. It pickles to a few bytes, and its length is that of the prompt.
    """

    def __init__(self, num_tokens: int, value: bytes | Callable[[], bytes]) -> None:
        self._num_tokens, self._value = num_tokens, value

    @property
    def known(self) -> bool:
        return isinstance(self._value, bytes)

    def compute(self) -> bytes:
        """Hashes the tokens without the GIL, unless that has been done, and lets go of them."""
        value = self._value
        if not isinstance(value, bytes):
            value = self._value = value()
        return value

    def __len__(self) -> int:
        return self._num_tokens

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Digest) and self.compute() == other.compute()

    def __reduce__(self) -> tuple[Any, ...]:
        return Digest, (self._num_tokens, self.compute())


class Tokens:
    """A checked copy of a prompt's ids, which never changes. Any thread may make or use one.

    Given as ``token_ids``, it is neither read nor copied again, and nor is a slice of it.
    """

    #: Eight bytes for each id, little-endian.
    packed: memoryview
    _named: tuple[bytes, Digest] | None = None

    def __init__(self, token_ids: TokenIds) -> None:
        self.packed = first_tokens(token_ids, None).packed

    def digest(self, num_tokens: int | None = None, context: bytes = b"") -> Digest:
        """Of the first ``num_tokens``, or of all. The latest is remembered."""
        count = len(self) if num_tokens is None else num_tokens
        if not isinstance(count, int | np.integer) or not 0 <= count <= len(self):
            raise Error(f"num_tokens is {count!r}; it must be from 0 to the prompt's {len(self)}")
        context, packed = read_context(context), self.packed[: 8 * int(count)]
        named = self._named
        if named is None or (named[0], len(named[1])) != (context, count):
            later = count >= _HASHED_LATER
            value = (lambda: _hash(packed, context)) if later else _hash(packed, context)
            named = self._named = context, Digest(int(count), value)
        return named[1]

    def tolist(self) -> list[int]:
        return self.packed.cast("q").tolist()

    def __len__(self) -> int:
        return len(self.packed) // 8

    def __getitem__(self, part: slice) -> Tokens:
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise TypeError("Tokens takes only a slice with no step; use tolist() to read its ids")
        first, end, _ = part.indices(len(self))
        return self if end - first == len(self) else _wrap(self.packed[8 * first : 8 * end])

    def __add__(self, other: Tokens) -> Tokens:
        if not len(self) or not len(other):
            return self if len(self) else other
        return _wrap(b"".join((self.packed, other.packed)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokens) and self.packed == other.packed

    def __reduce__(self) -> tuple[Any, ...]:
        # An out-of-band buffer could be a view of memory that the receiver's queue uses again.
        return _wrap, (self.packed.tobytes(),)


def _wrap(packed: bytes | memoryview) -> Tokens:
    tokens = Tokens.__new__(Tokens)
    tokens.packed = memoryview(packed).toreadonly()
    return tokens


def _hash(packed: memoryview, context: bytes) -> bytes:
    digest = hashlib.sha256(struct.pack("<Q", len(context)) + context)
    digest.update(packed)
    return digest.digest()


def first_tokens(token_ids: TokenIds, most: int | None) -> Tokens:
    """At most so many of a prompt's ids. What follows them is not checked."""
    if isinstance(token_ids, Tokens):
        return token_ids[:most]
    ids = read_tokens(token_ids)
    return _wrap(_pack(ids, len(ids) if most is None else min(most, len(ids))))


def name_prompt(
    token_ids: TokenIds | Digest, num_tokens: int | None, context: bytes
) -> tuple[Tokens | Digest, Digest | None]:
    """The ids, and the digest of the first ``num_tokens``, unless they do not cover so many."""
    if isinstance(token_ids, Digest):
        if read_context(context):
            raise Error("a Digest already covers its context; give the context to Tokens.digest")
        return token_ids, token_ids if len(token_ids) == num_tokens else None
    # Ragged ids are the caller's mistake, and must not pass for a shorter prompt.
    tokens = token_ids if isinstance(token_ids, Tokens) else first_tokens(token_ids, num_tokens)
    if num_tokens is None or len(tokens) < num_tokens:
        return tokens, None
    return tokens, tokens.digest(num_tokens, context)


def read_context(context: object) -> bytes:
    if not isinstance(context, bytes | bytearray):
        raise Error(f"context must be bytes, not {type(context).__name__}")
    return bytes(context)


def _pack(ids: Integers, count: int) -> bytes | memoryview:
    if isinstance(ids, np.ndarray | array.array) and count:
        return np.asarray(ids)[:count].astype("<i8").data.cast("B")
    if isinstance(ids, list) and count >= _LONG_LIST:
        # This is the fastest way through a list. A slice would be a second pass, and the signed
        # type is three times slower. What it refuses is accepted or explained below.
        unsigned = array.array("Q")
        with contextlib.suppress(OverflowError, TypeError):
            unsigned.fromlist(ids if 4 * count > 3 * len(ids) else ids[:count])
            if np.frombuffer(unsigned, np.int64).min() >= 0:
                return memoryview(unsigned)[:count].cast("B")
    try:
        return struct.Struct(f"<{count}q").pack(*(ids if count == len(ids) else ids[:count]))
    except (struct.error, TypeError) as error:
        raise Error(f"token_ids must be a flat list of 64-bit integers: {error}") from None
