"""The connector's settings, and the engine settings that it cannot serve."""

from __future__ import annotations

import logging
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvferry.adapters import relayed_events
from kvferry.client.errors import Error
from kvferry.client.events import Events
from kvferry.vllm.siblings import refuse_rivals

logger = logging.getLogger("vllm.kvferry")

_KEYS = (
    "socket",
    "model",
    "attach_timeout",
    "events",
    "overlap",
    "handoff_at_checkpoint",
    "page_format",
    "extensible_cache",
)
# The last is for Dynamo, which reads there where its hints should point.
_REUSE_KEYS = ("reuse", "reuse_min_tokens", "secondary_tiers")
_EVENTS_KEYS = {"publish", "replay", "topic"}
_DYNAMO = "kvferry.vllm.dynamo"
# The only sign of data parallelism that vLLM leaves in the settings of a dense model's engine.
_DP_RANK = re.compile(r"_dp[0-9]+$")


@dataclass(frozen=True)
class Settings:
    socket: str
    #: The user's name for the weights that the engine starts with, in place of their tensors'.
    model: str | None
    attach_timeout: float
    role: str
    on_load_failure: str
    events: Events | None = None
    overlap: bool = True
    #: Whether the router's address for this engine is known to stand for no other.
    trusts_address: bool = False
    #: Whether decode names a prompt's media as prefill did, since it may not be given them.
    media_from_ticket: bool = False
    #: Names the code that packs opaque pages, in place of its version.
    page_format: str | None = None
    #: Whether a state is handed off where decode's prefix cache can keep it.
    handoff_at_checkpoint: bool = False
    reuse: bool = False
    #: A fetch that would save fewer tokens than this is skipped.
    reuse_min_tokens: int = 64


def read_settings(vllm_config: Any) -> Settings:
    _refuse_unsupported(vllm_config)
    transfer = vllm_config.kv_transfer_config
    extra = transfer.kv_connector_extra_config
    known = _KEYS + _REUSE_KEYS
    if unknown := sorted(set(extra) - set(known)):
        raise Error(f"kv_connector_extra_config has {unknown}; kvferry knows {', '.join(known)}")
    socket, timeout = read_sidecar(extra)
    model = extra.get("model")
    if "model" in extra and not (isinstance(model, str) and model):
        raise Error(f'"model" in kv_connector_extra_config is {model!r}; it must be a name')
    # A router would take one data-parallel rank's identity for that of all behind its address.
    overlap = _switch(extra, "overlap", not _DP_RANK.search(transfer.engine_id))
    min_tokens = extra.get("reuse_min_tokens", Settings.reuse_min_tokens)
    if type(min_tokens) is not int or min_tokens < 0:
        raise Error(f'"reuse_min_tokens" is {min_tokens!r}; it must be a number of tokens')
    role, policy = transfer.kv_role, transfer.kv_load_failure_policy
    events = read_events(vllm_config, extra.get("events"), socket)
    page_format = extra.get("page_format")
    if "page_format" in extra and not (isinstance(page_format, str) and page_format):
        raise Error(f'"page_format" is {page_format!r}; it must be a name')
    _switch(extra, "extensible_cache")
    return Settings(
        socket,
        model,
        timeout,
        role,
        policy,
        events,
        overlap,
        trusts_address=extra.get("overlap") is True,
        media_from_ticket=_gets_no_media(vllm_config),
        page_format=page_format,
        handoff_at_checkpoint=_switch(extra, "handoff_at_checkpoint"),
        reuse=_switch(extra, "reuse"),
        reuse_min_tokens=min_tokens,
    )


def _switch(extra: Mapping[str, Any], name: str, default: bool = False) -> bool:
    if not isinstance(value := extra.get(name, default), bool):
        raise Error(f'"{name}" is {value!r}; it must be true or false')
    return value


