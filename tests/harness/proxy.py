"""A TCP proxy that can hold back what a sidecar sends, and break connections as networks do."""

import contextlib
import fcntl
import math
import os
import select
import socket
import struct
import sys
import termios
import threading
from collections import defaultdict
from dataclasses import dataclass

#: The `tcp` transport's chunks are at least 512 KiB, and it scatters at least every 256 KiB.
MOST_OF_A_CHUNK = 400_000
#: Each kind of connection, towards the consumer and towards the producer.
LANES = ("control", "data", "control requests", "data requests")


@dataclass(eq=False)
class _Flow:
    """One direction of a connection."""

    source: socket.socket
    target: socket.socket
    kind: str
    #: One of `LANES`.
    lane: str
    so_far: int = 0
    #: Whether it has bytes that wait for the budget, or for the target to take more.
    held: bool = False
    blocked: bool = False


def _abort(ends):
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        end.close()


class Proxy:
    """Put ``address`` in a ticket in place of ``target``.

    Data connections and control messages both pass through. NIXL's transfers do not, but they
    cannot go on without control messages. If the target is dead, connections are accepted and
    closed at once.
    """

    def __init__(self, target):
        self.retarget(target)
        #: Unless it is 0, the largest packet from the target, whose send buffers are sized by that.
        self.packet_bytes = 0
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._listener.setblocking(False)
        self._port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self._port}"
        self._lock = threading.RLock()
        self._alarm, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._budget = {"control": math.inf, "data": math.inf, "requests": math.inf}
        self._each_data = math.inf
        #: Accepted connections whose first byte, which tells their kind, has not come yet.
        self._new = []
        self._flows = []
        #: Sockets that are no longer served, and stay open until the end.
        self._abandoned = []
        self._refusing = self._closed = False
        self.connections = 0
        self._flipped = 0
        self._carried, self._flip = dict.fromkeys(LANES, 0), None
        #: What each flow has passed since `record`.
        self._recorded = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def retarget(self, target):
        """Sends new connections to another address, or with None leaves them unanswered.

        The present ones stay.
        """
        self._target = target

    def allow(self, *, control=None, data=None, requests=None):
        """Lets this many more bytes reach the consumer, or with ``requests`` the producer.

        Connections of one kind share the bytes evenly. ``math.inf`` lifts the limit.
        """
        with self._changing():
            for kind, budget in (("control", control), ("data", data), ("requests", requests)):
                if budget is not None:
                    self._budget[kind] = budget

    # Bytes are counted after they are sent, so a count is read under the lock. Otherwise a test
    # that has seen their effect could find them not yet counted.
    @property
    def passed(self):
        """The bytes that have passed, by the names of `allow`."""
        lanes = self.carried()
        requests = lanes["control requests"] + lanes["data requests"]
        return {"control": lanes["control"], "data": lanes["data"], "requests": requests}

    @property
    def flipped(self):
        """How many bytes have been changed."""
        with self._lock:
            return self._flipped

    def carried(self):
        """The bytes that each of `LANES` has passed."""
        with self._lock:
            return dict(self._carried)

    def record(self):
        """Keeps all that passes from now on, for `heard`."""
        with self._lock:
            self._recorded = defaultdict(bytearray)

    def heard(self, text):
        """Whether these bytes have passed, in one direction of one connection."""
        with self._lock:
            return any(text in stream for stream in self._recorded.values())

    def flip(self, lane, after, mask=1):
        """Changes one byte of one of `LANES`, once that many more have passed there."""
        with self._changing():
            self._flip = (lane, self._carried[lane] + after, mask)

    def spare(self):
        """Calls off a flip that has not happened yet."""
        with self._changing():
            self._flip = None

    def stop_within_first_chunks(self):
        """Stops each data connection in its first chunk, whichever of them gets ahead.

        A load of more than a chunk then has an intact prefix, and cannot finish.
        """
        with self._changing():
            self._each_data = MOST_OF_A_CHUNK

    def open(self):
        """Lifts every limit, and takes connections again."""
        with self._changing():
            self._each_data, self._refusing = math.inf, False
            self.allow(control=math.inf, data=math.inf, requests=math.inf)

    def held(self, requests=False):
        """The bytes for the consumer, or else the producer, that are waiting at a limit.

        Those of a kind with no limit are only passing through.
        """
        with self._lock:
            limits = self._budget | {"data": min(self._budget["data"], self._each_data)}
            flows = (flow for flow in self._flows if limits[flow.kind] < math.inf)
            ends = (flow.source for flow in flows if (flow.kind == "requests") == requests)
            counts = (fcntl.ioctl(end, termios.FIONREAD, bytes(4)) for end in ends)
            return sum(int.from_bytes(count, sys.byteorder) for count in counts)

    def cut(self):
        """Closes every connection with a FIN, and lifts every limit."""
        with self._changing():
            self._hang_up(self._take_all())
            self.open()

    def reset(self, kind=None):
        """Ends every connection, or those for ``control`` or ``data``, with an RST to both ends.

        It returns how many there were. The limits stay.
        """
        with self._changing():
            count = sum(
                flow.kind in ([kind] if kind else ["control", "data"]) for flow in self._flows
            )
            _abort(self._take_all(kind))
            return count

    def silence(self, kind=None):
        """Passes nothing more on the present connections, not even their end, as a NAT does that
        has forgotten them. New connections work.
        """
        with self._changing():
            self._abandoned += self._take_all(kind)

    def refuse(self):
        """Resets every connection, silent ones too, and each new one until `open`."""
        with self._changing():
            self._refusing = True
            _abort([*self._take_all(), *self._abandoned])
            self._abandoned = []

    def close(self):
        with self._changing():
            self._closed = True
        self._thread.join()
        for end in [self._listener, *self._take_all(), *self._abandoned]:
            end.close()

    def __del__(self):
        os.close(self._alarm)
        os.close(self._wake)

    @contextlib.contextmanager
    def _changing(self):
        with self._lock:
            yield
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake, b"!")

    def _take_all(self, kind=None):
        """Stops serving the connections of a kind, and returns the sockets at both their ends."""
        flows = [flow for flow in self._flows if kind in (None, flow.kind)]
        ends = {end for flow in flows for end in (flow.source, flow.target)}
        self._flows = [flow for flow in self._flows if flow.source not in ends]
        if kind is None:
            ends.update(self._new)
            self._new = []
        return ends

    def _hang_up(self, ends):
        self._flows = [flow for flow in self._flows if flow.source not in ends]
        for end in ends:
            # Closing with bytes unread would send an RST, and drop those still to be sent.
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self._abandoned += ends

    def _run(self):
        while True:
            with self._lock:
                if self._closed:
                    return
                poller = self._poller()
            ready = dict(poller.poll())
            with self._lock:
                if self._alarm in ready:
                    os.read(self._alarm, 1 << 16)
                if self._listener.fileno() in ready:
                    self._accept()
                for near in [near for near in self._new if near.fileno() in ready]:
                    self._connect(near)
                # The least served go first, so that connections share a budget evenly.
                for flow in sorted(self._flows, key=lambda flow: flow.so_far):
                    awaited = flow.target if flow.blocked else flow.source
                    if awaited.fileno() in ready and flow in self._flows:
                        self._move(flow)

    def _poller(self):
        wanted = dict.fromkeys([self._alarm, self._listener, *self._new], select.POLLIN)
        for flow in self._flows:
            if flow.blocked:
                wanted[flow.target] = wanted.get(flow.target, 0) | select.POLLOUT
            elif not flow.held or self._room(flow) > 0:
                wanted[flow.source] = wanted.get(flow.source, 0) | select.POLLIN
        poller = select.poll()
        for end, events in wanted.items():
            poller.register(end, events)
        return poller

    def _accept(self):
        with contextlib.suppress(BlockingIOError, ConnectionError):
            near, _ = self._listener.accept()
            near.setblocking(False)
            self.connections += 1
            self._new.append(near)
            if self._refusing:
                self.reset()

    def _dial(self, host, port):
        with socket.socket() as far:
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, self.packet_bytes)
            far.settimeout(5)
            far.connect((host, int(port)))
            return far.dup()

    def _connect(self, near):
        if (target := self._target) is None:
            self._new.remove(near)
            self._abandoned.append(near)
            return
        try:
            first = near.recv(1, socket.MSG_PEEK)
            far = self._dial(*target.rsplit(":", 1))
        except BlockingIOError:
            return
        except OSError:
            self._new.remove(near)
            near.close()
            return
        self._new.remove(near)
        far.setblocking(False)
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        kind = "data" if first == b"K" else "control"
        self._flows += [
            _Flow(near, far, "requests", f"{kind} requests"),
            _Flow(far, near, kind, kind),
        ]

    def _room(self, flow):
        own = self._each_data - flow.so_far if flow.kind == "data" else math.inf
        return min(self._budget[flow.kind], own)

    def _damaged(self, flow, data):
        lane, place, mask = self._flip or (None, 0, 0)
        at = place - self._carried[flow.lane]
        if lane != flow.lane or at >= len(data):
            return data
        return data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :]

    def _move(self, flow):
        flow.blocked = False
        try:
            # Only peeks, so that what is held back stays where `held` can count it.
            data = flow.source.recv(1 << 18, socket.MSG_PEEK)
            if not data:
                raise ConnectionError
            room = self._room(flow)
            flow.held = room <= 0
            if flow.held:
                return
            data = self._damaged(flow, data)
            # It stays set if the send finds the target full.
            flow.blocked = True
            count = flow.target.send(data[: min(len(data), room)], socket.MSG_NOSIGNAL)
            flow.blocked = False
            flow.source.recv(count)
        except BlockingIOError:
            return
        except OSError:
            self._hang_up({flow.source, flow.target})
            return
        flow.so_far += count
        self._budget[flow.kind] -= count
        self._carried[flow.lane] += count
        if self._flip and self._carried[self._flip[0]] > self._flip[1]:
            self._flip, self._flipped = None, self._flipped + 1
        if self._recorded is not None:
            self._recorded[flow].extend(data[:count])
