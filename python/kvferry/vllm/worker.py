"""A worker's half of the connector: runs the scheduler's commands, and collects their ends.

Each offer and each load is reported exactly once, whatever goes wrong, and nothing here blocks.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from kvferry.errors import Error
from kvferry.events import BYPASS_REMOTE_PREFILL
from kvferry.outcome import Outcome, pending_outcome
from kvferry.rank import Rank
from kvferry.vllm.commands import (
    Blocks,
    Bypass,
    Cancel,
    Command,
    Extend,
    Hold,
    Load,
    Offer,
    Release,
)
from kvferry.vllm.groups import CacheGroup, Caches
from kvferry.vllm.stats import Recorder

# Below vLLM's own logger, so that it follows vLLM's format and level.
logger = logging.getLogger("vllm.kvferry")

_LEVELS = {"cancelled": logging.INFO, "recompute": logging.WARNING}

Fence = Callable[[], bool]
#: Commands that keep their order, behind the device's work.
Fenced = Offer | Extend | Load | Cancel


@dataclass
class Ends:
    """Request ids, and the blocks that a broken load left unwritten."""

    released: set[str] = field(default_factory=set)
    #: Growing leases, of which vLLM itself must not hear.
    grown: set[str] = field(default_factory=set)
    #: Every load that has ended, well or not.
    received: set[str] = field(default_factory=set)
    #: Loads of which nothing can be used.
    failed: set[str] = field(default_factory=set)
    invalid_blocks: set[int] = field(default_factory=set)


class Worker:
    def __init__(
        self, rank: Rank, caches: Caches, sources: Sequence[CacheGroup], fence: Callable[[], Fence]
    ) -> None:
        """``sources`` has the vLLM group behind each group of the rank's layout."""
        self.rank = rank
        self.stats = Recorder()
        self._caches = caches
        self._sources = sources
        self._fence = fence
        self._fenced: deque[tuple[Fence, list[Fenced]]] = deque()
        self._loads: dict[str, tuple[Load, Future[Outcome]]] = {}
        self._refused: set[str] = set()
        self._growing: set[str] = set()
        self._routes: set[tuple[str | None, str | None]] = set()

    def submit(self, commands: Sequence[Command]) -> None:
        """Call before a step's forward pass is queued, so that nothing waits for that pass.

        The device may still be writing blocks to be offered, or zeroing ones to be loaded.
        """
        ordered: list[Fenced] = []
        for command in commands:
            # An idle engine takes no further step, so what touches no page must not wait for one.
            if isinstance(command, Hold):
                prompt = command.prompt
                self.rank.hold(command.request_id, command.ticket, prompt.token_ids, prompt.context)
            elif isinstance(command, Release):
                self._release(command)
            elif isinstance(command, Bypass):
                self._bypass(command)
            elif isinstance(command, Cancel) and not self._is_fenced(command.request_id):
                self.rank.cancel(command.request_id)
            else:
                ordered.append(command)
        if ordered:
            self._fenced.append((self._fence(), ordered))
        self._run_ready()

    def poll(self) -> Ends:
        self._run_ready()
        ends = Ends(released=self._refused)
        self._refused = set()
        for lease in self.rank.poll_released():
            ends.released.add(lease.request_id)
            self.stats.lease_ended(lease.cause)
            if lease.cause not in ("loaded", "released"):
                logger.warning("kvferry: the lease of %r ended: %s", lease.request_id, lease.cause)
        ends.grown = ends.released & self._growing
        ends.released -= ends.grown
        self._growing -= ends.grown
        for request_id in [name for name, (_, future) in self._loads.items() if future.done()]:
            load, future = self._loads.pop(request_id)
            self._report(load, future.result(), ends)
        return ends

    def _is_fenced(self, request_id: str) -> bool:
        return any(c.request_id == request_id for _, commands in self._fenced for c in commands)

    def _run_ready(self) -> None:
        while self._fenced and self._fenced[0][0]():
            for command in self._fenced.popleft()[1]:
                if isinstance(command, Offer):
                    self._offer(command)
                elif isinstance(command, Extend):
                    self._extend(command)
                elif isinstance(command, Load):
                    self._load(command)
                else:
                    self.rank.cancel(command.request_id)

    def _lists(self, blocks: Blocks) -> Blocks:
        return [source.live_blocks(blocks[source.index]) for source in self._sources]

    def _offer(self, offer: Offer) -> None:
        prompt, lists = offer.prompt, self._lists(offer.blocks)
        if offer.ready_tokens is not None:
            self._growing.add(offer.request_id)
        try:
            self.rank.offer(
                offer.request_id,
                offer.ticket,
                lists,
                prompt.token_ids,
                prompt.context,
                offer.ready_tokens,
            )
        except Error as error:
            logger.error("kvferry: cannot offer %r: %s", offer.request_id, error)
            self._refused.add(offer.request_id)
            self._release(Release(offer.ticket, prompt))

    def _extend(self, extend: Extend) -> None:
        try:
            self.rank.extend(extend.request_id, self._lists(extend.blocks), extend.ready_tokens)
        except Error as error:
            logger.error("kvferry: the lease of %r cannot grow: %s", extend.request_id, error)

    def _load(self, load: Load) -> None:
        prompt, lists = load.prompt, self._lists(load.blocks)
        try:
            future = self.rank.load(
                load.request_id,
                load.ticket,
                lists,
                prompt.token_ids,
                prompt.context,
                cached_tokens=load.cached_tokens,
            )
        except Error as error:
            self.rank.cancel(load.request_id)
            self._release(Release(load.ticket, prompt))
            future = pending_outcome()
            future.set_result(Outcome("failed", load.cached_tokens, "invalid_request", str(error)))
        self._loads[load.request_id] = (load, future)
        self.stats.load_began(load, future)

    def _bypass(self, bypass: Bypass) -> None:
        tokens, context = bypass.prompt.token_ids, bypass.prompt.context
        names = [BYPASS_REMOTE_PREFILL]
        try:
            self.rank.load(bypass.request_id, bypass.ticket, [], tokens, context, annotations=names)
        except Error:
            self.rank.release(bypass.ticket, tokens, context)

    def _release(self, release: Release) -> None:
        if release.prompt is None:
            self.rank.release(release.ticket)
        else:
            self.rank.release(release.ticket, release.prompt.token_ids, release.prompt.context)

    def _report(self, load: Load, outcome: Outcome, ends: Ends) -> None:
        ends.received.add(load.request_id)
        self.stats.load_ended(load, outcome)
        if outcome.status == "loaded":
            route = outcome.transport, outcome.fabric
            if route not in self._routes:
                self._routes.add(route)
                logger.info("kvferry: loading over %s (%s)", *route)
            return
        cause = f": {outcome.reason}: {outcome.message}" if outcome.reason else ""
        logger.log(
            _LEVELS.get(outcome.status, logging.ERROR),
            "kvferry: the load of %r ended as %s with %d valid tokens%s",
            load.request_id,
            outcome.status,
            outcome.valid_tokens,
            cause,
        )
        if not self._caches.keeps_prefix:
            ends.failed.add(load.request_id)
            return
        # Other requests share the cached blocks, and would fail with them. The last block is never
        # a cached one, and at least one must be named, or vLLM takes the load for a success.
        blocks = load.blocks[0]
        intact = max(outcome.valid_tokens, load.cached_tokens) // self._caches.groups[0].span
        ends.invalid_blocks.update(blocks[min(intact, len(blocks) - 1) :])
