"""The vLLM connector. Name it in ``--kv-transfer-config``; docs/guides/vllm.md has the settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from kvferry.vllm import patches
from kvferry.vllm.plugin import register, register_in_workers
from kvferry.vllm.versions import require_hooks

if TYPE_CHECKING:
    from kvferry.vllm.connector import KvFerryConnector

__all__ = ["KvFerryConnector", "register"]


def __getattr__(name: str) -> Any:
    """Every vLLM imports this package as a plugin, so the connector waits until it is named."""
    if name != "KvFerryConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_hooks()
    patches.require(patches.Need.ENGINE)
    # VLLM_PLUGINS may have left the plugin out, with the connector named by its module instead.
    register()
    register_in_workers()
    from kvferry.vllm.connector import KvFerryConnector

    return KvFerryConnector
