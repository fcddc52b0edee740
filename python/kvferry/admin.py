"""Asking a sidecar without attaching to it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from google.protobuf.message import Message

from kvferry.errors import Error
from kvferry.v1 import admin_pb2

if TYPE_CHECKING:
    import grpc

SocketPath = str | os.PathLike[str]


def find_socket(socket: SocketPath | None = None) -> str:
    """``socket``, or else the one that ``kvferry run`` has named in ``KVFERRY_SOCKET``."""
    if found := os.environ.get("KVFERRY_SOCKET") if socket is None else os.fspath(socket):
        return found
    raise Error(
        "no sidecar's socket is named; give the path of `kvferry serve --socket`, set "
        "KVFERRY_SOCKET, or start this program with `kvferry run -- COMMAND`"
    )


def open_channel(socket: SocketPath, max_message_bytes: int = 64 << 20) -> grpc.Channel:
    # A rank has no use for grpcio, so an engine is spared loading it.
    import grpc

    options = [
        # gRPC would send the path as the authority, which HTTP/2 servers reject.
        ("grpc.default_authority", "localhost"),
        # A shared subchannel would carry its back-off over to a restarted sidecar.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.max_receive_message_length", max_message_bytes),
    ]
    return grpc.insecure_channel(f"unix:{os.fspath(socket)}", options)


def call(socket: SocketPath, method: str, request: Message, timeout: float) -> bytes:
    """Calls a method of the Admin service."""
    import grpc

    with open_channel(socket) as channel:
        rpc: Any = channel.unary_unary(f"/kvferry.v1.Admin/{method}")
        try:
            return bytes(rpc(request.SerializeToString(), timeout=timeout))
        except grpc.RpcError as error:
            raise Error(f"the sidecar at {os.fspath(socket)}: {error.details()}") from None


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
