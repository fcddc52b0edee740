"""What one rank's senders or receivers share. SGLang knows it as the KV manager."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

from kvferry.client.errors import Error
from kvferry.client.outcome import Released
from kvferry.client.rank import Rank
from kvferry.sglang.auxiliary import Auxiliary
from kvferry.sglang.blocks import BlockLists
from kvferry.sglang.directory import Directory, Replica
from kvferry.sglang.rooms import Rooms
from kvferry.sglang.stages import Stages

Fence = Callable[[], bool]


@dataclass
class Lease:
    request_id: str
    end: Released | None = None


class _AnyPrefill:
    """Spares SGLang its own look-up of a prefill engine, which blocks the scheduler."""

    def get(self, _address: str) -> Any:
        return SimpleNamespace(dp_size=1)


@dataclass(kw_only=True)
class Manager:
    rank: Rank
    page_size: int
    lists: BlockLists = field(default_factory=BlockLists)
    rooms: Rooms
    auxiliary: Auxiliary
    #: Covers the forward passes that have been launched.
    fence: Callable[[], Fence]
    #: Gives each tensor-parallel rank's value. They must all call it together.
    gather: Callable[[str], list[str]]
    #: This rank's replica, and its place among the engine's.
    replica: Replica
    replica_index: int = 0
    replica_count: int = 1
    pipelined: bool = False
    #: Set where SGLang asks only the first stage whether a transfer has ended.
    stages: Stages | None = None
    #: Whether the scheduler launches a pass before it has the result of the last.
    overlapped: bool = False

    directory: Directory = field(default_factory=Directory)
    #: Says, for each load that is to write the spare page, whether it has ended. They go in turn.
    spare_turns: deque[Callable[[], bool]] = field(default_factory=deque)
    #: The transports and fabrics that have been logged.
    routes: set[tuple[str | None, str | None]] = field(default_factory=set)
    _leases: WeakValueDictionary[str, Lease] = field(default_factory=WeakValueDictionary)
    _numbers: itertools.count[int] = field(default_factory=itertools.count)

    # SGLang reads these.
    kv_args: SimpleNamespace = field(init=False)
    deferred_bootstrap = None
    prefill_info_table = _AnyPrefill()
    enable_deferred_decode_kv_release = False

    def __post_init__(self) -> None:
        types = self.lists.state_types
        self.kv_args = SimpleNamespace(state_types=types, state_sub_pools=[None] * len(types))

    def request_id(self, req: Any) -> str:
        """Clients choose SGLang's ids, and may use one again."""
        return f"{ascii(req.rid)[1:-1][:128]}#{next(self._numbers)}"

    def lease(self, request_id: str) -> Lease:
        self._leases[request_id] = lease = Lease(request_id)
        return lease

    def queue_for_spare(self, has_ended: Callable[[], bool]) -> Fence:
        """Every rank queues its requests in the same order, so none waits for another's."""
        self.spare_turns.append(has_ended)

        def has_turn() -> bool:
            while self.spare_turns[0] is not has_ended and self.spare_turns[0]():
                self.spare_turns.popleft()
            return self.spare_turns[0] is has_ended

        return has_turn

    def collect(self) -> None:
        for end in self.rank.poll_released():
            if (lease := self._leases.pop(end.request_id, None)) is not None:
                lease.end = end

    def failure(self, cause: str | None) -> Error:
        """Only the first rank answers the client, so it needs to hear the others' causes."""
        causes = dict.fromkeys(filter(None, self.gather(cause or "")))
        return Error(f"kvferry: {'; '.join(causes) or 'another pipeline stage failed'}")
