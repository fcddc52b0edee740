"""Reading token ids and block ids from lists, arrays and tensors.

A shape or a type that is wrong is named here. Otherwise it would pass for another prompt.
"""

from __future__ import annotations

import array
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from kvferry.client.errors import Error

Integers = Sequence[int] | npt.NDArray[np.integer[Any]]
#: A copy of one group's block ids, all inside the pool.
Blocks = npt.NDArray[np.uint32]

# For fewer ids than this, NumPy's overhead is more than it saves.
_MANY_BLOCKS = 256


class Array(Protocol):
    """A NumPy array, a torch tensor, or anything else that turns into a list."""

    def tolist(self) -> Any: ...


TokenIds = Sequence[int] | Sequence[Sequence[int]] | Array
BlockIds = Sequence[int] | Sequence[Sequence[int] | Array] | Array


def read_tokens(token_ids: TokenIds) -> Integers:
    """One prompt's tokens. A batch of one, which is what a tokenizer returns, is that prompt."""
    ids = _sequence(token_ids, "token_ids")
    if _is_nested(ids):
        if len(ids) != 1:
            raise Error(
                f"token_ids has {len(ids)} rows; give one prompt, in the shape [n] or [1, n]"
            )
        ids = _sequence(ids[0], "token_ids")
    return _flat(ids, "token_ids")


def read_blocks(block_ids: BlockIds) -> Integers | Sequence[Integers]:
    """One list of block ids, or one for each cache group."""
    ids = _sequence(block_ids, "block_ids")
    if _is_nested(ids):
        return [_flat(_sequence(row, "each row of block_ids"), "block_ids") for row in ids]
    return _flat(ids, "block_ids")


def copy_blocks(ids: Integers, num_blocks: int) -> Blocks:
    if isinstance(ids, np.ndarray):
        if not len(ids) or 0 <= int(ids.min()) <= int(ids.max()) < num_blocks:
            return ids.astype(np.uint32)
    else:
        copy = array.array("I")
        try:
            copy.fromlist(ids if isinstance(ids, list) else list(ids))
        except TypeError as error:
            raise Error(f"block ids must be integers: {error}") from None
        except OverflowError:
            pass
        else:
            blocks = np.frombuffer(copy, np.uint32)
            if (max(copy, default=-1) if len(copy) < _MANY_BLOCKS else blocks.max()) < num_blocks:
                return blocks
    outside = next(block for block in ids if not 0 <= block < num_blocks)
    raise Error(f"block id {outside} is outside the pool of {num_blocks} blocks")


def has_repeats(blocks: Blocks) -> bool:
    if len(blocks) < _MANY_BLOCKS:
        return len(set(blocks.tolist())) < len(blocks)
    ordered = np.sort(blocks)
    return bool((ordered[1:] == ordered[:-1]).any())


def _sequence(ids: Any, name: str) -> Any:
    """The ids as something that can be sliced, with no copy where they already are."""
    if isinstance(ids, list | tuple | range):
        return ids
    if isinstance(ids, array.array) and ids.typecode in "bBhHiIlLqQ":
        return ids
    dense = ids
    if hasattr(ids, "numpy"):
        # What is wrong with a tensor that this refuses is said below.
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            dense = ids.numpy(force=True)
    if type(dense) is np.ndarray and dense.ndim > 0 and dense.dtype.kind in "iu":
        return dense
    if hasattr(ids, "tolist"):
        try:
            ids = ids.tolist()
        except (RuntimeError, TypeError, ValueError) as error:
            raise Error(f"{name} cannot be read ({error}); give a dense tensor or a list") from None
    indexed = hasattr(ids, "__len__") and hasattr(ids, "__getitem__")
    if not indexed or isinstance(ids, str | Mapping):
        raise Error(
            f"{name} must be a list, an array or a tensor of integers, not {type(ids).__name__}"
        )
    return list(ids)


def _is_nested(ids: Any) -> bool:
    return len(ids) > 0 and _is_row(ids[0])


def _is_row(item: object) -> bool:
    # A tensor with no dimension is a number, although it has __len__.
    return hasattr(item, "__len__") and getattr(item, "ndim", 1) > 0 and not isinstance(item, str)


def _flat(ids: Any, name: str) -> Integers:
    if isinstance(ids, np.ndarray) and ids.ndim == 1:
        return ids
    # Looking at every item would double the cost of a call on the engine's thread. A list that
    # begins with an int is checked when it is encoded.
    if len(ids) == 0 or type(ids[0]) is int:
        plain: Sequence[int] = ids
        return plain
    return [_integer(item, name) for item in ids]


def _integer(item: Any, name: str) -> int:
    if _is_row(item):
        raise Error(f"{name} has too many dimensions, or is ragged; give a flat list of integers")
    value = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise Error(f"{name} must be integers, but it holds the {type(value).__name__} {value!r}")
    return int(value)
