"""The versions of vLLM that the connector is tested with, and the hooks that it needs of any."""

from __future__ import annotations

import logging

from kvferry.adapters import Versions

VERSIONS = Versions("vLLM", oldest="0.31", newest="0.35")

_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
_CORE = "vllm.v1.engine.core:EngineCore"
_LOADERS = "vllm.model_executor.model_loader"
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
    # These tell when the weights or an adapter may have changed.
    f"{_CORE}.add_lora",
    f"{_CORE}.add_request",
    f"{_CORE}.collective_rpc",
    f"{_CORE}.get_weight_version",
    f"{_CORE}.is_scheduler_paused",
    f"{_CORE}.preprocess_add_request",
    f"{_CORE}.set_weight_version",
    f"{_CORE}.wake_up",
    "vllm.v1.core.sched.scheduler:Scheduler.schedule",
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device",
)
#: Other processes have no use for the model code that these import.
_WORKER_HOOKS = (
    f"{_LOADERS}.base_loader:BaseModelLoader.create_model",
    f"{_LOADERS}.default_loader:DefaultModelLoader._get_weights_iterator",
    f"{_LOADERS}.default_loader:DefaultModelLoader._prepare_weights",
    "vllm.lora.worker_manager:WorkerLoRAManager._load_adapter",
    f"{_WORKER}.discard",
    f"{_WORKER}.finish_weight_update",
    f"{_WORKER}.get_draft_model",
    f"{_WORKER}.reload_weights",
    f"{_WORKER}.sleep",
    f"{_WORKER}.start_draft_weight_update",
    f"{_WORKER}.start_weight_update",
    f"{_WORKER}.update_weights",
    f"{_WORKER}.wake_up",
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
