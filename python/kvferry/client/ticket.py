"""Minting tickets, and reading them.

The sidecar validates tickets. The readers here are lenient and never raise.
"""

from __future__ import annotations

import hashlib
import json
import operator
import secrets
from collections.abc import Sequence
from typing import Any

from kvferry.client.errors import Error

Ticket = dict[str, Any]

MAX_TOKENS = 1 << 24
_MAX_TICKET_BYTES = 256 << 10
_encode = json.JSONEncoder(separators=(",", ":")).encode


def new_ticket(
    engine_id: str, addresses: Sequence[str], num_tokens: int, *, derive_from: str | None = None
) -> Ticket:
    """Names a handoff of ``num_tokens`` tokens. ``addresses`` has one entry per producer rank.

    The id is random, unless ``derive_from`` gives a string that both sides know, such as a request
    id. Others may know that string too, so releasing such a ticket needs its prompt.
    """
    if isinstance(addresses, str) or not addresses:
        raise Error("addresses must be a list with one address per rank, such as [rank.address]")
    if not 1 <= num_tokens <= MAX_TOKENS:
        raise Error(f"num_tokens is {num_tokens}; a ticket covers 1 to {MAX_TOKENS} tokens")
    body: dict[str, Any] = {
        "version": 1,
        "id": secrets.token_hex(16),
        "engine_id": engine_id,
        "addresses": list(addresses),
        "num_tokens": operator.index(num_tokens),
    }
    if derive_from is not None:
        body["id"] = hashlib.sha256(derive_from.encode(errors="replace")).hexdigest()[:32]
        body["derived"] = True
    return {"do_remote_prefill": True, "do_remote_decode": False, "kvferry": body}


def _field(ticket: object, name: str) -> object:
    body = ticket.get("kvferry") if isinstance(ticket, dict) else None
    return body.get(name) if isinstance(body, dict) else None


def ticket_id(ticket: object) -> str | None:
    """The ticket's id, or None if it has none. Keep it out of logs: it can release the ticket."""
    value = _field(ticket, "id")
    return value if isinstance(value, str) else None


def ticket_tokens(ticket: object) -> int | None:
    """The number of tokens that the ticket covers, or None if it does not say."""
    value = _field(ticket, "num_tokens")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return int(value) if 1 <= value <= MAX_TOKENS and value == int(value) else None


def encode_ticket(ticket: object) -> bytes:
    """The ticket as JSON, in a form that the sidecar refuses by name if it is not fit to send."""
    try:
        return _encode(ticket).encode()[: _MAX_TICKET_BYTES + 1]
    except (TypeError, ValueError, RecursionError):
        return b""
