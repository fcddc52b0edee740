"""What the API server must put in a request, so that prefill and decode name it alike."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from kvferry.client import dispatch
from kvferry.vllm.patches import Patch, Watch
from kvferry.vllm.siblings import uses_kvferry

#: Between vLLM's own hash of a medium and ours, where both are needed.
BESIDE = "#pathless="
#: In ``kv_transfer_params``, vllm-router's id of a request whose own id does not have it.
ROUTERS_ID = "kvferry_routers_id"

#: By path, the models that this process serves with the connector, and whether an engine that only
#: encodes supplies their media. That one has no connector, and knows them by vLLM's own hash.
_models: dict[str, bool] = {}
_watch = Watch()


def name_media_by_content() -> None:
    """With its processor cache and prefix caching both off, vLLM numbers media as they arrive.

    Two engines' numbers then differ for one image, and may be equal for two. Otherwise it hashes
    the model's path too, which two engines with the same weights need not share.
    """
    _watch.around(Patch.NUMBER_MEDIA, _number_media)
    _watch.around(Patch.HASH_MEDIA, _hash_media)
    _watch.around(Patch.IDENTIFY_MEDIUM, _identify_medium)


def pass_on_routers_ids() -> None:
    """Every other route puts the header X-Request-Id in the id that the engine sees."""
    _watch.before(Patch.START_FRONT_END, _starting)


def _starting(_processor: object, vllm_config: Any, *_: object, **__: object) -> None:
    # An engine that serves no HTTP is spared the import of the routes.
    if uses_kvferry(vllm_config.kv_transfer_config) and "fastapi" in sys.modules:
        _watch.before(Patch.CREATE_RESPONSE, _creating_response)


def _creating_response(_serving: object, request: Any, raw_request: Any = None) -> None:
    header = raw_request.headers.get("X-Request-Id", "") if raw_request is not None else ""
    if request.kv_transfer_params and (found := dispatch.routers_id(header)):
        request.kv_transfer_params[ROUTERS_ID] = found


def _number_media(number: Callable[..., Any], renderer: Any, *given: Any, **more: Any) -> Any:
    numbered, config = number(renderer, *given, **more), renderer.config
    if not uses_kvferry(config.kv_transfer_config):
        return numbered
    _models[config.model_config.model] = config.ec_transfer_config is not None
    return given[2] if len(given) > 2 else more["mm_uuid_items"]


def _hash_media(
    hashes: Callable[..., Any], inputs: object, model_id: str, *given: Any, **more: Any
) -> Any:
    found = hashes(inputs, "" if model_id in _models else model_id, *given, **more)
    if not _models.get(model_id):
        return found
    own = hashes(inputs, model_id, *given, **more)
    return {
        kind: [f"{one}{BESIDE}{ours}" for one, ours in zip(own[kind], names, strict=True)]
        for kind, names in found.items()
    }


def _identify_medium(
    identify: Callable[..., Any], processor: Any, mm_hash: str, *given: Any, **more: Any
) -> Any:
    is_paired = _models.get(processor.model_config.model)
    own = mm_hash.rpartition(BESIDE)[0] if is_paired else ""
    return identify(processor, own or mm_hash, *given, **more)
