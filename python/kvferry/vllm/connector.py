"""vLLM's connector hooks, each passed to the half that does the job.

vLLM builds one connector in its scheduler and one in each worker.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vllm.config import get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from kvferry.client.errors import Error
from kvferry.client.ticket import Ticket
from kvferry.vllm import patches
from kvferry.vllm.commands import Blocks
from kvferry.vllm.groups import read_caches
from kvferry.vllm.messages import Attached, Report, Step
from kvferry.vllm.scheduler.half import SchedulerHalf
from kvferry.vllm.scheduler.reuse import refuse_unsupported
from kvferry.vllm.settings import obey_whole, read_settings
from kvferry.vllm.stats import PromMetrics, Stats
from kvferry.vllm.versions import warn_if_untested

if TYPE_CHECKING:
    import torch
    from vllm.v1.request import Request

    from kvferry.vllm.worker.half import WorkerHalf


class KvFerryConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """Hands prompts from a prefill engine to a decode engine through kvferry sidecars."""

    # vLLM 0.31, which Dynamo needs, does not label its cache hits.
    with contextlib.suppress(ImportError):
        from vllm.v1.metrics.cache_hit_source import CacheHitSource

        _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            warn_if_untested()
        self._settings = read_settings(vllm_config)
        if vllm_config.model_config.multimodal_config is not None:
            patches.require(patches.Need.MEDIA)
        # A child of MultiConnector is given its own entry. Only workers can see the whole.
        whole = getattr(get_current_vllm_config_or_none(), "kv_transfer_config", None)
        if role == KVConnectorRole.WORKER and whole is not None:
            self._settings = obey_whole(self._settings, whole)
        self._caches = read_caches(
            vllm_config, kv_cache_config, self._settings.handoff_at_checkpoint
        )
        if self._settings.reuse:
            refuse_unsupported(vllm_config, self._caches)
        self._configs = vllm_config, kv_cache_config
        self._scheduler: SchedulerHalf
        self._worker: WorkerHalf | None = None

    def shutdown(self) -> None:
        for half in (getattr(self, "_scheduler", None), self._worker):
            if half is not None:
                half.close()

    # What vLLM asks of a connector from 0.35 on.

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        from vllm.config.kv_transfer import KVCacheAccess

        # vLLM cannot serve EXPORTS_FD on CPU or with a cache of a given size, so it is opt-in.
        if kv_transfer_config.kv_connector_extra_config.get("extensible_cache") is True:
            return KVCacheAccess.EXPORTS_FD
        return KVCacheAccess.LEGACY_IPC

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return True

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @property
    def has_unordered_loads(self) -> bool:
        """vLLM then hands out no block that a step in flight may write, so no load waits for it."""
        return self._settings.role != "kv_producer" or self._settings.reuse

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        orders_loads = hasattr(KVConnectorBase_V1, "has_unordered_loads")
        self._scheduler = SchedulerHalf(
            self._configs[0], self._settings, self._caches, kv_cache_manager, orders_loads
        )

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: Mapping[tuple[int, int], Attached]
    ) -> None:
        self._scheduler.meet([metadata[stage_and_rank] for stage_and_rank in sorted(metadata)])

    def on_new_request(self, request: Request) -> None:
        self._scheduler.arrive(request)

    def may_load_async(self, request: Request) -> bool:
        return self._scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return self._scheduler.loaded_groups(request)

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        self._scheduler.admit(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.step(scheduler_output)

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    def has_pending_push_work(self) -> bool:
        return self._scheduler.must_step

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.frees_blocks_soon

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.hear(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: Blocks
    ) -> tuple[bool, Ticket | None]:
        return self._scheduler.finish(request, block_ids)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, Ticket | None]:
        return self._scheduler.finish(request, [block_ids])

    # In each worker. vLLM may call these before it has a KV cache.

    def register_kv_caches(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        # The scheduler's process has no use for the model code that this imports.
        from kvferry.vllm.worker.half import WorkerHalf

        if self._worker is not None:
            raise Error("vLLM replaced its KV cache, but a worker attaches to kvferry only once")
        self._worker = WorkerHalf(*self._configs, self._settings, self._caches, kv_caches)

    def unregister_kv_caches(self) -> None:
        if self._worker is not None:
            self._worker.sleeper.lose_pages()

    def restore_kv_caches(self) -> None:
        if self._worker is not None:
            self._worker.sleeper.regain_pages()

    def get_handshake_metadata(self) -> Attached | None:
        # Before 0.35, MultiConnector has room for one child's handshake, and decode needs none.
        if self._worker is None or self._settings.role == "kv_consumer":
            return None
        return self._worker.attached

    def handle_preemptions(self, kv_connector_metadata: object) -> None:
        if self._worker is not None:
            self._worker.evict(kv_connector_metadata)

    def bind_connector_metadata(self, connector_metadata: KVConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker is not None and isinstance(connector_metadata, Step):
            self._worker.begin(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        if self._worker is None:
            return KVConnectorTransferResults()
        ends = self._worker.poll()
        return KVConnectorTransferResults(
            finished_sending=ends.released,
            finished_recving=ends.received,
            failed_recving=ends.failed,
        )

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_blocks() if self._worker else set()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report() if self._worker else None

    def get_kv_connector_stats(self) -> Stats | None:
        return self._worker.transfers.stats.take() if self._worker else None

    # In the API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **keywords: Any) -> PromMetrics:
        return PromMetrics(*arguments, **keywords)

    # Transfers run in the sidecar, so the forward pass has nothing to start or to wait for.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
