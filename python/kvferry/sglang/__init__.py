"""An SGLang plugin that moves KV from prefill to decode through the sidecar.

See docs/guides/sglang.md.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from kvferry.client.errors import Error

SWITCH = "SGLANG_KVFERRY_SOCKET"
#: The versions of SGLang that the tests run, oldest first.
TESTED = ("0.5.21", "0.5.23", "1.0.1")


def register() -> None:
    """SGLang calls this in each of its processes, wherever the client is installed."""
    if not os.environ.get(SWITCH):
        return
    try:
        with internals():
            from kvferry.sglang import hooks

            hooks.install()
    except Exception as error:
        # SGLang would log an exception and carry on with its own backend.
        raise SystemExit(f"kvferry cannot serve this engine: {error}") from error


@contextmanager
def internals() -> Iterator[None]:
    """Around code that runs at start, and relies on what SGLang does not promise to keep."""
    try:
        yield
    except (ImportError, AttributeError, KeyError) as error:
        raise Error(
            f"this SGLang lacks something that the plugin needs ({error!r}); the versions that "
            f"work are {', '.join(TESTED)}"
        ) from error
