"""Reading where a router says that a request's prefix is.

A hint is only advice, and a client may have written it, so one that is malformed is logged and
passed over. The address in it must be that of the source's sidecar.
"""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kvferry.client.source import MAX_SOURCES

if TYPE_CHECKING:
    from vllm.v1.request import Request

logger = logging.getLogger("vllm.kvferry")

#: In ``kv_transfer_params``, sources, tickets or addresses from a proxy that knows kvferry.
SOURCES = "kvferry_sources"


def sources_of(request: Request) -> list[object]:
    """The sidecar checks each, and says what is wrong with it."""
    return list(itertools.islice(_sources(request), MAX_SOURCES))


def _sources(request: Request) -> Iterator[object]:
    params = request.kv_transfer_params
    if (named := _field(params, SOURCES)) is not None:
        yield from named if isinstance(named, list) else [named]

    pull = _field(params, "remote_kv_source")
    host, port = _field(pull, "remote_host"), _field(pull, "remote_port")
    if isinstance(host, str) and isinstance(port, int | str):
        yield f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"
    elif isinstance(pull, str):
        yield pull
    elif pull is not None:
        _warn("remote_kv_source", '"HOST:PORT", or remote_host and remote_port')

    # Dynamo has given its hint these three forms, from the oldest to the newest.
    payloads = [_field(params, "router_hint")]
    for envelope in (_field(params, "kv_hint"), getattr(request, "kv_hints", None)):
        actions = _list(_field(envelope, "actions"))
        payloads += [
            _field(a, "payload") for a in actions if _field(a, "action_type") == "kv.fetch"
        ]
    for payload in filter(None, payloads):
        endpoint = (
            payload if isinstance(payload, str) else _field(payload, "source_control_endpoint")
        )
        if isinstance(endpoint, str):
            yield endpoint.removeprefix("tcp://")
        else:
            _warn("a router's hint", "a source_control_endpoint")


@functools.cache
def _warn(hint: str, form: str) -> None:
    logger.warning("kvferry: %s is ignored where it does not have %s", hint, form)


def _field(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)


def _list(value: object) -> list[Any]:
    return value[:MAX_SOURCES] if isinstance(value, list) else []
