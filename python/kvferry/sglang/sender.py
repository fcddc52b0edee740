"""Prefill's half of one request: a lease that grows with each chunk.

Nothing here blocks, and only `failure_exception` raises.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from sglang.srt.disaggregation.base.conn import KVTransferMetric

from kvferry.client.errors import Error
from kvferry.sglang import polls, versions
from kvferry.sglang.epochs import CHANGED
from kvferry.sglang.manager import Fence, Lease, Manager
from kvferry.sglang.rooms import Claim, Visit

# A load that waits for prefill renews nothing, so a request that queues here must.
_RENEW_SECONDS = 0.5
_ENDS = {
    "released": "decode gave the request up, and its log says why",
    "expired": "no decode engine came for this room and prompt, or a step outlasted --lease-ttl",
    "sidecar_lost": "prefill's sidecar is gone",
}


class Sender:
    def __init__(self, mgr: Manager, bootstrap_room: int | None = None, **_: object) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room
        self._name = ""
        self._visit: Visit | None = None
        self._leases: list[tuple[Lease, Claim]] = []
        self._cause: str | None = None
        self._tokens = 0
        self._blocks: list[int] = []
        self._state_indices: Sequence[Any] | None = None
        self._fenced: deque[tuple[Fence, int]] = deque()
        self._aux_index: int | None = None
        self._last = self._sent_last = self._concluded = False
        self._renewed = time.monotonic()

    def begin(self, req: Any) -> None:
        """Offers both leases empty, so that either side's abort reaches the other at once."""
        manager = self.kv_mgr
        self._name = manager.request_id(req)
        try:
            self._visit = visit = manager.rooms.enter(req)
            if self._spans_a_change():
                raise Error(CHANGED)
            expected = visit.room % manager.replica_count
            if req.disagg_prefill_dp_rank is None and expected != manager.replica_index:
                raise Error(
                    f"the room names replica {expected}, not {manager.replica_index}; send both "
                    "engines disagg_prefill_dp_rank"
                )
            self._tokens = len(visit.token_ids)
            for claim, suffix in zip(visit.claims(manager.replica), ("", " gate"), strict=True):
                lease = manager.lease(self._name + suffix)
                manager.rank.offer(lease.request_id, claim.ticket, [], claim.digest, ready_tokens=0)
                self._leases.append((lease, claim))
        except Exception as error:
            self._fail(f"invalid_request: {error}")

    @property
    def partly_sent(self) -> bool:
        """Whether SGLang may free the blocks without asking `poll`. The same on every rank."""
        return bool(self._blocks) and not self._sent_last and not self._concluded

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        self._aux_index = aux_index

    def should_send_kv_chunk(self, num_pages: int, last_chunk: bool) -> bool:
        self._last = last_chunk
        return True

    def send(
        self,
        kv_indices: npt.NDArray[np.int32],
        state_indices: Sequence[Any] | None = None,
        **_: object,
    ) -> None:
        """Only the last chunk has ``state_indices``, even if there is nothing in them."""
        self._blocks += kv_indices.tolist()
        event = versions.take_send_event(self)
        # The last token waits for the auxiliary buffers, since it makes the lease final.
        ready = min(len(self._blocks) * self.kv_mgr.page_size, self._tokens - 1)
        if self._last or state_indices is not None:
            # SGLang has the last pass's token, so that pass and all before it have finished.
            self._sent_last, self._state_indices, ready = True, state_indices, self._tokens
            self._fenced.clear()
        if event is not None:
            self._fenced.append((event.query, ready))
        elif self._sent_last or self.kv_mgr.overlapped:
            # It sends on a chunk's result, and a fence would wait for the next chunk too.
            self._fenced.append((lambda: True, ready))
        else:
            self._fenced.append((self.kv_mgr.fence(), ready))
        self._extend_fenced()

    def poll(self) -> int:
        self.kv_mgr.collect()
        if self._blocks:
            self._extend_fenced()
            return self._poll_lent()
        admitted = self._aux_index is not None
        opened = self._cause is None and self._check_gate()
        if self._cause is not None:
            # Each stage asks for itself whether to run an admitted request, and they must agree.
            return polls.WAITING_FOR_INPUT if admitted and self.kv_mgr.pipelined else polls.FAILED
        if opened and time.monotonic() - self._renewed > _RENEW_SECONDS:
            self._extend(0)
        return polls.WAITING_FOR_INPUT if opened or admitted else polls.BOOTSTRAPPING

    poll_pp_consensus = poll

    def report(self) -> None:
        assert self.kv_mgr.stages is not None
        poll = self.poll()
        if self._blocks or self._cause is not None:
            # With no blocks lent, a stage has nothing to wait for.
            self.kv_mgr.stages.report(self._name, poll if self._blocks else polls.BROKEN)

    def poll_pp_release(self) -> int:
        assert self.kv_mgr.stages is not None
        return self.kv_mgr.stages.verdict(self._name)

    def failed_by_requested_abort(self) -> bool:
        """Otherwise SGLang would leave the cause out of its answer."""
        return False

    def abort(self) -> None:
        self._fail("the request was aborted")

    def failure_exception(self) -> None:
        self._concluded = True
        self.clear()
        raise self.kv_mgr.failure(self._cause)

    def clear(self) -> None:
        self._release()
        if self.kv_mgr.stages is not None:
            self.kv_mgr.stages.forget(self._name)

    def pop_decode_prefix_len(self) -> int:
        """The whole prompt is offered. A load skips what decode has cached."""
        return 0

    def get_max_transfer_tokens(self) -> None:
        return None

    def get_transfer_metric(self) -> Any:
        return KVTransferMetric()

    def _check_gate(self) -> bool:
        (pages, _), (gate, _) = self._leases
        if pages.end is not None:
            self._fail(_explain(pages))
        elif gate.end is not None and gate.end.cause != "released":
            self._fail(_explain(gate))
        return gate.end is not None

    def _poll_lent(self) -> int:
        if not self._leases:
            return polls.BROKEN
        pages = self._leases[0][0]
        if pages.end is None:
            return polls.TRANSFERRING
        if self._cause is None and pages.end.cause == "loaded":
            return polls.SUCCESS
        self._fail(_explain(pages))
        return polls.BROKEN

    def _extend_fenced(self) -> None:
        while self._fenced and self._fenced[0][0]():
            self._extend(self._fenced.popleft()[1])

    def _extend(self, ready: int) -> None:
        if self._cause is not None:
            return
        self._renewed = time.monotonic()
        try:
            extra = b""
            if ready == self._tokens:
                assert self._aux_index is not None
                extra = self.kv_mgr.auxiliary.pack(self._aux_index)
            lists = self.kv_mgr.lists.of(self._blocks, self._state_indices)
            self.kv_mgr.rank.extend(self._name, lists, ready, extra)
        except Error as error:
            self._fail(f"invalid_request: {error}")

    def _fail(self, cause: str) -> None:
        if self._cause is None:
            self._cause = CHANGED if self._spans_a_change() else cause
            self._release()

    def _spans_a_change(self) -> bool:
        """The change has ended any lease that it had, or else aborted it."""
        return self._visit is not None and self.kv_mgr.rooms.spans_a_change(self._visit)

    def _release(self) -> None:
        self.kv_mgr.collect()
        for lease, claim in self._leases:
            if lease.end is None:
                self.kv_mgr.rank.release(claim.ticket, claim.digest)


def _explain(lease: Lease) -> str:
    assert lease.end is not None
    return f"{lease.end.cause}: {lease.end.message or _ENDS.get(lease.end.cause, '')}"
