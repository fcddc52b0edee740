"""A TCP proxy that can hold back what a producer's sidecar sends, to stop a load at will."""

import contextlib
import fcntl
import math
import socket
import sys
import termios
import threading

#: The `tcp` transport's chunks are at least 512 KiB, and it scatters at least every 256 KiB.
MOST_OF_A_CHUNK = 400_000


class Proxy:
    """Put ``address`` in a ticket in place of ``target``.

    Data connections and control messages both pass through. NIXL's transfers do not, but they
    cannot go on without control messages.
    """

    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self._port}"
        self._changed = threading.Condition()
        self._budget = {"control": math.inf, "data": math.inf, "requests": math.inf}
        self._each_data = math.inf
        self._sockets = []
        self.passed = {"control": 0, "data": 0, "requests": 0}
        self.connections = 0
        #: Set it to a bytearray to keep all that passes.
        self.heard = None
        threading.Thread(target=self._accept, daemon=True).start()

    def allow(self, *, control=None, data=None, requests=None):
        """Lets this many more bytes reach the consumer, or with ``requests`` the producer.

        Connections of one kind share the bytes, in no set order. ``math.inf`` lifts the limit.
        """
        with self._changed:
            for kind, budget in (("control", control), ("data", data), ("requests", requests)):
                if budget is not None:
                    self._budget[kind] = budget
            self._changed.notify_all()

    def stop_within_first_chunks(self):
        """Stops each data connection in its first chunk, whichever of them gets ahead.

        A load of more than a chunk then has an intact prefix, and cannot finish.
        """
        with self._changed:
            self._each_data = MOST_OF_A_CHUNK

    def open(self):
        self._each_data = math.inf
        self.allow(control=math.inf, data=math.inf, requests=math.inf)

    def held(self, requests=False):
        """The bytes for the consumer, or else the producer, that are waiting in the proxy."""
        ends = (end for end in self._sockets if end.fileno() >= 0)
        ends = (end for end in ends if (end.getsockname()[1] == self._port) == requests)
        counts = (fcntl.ioctl(end, termios.FIONREAD, bytes(4)) for end in ends)
        return sum(int.from_bytes(count, sys.byteorder) for count in counts)

    def cut(self):
        """Closes every connection, as the death of either end would."""
        for connection in self._sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.open()

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()
        for connection in [self._listener, *self._sockets]:
            connection.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.connections += 1
                self._sockets.append(near)
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        try:
            kind = "data" if near.recv(1, socket.MSG_PEEK) == b"K" else "control"
            far = socket.create_connection(self._target)
        except OSError:
            near.close()
            return
        self._sockets.append(far)
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=self._pump, args=(near, far, "requests"), daemon=True).start()
        self._pump(far, near, kind)

    def _pump(self, source, target, kind):
        so_far = 0
        with contextlib.suppress(OSError):
            # Only peeks, so that what is held back stays where `held` can count it.
            while data := source.recv(1 << 16, socket.MSG_PEEK):
                count = self._take(kind, len(data), so_far)
                so_far += count
                if self.heard is not None:
                    self.heard.extend(data[:count])
                target.sendall(data[:count])
                source.recv(count, socket.MSG_WAITALL)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _take(self, kind, wanted, so_far):
        def room():
            return min(self._budget[kind], self._each_data - so_far if kind == "data" else math.inf)

        with self._changed:
            self._changed.wait_for(lambda: room() > 0)
            count = min(wanted, room())
            self._budget[kind] -= count
            self.passed[kind] += count
            return count
