"""Ending the leases of requests whose guessed ticket named prefill's former self.

Prefill made those leases under its new name, which decode learns only from a later request. So for
a while, a ticket that found nothing is released at each engine that another guess names.
"""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from kvferry.vllm.commands import Load, Prompt, Release

_MAX_STRAYS = 256
_MAX_ENGINES = 64
# The default TTL, after which such a lease has expired anyway.
_REMEMBER_SECONDS = 30.0


@dataclass
class _Stray:
    body: dict[str, Any]
    prompt: Prompt
    until: float
    tried: set[str] = field(default_factory=set)


class Strays:
    def __init__(self) -> None:
        self._strays: deque[_Stray] = deque(maxlen=_MAX_STRAYS)

    def add(self, missed: Load) -> None:
        until = time.monotonic() + _REMEMBER_SECONDS
        self._strays.append(_Stray(_body(missed), missed.prompt, until))

    def releases(self, guess: Load) -> list[Release]:
        while self._strays and self._strays[0].until < time.monotonic():
            self._strays.popleft()
        engine = {key: _body(guess).get(key) for key in ("engine_id", "addresses")}
        name, releases = repr(engine), []
        for stray in self._strays:
            if stray.body.get("id") == _body(guess).get("id"):
                # The request is being tried again, and needs its lease.
                stray.tried.add(name)
            if name not in stray.tried and len(stray.tried) < _MAX_ENGINES:
                stray.tried.add(name)
                releases.append(Release({"kvferry": stray.body | engine}, stray.prompt))
        return releases


def _body(load: Load) -> dict[str, Any]:
    body = load.ticket.get("kvferry") if isinstance(load.ticket, dict) else None
    return body if isinstance(body, dict) else {}
