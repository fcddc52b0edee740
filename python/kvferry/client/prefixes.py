"""Which of a pool's blocks a share or a fetch names, and where their generations are.

A window or a state describes one point in a prompt, an *end point*, and must never be taken for
that of another. So where a share's tokens are rounded down, it names no block of those groups.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence, Sized
from typing import cast

from kvferry.client.errors import Error
from kvferry.client.ids import BlockIds, Blocks, TokenIds, copy_blocks, has_repeats, read_blocks
from kvferry.client.layout import Group
from kvferry.client.pool import Pool, needed_blocks
from kvferry.client.source import MAX_REUSED_TOKENS
from kvferry.client.tokens import Tokens, first_tokens

# With nothing but states, a prefix ends where the sidecar has a key.
_STATE_STEP = 16
_NONE = copy_blocks([], 1)


class Prefixes:
    def __init__(self, pool: Pool) -> None:
        self._pool, self.groups = pool, pool.layout.groups
        spans = [one.span for one in self.groups if one.reused and one.kind != "state"]
        #: A prefix ends where a block of every group does.
        self.step = math.lcm(*spans) if spans else _STATE_STEP
        spaces = sorted({group.id_space for group in self.groups})
        sizes = [max(g.num_blocks for g in self.groups if g.id_space == one) for one in spaces]
        firsts = [0, *itertools.accumulate(sizes)]
        #: The length of the table of generations.
        self.table_blocks = firsts.pop()
        #: Where each id space begins in it, and its size.
        self.spaces = list(zip(firsts, sizes, strict=True))
        self.space_of = [self.spaces[spaces.index(group.id_space)] for group in self.groups]

    def places(self, lists: Sequence[Blocks]) -> list[Blocks]:
        """Where each group's blocks are in the table."""
        pairs = zip(lists, self.space_of, strict=True)
        return [ids + first if first else ids for ids, (first, _) in pairs]

    def to_share(
        self, block_ids: BlockIds, token_ids: TokenIds, first_token: int
    ) -> tuple[Tokens, list[Blocks]]:
        """As many whole blocks as both the attention's ids and the tokens cover."""
        lists = list(zip(self.groups, self._pool.lists(read_blocks(block_ids)), strict=True))
        room = (len(ids) * g.span for g, ids in lists if g.reused and g.kind == "full")
        tokens = self._whole(token_ids, min([max(0, MAX_REUSED_TOKENS - first_token), *room]))
        end = first_token + len(tokens)
        ends = [ids for group, ids in lists if group.reused and group.kind != "full"]
        is_end = bool(end and ends and all(map(len, ends))) and len(tokens) == _length(token_ids)
        blocks = []
        for group, ids in lists:
            if not group.reused or not (is_end or group.kind == "full"):
                blocks.append(_NONE)
            elif group.kind == "full":
                blocks.append(needed_blocks(group, ids, len(tokens), None))
            else:
                blocks.append(_kept(group, needed_blocks(group, ids, end, None), end))
        return tokens, blocks

    def to_fetch(
        self, block_ids: BlockIds, token_ids: TokenIds, cached: int, exact: bool
    ) -> tuple[Tokens, list[Blocks], list[Blocks]]:
        """The same for all groups, and then those of the blocks that may be written."""
        lists = list(zip(self.groups, self._pool.lists(read_blocks(block_ids)), strict=True))
        room = (len(ids) * g.span for g, ids in lists if g.reused and g.kind != "state")
        tokens = self._whole(token_ids, min([MAX_REUSED_TOKENS, *room]))
        if exact and len(tokens) != _length(token_ids):
            raise Error(
                f"an exact fetch needs whole blocks of {self.step} tokens, and ids for all; these "
                f"cover {len(tokens)} of {_length(token_ids)}"
            )
        blocks, lent = [], []
        for group, ids in lists:
            blocks.append(needed_blocks(group, ids, len(tokens), cached) if group.reused else _NONE)
            kept = _kept(group, blocks[-1], len(tokens) if exact else 0)
            skipped = cached // group.span - (len(blocks[-1]) - len(kept))
            lent.append(kept if group.kind == "state" else kept[max(0, skipped) :])
            if group.kind == "window" and has_repeats(lent[-1]):
                raise Error(
                    "a window's block id is given twice; a fetch may end sooner than its tokens, "
                    "so give each block its own, or pass exact=True"
                )
        return tokens, blocks, lent

    def _whole(self, token_ids: TokenIds, most: int) -> Tokens:
        tokens = first_tokens(token_ids, most)
        return tokens[: len(tokens) - len(tokens) % self.step]


def _length(token_ids: TokenIds) -> int:
    return len(cast(Sized, token_ids))


def _kept(group: Group, ids: Blocks, end: int) -> Blocks:
    """The blocks that a group keeps of a prompt."""
    if group.kind == "window":
        return ids[max(0, end - group.window_tokens) // group.span :]
    return ids[-1:] if group.kind == "state" else ids
