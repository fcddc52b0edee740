"""A rank's part in reuse: it evicts blocks, and words its shares and fetches for the sidecar."""

from __future__ import annotations

import itertools
import logging
import math
import operator
import time
from collections.abc import Sequence, Set
from typing import NamedTuple, cast

import numpy as np

from kvferry.client.errors import Error
from kvferry.client.generations import Generations
from kvferry.client.ids import BlockIds, Blocks, Integers, TokenIds, copy_blocks, read_blocks
from kvferry.client.link import Link
from kvferry.client.lookups import Lookups
from kvferry.client.message import Message
from kvferry.client.pool import Pool
from kvferry.client.source import MAX_REUSED_TOKENS, Sources, encode_sources
from kvferry.client.stream import MAX_MESSAGE_BYTES, SPARE_BYTES, SPARE_MESSAGES
from kvferry.client.tokens import Tokens, first_tokens, read_context
from kvferry.v1 import worker_pb2 as pb

logger = logging.getLogger("kvferry")

# A message takes this much for each token, and for each block's id and generation.
_TOKEN_BYTES, _BLOCK_BYTES = 8, 12
# A burst may look up every block of the pool, and then fetch or share it.
_POOLS_OF_BACKLOG = 2
_SECONDS_BETWEEN_WARNINGS = 10.0


class Prefix(NamedTuple):
    """The message that shares or fetches a prefix, and the blocks that it names."""

    message: Message
    blocks: list[Blocks]


