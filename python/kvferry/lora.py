"""Naming a LoRA adapter by what is in it, whatever its name or its path."""

from __future__ import annotations

import functools
import hashlib
import json
import os

from kvferry.client import checkpoint
from kvferry.client.errors import Error
from kvferry.identity import fields_of

_CONFIG = "adapter_config.json"
_FILES = (_CONFIG, "adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
# These say where it came from. The tensors' own names say which modules it changes.
_IGNORED = ("base_model_name_or_path", "revision", "peft_version", "target_modules")


def stamp(folder: str) -> tuple[object, ...]:
    """Differs once any of the adapter's files has changed."""
    return tuple(checkpoint.stamp(os.path.join(folder, name) for name in _FILES))


def name_adapter(folder: str) -> str | None:
    """Of the files as they are now. None if they are no adapter, or are being replaced.

    They are read only if they have changed since the last call.
    """
    before = stamp(folder)
    try:
        return _read(folder, before)
    except (Error, OSError, ValueError, AttributeError):
        return None


@functools.lru_cache(maxsize=4096)
def _read(folder: str, before: tuple[object, ...]) -> str:
    with open(os.path.join(folder, _CONFIG), "rb") as file:
        config = {key: value for key, value in json.load(file).items() if key not in _IGNORED}
    paths = (os.path.join(folder, name) for name in _FILES[1:])
    path = next(filter(os.path.isfile, paths), "")
    described = repr(sorted(fields_of(config))).encode() + checkpoint.read_whole(path)
    if stamp(folder) != before:
        raise Error(f"the adapter in {folder!r} is being replaced")
    return hashlib.sha256(described).hexdigest()[:32]
