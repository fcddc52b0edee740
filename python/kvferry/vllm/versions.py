"""The versions of vLLM that the connector is tested with, and what it calls in any of them.

What it wraps is in `patches`.
"""

from __future__ import annotations

import logging

from kvferry.adapters import Versions

VERSIONS = Versions("vLLM", oldest="0.31", newest="0.36")

_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
_CORE = "vllm.v1.engine.core:EngineCore"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_HOOKS = (
    f"{_BASE}:KVConnectorTransferResults",
    f"{_BASE}:KVConnectorWorkerMetadata",
    f"{_BASE}:SupportsHMA.request_finished_all_groups",
    f"{_BASE}:KVConnectorBase_V1.bind_kv_cache_manager",
    f"{_BASE}:KVConnectorBase_V1.build_connector_worker_meta",
    f"{_BASE}:KVConnectorBase_V1.get_block_ids_with_load_errors",
    f"{_BASE}:KVConnectorBase_V1.get_handshake_metadata",
    f"{_BASE}:KVConnectorBase_V1.get_transfer_results",
    f"{_BASE}:KVConnectorBase_V1.handle_preemptions",
    f"{_BASE}:KVConnectorBase_V1.has_pending_block_frees",
    f"{_BASE}:KVConnectorBase_V1.has_pending_push_work",
    f"{_BASE}:KVConnectorBase_V1.on_new_request",
    f"{_BASE}:KVConnectorBase_V1.set_xfer_handshake_metadata_pp_aware",
    f"{_BASE}:KVConnectorBase_V1.update_connector_output",
    "vllm.config:VllmConfig.num_prefill_lookahead_tokens",
    "vllm.config:get_current_vllm_config_or_none",
    # These are first called during a handoff, when it is too late to refuse.
    "vllm.v1.core.block_pool:BlockPool.free_blocks",
    "vllm.v1.core.block_pool:BlockPool.touch",
    "vllm.v1.core.kv_cache_manager:KVCacheManager.free",
    "vllm.v1.core.kv_cache_manager:KVCacheManager.get_blocks",
    "vllm.v1.request:Request.update_block_hashes",
    "vllm.v1.kv_cache_interface:KVCacheConfig.prefix_cacheable_group_ids",
    "vllm.v1.core.kv_cache_manager:KVCacheManager.record_blocks_for_zeroing",
    "vllm.v1.core.sched.scheduler:Scheduler.pause_state",
    f"{_CORE}.get_weight_version",
    f"{_CORE}.is_scheduler_paused",
)
#: Other processes have no use for the model code that these import.
_WORKER_HOOKS = (
    f"{_WORKER}.get_draft_model",
    # Calls to the workers are told apart by these names.
    f"{_WORKER}.finish_weight_update",
    f"{_WORKER}.reload_weights",
    f"{_WORKER}.start_draft_weight_update",
    f"{_WORKER}.start_weight_update",
    f"{_WORKER}.update_weights",
)


def installed() -> str:
    """The version without its build, such as ``+cpu``."""
    import vllm

    return str(vllm.__version__).partition("+")[0]


def require_hooks() -> None:
    VERSIONS.require(installed(), _HOOKS)


def require_worker_hooks() -> None:
    VERSIONS.require(installed(), _WORKER_HOOKS)


def warn_if_untested() -> None:
    VERSIONS.warn_if_untested(installed(), logging.getLogger("vllm.kvferry"))
