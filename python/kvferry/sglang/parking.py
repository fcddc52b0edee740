"""Keeping an aborted request's blocks until its lease has ended.

SGLang frees the blocks of a request that is aborted between chunks at once, while the sidecar may
be reading them. So a copy of the request takes them over, and waits in the queue of transfers.
There SGLang counts it as work in progress, and its ranks and stages agree on when it is done.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from sglang.srt.disaggregation import utils

from kvferry.sglang import polls
from kvferry.sglang.sender import Sender


class Parking:
    def __init__(self) -> None:
        #: Set in a prefill engine's scheduler.
        self.scheduler: Any = None
        self._frees: dict[Any, Callable[[], None]] = {}

    def release(self, free: Callable[..., None], req: Any, *args: Any, **options: Any) -> None:
        """Stands in for ``release_kv_cache``."""
        sender = req.disagg_kv_sender
        if not (isinstance(sender, Sender) and sender.partly_sent and req.kv.holds_kv):
            return free(req, *args, **options)
        sender.abort()
        heir = copy.copy(req)
        req.kv, req.lock = type(req.kv)(), None
        self._frees[heir] = lambda: free(heir, *args, **options)
        self.scheduler.disagg_prefill_inflight_queue.append(heir)
        return None

    def process(
        self, process: Callable[..., Any], scheduler: Any, rids_to_check: list[str] | None = None
    ) -> Any:
        """Polls the queue of transfers. SGLang must not see the copies: it would answer them."""
        if not self._frees:
            return process(scheduler, rids_to_check)
        queue = scheduler.disagg_prefill_inflight_queue
        scheduler.disagg_prefill_inflight_queue = [req for req in queue if req not in self._frees]
        done = process(scheduler, rids_to_check)
        heirs = list(self._frees)
        senders = [heir.disagg_kv_sender for heir in heirs]
        agreed = utils.poll_and_all_reduce(senders, scheduler.attn_tp_cpu_group)
        for heir, poll in zip(heirs, agreed, strict=True):
            if poll == polls.FAILED and (rids_to_check is None or heir.rid in rids_to_check):
                self._frees.pop(heir)()
            else:
                scheduler.disagg_prefill_inflight_queue.append(heir)
        return done
