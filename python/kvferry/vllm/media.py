"""Giving a prompt's media the same names on prefill and on decode."""

from __future__ import annotations

import contextlib
import functools
import json
from typing import TYPE_CHECKING, Any

from kvferry.vllm.siblings import uses_kvferry
from kvferry.vllm.stamps import untagged
from kvferry.vllm.versions import VERSIONS, installed

if TYPE_CHECKING:
    from vllm.v1.request import Request

#: Beside a ticket, prefill's names for the media, as JSON text that no router will reformat.
TOLD = "kvferry_media"
#: A medium's name, and the position and the number of its tokens.
Medium = tuple[str, int, int]

_HOOKS = (
    "vllm.renderers.base:BaseRenderer._process_mm_uuids",
    "vllm.multimodal.processing.inputs:ProcessorInputs.get_mm_hashes",
    "vllm.v1.engine.input_processor:InputProcessor._get_mm_identifier",
)
# Media overlap only in pairs, as a video does with its sound.
_MAX_OVERLAP = 4
#: By path, the models that this process serves with the connector, and whether an engine that only
#: encodes supplies their media. That one has no connector, and knows them by vLLM's own hash.
_models: dict[str, bool] = {}
# Between vLLM's own hash and ours, where both are needed.
_BESIDE = "#pathless="


def media_of(request: Request, num_tokens: int) -> list[Medium]:
    """The name and the place of each item that starts within the first ``num_tokens``."""
    return [
        (_name(item), item.mm_position.offset, item.mm_position.length)
        for item in request.mm_features
        if item.mm_position.offset < num_tokens
    ]


def _name(item: Any) -> str:
    return str(item.mm_hash or untagged(item.identifier)).rpartition(_BESIDE)[2]


def tell(request: Request, num_tokens: int) -> dict[str, str]:
    media = media_of(request, num_tokens)
    return {TOLD: json.dumps(media)} if media else {}


def told(request: Request) -> list[Medium] | None:
    """What `tell` said on prefill, if anything. Names that are wrong fail the load."""
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        media = [tuple(item) for item in json.loads(request.kv_transfer_params[TOLD])]
        is_sound = all(
            list(map(type, item)) == [str, int, int] and item[1] >= 0 and item[2] > 0
            for item in media
        )
        if is_sound and sum(item[2] for item in media) <= _MAX_OVERLAP * request.num_prompt_tokens:
            return media
    return None


def keep_media_hashes() -> None:
    """Makes an engine with the connector name a medium by its content alone.

    With its processor cache and prefix caching both off, vLLM numbers media as they arrive, and two
    engines' numbers differ for one image, and may be equal for two. Otherwise it hashes the model's
    path too, which two engines with the same weights need not share.
    """
    try:
        from vllm.multimodal.processing.inputs import ProcessorInputs
        from vllm.renderers.base import BaseRenderer
        from vllm.v1.engine.input_processor import InputProcessor

        identify = InputProcessor._get_mm_identifier
        numbering, hashes = BaseRenderer._process_mm_uuids, ProcessorInputs.get_mm_hashes
    except (ImportError, AttributeError):
        # `require_media_hashes` refuses the engines that this matters to.
        return
    if hasattr(numbering, "kvferry"):
        return

    @functools.wraps(numbering)
    def hashing(self: Any, *arguments: Any, **keywords: Any) -> Any:
        numbered = numbering(self, *arguments, **keywords)
        if not uses_kvferry(self.config.kv_transfer_config):
            return numbered
        _models[self.config.model_config.model] = self.config.ec_transfer_config is not None
        return arguments[2] if len(arguments) > 2 else keywords["mm_uuid_items"]

    @functools.wraps(hashes)
    def pathless(self: Any, model_id: str, *arguments: Any, **keywords: Any) -> Any:
        found = hashes(self, "" if model_id in _models else model_id, *arguments, **keywords)
        if not _models.get(model_id):
            return found
        own = hashes(self, model_id, *arguments, **keywords)
        return {
            kind: [f"{one}{_BESIDE}{ours}" for one, ours in zip(own[kind], names, strict=True)]
            for kind, names in found.items()
        }

    @functools.wraps(identify)
    def identifying(self: Any, mm_hash: str, *arguments: Any, **keywords: Any) -> Any:
        is_paired = _models.get(self.model_config.model)
        own = mm_hash.rpartition(_BESIDE)[0] if is_paired else ""
        return identify(self, own or mm_hash, *arguments, **keywords)

    vars(hashing)["kvferry"] = True
    BaseRenderer._process_mm_uuids, ProcessorInputs.get_mm_hashes = hashing, pathless
    InputProcessor._get_mm_identifier = identifying


def require_media_hashes(vllm_config: Any) -> None:
    if vllm_config.model_config.multimodal_config is not None:
        VERSIONS.require(installed(), _HOOKS)
