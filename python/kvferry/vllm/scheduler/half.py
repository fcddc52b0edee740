"""Takes each of the scheduler's hooks to the parts that decide: handoffs, identity and reuse."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from vllm.v1.request import Request, RequestStatus

from kvferry.client.errors import Error
from kvferry.client.ticket import Ticket
from kvferry.vllm.commands import Blocks
from kvferry.vllm.groups import Caches
from kvferry.vllm.messages import Attached, Report, Step
from kvferry.vllm.patches import Patch, Watch
from kvferry.vllm.scheduler.address import leads_only_here
from kvferry.vllm.scheduler.consumer import Consumer
from kvferry.vllm.scheduler.epochs import Epochs
from kvferry.vllm.scheduler.events import Tap
from kvferry.vllm.scheduler.fetching import Fetching
from kvferry.vllm.scheduler.placeholders import Placeholders
from kvferry.vllm.scheduler.producer import Producer
from kvferry.vllm.scheduler.prompts import read_on_arrival
from kvferry.vllm.scheduler.requests import asks_for
from kvferry.vllm.scheduler.reuse import Reuse
from kvferry.vllm.scheduler.writes import Writes
from kvferry.vllm.settings import Settings

logger = logging.getLogger("vllm.kvferry")

_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class SchedulerHalf:
    def __init__(
        self, vllm_config: Any, settings: Settings, caches: Caches, manager: Any, orders_loads: bool
    ) -> None:
        """``manager`` is vLLM's KVCacheManager. ``orders_loads`` is as for `Writes`."""
        self._settings = settings
        self._caches = caches
        self._manager = manager
        self._watch = Watch()
        self._requests: set[str] = set()
        #: Those whose last claim of tokens was for a fetch.
        self._fetchers: WeakSet[Request] = WeakSet()
        self._writes = Writes(vllm_config.max_concurrent_batches) if orders_loads else None
        self._producer: Producer | None = None
        self._reuse: Reuse | None = None
        self._shares_wait = False
        self._tap: Tap | None = None
        read_on_arrival(self._watch, manager, caches, settings.media_from_ticket)
        self._epochs = Epochs(vllm_config, settings, manager, self._watch, self._revoke)
        if settings.events:
            dp_rank = vllm_config.parallel_config.data_parallel_index
            self._tap = Tap(manager, settings.events, dp_rank, self._watch)
        if settings.reuse:
            engine_id = vllm_config.kv_transfer_config.engine_id
            self._reuse = Reuse(settings, engine_id, caches, manager, self._watch)
        self._consumer = Consumer(caches, manager, settings.media_from_ticket, self._reuse)
        self._placeholders = Placeholders(manager, self._watch)

    def close(self) -> None:
        for part in (self._watch, self._tap, self._reuse):
            if part is not None:
                part.close()

    def meet(self, workers: Sequence[Attached]) -> None:
        """Takes the workers' handshakes, which an engine needs before it can issue a ticket."""
        if self._producer is not None or self._settings.role == "kv_consumer":
            return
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
            self._manager,
            self._settings.overlap,
            lambda routers_id: self._settings.trusts_address or leads_only_here(routers_id),
        )
        self._watch.before(Patch.SCHEDULE, self._schedules)

    def arrive(self, request: Request) -> None:
        self._requests.add(request.request_id)
        self._epochs.arrive(request)
        if self._producer is not None:
            self._producer.arrive(request)
        elif asks_for(request, "do_remote_decode"):
            logger.warning("kvferry: %r gets no ticket from a kv_consumer", request.request_id)
        self._consumer.arrive(request)
        if self._settings.media_from_ticket:
            self._placeholders.arrive(request)

    def may_load(self, request: Request) -> bool:
        fetching = self._fetching_for(request)
        return asks_for(request, "do_remote_prefill") or bool(
            fetching and fetching.may_fetch(request)
        )

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int | None:
        """By a handoff, or else by a fetch. None means to ask again later."""
        tokens = self._consumer.tokens_to_load(request, cached_tokens)
        self._fetchers.discard(request)
        if tokens == 0 and (fetching := self._fetching_for(request)):
            tokens = fetching.tokens_to_fetch(request, cached_tokens)
            if tokens:
                self._fetchers.add(request)
        return self._placeholders.allow(request, cached_tokens, tokens)

    def loaded_groups(self, request: Request) -> tuple[int, ...]:
        """vLLM zeroes or replays the others."""
        fetches = request in self._fetchers
        return tuple(one.index for one in self._caches.groups if one.is_reused or not fetches)

    def admit(self, request: Request, blocks: Any, tokens_to_load: int) -> None:
        if self._reuse is not None:
            self._reuse.sharing.admit(request, self._reuse.covers(request))
        if tokens_to_load == 0:
            self._give_up(request)
        elif self._reuse is None or self._consumer.has_ticket(request):
            self._consumer.load(request, blocks.get_block_ids())
        else:
            self._reuse.fetching.fetch(request, blocks.get_block_ids(), tokens_to_load)

    def step(self, output: Any) -> Step:
        """``output`` is what vLLM has scheduled."""
        step, scheduled = Step([], len(self._requests)), output.num_scheduled_tokens
        if self._producer is not None:
            self._producer.step(scheduled, output.preempted_req_ids or ())
            step.commands, step.number = self._producer.take_commands(), self._producer.steps
        step.commands += self._consumer.take_commands()
        if self._reuse is not None:
            step.commands += self._reuse.fetching.take_commands()
            step.changes = self._reuse.sharing.step(output)
            self._shares_wait = False
        if self._writes is not None:
            step.commands = self._writes.hasten(output, step.commands)
        return step

    def hear(self, output: Any) -> None:
        """``output`` is what the workers' connectors have reported of a step."""
        report, reuse = output.kv_connector_worker_meta, self._reuse
        if isinstance(report, Report):
            if report.has_news:
                self._epochs.doubt()
            self._consumer.reported(report.kept)
            if self._producer is not None:
                self._producer.growing.ended(report.grown)
            if reuse is not None:
                reuse.fetching.reported(report.kept)
                self._shares_wait |= report.shares_wait
        for request_id in output.finished_recving or ():
            self._consumer.load_ended(request_id)
            self._placeholders.load_ended(request_id)
            if reuse is not None:
                reuse.fetching.fetch_ended(request_id)
        if reuse is not None:
            # Another connector's load may have failed, and vLLM computes its blocks in place.
            reuse.sharing.evict(output.invalid_block_ids)

    def finish(self, request: Request, blocks: Blocks) -> tuple[bool, Ticket | None]:
        """Whether vLLM must keep the request's blocks for a lease, and the ticket to return."""
        self._requests.discard(request.request_id)
        self._placeholders.finish(request)
        self._give_up(request)
        if self._reuse is not None:
            self._reuse.sharing.finish(request)
        if self._producer is None:
            return False, None
        return self._producer.finish(request, blocks, completed=request.status in _COMPLETED)

    def reset(self) -> None:
        if self._reuse is not None:
            self._reuse.reset()

    @property
    def must_step(self) -> bool:
        """Whether the workers have something to hear or to tell, even with no request."""
        if self._reuse is not None and (self._shares_wait or self._reuse.sharing.busy):
            return True
        return self._producer is not None and self._producer.growing.busy

    @property
    def frees_blocks_soon(self) -> bool:
        return self._producer is not None and self._producer.growing.frees_blocks_soon

    def _schedules(self, scheduler: Any, *_: object, **__: object) -> None:
        """A pause ends only once no lease is left, and one that cannot grow would never end."""
        state = scheduler.pause_state.name
        if state != "UNPAUSED" and scheduler.kv_cache_manager is self._manager and self._producer:
            for request in self._producer.growing.requests():
                if state == "PAUSED_ALL" or request.status != RequestStatus.RUNNING:
                    self._producer.revoke(request)

    def _revoke(self, request: Request) -> None:
        if self._producer is not None:
            self._producer.revoke(request)

    def _fetching_for(self, request: Request) -> Fetching | None:
        if self._reuse is None or self._consumer.has_ticket(request):
            return None
        return self._reuse.fetching if self._reuse.covers(request) else None

    def _give_up(self, request: Request) -> None:
        self._consumer.give_up(request)
        if self._reuse is not None:
            self._reuse.fetching.give_up(request)
