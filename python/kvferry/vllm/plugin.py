"""What each of vLLM's processes runs at start, through the ``vllm.general_plugins`` entry point."""

from __future__ import annotations

import contextlib
import functools
import os

from kvferry.client.errors import Error
from kvferry.vllm import front_end
from kvferry.vllm.siblings import NAME
from kvferry.vllm.worker.loaded import follow_worker
from kvferry.vllm.worker.room import leave_room


@functools.cache
def register() -> None:
    """Safe to call again. It changes nothing for an engine that does not use the connector."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    # MultiConnector finds the class behind a child's statistics by name alone.
    with contextlib.suppress(ValueError):
        KVConnectorFactory.register_connector(NAME, "kvferry.vllm", NAME)
    for patch in (
        follow_worker,
        leave_room,
        front_end.name_media_by_content,
        front_end.pass_on_routers_ids,
    ):
        # It is not yet known whether this engine has the connector, which checks the same patches.
        with contextlib.suppress(Error):
            patch()


def register_in_workers() -> None:
    """They start after the connector is named, and must run the plugin before they load a model."""
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "kvferry" not in allowed.split(","):
        os.environ["VLLM_PLUGINS"] = f"{allowed},kvferry".removeprefix(",")
