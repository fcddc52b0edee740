"""Every place where the plugin meets SGLang, through its registry of hooks."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sglang.srt.disaggregation.kv_events import EventPublisherFactory
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from kvferry.sglang import directory, events, internals, loaded, polls, versions
from kvferry.sglang.attach import Attached, attach_plain, attach_queue
from kvferry.sglang.manager import Manager
from kvferry.sglang.parking import Parking
from kvferry.sglang.receiver import Receiver
from kvferry.sglang.reuse import Reuse
from kvferry.sglang.sender import Sender
from kvferry.sglang.settings import Settings, read_settings, refuse_unsupported, reuses
from kvferry.sglang.updates import Updates

_CLASSES = {"sender": Sender, "receiver": Receiver, "bootstrap_server": directory.Server}

# The requests that may write to weights, as methods of the scheduler's weight updater.
_UPDATES = (
    "begin_weight_update",
    "end_weight_update",
    "update_weights_from_disk",
    "update_weights_from_distributed",
    "update_weights_from_ipc",
    "update_weights_from_tensor",
    *(["plugin_weight_update"] if versions.UPDATES_BY_PLUGIN else []),
)
_READERS = ("safetensors", "fastsafetensors", "buffered_multi_thread_safetensors")

Original = Callable[..., Any]


@dataclass
class _Process:
    """What the hooks in a scheduler's process share."""

    settings: Settings
    parking: Parking = field(default_factory=Parking)
    models: loaded.Loaded = field(default_factory=loaded.Loaded)
    #: Set before the scheduler takes its first request.
    updates: Updates = field(init=False)
    reuse: Reuse | None = None


def install() -> None:
    process = _Process(settings := read_settings(os.environ))
    models = process.models
    scheduler, loader = "managers.scheduler.Scheduler", "model_loader.loader"
    updater = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    writer = "model_executor.model_runner_components.weight_updater.WeightUpdater"
    offloader = "disaggregation.decode_kvcache_offload_manager.DecodeKVCacheOffloadManager"
    prefill, decode = "disaggregation.prefill", "disaggregation.decode"
    hooks: dict[str, Callable[..., Any]] = {
        f"{scheduler}.__init__": partial(_start, process),
        "disaggregation.utils.get_kv_class": _choose_class,
        f"{prefill}.PrefillBootstrapQueue._init_kv_manager": partial(_attach, process),
        f"{decode}.DecodePreallocQueue._init_kv_manager": partial(_attach, process),
        f"{prefill}.PrefillBootstrapQueue.create_sender": _create_sender,
        f"{decode}.DecodePreallocQueue._create_receiver_and_enqueue": _create_receiver,
        "disaggregation.utils._all_reduce_polls": polls.agree,
        "mem_cache.common.release_kv_cache": partial(_release, process),
        f"{scheduler}.process_batch_result": partial(_then_flush, process),
        f"{scheduler}.on_idle": partial(_then_flush, process),
        # What is loaded.
        "model_executor.model_runner.ModelRunner.load_model": models.load_model,
        f"{loader}._initialize_model": models.build,
        f"{loader}.DefaultModelLoader._get_weights_iterator": models.open,
        **{f"model_loader.weight_utils.{one}_weights_iterator": models.read for one in _READERS},
        "lora.lora.LoRAAdapter._process_weight": loaded.load_adapter_tensor,
        # What changes it.
        **{f"{updater}.{one}": partial(_update, process) for one in _UPDATES},
        f"{writer}.update_weights_from_tensor": partial(_write, process),
        f"{updater}.check_weights": partial(_check_weights, process),
        f"{scheduler}.handle_rpc_request": partial(_call, process),
        f"{scheduler}.handle_update_weight_version": partial(_set_version, process),
        # What keeps older pages apart.
        f"{scheduler}._maybe_namespace_elastic_radix_cache": partial(_stamp, process),
        f"{offloader}.offload_kv_cache": partial(_offload, process),
    }
    if versions.FIRST_STAGE_DECIDES:
        mixin = f"{prefill}.SchedulerDisaggregationPrefillMixin"
        hooks[f"{mixin}.process_disagg_prefill_transfer_queue"] = _report_to_first_stage
    if versions.LINKS:
        cache = "mem_cache.unified_radix_cache.UnifiedRadixCache"
        linked = "mem_cache.unified_cache.unified_cache_linker.UnifiedCacheLinkerWrapper"
        hooks[f"{cache}._checkpoint_into_tree"] = partial(_then_share, process)
        hooks[f"{linked}.prefetch"] = partial(_prefetch, process)
    for target in hooks:
        # SGLang only logs a hook that it cannot apply, and no request is safe without them all.
        pkgutil.resolve_name(f"sglang.srt.{target}")
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
    EventPublisherFactory.register_publisher("kvferry", partial(events.Publisher, settings.socket))


