"""vLLM's connector hooks, each passed to the part that does the job.

vLLM builds one connector in its scheduler and one in each worker.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from vllm.config import get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.v1.request import Request, RequestStatus

from kvferry.errors import Error
from kvferry.ticket import Ticket
from kvferry.vllm.address import leads_only_here
from kvferry.vllm.commands import Blocks, Changes, Command
from kvferry.vllm.consumer import Consumer
from kvferry.vllm.epochs import Epochs
from kvferry.vllm.events import Tap
from kvferry.vllm.fetching import Fetching
from kvferry.vllm.groups import read_caches
from kvferry.vllm.media import require_media_hashes
from kvferry.vllm.producer import Producer
from kvferry.vllm.prompts import read_on_arrival
from kvferry.vllm.requests import asks_for
from kvferry.vllm.reuse import Reuse, refuse_unsupported
from kvferry.vllm.settings import read_settings
from kvferry.vllm.siblings import refuse_rivals
from kvferry.vllm.sleep import wake
from kvferry.vllm.stats import PromMetrics, Stats
from kvferry.vllm.versions import warn_if_untested
from kvferry.vllm.watch import Watch
from kvferry.vllm.worker import Worker, logger

if TYPE_CHECKING:
    import torch

_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


@dataclass
class Step(KVConnectorMetadata):  # type: ignore[misc]
    commands: list[Command]
    #: Counts an engine's steps, if it makes offers.
    number: int | None = None
    changes: Changes | None = None


@dataclass
class Attached(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    engine_id: str
    #: By rank: this worker's, and those of the workers whose handshakes vLLM takes for the same.
    addresses: dict[int, str]


@dataclass
class Report(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """What workers tell the scheduler's half, beside what they tell vLLM. See `Ends`."""

    grown: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    fetched: list[tuple[str, int]] = field(default_factory=list)
    shares_wait: bool = False
    #: Whether a worker has loaded weights or an adapter, and must be asked what it has.
    has_news: bool = False

    def aggregate(self, other: Report) -> Report:
        return Report(
            self.grown + other.grown,
            self.missed + other.missed,
            self.fetched + other.fetched,
            self.shares_wait or other.shares_wait,
            self.has_news or other.has_news,
        )


