"""Decode's half of one request: a hold while it queues, and then a load.

Nothing here blocks, and only `failure_exception` raises.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import numpy.typing as npt

from kvferry.client.errors import Error
from kvferry.client.outcome import Outcome
from kvferry.sglang import polls
from kvferry.sglang.blocks import SPARE_BLOCK
from kvferry.sglang.directory import Replica
from kvferry.sglang.epochs import CHANGED
from kvferry.sglang.log import logger
from kvferry.sglang.manager import Fence, Manager
from kvferry.sglang.rooms import Claim, Visit

_LOOK_UP_SECONDS = 30


class Receiver:
    _name: str
    _visit: Visit
    _replica_index: int | None
    _aux_index: int

    def __init__(self, mgr: Manager, bootstrap_addr: str, **_: object) -> None:
        self.kv_mgr = mgr
        self._address = bootstrap_addr
        self._began = time.monotonic()
        # The hold may start on the thread that asked for prefill's addresses.
        self._lock = threading.Lock()
        self._cause: str | None = None
        #: Set once the leases are held.
        self._claim: Claim | None = None
        self._allocated = False
        self._fenced: tuple[Fence, Callable[[], Future[Outcome]]] | None = None
        self._load: Future[Outcome] | None = None

    def begin(self, req: Any, is_rebootstrap: bool) -> None:
        self._name = self.kv_mgr.request_id(req)
        self._replica_index = req.disagg_prefill_dp_rank
        try:
            if is_rebootstrap:
                raise Error("a request that was retracted by a pause cannot be prefilled again")
            self._visit = self.kv_mgr.rooms.enter(req, self._address)
            # Not left to `poll`, which SGLang does not call while it has retracted requests.
            self.kv_mgr.directory.find(self._address).add_done_callback(self._hold)
        except Exception as error:
            self._fail(f"invalid_request: {error}")

    def init(self, prefill_dp_rank: int) -> None:
        """`begin` has done it all."""

    def send_metadata(
        self,
        kv_indices: npt.NDArray[np.int32],
        aux_index: int,
        state_indices: Sequence[Any] | None = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        """SGLang has allocated ``kv_indices`` for the tokens from ``decode_prefix_len`` on."""
        self._allocated, self._aux_index = True, aux_index
        self._check_epoch()
        if self._cause is not None or self._claim is None:
            return
        manager, claim = self.kv_mgr, self._claim
        cached_blocks, blocks = (decode_prefix_len or 0) // manager.page_size, kv_indices.tolist()
        # A pass that is still running may write to blocks that a finished request has given back.
        fences = [manager.fence()]
        if is_cached := not blocks:
            # The auxiliary buffers come only with a load that moves something.
            cached_blocks, blocks = cached_blocks - 1, [SPARE_BLOCK]
            fences.append(manager.queue_for_spare(self._has_ended))
        lists = manager.lists.of([SPARE_BLOCK] * cached_blocks + blocks, state_indices)

        def load() -> Future[Outcome]:
            load = manager.rank.load(
                self._name,
                claim.ticket,
                lists,
                claim.digest,
                cached_tokens=cached_blocks * manager.page_size,
            )
            if is_cached:
                self._open_gate()
            return load

        self._fenced = lambda: all(passed() for passed in fences), load
        self._start()
        # A prompt that waits for its turn must not take blocks of prefill's that the first needs.
        if not is_cached:
            self._open_gate()

    def poll(self) -> int:
        self._check_epoch()
        if not self._allocated:
            if self._claim is None and time.monotonic() - self._began > _LOOK_UP_SECONDS:
                self._fail(f"peer_unreachable: {self._address} took too long to answer")
            if self._cause is not None:
                return polls.FAILED
            return polls.BOOTSTRAPPING if self._claim is None else polls.WAITING_FOR_INPUT
        self._start()
        if self._load is not None and self._load.done():
            outcome, self._load = self._load.result(), None
            self._finish(outcome)
        if self._load is not None or self._fenced is not None:
            return polls.TRANSFERRING
        return polls.SUCCESS if self._cause is None else polls.BROKEN

    def abort(self) -> None:
        self._fail("the request was aborted")

    def failure_exception(self) -> None:
        failure = self.kv_mgr.failure(self._cause)
        self.clear()
        raise failure

    def clear(self) -> None:
        self._fail("the request has ended")

    def _has_ended(self) -> bool:
        return self._fenced is None and (self._load is None or self._load.done())

    def _check_epoch(self) -> None:
        """What it has cached or loaded would be of the weights before."""
        if self._cause is None and self.kv_mgr.rooms.spans_a_change(self._visit):
            self._fail(CHANGED)

    def _hold(self, prefill: Future[list[Replica]]) -> None:
        if unanswered := prefill.exception():
            return self._fail(f"peer_unreachable: {unanswered}")
        replicas, index = prefill.result(), self._replica_index
        if index is None:
            index = self._visit.room % len(replicas)
        try:
            if not 0 <= index < len(replicas):
                raise Error(f"disagg_prefill_dp_rank is {index}, of {len(replicas)} replicas")
            pages, gate = self._visit.claims(replicas[index])
            with self._lock:
                for name, claim in ((self._name, pages), (f"{self._name} gate", gate)):
                    self.kv_mgr.rank.hold(name, claim.ticket, claim.digest)
                self._claim = pages
                if self._cause is not None:
                    self._cancel()
        except Error as error:
            self._fail(f"invalid_request: {error}")

    def _start(self) -> None:
        if self._fenced is not None and self._fenced[0]():
            (_, load), self._fenced = self._fenced, None
            try:
                self._load = load()
            except Error as error:
                self._fail(f"invalid_request: {error}")

    def _finish(self, outcome: Outcome) -> None:
        if outcome.status != "loaded":
            return self._fail(f"{outcome.reason or outcome.status}: {outcome.message}")
        if (route := (outcome.transport, outcome.fabric)) not in self.kv_mgr.routes:
            self.kv_mgr.routes.add(route)
            logger.info("kvferry: loading over %s (%s)", *route)
        try:
            self.kv_mgr.auxiliary.unpack(outcome.extra, self._aux_index, self._visit.room)
        except Error as error:
            self._fail(f"incompatible: {error}")

    def _fail(self, cause: str) -> None:
        with self._lock:
            if self._cause is None:
                self._cause, self._fenced = cause, None
                self._cancel()

    def _cancel(self) -> None:
        """Ends the load or the holds, if they have not ended, which releases their leases."""
        self.kv_mgr.rank.cancel(self._name)
        self._open_gate()

    def _open_gate(self) -> None:
        self.kv_mgr.rank.cancel(f"{self._name} gate")
