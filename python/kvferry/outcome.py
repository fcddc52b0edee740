"""How loads and leases end."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """The end of a load. Nothing writes to its blocks again."""

    #: ``loaded``, ``cancelled``, ``bypassed``, or by the rank's policy ``recompute`` or ``failed``.
    status: str
    #: The intact prefix, from token 0, cached tokens included.
    valid_tokens: int
    #: Why the load broke. None if it did not.
    reason: str | None = None
    message: str = ""
    #: What carried the bytes. None if the load ended before it chose.
    transport: str | None = None
    fabric: str | None = None
    #: What the producer sent along with its final part.
    extra: bytes = b""


@dataclass(frozen=True)
class Released:
    """The end of a lease. Nothing reads its blocks again."""

    request_id: str
    #: ``loaded``, ``released``, ``expired``, ``refused`` or ``sidecar_lost``.
    cause: str
    message: str = ""


def pending_outcome() -> Future[Outcome]:
    """A future that cannot be cancelled: only its outcome gives the blocks back."""
    future: Future[Outcome] = Future()
    future.set_running_or_notify_cancel()
    return future
