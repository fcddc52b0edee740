"""How loads, fetches and leases end."""

from __future__ import annotations

import os
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

from kvferry.client.errors import Error

T = TypeVar("T")

PHASES = ("connect", "wait_for_offer", "queue", "transfer")


@dataclass(frozen=True)
class Outcome:
    """The end of a load or a fetch. Nothing writes to its blocks again."""

    #: ``loaded``, ``cancelled``, ``bypassed``, or by the rank's policy ``recompute`` or ``failed``.
    #: A fetch is ``fetched`` or ``cancelled``.
    status: str
    #: The intact prefix, from token 0, cached tokens included.
    valid_tokens: int
    #: Why the load broke, or the fetch was cut short. None otherwise.
    reason: str | None = None
    message: str = ""
    #: What carried the bytes. None if the load ended before it chose.
    transport: str | None = None
    fabric: str | None = None
    #: What the producer sent along with its final part.
    extra: bytes = b""
    #: The time spent in each of `PHASES`: all zero if the sidecar was lost.
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(PHASES, 0.0), compare=False
    )


@dataclass(frozen=True)
class Released:
    """The end of a lease. Nothing reads its blocks again."""

    request_id: str
    #: ``loaded``, ``released``, ``expired``, ``refused`` or ``sidecar_lost``.
    cause: str
    message: str = ""


class Pending(Future[T]):
    """A future that cannot be cancelled: only an outcome gives a load's blocks back.

    Only the process that started it hears the result, so no other may wait for it.
    """

    def __init__(self, what: str) -> None:
        super().__init__()
        self._what = what
        self._pid = os.getpid()
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> T:
        self._check_process()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_process()
        return super().exception(timeout)

    def _check_process(self) -> None:
        if os.getpid() != self._pid and not self.done():
            raise Error(
                f"this {self._what} was started by process {self._pid}, and this is a forked child "
                "of it; wait for the outcome in the parent"
            )


def pending_outcome() -> Future[Outcome]:
    return Pending("load")