_NOTHING = Report()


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
        require_media_hashes(vllm_config)
        # A child of MultiConnector is given its own entry. Only workers can see the whole.
        whole = getattr(get_current_vllm_config_or_none(), "kv_transfer_config", None)
        if role == KVConnectorRole.WORKER and whole is not None:
            self._obey(whole)
        self._caches = read_caches(vllm_config, kv_cache_config)
        if self._settings.reuse:
            refuse_unsupported(vllm_config, self._caches)
        self._consumer = Consumer(
            self._caches,
            lambda request: self._kv_cache_manager.free(request),
            self._settings.media_from_ticket,
        )
        self._epochs: Epochs
        self._producer: Producer | None = None
        self._worker: Worker | None = None
        self._invalid_blocks: set[int] = set()
        self._attached: Attached | None = None
        self._report = Report()
        self._watch = Watch()
        self._tap: Tap | None = None
        self._reuse: Reuse | None = None
        self._shares_wait = False

    def _obey(self, whole: Any) -> None:
        refuse_rivals(whole)
        policy = whole.kv_load_failure_policy
        if (self._settings.on_load_failure, policy) == ("recompute", "fail"):
            logger.warning(
                "kvferry: vLLM ignores a child's kv_load_failure_policy, so failed loads will fail "
                "their requests; set it beside MultiConnector instead"
            )
        self._settings = replace(self._settings, on_load_failure=policy)

    # What vLLM 0.35 asks of a connector. Earlier versions have none of these.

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

    def unregister_kv_caches(self) -> None:
        if self._worker is not None:
            self._worker.rank.sleep()

    def restore_kv_caches(self) -> None:
        if self._worker is not None:
            wake(self._worker.rank, self._settings.attach_timeout)

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        from_ticket = self._settings.media_from_ticket
        read_on_arrival(self._watch, kv_cache_manager, self._caches, from_ticket)
        self._epochs = Epochs(self._vllm_config, kv_cache_manager, self._watch, self._left_epoch)
        if events := self._settings.events:
            dp_rank = self._vllm_config.parallel_config.data_parallel_index
            self._tap = Tap(kv_cache_manager, events, dp_rank)
        if self._settings.reuse:
            engine_id = self._vllm_config.kv_transfer_config.engine_id
            self._reuse = Reuse(self._settings, engine_id, self._caches, kv_cache_manager)
            self._consumer.reuse = self._reuse

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: Mapping[tuple[int, int], Attached]
    ) -> None:
        if self._producer is not None or self._settings.role == "kv_consumer":
            return
        workers = [metadata[stage_and_rank] for stage_and_rank in sorted(metadata)]
        if not workers or not all(isinstance(one, Attached) for one in workers):
            raise Error(
                "MultiConnector passed on another connector's handshake in place of kvferry's; "
                'put KvFerryConnector first in "connectors"'
            )
        addresses = {rank: address for one in workers for rank, address in one.addresses.items()}
        self._producer = Producer(
            self._caches,
            workers[0].engine_id,
            [addresses[rank] for rank in sorted(addresses)],
            self._kv_cache_manager,
            self._settings.overlap,
            lambda routers_id: self._settings.trusts_address or leads_only_here(routers_id),
        )

    def _left_epoch(self, request: Request) -> None:
        if self._producer is not None:
            self._producer.revoke(request)

    def on_new_request(self, request: Request) -> None:
        self._epochs.arrive(request)
        if self._producer is not None:
            self._producer.arrive(request)
        elif asks_for(request, "do_remote_decode"):
            logger.warning("kvferry: %r gets no ticket from a kv_consumer", request.request_id)
        self._consumer.arrive(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._consumer.tokens_to_load(request, num_computed_tokens)
        if tokens == 0 and (fetching := self._fetching_for(request)):
            tokens = fetching.tokens_to_fetch(request, num_computed_tokens)
        return tokens, bool(tokens)

    def may_load_async(self, request: Request) -> bool:
        fetching = self._fetching_for(request)
        return asks_for(request, "do_remote_prefill") or bool(
            fetching and fetching.may_fetch(request)
        )

    def _fetching_for(self, request: Request) -> Fetching | None:
        if self._reuse is None or self._consumer.has_ticket(request):
            return None
        return self._reuse.fetching if self._reuse.covers(request) else None

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return tuple(group.index for group in self._caches.groups)

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        if self._reuse is not None:
            self._reuse.sharing.admit(request, self._reuse.covers(request))
        if num_external_tokens == 0:
            self._give_up(request)
        elif self._reuse is None or self._consumer.has_ticket(request):
            self._consumer.load(request, blocks.get_block_ids())
        else:
            self._reuse.fetching.fetch(request, blocks.get_block_ids(), num_external_tokens)

    def _give_up(self, request: Request) -> None:
        self._consumer.give_up(request)
        if self._reuse is not None:
            self._reuse.fetching.give_up(request)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        step, scheduled = Step([]), scheduler_output.num_scheduled_tokens
        if self._producer is not None:
            self._producer.step(scheduled, scheduler_output.preempted_req_ids or ())
            step = Step(self._producer.take_commands(), self._producer.steps)
        step.commands += self._consumer.take_commands()
        if self._reuse is not None:
            step.commands += self._reuse.fetching.take_commands()
            step.changes = self._reuse.sharing.step(scheduled)
            self._shares_wait = False
        return step

    def reset_cache(self) -> bool:
        if self._reuse is not None:
            self._reuse.sharing.evict_all()
        return True

    def has_pending_push_work(self) -> bool:
        if self._reuse is not None and (self._shares_wait or self._reuse.sharing.busy):
            return True
        return self._producer is not None and self._producer.growing.busy

    def has_pending_block_frees(self) -> bool:
        return self._producer is not None and self._producer.growing.frees_blocks_soon

    def update_connector_output(self, connector_output: Any) -> None:
        report = connector_output.kv_connector_worker_meta
        if isinstance(report, Report):
            if report.has_news:
                self._epochs.doubt()
            self._consumer.missed(report.missed)
            if self._producer is not None:
                self._producer.growing.ended(report.grown)
            if self._reuse is not None:
                self._consumer.reported(report.fetched)
                self._reuse.fetching.reported(report.fetched)
                self._shares_wait |= report.shares_wait
        for request_id in connector_output.finished_recving or ():
            self._consumer.load_ended(request_id)
            if self._reuse is not None:
                self._reuse.fetching.fetch_ended(request_id)
        if self._reuse is not None:
            # Another connector's load may have failed, and vLLM computes its blocks in place.
            self._reuse.sharing.evict(connector_output.invalid_block_ids)

    def request_finished_all_groups(
        self, request: Request, block_ids: Blocks
    ) -> tuple[bool, Ticket | None]:
        self._give_up(request)
        if self._reuse is not None:
            self._reuse.sharing.finish(request)
        if self._producer is None:
            return False, None
        return self._producer.finish(request, block_ids, completed=request.status in _COMPLETED)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, Ticket | None]:
        return self.request_finished_all_groups(request, [block_ids])

    # In each worker.

    def register_kv_caches(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        # The scheduler's process has no use for the model code that this imports.
        from kvferry.vllm.attach import attach_worker

        if self._worker is not None:
            raise Error("vLLM replaced its KV cache, but a worker attaches to kvferry only once")
        self._worker, engine_id, addresses = attach_worker(
            self._vllm_config, self._kv_cache_config, self._settings, self._caches, kv_caches
        )
        self._attached = Attached(engine_id, addresses)
        if self._settings.reuse:
            self._worker.start_sharing().follow_vllm(self.handle_preemptions)

    def get_handshake_metadata(self) -> Attached | None:
        # Before 0.35, MultiConnector has room for one child's handshake, and decode needs none.
        return None if self._settings.role == "kv_consumer" else self._attached

    def handle_preemptions(self, kv_connector_metadata: object) -> None:
        """A step begins. From the model runner, this may be the metadata of a MultiConnector."""
        if not isinstance(kv_connector_metadata, Step):
            if isinstance(children := getattr(kv_connector_metadata, "metadata", None), tuple):
                for child in children:
                    self.handle_preemptions(child)
        elif self._worker is not None and self._worker.shares is not None:
            self._worker.shares.apply(kv_connector_metadata.changes)

    def bind_connector_metadata(self, connector_metadata: KVConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker is not None and isinstance(connector_metadata, Step):
            self._worker.submit(connector_metadata.commands, connector_metadata.number)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        if self._worker is None:
            return KVConnectorTransferResults()
        ends = self._worker.poll()
        self._invalid_blocks |= ends.invalid_blocks
        self._report.grown += ends.grown
        self._report.missed += ends.missed
        self._report.fetched += ends.fetched.items()
        return KVConnectorTransferResults(
            finished_sending=ends.released,
            finished_recving=ends.received,
            failed_recving=ends.failed,
        )

    def get_block_ids_with_load_errors(self) -> set[int]:
        invalid, self._invalid_blocks = self._invalid_blocks, set()
        return invalid

    def build_connector_worker_meta(self) -> Report | None:
        report, self._report = self._report, Report()
        if self._worker is not None and (shares := self._worker.shares) is not None:
            report.shares_wait = shares.busy
        if self._worker is not None and (follower := self._worker.follower) is not None:
            report.has_news = follower.has_news
        return None if report == _NOTHING else report

    def get_kv_connector_stats(self) -> Stats | None:
        return self._worker.stats.take() if self._worker else None

    def shutdown(self) -> None:
        self._watch.close()
        if self._tap is not None:
            self._tap.close()
        if self._reuse is not None:
            self._reuse.close()
        if self._worker is not None:
            self._worker.close()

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
