"""Keeps a rank attached to whichever sidecar is at its socket, until it is closed or asleep."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from kvferry.client.errors import Error
from kvferry.client.link import Link, Unavailable
from kvferry.client.message import Message
from kvferry.v1 import worker_pb2 as pb

logger = logging.getLogger("kvferry")

#: Messages that may wait for a sidecar that has stopped reading.
MAX_BACKLOG = 1 << 16
_RETRY_SECONDS = 0.05


class Hooks(NamedTuple):
    """What the rank does at each point in the life of a link, in order."""

    connect: Callable[[], Link]
    #: Runs under the lock for every link but the first, so it sends before any other call does.
    greet: Callable[[Link], None]
    receive: Callable[[pb.SidecarMessage], None]
    #: Nothing more will be heard, though the sidecar may still touch the pool.
    broke: Callable[[], None]
    #: The pool is the rank's alone again.
    detached: Callable[[], None]


class Attachment:
    """It belongs to the process that made it. A forked child has neither its thread nor its
    sockets, and may have inherited its lock while it was held, so each call checks that first.
    """

    def __init__(self, socket: str, hooks: Hooks) -> None:
        self._pid = os.getpid()
        self._socket = socket
        self._hooks = hooks
        #: Guards the link, and all that the rank has outstanding on it.
        self.lock = threading.Lock()
        self.link: Link | None = None
        self.address = ""
        self.closed = threading.Event()
        #: Whether it is closed only until `resume`.
        self.asleep = False

    def open(self, timeout: float) -> None:
        """Makes the first link, waiting ``timeout`` seconds for a sidecar to start."""
        try:
            self.link = self._first_link(timeout)
        except BaseException:
            self.closed.set()
            self._let_go_if_closed()
            raise
        self.address = self.link.address
        self._start(self.link)

    def _first_link(self, timeout: float) -> Link:
        deadline = time.monotonic() + timeout
        while True:
            try:
                return self._hooks.connect()
            except Unavailable as error:
                if time.monotonic() >= deadline:
                    raise Error(
                        f"no sidecar answered at {self._socket} within {timeout:g} s ({error}); "
                        f"start one with `kvferry serve --socket {self._socket} --listen HOST:PORT`"
                    ) from None
                time.sleep(_RETRY_SECONDS)

    @property
    def is_ours(self) -> bool:
        return os.getpid() == self._pid

    @property
    def attached(self) -> bool:
        return self.link is not None and self.is_ours

    def send(self, message: Message) -> bool:
        """Call it under the lock."""
        if self.link is None or self.link.backlog() >= MAX_BACKLOG:
            return False
        return self.link.send(message)

    def why_unsent(self) -> str:
        if self.link is not None:
            return f"the sidecar has {self.link.backlog()} messages unread, or this is over 16 MiB"
        if self.asleep:
            return "this rank is asleep or being renamed; it attaches again afterwards"
        return f"the sidecar at {self._socket} is gone; this rank attaches again when it is back"

    def detach(self, *, to_sleep: bool) -> None:
        with self.lock:
            self.asleep = to_sleep and (self.asleep or not self.closed.is_set())
            self.closed.set()
            if self.link is not None:
                self.link.hang_up()
            thread = self._thread
        if threading.current_thread() is not thread:
            thread.join()
            self._let_go_if_closed()

    def resume(self) -> None:
        """Ends a sleep, without waiting for a sidecar."""
        if self.asleep:
            self._thread.join()
        with self.lock:
            if self.asleep:
                self.asleep = False
                self.closed.clear()
                self._start(None)

    def wait_attached(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not self.attached and time.monotonic() < deadline:
            if self.closed.wait(_RETRY_SECONDS / 10):
                break
        return self.attached

    def check_process(self) -> None:
        if not self.is_ours:
            raise Error(
                f"this rank was attached by process {self._pid}, and this is a forked child of it; "
                "call kvferry.attach after the fork, in the process that uses the rank"
            )

    def check_may_wait(self, verb: str) -> None:
        self.check_process()
        if threading.current_thread() is self._thread:
            raise Error(
                f"a future's callback cannot wait for the rank to {verb}; use another thread"
            )

    def check_open(self) -> None:
        if self.closed.is_set() and not self.asleep:
            raise Error("this rank is closed; attach again")

    def _start(self, link: Link | None) -> None:
        self._thread = threading.Thread(target=self._run, args=(link,), name="kvferry", daemon=True)
        self._thread.start()

    def _run(self, first: Link | None) -> None:
        link = first or self._attach_again()
        while link is not None:
            for message in link.messages():
                self._hooks.receive(message)
            with self.lock:
                self.link = None
            self._hooks.broke()
            link.wait_detached()
            link.close()
            self._hooks.detached()
            if not self.closed.is_set():
                logger.warning("lost the sidecar at %s; attaching again", self._socket)
            link = self._attach_again()
        self._let_go_if_closed()

    def _let_go_if_closed(self) -> None:
        """The hooks refer to the rank, whose pool would otherwise wait for the collector."""
        with self.lock:
            if self.closed.is_set() and not self.asleep and hasattr(self, "_hooks"):
                del self._hooks

    def _attach_again(self) -> Link | None:
        pause = _RETRY_SECONDS
        while not self.closed.wait(pause):
            try:
                link = self._hooks.connect()
            except Unavailable:
                pause = min(pause * 1.1, 0.5)
                continue
            except Exception as error:
                logger.error("cannot attach again to %s: %s", self._socket, error)
                pause = 2.0
                continue
            with self.lock:
                self.link, self.address = link, link.address
                self._hooks.greet(link)
                if self.closed.is_set():
                    link.hang_up()
            logger.info("attached again to the sidecar at %s", self._socket)
            return link
        return None
