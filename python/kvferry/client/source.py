"""Naming the engines to ask for a prefix.

The sidecar validates sources, as it does tickets.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kvferry.client.errors import Error
from kvferry.client.ticket import encode_ticket

Source = dict[str, Any]
Sources = Sequence[object] | Mapping[str, Any] | None

MAX_REUSED_TOKENS = 1 << 20
#: As many as the sidecar asks.
MAX_SOURCES = 8


def new_source(engine_id: str | None, addresses: Sequence[str]) -> Source:
    """Names an engine to ask for prefixes. ``addresses`` has one entry per rank.

    With no ``engine_id`` and one address, it names any engine whose ranks are all on that sidecar.
    """
    if isinstance(addresses, str) or not addresses:
        raise Error("addresses must be a list with one address per rank, such as [rank.address]")
    if engine_id is None and len(addresses) > 1:
        raise Error(f"a source with no engine_id has one address, not {len(addresses)}")
    named = {} if engine_id is None else {"engine_id": engine_id}
    return {"kvferry": {"version": 1, **named, "addresses": list(addresses)}}


def encode_sources(sources: Sources) -> list[bytes]:
    if sources is None:
        return []
    many = sources if isinstance(sources, list | tuple) else [sources]
    return [encode_ticket(_source(one)) for one in many[:MAX_SOURCES]]


def _source(given: object) -> object:
    """Text is the address of a sidecar."""
    return new_source(None, [given]) if isinstance(given, str) else given
