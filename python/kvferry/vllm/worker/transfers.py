"""Runs the scheduler's commands on a worker's rank, and collects their ends.

Each offer, load and fetch is reported exactly once, whatever goes wrong, and nothing here blocks.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Protocol

from kvferry.client.errors import Error
from kvferry.client.events import BYPASS_REMOTE_PREFILL
from kvferry.client.outcome import Outcome, pending_outcome
from kvferry.client.rank import Rank
from kvferry.vllm.commands import (
    Blocks,
    Bypass,
    Cancel,
    Command,
    Epoch,
    Extend,
    Fetch,
    Hold,
    Load,
    Offer,
    Reject,
    Release,
    Unused,
)
from kvferry.vllm.groups import CacheGroup, Caches
from kvferry.vllm.stats import Recorder
from kvferry.vllm.worker.fences import Fence, Fenced, Fences
from kvferry.vllm.worker.strays import Strays

# Below vLLM's own logger, so that it follows vLLM's format and level.
logger = logging.getLogger("vllm.kvferry")

_LEVELS = {"cancelled": logging.INFO, "recompute": logging.WARNING}
# How a load ends when the engine that its ticket guessed at is gone, or has nothing for it.
_NOT_THERE = ("lease_gone", "peer_unreachable", "peer_lost", "stalled")


@dataclass
class Ends:
    """Request ids, and the blocks that a broken load left unwritten."""

    released: set[str] = field(default_factory=set)
    #: Growing leases, of which vLLM itself must not hear.
    grown: set[str] = field(default_factory=set)
    #: Every load or fetch that has ended, well or not.
    received: set[str] = field(default_factory=set)
    #: Loads of which nothing can be used.
    failed: set[str] = field(default_factory=set)
    invalid_blocks: set[int] = field(default_factory=set)
    #: The valid tokens of fetches, and of loads that ended short with no failure for vLLM to see.
    kept: dict[str, int] = field(default_factory=dict)


class Weights(Protocol):
    """Tells whether a worker has what the scheduler takes it to have."""

    def has_weights_of(self, epoch: Epoch) -> bool: ...
    def computed(self, epoch: Epoch) -> bool: ...


class Transfers:
    def __init__(
        self,
        rank: Rank,
        caches: Caches,
        sources: Sequence[CacheGroup],
        fence: Callable[[], Fence],
        weights: Weights,
        is_first: bool = True,
    ) -> None:
        """``sources`` and ``is_first`` are as in `Attachment`."""
        self.rank = rank
        self.stats = Recorder()
        self._weights = weights
        self._caches = caches
        self._sources = sources
        self._is_first = is_first
        self._fences = Fences(fence)
        self._strays = Strays()
        self._loads: dict[str, tuple[Load, Future[Outcome]]] = {}
        self._fetches: dict[str, tuple[Fetch, Future[Outcome]]] = {}
        self._refused: set[str] = set()
        self._growing: dict[str, Offer] = {}
        self._routes: set[tuple[str | None, str | None]] = set()
        self._requests = 0
        rank.report_progress(0, offers_on_arrival=True)

    def submit(
        self, commands: Sequence[Command], step: int | None = None, requests: int = 0
    ) -> None:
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
            elif isinstance(command, Reject):
                self.rank.reject(command.ticket)
            elif isinstance(command, Bypass):
                self._bypass(command)
            elif isinstance(command, Unused):
                self._unused(command)
            elif isinstance(command, Cancel) and not self._fences.holds(command.request_id):
                self.rank.cancel(command.request_id)
            else:
                ordered.append(command)
        self._fences.add(ordered, step)
        self._run_ready()
        # A request whose offer still waits for the device must keep a drain waiting too.
        self._requests = requests
        self.rank.report_progress(requests + len(self._fences), offers_on_arrival=True)

    def poll(self) -> Ends:
        if self._fences:
            self._run_ready()
            if not (self._requests or self._fences):
                self.rank.report_progress(0, offers_on_arrival=True)
        ends = Ends(released=self._refused)
        self._refused = set()
        for lease in self.rank.poll_released():
            ends.released.add(lease.request_id)
            self.stats.lease_ended(lease.cause)
            if lease.cause not in ("loaded", "released"):
                logger.warning("kvferry: the lease of %r ended: %s", lease.request_id, lease.cause)
        ends.grown = ends.released & self._growing.keys()
        ends.released -= ends.grown
        for name in ends.grown:
            del self._growing[name]
        for request_id in [name for name, (_, future) in self._loads.items() if future.done()]:
            load, future = self._loads.pop(request_id)
            self._report(load, future.result(), ends)
        for request_id in [name for name, (_, future) in self._fetches.items() if future.done()]:
            fetch, future = self._fetches.pop(request_id)
            self.stats.fetch_ended(fetch, future.result())
            ends.received.add(request_id)
            ends.kept[request_id] = future.result().valid_tokens
        return ends

    def _run_ready(self) -> None:
        for command in self._fences.take_ready():
            if isinstance(command, Offer):
                self._offer(command)
            elif isinstance(command, Extend):
                self._extend(command)
            elif isinstance(command, Load):
                self._load(command)
            elif isinstance(command, Fetch):
                self._fetches[command.request_id] = (command, self._fetch(command))
            else:
                self.rank.cancel(command.request_id)

    def _lists(self, blocks: Blocks) -> Blocks:
        return [source.live_blocks(blocks[source.index]) for source in self._sources]

    def _offer(self, offer: Offer) -> None:
        prompt, lists, weights = offer.prompt, self._lists(offer.blocks), self._weights
        if offer.ready_tokens is not None:
            self._growing[offer.request_id] = offer
        # A lease that begins empty is older than the step that loads its adapter.
        is_current = weights.has_weights_of if offer.ready_tokens == 0 else weights.computed
        if not is_current(prompt.epoch):
            logger.info("kvferry: %r is of older weights, and is not offered", offer.request_id)
            return self._refuse(offer)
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
            self._refuse(offer)

    def _refuse(self, offer: Offer) -> None:
        self._refused.add(offer.request_id)
        self._release(Release(offer.ticket, offer.prompt))

    def _extend(self, extend: Extend) -> None:
        offer = self._growing.get(extend.request_id)
        if offer and extend.ready_tokens and not self._weights.computed(offer.prompt.epoch):
            return self._release(Release(offer.ticket, offer.prompt))
        try:
            self.rank.extend(extend.request_id, self._lists(extend.blocks), extend.ready_tokens)
        except Error as error:
            logger.error("kvferry: the lease of %r cannot grow: %s", extend.request_id, error)

    def _load(self, load: Load) -> None:
        prompt, lists, retry = load.prompt, self._lists(load.blocks), load.retry
        for release in self._strays.releases(load) if load.guessed else ():
            self._release(release)
        try:
            future = self.rank.load(
                load.request_id,
                load.ticket,
                lists,
                prompt.token_ids,
                prompt.context,
                cached_tokens=load.cached_tokens,
                or_fetch=(retry.token_ids, retry.context) if retry else None,
            )
        except Error as error:
            self.rank.cancel(load.request_id)
            self._release(Release(load.ticket, prompt))
            future = pending_outcome()
            future.set_result(Outcome("failed", load.cached_tokens, "invalid_request", str(error)))
        self._loads[load.request_id] = (load, future)

    def _fetch(self, fetch: Fetch) -> Future[Outcome]:
        name, prompt, cached = fetch.request_id, fetch.prompt, fetch.cached_tokens
        reason = "weights_changed"
        if self._weights.has_weights_of(prompt.epoch):
            lists, sources = self._lists(fetch.blocks), [fetch.source]
            try:
                # vLLM has blocks for a window only where it has been told that the fetch ends.
                exact = bool(self._caches.end_groups)
                return self.rank.fetch(
                    name, lists, prompt.token_ids, sources, prompt.context, cached, exact=exact
                )
            except Error as error:
                logger.error("kvferry: cannot fetch for %r: %s", name, error)
                reason = "invalid_request"
        future = pending_outcome()
        future.set_result(Outcome("fetched", cached, reason))
        return future

    def _bypass(self, bypass: Bypass) -> None:
        tokens, context = bypass.prompt.token_ids, bypass.prompt.context
        names = [BYPASS_REMOTE_PREFILL]
        try:
            self.rank.load(bypass.request_id, bypass.ticket, [], tokens, context, annotations=names)
        except Error:
            self.rank.release(bypass.ticket, tokens, context)

    def _unused(self, unused: Unused) -> None:
        self.stats.unused(unused.tokens)
        logger.warning(
            "kvferry: %r computes %d of its ticket's %d tokens again, since this engine must stop "
            "short of where prefill did; give both the same --speculative-config",
            unused.request_id,
            unused.tokens,
            unused.ticket_tokens,
        )

    def _release(self, release: Release) -> None:
        self.rank.release(release.ticket, release.prompt.token_ids, release.prompt.context)

    def _report(self, load: Load, outcome: Outcome, ends: Ends) -> None:
        ends.received.add(load.request_id)
        nothing = outcome.valid_tokens <= load.cached_tokens
        missed = load.guessed and nothing and outcome.reason in _NOT_THERE
        # A change of the weights ends every load, through no fault of its request's.
        is_current = self._weights.has_weights_of(load.prompt.epoch)
        is_outdated = outcome.status != "loaded" and not is_current
        # Prefill gives a lease up when it preempts or pauses. Without overlap that fails nothing.
        was_revoked = load.guessed and outcome.reason == "lease_gone"
        if missed or is_outdated or was_revoked:
            outcome = replace(outcome, status="recompute")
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
        if missed and self._is_first:
            self._strays.add(load)
        if missed or is_outdated:
            ends.kept[load.request_id] = 0
            return
        if (outcome.status, outcome.reason) == ("recompute", "lease_gone"):
            # Naming invalid blocks would cost at least one, and with several cache groups all.
            ends.kept[load.request_id] = outcome.valid_tokens
            return
        if not self._caches.keeps_prefix:
            ends.failed.add(load.request_id)
            return
        # Other requests share the cached blocks, and would fail with them. The last block is never
        # a cached one, and at least one must be named, or vLLM takes the load for a success.
        blocks = load.blocks[0]
        intact = max(outcome.valid_tokens, load.cached_tokens) // self._caches.groups[0].span
        ends.invalid_blocks.update(blocks[min(intact, len(blocks) - 1) :])