def _start(process: _Process, original: Original, scheduler: Any, *args: Any, **more: Any) -> None:
    with internals():
        refuse_unsupported(options := versions.server_options(), os.environ)
    original(scheduler, *args, **more)
    if options["disaggregation_mode"] == "null":
        with internals():
            attached = attach_plain(scheduler, process.settings, process.models.models)
            _take(process, scheduler, attached)


def _take(process: _Process, scheduler: Any, attached: Attached) -> None:
    process.updates = attached.updates
    if reuses(versions.server_options()):
        from kvferry.sglang.linker import Linker

        Linker.reuse = process.reuse = Reuse(
            attached.rank,
            attached.layout,
            scheduler.tree_cache,
            attached.updates.epochs,
            attached.fence,
            process.settings.reuse_min_tokens,
        )


def _prefetch(process: _Process, original: Original, linked: Any, req: Any) -> None:
    if process.reuse is not None:
        process.reuse.asking = req
    original(linked, req)


def _then_share(
    process: _Process, original: Original, cache: Any, req: Any, *, up_to: int, **options: Any
) -> None:
    """The chunks of a prompt are shared with its last."""
    original(cache, req, up_to=up_to, **options)
    if (
        process.reuse is not None
        and cache.linker is not None
        and up_to >= len(req.origin_input_ids)
    ):
        process.reuse.share(req)


def _choose_class(original: Original, transfer_backend: Any, class_type: Any) -> Any:
    """Warm-ups and health checks keep SGLang's fake backend."""
    if transfer_backend.value == "nixl" and class_type.value in _CLASSES:
        return _CLASSES[class_type.value]
    return original(transfer_backend, class_type)


def _attach(process: _Process, _original: Original, queue: Any) -> Manager:
    with internals():
        process.parking.scheduler = queue.scheduler
        attached, manager = attach_queue(queue, process.settings, process.models.models)
        _take(process, queue.scheduler, attached)
        return manager


def _update(process: _Process, original: Original, updater: Any, request: Any) -> Any:
    with process.updates.changing(is_update=True):
        return original(updater, request)


def _check_weights(process: _Process, original: Original, updater: Any, request: Any) -> Any:
    """One of its actions fills the weights with noise."""
    handle = _update if request.action == "reset_tensors" else _call
    return handle(process, original, updater, request)


def _call(process: _Process, original: Original, handler: Any, request: Any) -> Any:
    with process.updates.changing(is_update=False):
        return original(handler, request)


def _write(
    process: _Process,
    original: Original,
    writer: Any,
    named_tensors: Any,
    load_format: str | None = None,
) -> Any:
    """A direct or a custom loader writes what it likes, and maybe among tensors that are seen."""
    if load_format not in (None, "flattened_bucket"):
        process.updates.edited(writer.get_model())
    return original(writer, named_tensors, load_format)


def _set_version(process: _Process, original: Original, scheduler: Any, request: Any) -> Any:
    answer = original(scheduler, request)
    process.updates.version_changed()
    return answer


def _stamp(process: _Process, original: Original, scheduler: Any, req: Any) -> None:
    process.updates.epochs.stamp(req)
    original(scheduler, req)


def _release(process: _Process, free: Original, req: Any, *args: Any, **options: Any) -> None:
    """Pages that two sets of weights have computed belong in no cache."""
    # SGLang may run requests of its own before it attaches.
    if hasattr(process, "updates") and process.updates.epochs.spans_a_change(req):
        req.skip_radix_cache_insert = True
    process.parking.release(free, req, *args, **options)


def _offload(process: _Process, original: Original, offloader: Any, req: Any) -> Any:
    return not process.updates.epochs.spans_a_change(req) and original(offloader, req)


def _create_sender(original: Original, queue: Any, req: Any, *args: Any, **options: Any) -> Any:
    """SGLang tells a sender or a receiver only the room, but a ticket needs the prompt."""
    created = original(queue, req, *args, **options)
    if created is not False and isinstance(req.disagg_kv_sender, Sender):
        req.disagg_kv_sender.begin(req)
    return created


def _create_receiver(original: Original, *args: Any, **options: Any) -> Any:
    queued = original(*args, **options)
    if isinstance(queued.kv_receiver, Receiver):
        queued.kv_receiver.begin(queued.req, queued.is_rebootstrap)
    return queued


def _report_to_first_stage(original: Original, scheduler: Any) -> Any:
    """SGLang polls no later stage's senders, which need it to renew and to report their leases."""
    if scheduler.disagg_prefill_bootstrap_queue.kv_manager.stages is not None:
        for req in (*scheduler.waiting_queue, *scheduler.disagg_prefill_transfer_queue):
            if isinstance(req.disagg_kv_sender, Sender):
                req.disagg_kv_sender.report()
    return original(scheduler)


def _then_flush(
    process: _Process, original: Original, scheduler: Any, *args: Any, **options: Any
) -> Any:
    result = original(scheduler, *args, **options)
    events.flush(scheduler)
    if process.reuse is not None:
        process.reuse.rank.send_shares()
    return result
