"""A rank's part in reuse: it evicts blocks, and words its shares and fetches for the sidecar."""

from __future__ import annotations

import itertools
import logging
import operator
import time
from collections import deque
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple, cast

import numpy as np

from kvferry.client.errors import Error
from kvferry.client.generations import Generations
from kvferry.client.ids import BlockIds, Blocks, Integers, TokenIds, copy_blocks, read_blocks
from kvferry.client.link import Link
from kvferry.client.lookups import Lookups
from kvferry.client.message import Message
from kvferry.client.pool import Pool
from kvferry.client.prefixes import Prefixes
from kvferry.client.source import Sources, encode_sources
from kvferry.client.stream import MAX_MESSAGE_BYTES, SPARE_BYTES, SPARE_MESSAGES
from kvferry.client.tokens import read_context
from kvferry.v1 import worker_pb2 as pb

logger = logging.getLogger("kvferry")

# A message takes this much for each token, and for each block's id and generation.
_TOKEN_BYTES, _BLOCK_BYTES = 8, 12
# A burst may look up every block of the pool, and then fetch or share it.
_POOLS_OF_BACKLOG = 2
_SECONDS_BETWEEN_WARNINGS = 10.0
_MAX_UNWRITTEN = 1 << 14


class Prefix(NamedTuple):
    """The message that shares or fetches a prefix, and the blocks that it shares or is lent."""

    message: Message
    blocks: list[Blocks]


class _Unwritten(NamedTuple):
    """A share that waits for the device, with the link whose generations it has."""

    is_written: Callable[[], bool]
    link: Link
    message: Message


class Reuse:
    def __init__(self, pool: Pool) -> None:
        self._prefixes = Prefixes(pool)
        #: The length of the table of generations.
        self.blocks = self._prefixes.table_blocks
        self.lookups: Lookups[int] = Lookups(operator.attrgetter("tokens"))
        self._generations: Generations | None = None
        # It prefixes the request ids of shares, so a new one ends all that could be continued.
        self._epochs = itertools.count(1)
        self._epoch = 0
        pool_bytes = sum(
            group.num_blocks * (group.span * _TOKEN_BYTES + _BLOCK_BYTES)
            for group in pool.layout.groups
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
        self._unwritten: deque[_Unwritten] = deque()

    def attached(self, link: Link) -> None:
        """Moves on to a new sidecar's table. The last sidecar must be known to have detached."""
        self._generations = link.generations

    def evict(self, block_ids: BlockIds | Set[int], group: int | None) -> None:
        rows = _rows(read_blocks(list(block_ids) if isinstance(block_ids, Set) else block_ids))
        spaces, space_of = self._prefixes.spaces, self._prefixes.space_of
        if group is not None and group not in range(len(space_of)):
            raise Error(f"group is {group!r}, and the pool has {len(space_of)}")
        spaces = spaces if group is None else [space_of[group]]
        most = max(size for _, size in spaces)
        for ids in [copy_blocks(row, most) for row in rows]:
            for first, size in spaces:
                within = ids if size == most else ids[ids < size]
                self._evict(within + first if first else within)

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

    def evict_loaded(self, blocks: Sequence[Blocks], cached_tokens: int) -> None:
        """Evicts what a load may write, even if it never reaches the sidecar."""
        lists = zip(self._prefixes.groups, blocks, strict=True)
        self.evict_lent(
            [ids[-1:] if g.kind == "state" else ids[cached_tokens // g.span :] for g, ids in lists]
        )

    def evict_lent(self, blocks: Sequence[Blocks]) -> None:
        for places in self._prefixes.places(blocks):
            self._evict(places)

    def share(
        self,
        block_ids: BlockIds,
        token_ids: TokenIds,
        context: bytes,
        request_id: str | None,
        first_token: int,
        block_hashes: Sequence[int | bytes],
    ) -> Prefix | None:
        """What `send_share` takes, or None if there is no whole block and no end point."""
        if first_token and request_id is None:
            raise Error("first_token continues an earlier share; give that share's request_id")
        if not isinstance(first_token, int | np.integer) or first_token < 0:
            raise Error(f"first_token must be a whole number of tokens, not {first_token!r}")
        if first_token % (step := self._prefixes.step):
            raise Error(f"first_token is {first_token}; it must be a multiple of {step}")
        prompt = pb.Prompt(context=read_context(context))
        tokens, blocks = self._prefixes.to_share(block_ids, token_ids, first_token)
        if not (len(tokens) or any(map(len, blocks))):
            return None
        name = "" if request_id is None else f"{self._epoch}/{request_id}"
        share = pb.SharePrefix(prompt=prompt, request_id=name, first_token=int(first_token))
        share.block_hashes.extend(map(_short_hash, block_hashes[: len(tokens) // step]))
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

    def send_share(
        self, link: Link | None, prefix: Prefix, is_written: Callable[[], bool] | None
    ) -> bool:
        """Adds the generations as they are now, so that any eviction while it waits undoes it."""
        if link is None or link.generations is None or len(self._unwritten) >= _MAX_UNWRITTEN:
            return self._dropped()
        generations = map(link.generations.read, self._prefixes.places(prefix.blocks))
        message = prefix.message.with_arrays("share.generations", generations)
        if is_written is None and not self._unwritten:
            return self.send(link, message) or self._dropped()
        self._unwritten.append(_Unwritten(is_written or (lambda: True), link, message))
        self.send_written(link)
        return True

    def send_written(self, link: Link | None) -> bool:
        """Returns whether any share still waits."""
        while self._unwritten and self._unwritten[0].is_written():
            share = self._unwritten.popleft()
            if share.link is not link or not self.send(link, share.message):
                # Those behind it may continue it.
                self._unwritten.clear()
                self._dropped()
        return bool(self._unwritten)

    def _dropped(self) -> bool:
        """What was meant to continue a share must not continue an older one of the same name."""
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
        exact: bool,
    ) -> Prefix | None:
        """None if every whole block is cached."""
        prompt = pb.Prompt(context=read_context(context))
        tokens, blocks, lent = self._prefixes.to_fetch(block_ids, token_ids, cached_tokens, exact)
        if len(tokens) <= cached_tokens:
            return None
        fetch = pb.FetchPrefix(
            request_id=request_id,
            prompt=prompt,
            cached_tokens=cached_tokens,
            sources=encode_sources(sources),
            exact=exact,
        )
        message = Message(pb.WorkerMessage(fetch=fetch))
        message.with_tokens("fetch.prompt.token_ids", tokens)
        return Prefix(message.with_arrays("fetch.blocks.ids", blocks), lent)

    def _evict(self, ids: Blocks | slice) -> None:
        if (generations := self._generations) is not None:
            generations.evict(ids)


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
