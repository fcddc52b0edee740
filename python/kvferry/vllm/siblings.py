"""The connector's place among the children of vLLM's ``MultiConnector``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from kvferry.client.errors import Error

NAME = "KvFerryConnector"
# Each answers `do_remote_decode` with the keys that a ticket has, and vLLM raises on the clash.
_HANDS_OFF = (
    NAME,
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
    "MooncakeConnector",
    "MoRIIOConnector",
)


def uses_kvferry(transfer_config: Any) -> bool:
    return own_extra_config(transfer_config) is not None


def own_extra_config(transfer_config: Any) -> Mapping[str, Any] | None:
    """The connector's settings within the engine's own, or None if the engine lacks it."""
    for one in _leaves(vars(transfer_config)) if transfer_config is not None else ():
        module = str(one.get("kv_connector_module_path"))
        if one.get("kv_connector") == NAME or module.startswith("kvferry."):
            return one.get("kv_connector_extra_config") or {}
    return None


def refuse_rivals(transfer_config: Any) -> None:
    """Takes the engine's own configuration, not a child's."""
    names = [one.get("kv_connector") for one in _leaves(vars(transfer_config))]
    if len(rivals := [name for name in names if name in _HANDS_OFF]) > 1:
        raise Error(
            f"{' and '.join(map(str, rivals))} would each hand the same request from prefill to "
            'decode; keep one of them in "connectors"'
        )


def _leaves(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    children = (config.get("kv_connector_extra_config") or {}).get("connectors")
    if not isinstance(children, list):
        yield config
        return
    for child in children:
        yield from _leaves(child)
