"""How decode learns who a prefill engine is: its replicas' ids, and their ranks' sidecars.

Prefill serves this on its bootstrap port. Nothing about any request passes through it.
"""

from __future__ import annotations

import http.client
import json
import socket
import socketserver
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future
from contextlib import closing
from dataclasses import asdict, dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from kvferry.client.errors import Error

_PATH = "/kvferry"
_MAX_BYTES = 1 << 20
_CALL_SECONDS = 5.0
_RETRY_SECONDS = 0.1
# An engine takes longer than this to restart, so no request gets its predecessor's answer.
_GOOD_SECONDS = 5.0
_REFRESH_SECONDS = 1.0
_MAX_KNOWN = 1024


@dataclass(frozen=True)
class Replica:
    """The ranks that share one cache. To the sidecar they are an engine."""

    engine_id: str
    addresses: list[str]


class Server:
    """SGLang starts this in a prefill engine's first process."""

    def __init__(self, host: str, port: int) -> None:
        self._listener = _Listener(host, port)
        threading.Thread(target=self._listener.serve_forever, name="kvferry", daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown()
        self._listener.server_close()


class _Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.lock = threading.Lock()
        self.replicas: dict[int, Replica] = {}
        self.expected = 0

    def complete(self) -> bool:
        return 0 < self.expected == len(self.replicas)


class _Handler(BaseHTTPRequestHandler):
    server: _Listener
    timeout = _CALL_SECONDS

    def do_GET(self) -> None:
        with self.server.lock:
            replicas = [asdict(replica) for _, replica in sorted(self.server.replicas.items())]
            complete = self.server.complete()
        if self.path == "/health":
            self._answer(HTTPStatus.OK)
        elif self.path != _PATH:
            self._answer(HTTPStatus.NOT_FOUND)
        else:
            self._answer(HTTPStatus.OK if complete else HTTPStatus.SERVICE_UNAVAILABLE, replicas)

    def do_PUT(self) -> None:
        try:
            length = min(max(int(self.headers["Content-Length"]), 0), _MAX_BYTES)
            said = json.loads(self.rfile.read(length))
            index, count, replica = int(said["index"]), int(said["count"]), _replica(said)
        except (TypeError, ValueError, KeyError, OverflowError, RecursionError):
            return self._answer(HTTPStatus.BAD_REQUEST)
        with self.server.lock:
            # Each entry is written once, so a serving engine's list cannot be changed.
            fits = self.path == _PATH and 0 <= index < count and self.server.expected in (0, count)
            fits = fits and self.server.replicas.setdefault(index, replica) == replica
            if fits:
                self.server.expected = count
        return self._answer(HTTPStatus.OK if fits else HTTPStatus.CONFLICT)

    def _answer(self, status: HTTPStatus, content: object = None) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def register(address: str, replica: Replica, index: int, count: int, timeout: float) -> None:
    """Lists a replica, waiting up to ``timeout`` seconds for the server to start."""
    body = json.dumps({**asdict(replica), "index": index, "count": count})
    deadline = time.monotonic() + timeout
    while True:
        try:
            _call(address, "PUT", body)
            return
        except OSError as error:
            if time.monotonic() >= deadline:
                raise Error(f"the bootstrap port {address} does not answer: {error}") from None
            time.sleep(_RETRY_SECONDS)


class Directory:
    """Decode's recent answers. For the scheduler's thread, which it never blocks."""

    def __init__(self) -> None:
        # By address: the latest question and the one before it, each with when it was asked.
        self._asked: OrderedDict[str, list[tuple[float, Future[list[Replica]]]]] = OrderedDict()

    def find(self, address: str) -> Future[list[Replica]]:
        now = time.monotonic()
        asked = self._asked.pop(address, [])
        if not asked or (
            asked[0][1].done() and (now - asked[0][0] > _REFRESH_SECONDS or asked[0][1].exception())
        ):
            asked = [(now, _ask(address)), *asked[:1]]
        self._asked[address] = asked
        if len(self._asked) > _MAX_KNOWN:
            self._asked.popitem(last=False)
        for when, answer in asked:
            if answer.done() and not answer.exception() and now - when < _GOOD_SECONDS:
                return answer
        return asked[0][1]


def _ask(address: str) -> Future[list[Replica]]:
    """Each question has its own thread, so that a silent engine delays no other's requests."""
    answer: Future[list[Replica]] = Future()

    def run() -> None:
        try:
            replicas = [_replica(entry) for entry in json.loads(_call(address, "GET"))]
            if not replicas:
                raise ValueError("it lists no replica")
            answer.set_result(replicas)
        except Exception as error:
            answer.set_exception(Error(f"no kvferry prefill engine answers at {address}: {error}"))

    threading.Thread(target=run, name="kvferry", daemon=True).start()
    return answer


def _call(address: str, method: str, body: str | None = None) -> bytes:
    with closing(http.client.HTTPConnection(address, timeout=_CALL_SECONDS)) as connection:
        connection.request(method, _PATH, body)
        reply = connection.getresponse()
        if reply.status != HTTPStatus.OK:
            raise Error(f"the bootstrap port {address} said {reply.status} to {method} {_PATH}")
        return reply.read(_MAX_BYTES)


def _replica(entry: Any) -> Replica:
    engine_id, addresses = entry["engine_id"], entry["addresses"]
    listed = isinstance(addresses, list) and addresses
    if not listed or not all(isinstance(text, str) for text in (engine_id, *addresses)):
        raise ValueError("a replica needs an engine id and a list of addresses")
    return Replica(engine_id, addresses)
