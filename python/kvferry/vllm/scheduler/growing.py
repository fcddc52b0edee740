"""Leases that grow with a chunked prefill, for requests whose decode has already started.

vLLM hands a preempted or aborted request's blocks to others without asking. So a lease has its own
reference on each block that it names, and drops them only once every worker has seen it end.
"""

from __future__ import annotations

import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvferry.client.ticket import Ticket
from kvferry.vllm.commands import Blocks, Command, Extend, Offer, Prompt, Release
from kvferry.vllm.groups import Caches

if TYPE_CHECKING:
    from vllm.v1.request import Request

logger = logging.getLogger("vllm.kvferry")

# A request may queue for longer than a lease's TTL, which each extension restarts.
_KEEP_ALIVE_SECONDS = 0.5
# How long prefill stands still, with its cache full of complete leases, before one request yields.
_STANDSTILL_SECONDS = 3.0


@dataclass
class _Lease:
    name: str
    request: Request
    ticket: Ticket
    prompt: Prompt
    #: vLLM's block objects, for each of its groups.
    pinned: list[list[Any]]
    #: Whether decode may have given the request blocks already.
    concurrent: bool
    #: Tokens that the workers have been told of.
    ready: int = 0
    #: Tokens that the steps scheduled so far will have computed.
    scheduled: int = 0

    def block_ids(self) -> Blocks:
        return [[block.block_id for block in group] for group in self.pinned]


class Growing:
    def __init__(self, caches: Caches, manager: Any, workers: int, commands: list[Command]) -> None:
        """``manager`` is vLLM's KVCacheManager. What workers must do is added to ``commands``."""
        self._caches = caches
        self._manager = manager
        self._workers = workers
        self._commands = commands
        self._numbers = itertools.count()
        #: By name, until every worker has reported the end.
        self._live: dict[str, _Lease] = {}
        self._reports: Counter[str] = Counter()
        #: By request id, while prefill may add to them.
        self._open: dict[str, _Lease] = {}
        self._advanced: list[_Lease] = []
        self._revoked: set[str] = set()
        self._kept_alive = time.monotonic()
        self._still_since: float | None = None

    @property
    def busy(self) -> bool:
        """Whether the engine must keep stepping, to hear of a lease's end."""
        return bool(self._live)

    @property
    def frees_blocks_soon(self) -> bool:
        """Whether a preemption's blocks are still on their way back, so that no other is needed."""
        preempted = (
            one.scheduled and not one.request.num_computed_tokens for one in self._open.values()
        )
        return bool(self._revoked) or any(preempted)

    def requests(self) -> list[Request]:
        """Those whose leases are still to grow."""
        return [lease.request for lease in self._open.values()]

    def begin(self, request: Request, ticket: Ticket, prompt: Prompt, concurrent: bool) -> None:
        """Offers at once, with nothing ready, so that decode waits as long as prefill queues."""
        name = f"{request.request_id}+{next(self._numbers)}"
        pinned: list[list[Any]] = [[] for _ in range(self._caches.total_groups)]
        lease = _Lease(name, request, ticket, prompt, pinned, concurrent)
        self._live[name] = self._open[request.request_id] = lease
        self._commands.append(Offer(name, ticket, prompt, lease.block_ids(), ready_tokens=0))

    def step(self, scheduled_tokens: Mapping[str, int], preempted: Iterable[str]) -> list[str]:
        """Call for each step, before the requests' counts of computed tokens include it.

        Returns the requests whose leases it has revoked.

        Only what earlier steps compute is offered. Even a prefix-cache hit may be of blocks that
        another request fills in this very step.
        """
        revoked = [one for one in preempted if one in self._open and self._open[one].scheduled]
        revoked += self._must_yield(idle=not scheduled_tokens)
        for request_id in revoked:
            self.revoke(request_id)
        due, self._advanced = self._advanced, []
        if time.monotonic() - self._kept_alive >= _KEEP_ALIVE_SECONDS:
            due, self._kept_alive = list(self._open.values()), time.monotonic()
        for lease in due:
            if self._open.get(lease.request.request_id) is lease:
                self._extend(lease)
        for request_id in self._open.keys() & scheduled_tokens.keys():
            lease = self._open[request_id]
            lease.scheduled = lease.request.num_computed_tokens + scheduled_tokens[request_id]
            self._advanced.append(lease)
        return revoked

    def _must_yield(self, idle: bool) -> list[str]:
        """Breaks a standstill in which each engine's cache is full of what the other has queued.

        Decode then has blocks set aside for requests that cannot start here. One whose lease ends
        is prefilled there, and its blocks go on to a request that is complete here.
        """
        if not idle or len(self._live) == len(self._open):
            self._still_since = None
            return []
        queued = (name for name, one in self._open.items() if one.concurrent and not one.scheduled)
        first, now = next(queued, None), time.monotonic()
        if first is None or self._still_since is None:
            self._still_since = now
        if first is None or now - self._still_since < _STANDSTILL_SECONDS:
            return []
        self._still_since = now
        logger.warning(
            "kvferry: this cache is full of prompts that decode has not taken, so decode will "
            "prefill %r itself; lower the router's concurrency, or add decode engines",
            first,
        )
        return [first]

    def finish(self, request_id: str, block_ids: Blocks, written_in: int | None) -> None:
        """Makes a completed request's lease final, unless it has ended."""
        if lease := self._open.pop(request_id, None):
            self._pin(
                lease, {group.index: len(block_ids[group.index]) for group in self._caches.groups}
            )
            tokens = len(lease.prompt.token_ids)
            self._commands.append(Extend(lease.name, lease.block_ids(), tokens, written_in))
            self._still_since = None

    def revoke(self, request_id: str) -> None:
        """Ends the lease of a prefill that will not complete. Its load keeps what it has."""
        if lease := self._open.pop(request_id, None):
            self._revoked.add(lease.name)
            self._commands.append(Release(lease.ticket, lease.prompt))

    def ended(self, names: Iterable[str]) -> None:
        """Takes the workers' reports: a name for each lease that has ended on each of them."""
        for name in names:
            self._reports[name] += 1
            if self._reports[name] < self._workers:
                continue
            del self._reports[name]
            lease = self._live.pop(name)
            self._revoked.discard(name)
            if any(lease.pinned):
                self._still_since = None
            if self._open.get(lease.request.request_id) is lease:
                del self._open[lease.request.request_id]
            for group in lease.pinned:
                # As vLLM does, so that a prompt's end is evicted before its start.
                self._manager.block_pool.free_blocks(reversed(group))

    def _extend(self, lease: _Lease) -> None:
        computed = min(lease.scheduled, lease.request.num_computed_tokens)
        # The last part waits for `finish`, since windows and states go with it.
        settled = min(computed - self._caches.unsettled_tokens, len(lease.prompt.token_ids) - 1)
        full = [group for group in self._caches.groups if group.kind == "full"]
        # Whole blocks only: vLLM may copy one that is partly filled, and go on in the copy.
        ready = settled - settled % self._caches.common_span
        if ready > lease.ready:
            lease.ready = ready
            self._pin(lease, {group.index: ready // group.span for group in full})
        self._commands.append(Extend(lease.name, lease.block_ids(), lease.ready))

    def _pin(self, lease: _Lease, counts: Mapping[int, int]) -> None:
        """Pins the request's first blocks: so many of each of these groups."""
        tables = self._manager.get_blocks(lease.request.request_id).blocks
        for index, count in counts.items():
            new = list(tables[index][len(lease.pinned[index]) : count])
            self._manager.block_pool.touch(new)
            lease.pinned[index] += new
