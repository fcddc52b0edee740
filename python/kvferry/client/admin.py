"""Asking a sidecar without attaching to it."""

from __future__ import annotations

import os
import time
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

from google.protobuf.message import Message

from kvferry.client.errors import Error
from kvferry.client.stream import MAX_MESSAGE_BYTES, Stream
from kvferry.v1 import admin_pb2

SocketPath = str | os.PathLike[str]

_OK = 0


def find_socket(socket: SocketPath | None = None) -> str:
    """``socket``, or else the one that ``kvferry run`` has named in ``KVFERRY_SOCKET``."""
    if found := os.environ.get("KVFERRY_SOCKET") if socket is None else os.fspath(socket):
        return found
    raise Error(
        "no sidecar's socket is named; give the path of `kvferry serve --socket`, set "
        "KVFERRY_SOCKET, or start this program with `kvferry run -- COMMAND`"
    )


def replies(
    socket: SocketPath, method: str, request: Message, timeout: float | None
) -> Generator[bytes, None, None]:
    """The replies to one request, as they come. ``timeout`` bounds the whole call."""
    path = os.fspath(socket)
    deadline = None if timeout is None else time.monotonic() + timeout

    def time_left() -> float | None:
        if deadline is None:
            return None
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    try:
        with closing(Stream(path, f"/kvferry.v1.{method}", time_left())) as stream:
            if not stream.send([request.SerializeToString()]):
                raise Error(f"the request is over the limit of {MAX_MESSAGE_BYTES} bytes")
            stream.hang_up()
            while (reply := stream.receive(time_left())) is not None:
                yield reply
    except TimeoutError:
        raise Error(f"the sidecar at {path}: the timeout of {timeout} s has passed") from None
    except OSError as error:
        raise Error(f"no sidecar answers at {path} ({error}); check that it runs") from None
    if stream.status != _OK:
        raise Error(f"the sidecar at {path}: {stream.details}")


def call(socket: SocketPath, method: str, request: Message, timeout: float) -> bytes:
    """Calls a method of the Admin service."""
    return b"".join(replies(socket, f"Admin/{method}", request, timeout))


def status(socket: SocketPath | None = None, timeout: float = 5.0) -> dict[str, Any]:
    """What ``kvferry status --json`` prints."""
    reply = call(find_socket(socket), "Status", admin_pb2.Empty(), timeout)
    return _plain(admin_pb2.SidecarStatus.FromString(reply))


def _plain(message: Message) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, Message):
            return _plain(value)
        if isinstance(value, Mapping):
            return dict(sorted(value.items()))
        return value if isinstance(value, str | int | float) else [convert(v) for v in value]

    def field(one: Any) -> Any:
        is_absent = one.has_presence and not message.HasField(one.name)
        return None if is_absent else convert(getattr(message, one.name))

    return {one.name: field(one) for one in message.DESCRIPTOR.fields}
