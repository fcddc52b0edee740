"""Holding each command back until the device has finished with its blocks, and no longer.

A fence that is recorded as a step begins covers all earlier steps, their drafters included. Under
asynchronous scheduling an offer comes two steps after the one that wrote its blocks, and must not
wait for the step in between. So the fences of the last few steps are kept.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from kvferry.vllm.commands import Cancel, Extend, Fetch, Load, Offer

Fence = Callable[[], bool]
#: Commands that wait for the device. Those of one request keep their order.
Fenced = Offer | Extend | Load | Fetch | Cancel

# More than are ever in flight. An offer whose fence has been dropped takes a later one.
_STEPS_KEPT = 64


class Fences:
    def __init__(self, record: Callable[[], Fence]) -> None:
        self._record = record
        self._steps: deque[tuple[int, Fence]] = deque(maxlen=_STEPS_KEPT)
        self._waiting: list[tuple[Fence, Fenced]] = []

    def add(self, commands: Sequence[Fenced], step: int | None) -> None:
        """Call before a step's forward pass is queued, with its number if offers may name it."""
        if not commands and step is None:
            return
        now = self._record()
        if step is not None:
            self._steps.append((step, now))
        for command in commands:
            fence = now
            if isinstance(command, Offer | Extend) and (written := command.written_in) is not None:
                fence = next((later for number, later in self._steps if number > written), now)
            if not _waits(command):
                fence = _passed
            self._waiting.append((fence, command))

    def __len__(self) -> int:
        return len(self._waiting)

    def holds(self, request_id: str) -> bool:
        return any(command.request_id == request_id for _, command in self._waiting)

    def take_ready(self) -> list[Fenced]:
        ready, held = [], set()
        waiting, self._waiting = self._waiting, []
        for fence, command in waiting:
            if command.request_id not in held and fence():
                ready.append(command)
            else:
                held.add(command.request_id)
                self._waiting.append((fence, command))
        return ready


def _waits(command: Fenced) -> bool:
    """A lease that has nothing ready lends no block."""
    if isinstance(command, Offer | Extend):
        return command.ready_tokens != 0
    return not isinstance(command, Cancel) and command.waits


def _passed() -> bool:
    return True
