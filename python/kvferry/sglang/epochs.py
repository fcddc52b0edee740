"""Keeping apart what an engine computes before and after its weights change.

The time between two changes is an *epoch*. A request is stamped with the epoch in which it came.
It finds only that epoch's pages in SGLang's caches, and is handed off only while that epoch lasts.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvferry.identity import Identity
from kvferry.sglang.loaded import name_adapter

CHANGED = "incompatible: the engine's weights changed while this request or its session was open"


@dataclass(frozen=True)
class Stamp:
    epoch: int
    #: As the client gave them. SGLang adds to both what differs from one engine to the next.
    salt: str | None
    key: str | None
    #: Names the content of its LoRA adapter.
    adapter: str | None


class Epochs:
    def __init__(self, adapters: Mapping[str, Any], secret: str = "") -> None:
        """``adapters`` is the engine's live table of LoRA adapters, by id.

        ``secret`` keeps a client's own keys out of the epochs to come.
        """
        self.now = 0
        self._adapters, self._secret = adapters, secret
        self._space = ""

    def advance(self) -> None:
        self.now += 1
        self._space = f"{self._secret}.{self.now}"

    def share_as(self, identity: Identity) -> None:
        """For a cache that outlives the engine, or that others fill too."""
        self._space = hashlib.sha256(identity.text().encode()).hexdigest()[:32]

    def stamp(self, req: Any) -> None:
        """Call before SGLang looks the request up in any cache."""
        epoch, key, adapter = self.now, req.extra_key, None
        if req.lora_id is not None:
            # An adapter that was loaded at run time has another id in each engine.
            key, loaded = key.removesuffix(req.lora_id), self._adapters.get(req.lora_id)
            adapter = req.lora_id if loaded is None else name_adapter(loaded)
        if req.session is not None and req.session.streaming:
            # It keeps its pages from turn to turn, outside the radix cache.
            epoch = vars(req.session).setdefault("kvferry_epoch", epoch)
        req.kvferry_stamp = Stamp(epoch, req.cache_salt, key, adapter)
        if self._space or adapter:
            req.extra_key = f"{req.extra_key or ''}|kvferry:{self._space}:{adapter or ''}"

    def spans_a_change(self, req: Any) -> bool:
        return stamp_of(req).epoch != self.now


def stamp_of(req: Any) -> Stamp:
    """A request has none if SGLang has already refused it."""
    return getattr(req, "kvferry_stamp", None) or Stamp(
        0, req.cache_salt, req.extra_key, req.lora_id
    )
