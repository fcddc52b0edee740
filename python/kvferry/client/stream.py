"""One streaming gRPC call over a Unix socket, which never blocks its senders.

grpcio hands each message across several threads, and wakes while idle; benchmarks/streams.py races
the two. Here a sender writes a short message to the socket itself. One reading thread does the
rest, in steps so short that no sender waits long for the lock or the GIL.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from h2 import config, connection, events, exceptions, settings

#: A larger message makes the sidecar end the stream.
MAX_MESSAGE_BYTES = 16 << 20
#: The backlog from which on a message that may be dropped is not sent.
SPARE_MESSAGES = 1 << 14
SPARE_BYTES = 64 << 20

_STREAM = 1
_PREFIX = struct.Struct(">BI")
_READ_BYTES = 1 << 16
_WINDOW_BYTES = 1 << 22
_UNAVAILABLE = 14
# The most that is framed for one write, and the longest message that its sender writes.
_STEP_BYTES = 1 << 16
# Each may keep a whole prompt in memory. Beyond this many, a sender makes its own.
_MAX_UNMADE = 64


@dataclass
class Later:
    """Bytes of a known size, for the reading thread to make. ``make`` must not raise."""

    size: int
    make: Callable[[], bytes]
    made: bytes | None = None

    def __len__(self) -> int:
        return self.size


Piece = bytes | memoryview | Later


class Stream:
    def __init__(self, path: str, method: str, timeout: float | None) -> None:
        #: gRPC's status code and message, once `receive` has returned None.
        self.status, self.details = _UNAVAILABLE, "it closed the connection"
        #: Messages that have been queued, and not yet wholly written.
        self.backlog = 0
        self._backlog_bytes = 0
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            self.socket.settimeout(timeout)
            self.socket.connect(path)
            self.socket.setblocking(False)
            self._alarm, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        except OSError:
            self.socket.close()
            raise
        self._poller = select.poll()
        self._poller.register(self._alarm, select.POLLIN)
        self._lock = threading.Lock()
        #: What is left of each message. None stands for the end of our half of the stream.
        self._queued: deque[deque[Piece] | None] = deque()
        self._unmade: deque[Later] = deque()
        self._unwritten = b""
        self._unread = bytearray()
        self._hung_up = self._ended = self._reader_writes = False
        self._http = connection.H2Connection(config.H2Configuration(header_encoding="latin-1"))
        self._http.initiate_connection()
        self._http.update_settings({settings.SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES})
        self._http.increment_flow_control_window(_WINDOW_BYTES)
        target = [(":method", "POST"), (":scheme", "http"), (":authority", "localhost")]
        grpc = [(":path", method), ("content-type", "application/grpc"), ("te", "trailers")]
        self._http.send_headers(_STREAM, target + grpc)

    def send(self, pieces: Sequence[Piece]) -> bool:
        """Queues one message, unless it is too large. Does nothing once either half has ended."""
        size = sum(map(len, pieces))
        if size > MAX_MESSAGE_BYTES:
            return False
        unmade = [piece for piece in pieces if isinstance(piece, Later)]
        while unmade and len(self._unmade) + len(unmade) > _MAX_UNMADE:
            later = unmade.pop()
            later.made = later.make()
        with self._lock:
            if not self._hung_up:
                self.backlog += 1
                self._backlog_bytes += _PREFIX.size + size
                self._queued.append(deque((_PREFIX.pack(0, size), *pieces)))
                self._unmade += unmade
                if unmade or size > _STEP_BYTES or (not self._reader_writes and self._write()):
                    self._wake_reader()
        return True

    def has_spare_room(self, spare_bytes: int = SPARE_BYTES) -> bool:
        """Whether to send what may be dropped, and may be as long as a prompt."""
        return self.backlog < SPARE_MESSAGES and self._backlog_bytes < spare_bytes

    def hang_up(self) -> None:
        """Ends our half, after what has been sent so far."""
        with self._lock:
            if not self._hung_up:
                self._hung_up = True
                self._queued.append(None)
                if not self._reader_writes and self._write():
                    self._wake_reader()

    def receive(self, timeout: float | None = None) -> bytes | None:
        """The next message, or None at the end of the stream. For one thread at a time.

        Somebody must be waiting here for a backlog to be written.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        while (message := self._next()) is None and not self._ended:
            if self._unmade:
                self._make()
            wait = None if deadline is None else max(0.0, deadline - time.monotonic()) * 1000
            wanted = select.POLLIN | (select.POLLOUT if self._reader_writes else 0)
            self._poller.register(self.socket, wanted)
            ready = dict(self._poller.poll(0 if self._unmade else wait))
            if not ready and not self._unmade:
                raise TimeoutError("it did not answer")
            if ready.pop(self._alarm, 0):
                os.read(self._alarm, _READ_BYTES)
            if ready:
                self._read(any(event != select.POLLOUT for event in ready.values()))
        return message

    def close(self) -> None:
        with self._lock:
            if self._alarm >= 0:
                self._hung_up = self._ended = True
                self.socket.close()
                os.close(self._alarm)
                os.close(self._wake)
                self._alarm = -1

    def _wake_reader(self) -> None:
        self._reader_writes = True
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake, b"!")

    def _make(self) -> None:
        later = self._unmade[0]
        later.made = later.make()
        with self._lock:
            self._unmade.popleft()
            self._reader_writes = self._write()

    def _write(self) -> bool:
        """Writes one step. True if more can be written once the socket has room."""
        try:
            more = bool(self._unwritten) or self._frame()
            self._unwritten = self._unwritten or self._http.data_to_send()
            if self._unwritten:
                written = self.socket.send(self._unwritten, socket.MSG_NOSIGNAL)
                self._unwritten = self._unwritten[written:]
            return more or bool(self._unwritten)
        except BlockingIOError:
            return True
        except (OSError, exceptions.ProtocolError):
            # The reader comes to the same end, after whatever was said before it.
            self._hung_up, self._unwritten = True, b""
            self._queued.clear()
            return False

    def _frame(self) -> bool:
        """Frames what flow control allows of one step. True if the step was full."""
        if not self._queued:
            return False
        data = self._take(min(self._http.local_flow_control_window(_STREAM), _STEP_BYTES))
        most = self._http.max_outbound_frame_size
        for start in range(0, len(data), most):
            self._http.send_data(_STREAM, data[start : start + most])
        if self._queued and self._queued[0] is None:
            self._queued.clear()
            self._http.end_stream(_STREAM)
        return len(data) == _STEP_BYTES

    def _take(self, room: int) -> bytes:
        """The queue's first bytes, as far as they have been made."""
        taken: list[bytes | memoryview] = []
        while room > 0 and self._queued and (message := self._queued[0]) is not None:
            first = message[0]
            if (piece := first.made if isinstance(first, Later) else first) is None:
                break
            if len(piece) > room:
                piece, message[0] = piece[:room], memoryview(piece)[room:]
            else:
                message.popleft()
            if not message:
                self._queued.popleft()
                self.backlog -= 1
            taken.append(piece)
            room -= len(piece)
        data = b"".join(taken)
        self._backlog_bytes -= len(data)
        return data

    def _read(self, readable: bool) -> None:
        try:
            data = self.socket.recv(_READ_BYTES) if readable else None
        except BlockingIOError:
            data = None
        except OSError:
            data = b""
        with self._lock:
            try:
                for event in self._http.receive_data(data) if data else ():
                    self._handle(event)
            except exceptions.ProtocolError as error:
                data, self.details = b"", f"it does not speak gRPC ({error})"
            self._ended |= data == b""
            self._hung_up |= self._ended
            self._reader_writes = not self._ended and self._write()

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._unread += event.data
            self._http.acknowledge_received_data(event.flow_controlled_length, _STREAM)
        elif isinstance(event, events.ResponseReceived | events.TrailersReceived):
            headers = {str(name): str(value) for name, value in event.headers}
            if headers.get("grpc-status", "").isdecimal():
                self.status = int(headers["grpc-status"])
                self.details = unquote(headers.get("grpc-message", "it ended the stream"))
        elif isinstance(
            event, events.StreamEnded | events.StreamReset | events.ConnectionTerminated
        ):
            self._ended = True

    def _next(self) -> bytes | None:
        if len(self._unread) < _PREFIX.size:
            return None
        end = _PREFIX.size + _PREFIX.unpack_from(self._unread)[1]
        if len(self._unread) < end:
            return None
        message = bytes(self._unread[_PREFIX.size : end])
        del self._unread[:end]
        return message