def read_sidecar(extra: Mapping[str, Any]) -> tuple[str, float]:
    """Its socket, and how many seconds a worker waits for it."""
    socket = extra.get("socket", os.environ.get("KVFERRY_SOCKET"))
    if not isinstance(socket, str) or not socket:
        raise Error(
            'kv_connector_extra_config needs "socket": the path given to `kvferry serve --socket`'
            ", unless the engine is started with `kvferry run`"
        )
    timeout = extra.get("attach_timeout", 60)
    if type(timeout) not in (int, float) or not 0 <= timeout < math.inf:
        raise Error(f'"attach_timeout" is {timeout!r}; it must be a number of seconds')
    return socket, timeout


def obey_whole(settings: Settings, whole: Any) -> Settings:
    """``whole`` is the engine's own transfer configuration, which may be a MultiConnector's."""
    refuse_rivals(whole)
    policy = whole.kv_load_failure_policy
    if (settings.on_load_failure, policy) == ("recompute", "fail"):
        logger.warning(
            "kvferry: vLLM ignores a child's kv_load_failure_policy, so failed loads will fail "
            "their requests; set it beside MultiConnector instead"
        )
    return replace(settings, on_load_failure=policy)


def read_events(vllm_config: Any, setting: object, socket: str) -> Events | None:
    """What the first worker attaches with. None if events were not asked for, or cannot flow."""
    if setting is None:
        return None
    chosen = {"publish": setting} if isinstance(setting, str) else setting
    if (
        not isinstance(chosen, dict)
        or not {"publish"} <= set(chosen) <= _EVENTS_KEYS
        or not all(isinstance(value, str) for value in chosen.values())
    ):
        raise Error(
            f'"events" in kv_connector_extra_config is {setting!r}; it must be a ZMQ endpoint, or '
            '{"publish": ENDPOINT} with an optional "replay" and "topic"'
        )
    own = vllm_config.kv_events_config
    if not vllm_config.cache_config.enable_prefix_caching:
        logger.warning(
            "kvferry: no KV events will flow, because prefix caching is off; routers will take "
            'this engine to have nothing cached. Pass --enable-prefix-caching, or drop "events"'
        )
        return None
    if own is not None and not own.enable_kv_cache_events:
        logger.warning(
            "kvferry: no KV events will flow, because --kv-events-config has "
            'enable_kv_cache_events off. Turn it on, remove that option, or drop "events"'
        )
        return None
    taken = (own.endpoint, own.replay_endpoint) if own and own.publisher != "null" else ()
    for endpoint in (chosen["publish"], chosen.get("replay")):
        if endpoint and endpoint in taken:
            raise Error(f'"events" and --kv-events-config both name {endpoint}; change one of them')

    dp_rank = vllm_config.parallel_config.data_parallel_index
    topic = chosen.get("topic", own.topic if own else "")
    return relayed_events(socket, chosen["publish"], chosen.get("replay"), topic, dp_rank)


def _gets_no_media(vllm_config: Any) -> bool:
    """Dynamo's decode is given a placeholder for an image, and one with no encoder only tokens."""
    path = getattr(vllm_config.kv_transfer_config, "kv_connector_module_path", "")
    media = getattr(vllm_config.model_config, "multimodal_config", None)
    return path == _DYNAMO or bool(media and media.language_model_only)


def _refuse_unsupported(vllm_config: Any) -> None:
    device = vllm_config.device_config.device_type
    if device not in ("cpu", "cuda"):
        raise Error(f"kvferry maps KV caches on cpu and cuda devices, not on {device}")
    prefills_only = vllm_config.kv_transfer_config.kv_role == "kv_producer"
    if vllm_config.parallel_config.prefill_context_parallel_size > 1 and not prefills_only:
        raise Error(
            "prefill context parallelism is for a kv_producer; "
            "remove --prefill-context-parallel-size from this engine"
        )
    if vllm_config.model_config.runner_type != "generate":
        raise Error("kvferry hands prompts to a decode engine, so it needs --runner generate")
