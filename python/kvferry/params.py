"""``kv_transfer_params`` for a proxy or a worker of your own.

Each function takes a request as an OpenAI-style HTTP body or as vLLM's ``SamplingParams``, and
returns a changed copy. Keys that are not known here are kept.
"""

from __future__ import annotations

import copy
import secrets
from collections.abc import Mapping
from typing import Any, Protocol, TypeVar, overload

from kvferry.client import dispatch
from kvferry.client.admin import SocketPath, call
from kvferry.client.events import BYPASS_REMOTE_PREFILL
from kvferry.client.ticket import Ticket, encode_ticket
from kvferry.v1 import worker_pb2

__all__ = [
    "bypass",
    "for_both",
    "for_decode",
    "for_prefill",
    "identity_of",
    "is_bypassed",
    "release",
    "ticket_of",
]

_KEY = "kv_transfer_params"
_TO_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
_LOCAL = {"do_remote_decode": False, "do_remote_prefill": False}
_TICKET_KEYS = ("kvferry", "kvferry_media")
_AT_MOST_ONE = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n")


class SamplingParams(Protocol):
    """What is used of vLLM's class."""

    extra_args: dict[str, Any] | None
    max_tokens: int | None
    min_tokens: int
    n: int


Body = Mapping[str, Any]
Sampling = TypeVar("Sampling", bound=SamplingParams)


@overload
def for_prefill(request: Body) -> dict[str, Any]: ...
@overload
def for_prefill(request: Sampling) -> Sampling: ...
def for_prefill(request: Body | SamplingParams) -> Any:
    """The request for the prefill engine: one token, not streamed, answered with a ticket."""
    changed = _with(request, _others(request) | _TO_PREFILL)
    if not isinstance(changed, dict):
        changed.max_tokens, changed.min_tokens, changed.n = 1, 0, 1
        return changed
    changed |= {name: 1 for name in _AT_MOST_ONE if name in changed}
    # Only the Responses API has "input".
    changed["max_output_tokens" if "input" in changed else "max_tokens"] = 1
    changed["stream"] = False
    changed.pop("stream_options", None)
    changed.pop("min_tokens", None)
    return changed


@overload
def for_decode(request: Body, reply: object) -> dict[str, Any]: ...
@overload
def for_decode(request: Sampling, reply: object) -> Sampling: ...
def for_decode(request: Body | SamplingParams, reply: object) -> Any:
    """The original request with the whole ticket from prefill's reply.

    If the reply has none, decode prefills the prompt itself.
    """
    return _with(request, _others(request) | (ticket_of(reply) or _LOCAL))


def identity_of(reply: object) -> dict[str, Any] | None:
    """What `for_both` needs to know of the engine that made a reply. None if it has no ticket.

    It holds until that engine restarts under another id, so take it again from each reply.
    """
    body = (ticket_of(reply) or {}).get("kvferry")
    if not isinstance(body, Mapping):
        return None
    engine_id, addresses = body.get("engine_id"), body.get("addresses")
    if not isinstance(engine_id, str) or not isinstance(addresses, list):
        return None
    return dispatch.identity(engine_id, [str(address) for address in addresses])


@overload
def for_both(request: Body, identity: Body) -> tuple[dict[str, Any], dict[str, Any]]: ...
@overload
def for_both(request: Sampling, identity: Body) -> tuple[Sampling, Sampling]: ...
def for_both(request: Any, identity: Body) -> Any:
    """The requests for prefill and for decode, to be sent at once.

    Each chunk of the prompt then moves while the next is computed. If either request fails, abort
    the other: no call can release its ticket.
    """
    shared = {dispatch.REQUEST_ID: secrets.token_hex(16)}
    short = for_prefill(request)
    to_decode = {"do_remote_decode": False, "do_remote_prefill": True, **identity, **shared}
    return _with(short, _params(short) | shared), _with(request, _others(request) | to_decode)


@overload
def bypass(request: Body) -> dict[str, Any]: ...
@overload
def bypass(request: Sampling) -> Sampling: ...
def bypass(request: Body | SamplingParams) -> Any:
    """The request marked for decode to prefill itself, and to release any ticket in it."""
    params = _params(request)
    names = [name for name in _annotations(params) if name != BYPASS_REMOTE_PREFILL]
    return _with(request, params | {"annotations": [*names, BYPASS_REMOTE_PREFILL]})


def is_bypassed(request: Body | SamplingParams) -> bool:
    """Whether ``annotations``, in the request or in its params, ask to skip remote prefill."""
    names = _annotations(_fields(request)) + _annotations(_params(request))
    return BYPASS_REMOTE_PREFILL in names


def ticket_of(reply: object) -> Ticket | None:
    """The params of a reply's body or of vLLM's ``RequestOutput``. A ticket is its own."""
    if isinstance(reply, Mapping):
        found = reply if "kvferry" in reply else reply.get(_KEY)
    else:
        found = getattr(reply, _KEY, None)
    return dict(found) if isinstance(found, Mapping) and found else None


def release(socket: SocketPath, reply: object, timeout: float = 10.0) -> None:
    """Frees prefill's blocks for a reply, or a ticket, whose decode never started.

    ``socket`` is that of any sidecar that can reach prefill's. A reply with no ticket, or with one
    that is spent, needs nothing. This blocks, and raises `Error` if a sidecar cannot be told.
    """
    if ticket := ticket_of(reply):
        call(socket, "Release", worker_pb2.Release(ticket=encode_ticket(ticket)), timeout)


def _fields(request: Body | SamplingParams) -> Body:
    return request if isinstance(request, Mapping) else request.extra_args or {}


def _params(request: Body | SamplingParams) -> dict[str, Any]:
    params = _fields(request).get(_KEY)
    return dict(params) if isinstance(params, Mapping) else {}


def _others(request: Body | SamplingParams) -> dict[str, Any]:
    """The request's params, without any earlier handoff's."""
    ours = (*_TO_PREFILL, *dispatch.identity("", []), dispatch.REQUEST_ID, *_TICKET_KEYS)
    return {key: value for key, value in _params(request).items() if key not in ours}


def _annotations(fields: Body) -> list[object]:
    names = fields.get("annotations")
    if isinstance(names, str):
        return [names]
    return list(names) if isinstance(names, list | tuple) else []


def _with(
    request: Body | SamplingParams, params: dict[str, Any]
) -> dict[str, Any] | SamplingParams:
    fields = {**_fields(request), _KEY: params}
    if isinstance(request, Mapping):
        return fields
    changed = copy.deepcopy(request)
    changed.extra_args = fields
    return changed
