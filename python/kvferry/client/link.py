"""One attachment to one run of a sidecar: its lifeline and its gRPC stream.

A link that breaks is not yet over. The sidecar may still touch the pool until `wait_detached`
returns, which it does only on the sidecar's word or once its process has exited.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import socket
import weakref
from collections.abc import Iterator, Sequence

from kvferry.client.errors import Error
from kvferry.client.generations import Generations
from kvferry.client.message import Message
from kvferry.client.pool import ChunkedRegion, Pool, Region
from kvferry.client.stream import SPARE_BYTES, Stream
from kvferry.v1 import worker_pb2

_VERSION = 1
# INVALID_ARGUMENT, ALREADY_EXISTS, RESOURCE_EXHAUSTED, FAILED_PRECONDITION and OUT_OF_RANGE.
_REFUSALS = (3, 6, 8, 9, 11)
_lifelines: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _drop_lifelines() -> None:
    """A forked child must not keep a dead parent attached."""
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)


class Unavailable(Error):
    """No sidecar answered. Trying again may help."""


class Link:
    def __init__(
        self,
        path: str,
        pool: Pool,
        attach: worker_pb2.Attach,
        timeout: float,
        reused_blocks: int = 0,
    ) -> None:
        #: None unless the rank has reuse.
        self.generations: Generations | None = None
        self._reused_blocks = reused_blocks
        self._lifeline = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        _lifelines.add(self._lifeline)
        self._pidfd: int | None = None
        self._stream: Stream
        try:
            attach.token = self._share(path, pool, timeout)
            self.address = self._attach(path, attach, timeout)
        except BaseException:
            self.close()
            raise

    def _share(self, path: str, pool: Pool, timeout: float) -> bytes:
        shared = [region.share() for region in pool.regions]
        request = worker_pb2.ShareMemory(version=_VERSION, regions=[region for region, _ in shared])
        request.generations = self._reused_blocks
        request.made_with.update(pool.layout.made_with)
        fds = [fd for _, fd in shared if fd is not None]
        self._lifeline.settimeout(timeout)
        try:
            self._lifeline.connect(path + ".mem")
            socket.send_fds(self._lifeline, [request.SerializeToString()], fds, socket.MSG_NOSIGNAL)
            self._send_chunks(pool.regions)
            packet, received, _, _ = socket.recv_fds(self._lifeline, 1 << 16, 2)
        except (FileNotFoundError, ConnectionError, TimeoutError, BlockingIOError) as error:
            raise Unavailable(str(error)) from None
        except OSError as error:
            raise Error(f"cannot share the pool through {path}.mem: {error}") from None
        self._lifeline.settimeout(None)
        if received:
            self._pidfd = received[0]
            os.set_inheritable(self._pidfd, False)
        if len(received) > 1:
            with open(received[1], "rb", buffering=0) as table:
                self.generations = Generations(table.fileno(), self._reused_blocks)
        reply = worker_pb2.Lifeline.FromString(packet)
        if reply.refusal:
            raise Error(reply.refusal)
        if not reply.token or self._pidfd is None:
            raise Unavailable("it closed the connection")
        return reply.token

    def _send_chunks(self, regions: Sequence[Region]) -> None:
        """Sends the chunks that the sidecar asks for, until it has something else to say."""
        chunks = (c for one in regions if isinstance(one, ChunkedRegion) for c in one.chunks())
        while True:
            packet = self._lifeline.recv(1 << 16, socket.MSG_PEEK)
            if not (wanted := worker_pb2.Lifeline.FromString(packet).chunks_wanted):
                return
            self._lifeline.recv(1 << 16)
            answer, fds = worker_pb2.Chunks(), []
            with contextlib.ExitStack() as opened:
                for chunk in itertools.islice(chunks, wanted):
                    description, fd = chunk.export()
                    if fd is not None:
                        opened.callback(os.close, fd)
                        fds.append(fd)
                    answer.chunks.append(description)
                packet = answer.SerializeToString()
                socket.send_fds(self._lifeline, [packet], fds, socket.MSG_NOSIGNAL)

    def _attach(self, path: str, attach: worker_pb2.Attach, timeout: float) -> str:
        try:
            self._stream = Stream(path, "/kvferry.v1.Worker/Attach", timeout)
            _lifelines.add(self._stream.socket)
            self.send(Message(worker_pb2.WorkerMessage(attach=attach)))
            first = self._stream.receive(timeout)
        except OSError as error:
            raise Unavailable(str(error)) from None
        if first is None:
            kind = Error if self._stream.status in _REFUSALS else Unavailable
            raise kind(self._stream.details)
        attached = worker_pb2.SidecarMessage.FromString(first).attached
        if not attached.identity:
            raise Error(f"the sidecar at {path} is too old to compare identities; upgrade it")
        return str(attached.address)

    def send(self, message: Message) -> bool:
        """Queues a message, unless it is so large that the sidecar would end the stream."""
        return self._stream.send(message.pieces)

    def backlog(self) -> int:
        return self._stream.backlog

    def has_spare_room(self, spare_bytes: int = SPARE_BYTES) -> bool:
        return self._stream.has_spare_room(spare_bytes)

    def messages(self) -> Iterator[worker_pb2.SidecarMessage]:
        """What the sidecar says, until the stream ends for any reason."""
        return map(worker_pb2.SidecarMessage.FromString, iter(self._stream.receive, None))

    def hang_up(self) -> None:
        """Asks the sidecar to detach the rank, after what has been sent so far."""
        self._stream.hang_up()

    def wait_detached(self) -> None:
        """Returns once the sidecar cannot touch the pool."""
        assert self._pidfd is not None
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        poller.register(self._lifeline, select.POLLIN)
        while all(fd != self._pidfd for fd, _ in poller.poll()):
            try:
                packet = self._lifeline.recv(1 << 16)
            except OSError:
                packet = b""
            if not packet:
                poller.unregister(self._lifeline)
            elif worker_pb2.Lifeline.FromString(packet).detached:
                return

    def close(self) -> None:
        if hasattr(self, "_stream"):
            self._stream.close()
        self._lifeline.close()
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None
