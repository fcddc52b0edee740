"""What an engine's pages were made with, beyond its identity and its KV format."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import metadata
from typing import Any

from kvferry.vllm.settings import Settings
from kvferry.vllm.versions import installed

# The sidecar takes 1024 bytes, and a character has up to four.
_MAX_CHARS = 256


def drafter_of(vllm_config: Any) -> Any:
    """The configuration of the speculative drafter, if it has layers of its own."""
    drafter = getattr(vllm_config.speculative_config, "draft_model_config", None)
    return None if drafter is vllm_config.model_config else drafter


def made_with(settings: Settings, packings: Iterable[str]) -> dict[str, str]:
    """``packings`` names the backend of each cache whose pages are opaque."""
    found = {}
    if packings := list(packings):
        found["pages packed by"] = settings.page_format or f"vLLM {installed()}"
    if not settings.page_format and any("FLASHINFER" in one for one in packings):
        found["FlashInfer"] = metadata.version("flashinfer-python").partition("+")[0]
    return {name: value[-_MAX_CHARS:] for name, value in found.items()}
