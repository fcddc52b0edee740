"""Following a worker's KV cache through sleep mode, which unmaps it and later maps new memory.

A sidecar that stayed attached would keep the old memory allocated, and go on copying from and to
it. vLLM 0.35 tells a connector at both moments. Earlier versions do not, so there the worker's own
methods are wrapped.
"""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Collection
from typing import Any

from kvferry.rank import Rank

logger = logging.getLogger("vllm.kvferry")

_TAG = "kv_cache"
#: The ranks for which vLLM calls no hook, each with its ``attach_timeout``.
_followed: weakref.WeakKeyDictionary[Rank, float] = weakref.WeakKeyDictionary()


def wake(rank: Rank, timeout: float) -> None:
    if not rank.wake(timeout):
        logger.warning(
            "kvferry: not attached %g s after waking; handoffs fail until it is",
            timeout,
        )


def follow(rank: Rank, timeout: float) -> None:
    """Makes the rank sleep and wake with this process's worker, if vLLM has no hooks for that."""
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    if not hasattr(KVConnectorBase_V1, "unregister_kv_caches"):
        _wrap_worker()
        _followed[rank] = timeout


@functools.cache
def _wrap_worker() -> None:
    from vllm.v1.worker.gpu_worker import Worker

    sleep, wake_up, discard = Worker.sleep, Worker.wake_up, Worker.discard

    def detach() -> None:
        for rank in list(_followed):
            rank.sleep()

    @functools.wraps(sleep)
    def detach_and_sleep(worker: Any, *arguments: Any, **keywords: Any) -> None:
        detach()
        sleep(worker, *arguments, **keywords)

    @functools.wraps(wake_up)
    def wake_up_and_attach(worker: Any, tags: Collection[str] | None = None) -> None:
        wake_up(worker, tags)
        if tags is None or _TAG in tags:
            for rank, timeout in list(_followed.items()):
                wake(rank, timeout)

    @functools.wraps(discard)
    def detach_and_discard(worker: Any, tags: Collection[str]) -> None:
        if _TAG in tags:
            detach()
        discard(worker, tags)

    Worker.sleep, Worker.wake_up = detach_and_sleep, wake_up_and_attach
    Worker.discard = detach_and_discard
