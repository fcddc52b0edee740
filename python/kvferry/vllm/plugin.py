"""What each of vLLM's processes runs at start, through the ``vllm.general_plugins`` entry point."""

from __future__ import annotations

import contextlib
import os

from kvferry.vllm.loaded import follow_worker
from kvferry.vllm.media import keep_media_hashes
from kvferry.vllm.siblings import NAME


def register() -> None:
    """Safe to call again. It changes nothing for an engine that does not use the connector."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    # MultiConnector finds the class behind a child's statistics by name alone.
    with contextlib.suppress(ValueError):
        KVConnectorFactory.register_connector(NAME, "kvferry.vllm", NAME)
    keep_media_hashes()
    follow_worker()


def register_in_workers() -> None:
    """They start after the connector is named, and must run the plugin before they load a model."""
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "kvferry" not in allowed.split(","):
        os.environ["VLLM_PLUGINS"] = f"{allowed},kvferry".removeprefix(",")
