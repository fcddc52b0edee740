"""Lookups from a process that is no rank, such as an engine's scheduler."""

from __future__ import annotations

import contextlib
import json
import os
import socket as sockets
import threading
from concurrent.futures import Future
from dataclasses import dataclass

from kvferry.client.admin import SocketPath, find_socket
from kvferry.client.errors import Error
from kvferry.client.ids import TokenIds
from kvferry.client.lookups import Lookups
from kvferry.client.message import Message
from kvferry.client.source import Source, Sources
from kvferry.client.stream import Stream
from kvferry.client.tokens import Tokens
from kvferry.v1 import worker_pb2 as pb

_RETRY_SECONDS = 0.25


@dataclass(frozen=True)
class Found:
    """The answer to a lookup. It is a hint: the prefix may be gone when it is fetched."""

    #: The longest prefix on offer, in whole blocks of the asking engine's.
    tokens: int
    #: The engine that has it, to pass to `Rank.fetch`. None if ``tokens`` is 0.
    source: Source | None = None


class Finder:
    """Asks for ``engine_id``, which needs a rank with reuse on the sidecar at ``socket``.

    ``socket`` defaults to ``KVFERRY_SOCKET``.

    Safe to call from any thread. It finds nothing while there is no sidecar, and connects again by
    itself. It belongs to the process that made it.
    """

    def __init__(self, socket: SocketPath | None = None, engine_id: str = "") -> None:
        if not isinstance(engine_id, str) or not engine_id:
            raise Error(f"engine_id must be a string that is not empty, not {engine_id!r}")
        self._pid = os.getpid()
        self._socket = find_socket(socket)
        self._engine_id = engine_id
        self._lookups = Lookups(_read)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._stream: Stream | None = None
        self._connect()
        self._thread = threading.Thread(target=self._run, name="kvferry-finder", daemon=True)
        self._thread.start()

    def lookup(
        self, token_ids: TokenIds, sources: Sources = None, context: bytes = b""
    ) -> Future[Found]:
        """As `Rank.lookup`, but it also says who has the prefix."""
        if os.getpid() != self._pid:
            raise Error(
                f"this finder was made by process {self._pid}, and this is a forked child of it; "
                "make it after the fork, in the process that uses it"
            )
        return self._lookups.start(token_ids, sources, context, self._send)

    def close(self) -> None:
        """Ends the lookups that are waiting. In a forked child it does nothing."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._closed.set()
            if self._stream is not None:
                # This wakes the reader even if the sidecar is frozen.
                with contextlib.suppress(OSError):
                    self._stream.socket.shutdown(sockets.SHUT_RDWR)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def __enter__(self) -> Finder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, lookup: pb.Lookup, tokens: Tokens) -> bool:
        lookup.engine_id = self._engine_id
        message, stream = Message(lookup).with_tokens("prompt.token_ids", tokens), self._stream
        return stream is not None and stream.has_spare_room() and stream.send(message.pieces)

    def _connect(self) -> None:
        """Never blocks: with no timeout, a Unix socket connects at once or fails."""
        with self._lock, contextlib.suppress(OSError):
            if not self._closed.is_set():
                self._stream = Stream(self._socket, "/kvferry.v1.Worker/Lookups", timeout=0)

    def _run(self) -> None:
        while self._stream is not None or not self._closed.is_set():
            if (stream := self._stream) is not None:
                for message in iter(stream.receive, None):
                    self._lookups.answer(pb.Found.FromString(message))
                with self._lock:
                    self._stream = None
                    stream.close()
                self._lookups.end_all()
            self._closed.wait(_RETRY_SECONDS)
            self._connect()


def _read(found: pb.Found) -> Found:
    return Found(found.tokens, json.loads(found.source) if found.tokens and found.source else None)
