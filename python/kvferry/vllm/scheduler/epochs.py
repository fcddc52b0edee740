"""The scheduler's half of the engine's identity: what each request's pages are computed with.

Whatever may have changed the weights or an adapter is settled with the workers before the next
step. A request that has no pages yet then moves on to the new epoch. One that is running has pages
of both, and exchanges none from then on.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from vllm.v1.request import Request, RequestStatus

from kvferry import lora
from kvferry.vllm.commands import Epoch
from kvferry.vllm.patches import Patch, Watch
from kvferry.vllm.scheduler import media
from kvferry.vllm.scheduler.stamps import Stamp, describe_adapter, put_stamp, stamp_of
from kvferry.vllm.settings import Settings
from kvferry.vllm.worker import identity

# From one of the first to one of the second, the weights are not fit to be read.
_BEGINS = ("start_weight_update", "start_draft_weight_update", "checkpoint_prepare")
_ENDS = ("finish_weight_update", "checkpoint_restore", "reload_weights")
# Calls of one method that follow each other so closely, as for each tensor, are one change.
_STREAK_SECONDS = 1.0
# Adapters that are remembered, by name and path.
_MAX_ADAPTERS = 1 << 16


class Epochs:
    def __init__(
        self,
        vllm_config: Any,
        settings: Settings,
        manager: Any,
        watch: Watch,
        left: Callable[[Request], None],
    ) -> None:
        """``manager`` is vLLM's KVCacheManager. ``left`` hears of a request whose epoch is over."""
        self._manager = manager
        self._left = left
        self._media_from_ticket = settings.media_from_ticket
        self._adapter_flags = _adapter_flags(vllm_config)
        self._core: Any = None
        #: Whether the workers must be asked, and whether the requests must be gone through.
        self._in_doubt = self._in_review = False
        #: The method that workers were last called with, and when that ended.
        self._last_call: tuple[object, float] = None, 0.0
        #: Whether calls have been made that are not settled, and whether an update has begun.
        self._is_mid_streak = self._is_mid_update = False
        self._first_version: str | None = None
        self._number = 0
        #: Empty for the identity that the engine started with.
        self._weights_tag = ""
        #: By id, what the workers last loaded. It is empty if that has no name.
        self._loaded: dict[int, str] = {}
        #: By what vLLM's cache knows an adapter by: its content, and how often that has changed.
        self._contents: dict[tuple[str, str], tuple[str, int]] = {}
        self._least_changes = 0

        watch.before(Patch.ADD_REQUEST, self._meets)
        watch.around(Patch.CALL_WORKERS, self._calls_workers)
        watch.around(Patch.SET_VERSION, self._sets_version)
        watch.before(Patch.ADD_LORA, self._doubts)
        watch.before(Patch.WAKE_ENGINE, self._doubts)
        watch.before(Patch.SCHEDULE, self._schedules)

    def arrive(self, request: Request) -> None:
        if self._in_doubt and self._core is not None and not self._core.is_scheduler_paused():
            self._settle()
        # The thread that made the request has read its adapter's files.
        put_stamp(request, self._stamp(request, stamp_of(request).on_disk))

    def doubt(self) -> None:
        """A worker has loaded something during a step, or on a thread of its own."""
        self._in_doubt = True

    def _meets(self, core: Any, *_: object, **__: object) -> bool:
        """Whether that core is this engine's. A process may have several."""
        if self._core is None and core.scheduler.kv_cache_manager is self._manager:
            self._core, self._first_version = core, core.get_weight_version()
        return core is self._core

    def _doubts(self, core: Any, *_: object, **__: object) -> None:
        self._in_doubt |= self._meets(core)

    def _calls_workers(self, call: Any, core: Any, method: object, *given: Any, **more: Any) -> Any:
        """Any method may write to the weights, as a trainer's extension or `apply_model` does."""
        if not self._meets(core):
            return call(core, method, *given, **more)
        last, last_ended = self._last_call
        goes_on = method == last and time.monotonic() - last_ended < _STREAK_SECONDS
        if self._is_mid_streak and not (goes_on or self._is_mid_update):
            self._settle()
        self._is_mid_update = method in _BEGINS or (self._is_mid_update and method not in _ENDS)
        self._in_doubt = self._is_mid_streak = True
        core.model_executor.collective_rpc(identity.expect_change)
        result = call(core, method, *given, **more)
        if method in _ENDS or not (goes_on or self._is_mid_update):
            self._settle()
        self._last_call = method, time.monotonic()
        return result

    def _sets_version(self, call: Any, core: Any, *given: Any, **more: Any) -> None:
        """A version names the edits that were made before it, and none that come after."""
        if self._meets(core) and self._in_doubt:
            self._settle()
        call(core, *given, **more)
        if core is self._core:
            self._settle()

    def _schedules(self, scheduler: Any, *_: object, **__: object) -> None:
        if (self._in_doubt or self._in_review) and scheduler.kv_cache_manager is self._manager:
            # A paused engine goes on stepping for its leases, and computes nothing new.
            waits = self._core is None or (self._is_mid_update and self._core.is_scheduler_paused())
            if self._in_doubt and not waits:
                self._settle()
            if self._in_review:
                self._review(scheduler)

    def _settle(self) -> None:
        executor, self._in_doubt = self._core.model_executor, True
        answers = executor.collective_rpc(identity.read)
        if None in answers:
            return
        self._in_doubt = self._is_mid_streak = False
        loaded: dict[int, str] = {}
        for number, name in (one for _, adapters in answers for one in adapters.items()):
            loaded[number] = name if loaded.get(number, name) == name else ""
        self._in_review |= loaded != self._loaded
        self._loaded = loaded
        version = self._core.get_weight_version()
        given = [part for part, _ in answers], None if version == self._first_version else version
        if renamed := executor.collective_rpc(identity.adopt, args=given)[0]:
            self._number += 1
            # With its number, since a running request leaves blocks of two epochs in the cache.
            self._weights_tag, self._in_review = f"{self._number} {renamed}", True

    def _review(self, scheduler: Any) -> None:
        self._in_review = False
        for request in list(scheduler.requests.values()):
            old, adapter = stamp_of(request), request.lora_request
            if request.is_finished() or old.is_mixed:
                continue
            new = self._stamp(request, adapter and lora.name_adapter(adapter.lora_path))
            if (new.epoch, new.tag) == (old.epoch, old.tag):
                continue
            self._left(request)
            if request.status == RequestStatus.RUNNING or (
                request.resumable and request.num_computed_tokens
            ):
                old.is_mixed = True
            elif (
                request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
                and request.request_id not in scheduler.finished_recving_kv_req_ids
            ):
                # Its blocks are lent until its load has ended.
                self._in_review = True
            else:
                if request.num_computed_tokens:
                    request.num_computed_tokens = 0
                    self._manager.free(request)
                put_stamp(request, new)

    def _stamp(self, request: Request, on_disk: str | None) -> Stamp:
        adapter, tag = request.lora_request, self._weights_tag
        if self._media_from_ticket and not request.mm_features and (told := media.told(request)):
            # vLLM's cache would take two prompts that differ only in their images for the same.
            tag += f" {told}"
        if adapter is None:
            return Stamp(Epoch(self._number), tag)
        loaded = self._loaded.get(adapter.lora_int_id)
        # vLLM reads the files unless it has the adapter already, and may drop that at any time.
        is_read = on_disk and (loaded is None or adapter.load_inplace)
        name = on_disk if is_read else loaded
        is_sure = bool(name) and on_disk in (None, name)
        content = str(name) if is_sure else f"{name} or {on_disk}"
        tag += self._adapter_tag((adapter.lora_name, adapter.lora_path), content)
        return Stamp(
            Epoch(self._number, adapter.lora_int_id, name or ""),
            tag,
            on_disk,
            adapter=describe_adapter(adapter, on_disk or name) + self._adapter_flags,
            is_sure=is_sure,
        )

    def _adapter_tag(self, key: tuple[str, str], content: str) -> str:
        known, changes = self._contents.pop(key, (content, self._least_changes))
        changes += known != content
        self._contents[key] = content, changes
        if len(self._contents) > _MAX_ADAPTERS:
            # If the one that is forgotten comes back, it must meet none of its old blocks.
            _, most = self._contents.pop(next(iter(self._contents)))
            self._least_changes = max(self._least_changes, most + 1)
        return f" {changes} {content}" if changes else ""


def _adapter_flags(vllm_config: Any) -> str:
    """What makes this engine apply an adapter otherwise than by default."""
    config = vllm_config.lora_config
    if config is None:
        return ""
    flags = {
        "dtype": config.lora_dtype != vllm_config.model_config.dtype and config.lora_dtype,
        "modules": sorted(config.target_modules or ()),
        "encoders": config.enable_tower_connector_lora,
    }
    return "".join(f", {name} {value}" for name, value in flags.items() if value)
