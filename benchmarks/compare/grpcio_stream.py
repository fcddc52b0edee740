"""What the client's `Stream` would be on grpcio, so that the two can be raced under a rank."""

from __future__ import annotations

import queue
import socket
from collections.abc import Sequence
from typing import Any

import grpc

from kvferry.client.stream import Later, Piece


def open_channel(path: str) -> grpc.Channel:
    # grpcio would send the path as the authority, which HTTP/2 servers reject.
    options = [("grpc.default_authority", "localhost"), ("grpc.enable_http_proxy", 0)]
    options += [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
    return grpc.insecure_channel(f"unix:{path}", options)


class GrpcioStream:
    """It is spared what a rank would also need: timeouts, and a bound on its backlog's bytes."""

    def __init__(self, path: str, method: str, timeout: float) -> None:
        self.status, self.details = 0, ""
        # grpcio does not give out its socket, which a rank closes in a forked child.
        self.socket = socket.socket(socket.AF_UNIX)
        self._queued: queue.SimpleQueue[Sequence[Piece] | None] = queue.SimpleQueue()
        self._channel = open_channel(path)
        rpc: Any = self._channel.stream_stream(method)
        self._answers = rpc(map(_join, iter(self._queued.get, None)))

    @property
    def backlog(self) -> int:
        return self._queued.qsize()

    def send(self, pieces: Sequence[Piece]) -> bool:
        self._queued.put(pieces)
        return True

    def hang_up(self) -> None:
        self._queued.put(None)

    def receive(self, timeout: float | None = None) -> bytes | None:
        try:
            return next(self._answers, None)
        except grpc.RpcError as error:
            self.status, self.details = error.code().value[0], error.details() or ""
            return None

    def close(self) -> None:
        self.hang_up()
        self._channel.close()
        self.socket.close()


def _join(pieces: Sequence[Piece]) -> bytes:
    return b"".join(piece.make() if isinstance(piece, Later) else piece for piece in pieces)