class Reuse:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        groups = pool.layout.groups
        self._spans = [group.block_tokens * group.dcp_size for group in groups]
        # A prefix ends where a block of every group does.
        self._step = math.lcm(*self._spans)
        #: The length of the table of generations.
        self.blocks = max((group.num_blocks for group in groups), default=0)
        self.lookups: Lookups[int] = Lookups(operator.attrgetter("tokens"))
        self._generations: Generations | None = None
        # It prefixes the request ids of shares, so a new one ends all that could be continued.
        self._epochs = itertools.count(1)
        self._epoch = 0
        pool_bytes = sum(
            group.num_blocks * (span * _TOKEN_BYTES + _BLOCK_BYTES)
            for group, span in zip(groups, self._spans, strict=True)
        )
        self._spare_bytes = max(SPARE_BYTES, _POOLS_OF_BACKLOG * pool_bytes)
        #: Says why `send` has refused a message for a sidecar that is there.
        self.limit = (
            f"reuse may have {self._spare_bytes >> 20} MiB or {SPARE_MESSAGES} messages waiting "
            f"for the sidecar, of up to {MAX_MESSAGE_BYTES >> 20} MiB each; send less at once, "
            "or check that the sidecar is not frozen"
        )
        self._refused = 0
        self._next_warning = 0.0
        self._owes_clear = False

    def attached(self, link: Link) -> None:
        """Moves on to a new sidecar's table. The last sidecar must be known to have detached."""
        self._generations = link.generations

    def evict(self, block_ids: BlockIds | Set[int]) -> None:
        rows = _rows(read_blocks(list(block_ids) if isinstance(block_ids, Set) else block_ids))
        for blocks in [copy_blocks(row, self.blocks) for row in rows]:
            self._evict(blocks)

    def evict_all(self) -> None:
        self._epoch = next(self._epochs)
        self._evict(slice(None))

    def clear_cache(self, link: Link | None) -> None:
        """Without a sidecar, the next one is told. It may be the same one, as after a sleep."""
        self._owes_clear = True
        self.send_owed(link)

    def send_owed(self, link: Link | None) -> None:
        if self._owes_clear and link is not None:
            self._owes_clear = not link.send(Message(pb.WorkerMessage(clear_cache=pb.ClearCache())))

    def evict_lent(self, blocks: Sequence[Blocks], cached_tokens: int) -> None:
        """Evicts what a load or a fetch may write, even if it never reaches the sidecar."""
        for ids, span in zip(blocks, self._spans, strict=True):
            self._evict(ids[cached_tokens // span :])

    def share(
        self,
        block_ids: BlockIds,
        token_ids: TokenIds,
        context: bytes,
        request_id: str | None,
        first_token: int,
        block_hashes: Sequence[int | bytes],
    ) -> Prefix | None:
        """What `send_share` takes, or None if there is no whole block."""
        if first_token and request_id is None:
            raise Error("first_token continues an earlier share; give that share's request_id")
        if not isinstance(first_token, int | np.integer) or first_token < 0:
            raise Error(f"first_token must be a whole number of tokens, not {first_token!r}")
        if first_token % self._step:
            raise Error(f"first_token is {first_token}; it must be a multiple of {self._step}")
        prompt = pb.Prompt(context=read_context(context))
        tokens, blocks = self._whole_blocks(block_ids, token_ids, first_token, None)
        if not len(tokens):
            return None
        name = "" if request_id is None else f"{self._epoch}/{request_id}"
        share = pb.SharePrefix(prompt=prompt, request_id=name, first_token=int(first_token))
        share.block_hashes.extend(map(_short_hash, block_hashes[: len(tokens) // self._step]))
        message = Message(pb.WorkerMessage(share=share))
        message.with_tokens("share.prompt.token_ids", tokens)
        return Prefix(message.with_arrays("share.blocks.ids", blocks), blocks)

    def send(self, link: Link | None, message: Message) -> bool:
        """Sends a share, a lookup or a fetch, which never take the room of offers and loads."""
        if link is None:
            return False
        if link.has_spare_room(self._spare_bytes) and link.send(message):
            return True
        self._refused += 1
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _SECONDS_BETWEEN_WARNINGS
            logger.warning(
                "shares, lookups and fetches are refused as overloaded, %d so far: %s",
                self._refused,
                self.limit,
            )
        return False

    def send_share(self, link: Link | None, prefix: Prefix) -> bool:
        """Adds the generations from the table of ``link``, and sends it if there is room."""
        if link is not None and link.generations is not None:
            generations = map(link.generations.read, prefix.blocks)
            if self.send(link, prefix.message.with_arrays("share.generations", generations)):
                return True
        # What was meant to continue this share must not continue an older one of the same name.
        self._epoch = next(self._epochs)
        return False

    def fetch(
        self,
        request_id: str,
        block_ids: BlockIds,
        token_ids: TokenIds,
        sources: Sources,
        context: bytes,
        cached_tokens: int,
    ) -> Prefix | None:
        """None if every whole block is cached."""
        prompt = pb.Prompt(context=read_context(context))
        tokens, blocks = self._whole_blocks(block_ids, token_ids, 0, cached_tokens)
        if len(tokens) <= cached_tokens:
            return None
        fetch = pb.FetchPrefix(
            request_id=request_id,
            prompt=prompt,
            cached_tokens=cached_tokens,
            sources=encode_sources(sources),
        )
        message = Message(pb.WorkerMessage(fetch=fetch))
        message.with_tokens("fetch.prompt.token_ids", tokens)
        return Prefix(message.with_arrays("fetch.blocks.ids", blocks), blocks)

    def _evict(self, ids: Blocks | slice) -> None:
        if (generations := self._generations) is not None:
            generations.evict(ids)

    def _whole_blocks(
        self, block_ids: BlockIds, token_ids: TokenIds, first_token: int, written_from: int | None
    ) -> tuple[Tokens, list[Blocks]]:
        """As many as both the ids and the tokens cover."""
        ids = read_blocks(block_ids)
        # The pool refuses a wrong number of lists.
        room = (len(row) * span for row, span in zip(_rows(ids), self._spans, strict=False))
        tokens = first_tokens(token_ids, min([max(0, MAX_REUSED_TOKENS - first_token), *room]))
        count = len(tokens) - len(tokens) % self._step
        return tokens[:count], self._pool.blocks(ids, count, final=True, written_from=written_from)


def _short_hash(block_hash: int | bytes) -> int:
    """As routers shorten it."""
    if isinstance(block_hash, bytes):
        return int.from_bytes(block_hash[-8:], "big")
    if not isinstance(block_hash, int | np.integer):
        raise Error(f"a block's hash is an integer or bytes, not {type(block_hash).__name__}")
    return int(block_hash) % (1 << 64)


def _rows(ids: Integers | Sequence[Integers]) -> Sequence[Integers]:
    nested = len(ids) > 0 and hasattr(ids[0], "__len__")
    return cast(Sequence[Integers], ids if nested else [ids])
