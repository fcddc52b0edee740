"""Concurrent dispatch: a router starts prefill and decode at once, with no ticket to pass on.

It keeps the prefill engine's *identity* from an earlier reply, and gives decode that and the
request's id. Each engine then derives the same ticket. The keys are those that vllm-router keeps.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kvferry.client.ticket import Ticket, new_ticket

REQUEST_ID = "remote_request_id"
# vllm-router tells prefill the id only as X-Request-Id, which an engine wraps in text of its own.
# Its three parts are looked for in turn, so that no id that a client crafts takes long.
_PREFILL, _DECODE, _END = "___prefill_addr_", "___decode_addr_", re.compile(r"_[0-9a-f]{32}")
_MAX_ID_CHARS = 4096


def identity(engine_id: str, addresses: Sequence[str]) -> dict[str, Any]:
    """What a reply must have for vllm-router to dispatch later requests concurrently."""
    return {
        "transfer_mode": "push",
        "remote_engine_id": engine_id,
        # The router keeps no list, and an engine's ranks may be behind several sidecars.
        "remote_host": ",".join(addresses),
        # Not read, but the router insists on one.
        "remote_port": 0,
        "tp_size": len(addresses),
    }


def asked_id(params: object) -> str | None:
    """The id that a request's params give for deriving its ticket."""
    value = params.get(REQUEST_ID) if isinstance(params, Mapping) else None
    return value if isinstance(value, str) and value else None


def routers_id(request_id: str) -> str | None:
    """vllm-router's id, if it is inside an engine's."""
    text = request_id[:_MAX_ID_CHARS]
    start = text.find(_PREFILL)
    middle = text.find(_DECODE, start) if start >= 0 else -1
    end = _END.search(text, middle + len(_DECODE)) if middle >= 0 else None
    return text[start : end.end()] if end else None


def derived_ticket(params: Mapping[str, Any], num_tokens: int) -> Ticket | None:
    """The ticket that decode's params stand for. The sidecar checks what is in it."""
    shared, engine_id, hosts = (
        asked_id(params),
        params.get("remote_engine_id"),
        params.get("remote_host"),
    )
    if shared is None or not isinstance(engine_id, str) or not isinstance(hosts, str):
        return None
    return new_ticket(engine_id, hosts.split(","), num_tokens, derive_from=shared)
