"""Lookups that await their answers. Each ends once and soon, whatever the sidecar does."""

from __future__ import annotations

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from kvferry.client.ids import TokenIds
from kvferry.client.outcome import Pending
from kvferry.client.source import MAX_REUSED_TOKENS, Sources, encode_sources
from kvferry.client.tokens import Tokens, first_tokens, read_context
from kvferry.v1 import worker_pb2 as pb

T = TypeVar("T")

# Well above the sidecar's own --lookup-timeout. It ends the lookups of a sidecar that is frozen.
_DEADLINE_SECONDS = 2.0
_MAX_WAITING = 4096


class Lookups(Generic[T]):
    """``read`` turns the sidecar's answer into a future's result."""

    def __init__(self, read: Callable[[pb.Found], T]) -> None:
        self._read = read
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        #: By id, with the earliest deadline first.
        self._waiting: OrderedDict[int, tuple[float, Future[T]]] = OrderedDict()
        self._timing = False

    def start(
        self,
        token_ids: TokenIds,
        sources: Sources,
        context: bytes,
        send: Callable[[pb.Lookup, Tokens], bool],
    ) -> Future[T]:
        """It finds nothing, at once, if too many are waiting or ``send`` returns false."""
        tokens = first_tokens(token_ids, MAX_REUSED_TOKENS)
        prompt = pb.Prompt(context=read_context(context))
        lookup = pb.Lookup(id=next(self._ids), prompt=prompt, sources=encode_sources(sources))
        future: Future[T] = Pending("lookup")
        with self._lock:
            room = len(self._waiting) < _MAX_WAITING
            self._waiting[lookup.id] = (time.monotonic() + _DEADLINE_SECONDS, future)
            if not self._timing:
                threading.Thread(target=self._expire, name="kvferry-lookups", daemon=True).start()
                self._timing = True
        if not (room and send(lookup, tokens)):
            self.answer(pb.Found(id=lookup.id))
        return future

    def answer(self, found: pb.Found) -> None:
        with self._lock:
            waiting = self._waiting.pop(found.id, None)
        if waiting is not None:
            waiting[1].set_result(self._read(found))

    def end_all(self) -> None:
        with self._lock:
            ids = list(self._waiting)
        for one in ids:
            self.answer(pb.Found(id=one))

    def _expire(self) -> None:
        """Runs while any lookup waits. A later one has a later deadline, so nothing wakes it."""
        time.sleep(_DEADLINE_SECONDS)
        while True:
            with self._lock:
                if not self._waiting:
                    self._timing = False
                    return
                oldest, (deadline, _) = next(iter(self._waiting.items()))
            time.sleep(max(0.0, deadline - time.monotonic()))
            self.answer(pb.Found(id=oldest))
