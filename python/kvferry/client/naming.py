"""Checks the model and the settings that name a rank's pages.

The sidecar checks them too, but a rank that is renamed must hear of a mistake before it detaches.
"""

from __future__ import annotations

from collections.abc import Mapping

from kvferry.client.errors import Error

MAX_MODEL_BYTES = 1024
MAX_SETTINGS = 4096
#: For the name of a setting, and for its value.
MAX_SETTING_BYTES = 256


def read_identity(model: str, settings: Mapping[str, str] | None) -> dict[str, str]:
    """Returns a copy of the settings."""
    if not 0 < _size(model, "model") <= MAX_MODEL_BYTES:
        raise Error(f"model must name the weights, in 1 to {MAX_MODEL_BYTES} bytes")
    if settings is None:
        return {}
    if not isinstance(settings, Mapping):
        raise Error(f"settings must map names to values, and not be a {type(settings).__name__}")
    if len(settings) > MAX_SETTINGS:
        raise Error(f"settings has {len(settings)} entries; the limit is {MAX_SETTINGS}")
    for name, value in settings.items():
        _check_setting(name, f"the name of the setting {name!r:.80}")
        _check_setting(value, f"the value of the setting {name!r:.80}")
    return dict(settings)


def _check_setting(text: object, what: str) -> None:
    if (size := _size(text, what)) > MAX_SETTING_BYTES:
        raise Error(
            f"{what} has {size} bytes; the limit is {MAX_SETTING_BYTES}, so give a digest of it"
        )


def _size(text: object, what: str) -> int:
    if not isinstance(text, str):
        raise Error(f"{what} must be text, not {type(text).__name__}")
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise Error(f"{what} must be text that UTF-8 can encode") from None
