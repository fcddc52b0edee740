"""A faulty cable: it changes bytes in a host's packets, where TCP's own checksum cannot see it.

Unlike a proxy it needs no address of its own, so it reaches UCX's connections too.
"""

import contextlib
import random
import select
import socket
import subprocess
import sys
import threading

# Only a process in the switches' namespace can open these, so one does and hands them over. Option
# 15 keeps each frame's offload header, which says that its checksum needs no checking. Option 23
# hides the frames that the socket itself has sent.
_OPEN = """
import socket, sys
ends = [socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) for _ in sys.argv[1:]]
for end, device in zip(ends, sys.argv[1:]):
    end.setsockopt(263, 15, 1)
    end.setsockopt(263, 23, 1)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)
    end.bind((device, 3))
socket.send_fds(socket.socket(fileno=0), [b"!"], [end.fileno() for end in ends])
"""
#: The offload header, Ethernet's and IP's come before this, and TCP's at its longest.
_PAYLOAD = 10 + 14 + 20 + 60
_DESTINATION = slice(10 + 14 + 16, 10 + 14 + 20)


def in_cell(cell):
    """Finds a cell of random bytes. One of its two ends is whole, wherever packets are cut."""
    ends = bytes(cell[:16]), bytes(cell[-16:])
    return lambda frame: next((at for end in ends if (at := frame.find(end)) >= 0), None)


def in_pages(seed, destinations):
    """Finds some byte of random pages on its way to one of these IP addresses.

    It spares UCX's own headers, which all have a zero in them, since UCX aborts if they are wrong.
    """
    rng, destinations = random.Random(seed), {socket.inet_aton(one) for one in destinations}

    def find(frame):
        if len(frame) < 1024 or bytes(frame[_DESTINATION]) not in destinations:
            return None
        at = rng.randrange(_PAYLOAD + 32, len(frame) - 32)
        return None if 0 in frame[at - 32 : at + 32] else at

    return find


class Wire:
    """Lies between a host and one of its switches for the length of a ``with`` block.

    ``find`` is given each frame that the host sends, and returns the place to change, or None.
    It changes ``times`` frames, and more if that is raised.
    """

    def __init__(self, host, link, find, times=1):
        self._switches, self._port = host.port(link)
        self._link, self._find, self.times = link, find, times
        self.flipped, self._closed = 0, False

    def __enter__(self):
        port = self._port
        self._switches.run(
            f"ip link add w{port} up type veth peer name s{port}",
            f"ip link set s{port} up master {self._link}",
        )
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [*self._switches.prefix, sys.executable, "-ISc", _OPEN, port, f"w{port}"]
            subprocess.run(command, stdin=theirs, check=True)
            self._ends = [socket.socket(fileno=fd) for fd in socket.recv_fds(ours, 1, 2)[1]]
        self._switches.run(f"ip link set {port} nomaster")
        # What came before this went through the switch too, and a change to its copy would be lost.
        for end in self._ends:
            with contextlib.suppress(BlockingIOError):
                while end.recv(1 << 17, socket.MSG_DONTWAIT):
                    pass
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closed = True
        self._thread.join()
        self._switches.run(
            f"ip link set {self._port} master {self._link}", f"ip link del w{self._port}"
        )
        for end in self._ends:
            end.close()

    def _run(self):
        host, switch = self._ends
        while not self._closed:
            for end in select.select(self._ends, [], [], 0.02)[0]:
                frame = bytearray(end.recv(1 << 17))
                may_flip = end is host and self.flipped < self.times
                if may_flip and (at := self._find(frame)) is not None:
                    frame[at] ^= 1
                    self.flipped += 1
                (switch if end is host else host).send(frame)
