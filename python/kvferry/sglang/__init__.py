"""An SGLang plugin that moves KV from prefill to decode through the sidecar. See docs/sglang.md."""

import os

SWITCH = "SGLANG_KVFERRY_SOCKET"


def register() -> None:
    """SGLang calls this in each of its processes, wherever the client is installed."""
    if not os.environ.get(SWITCH):
        return
    try:
        from kvferry.sglang import hooks

        hooks.install()
    except Exception as error:
        # SGLang would log an exception and carry on with its own backend.
        raise SystemExit(f"kvferry cannot serve this engine: {error}") from error
