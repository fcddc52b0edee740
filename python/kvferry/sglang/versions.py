"""All that differs between the versions of SGLang that the plugin serves.

Each difference is found by looking, not by number, so that the releases in between work too.
"""

from __future__ import annotations

import importlib.util
import re
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.arg_groups.arg_utils import record_fields
from sglang.srt.disaggregation import utils
from sglang.srt.managers import disagg_service, io_struct
from sglang.srt.server_args import ServerArgs

import sglang
from kvferry.sglang import TESTED
from kvferry.sglang.log import logger

#: From 1.0 on, the first pipeline stage decides for all of them when a transfer has ended.
FIRST_STAGE_DECIDES = hasattr(utils, "poll_and_all_reduce_transfer_release_pp")
#: From 1.0 on, a platform may bring its own way to update weights.
UPDATES_BY_PLUGIN = hasattr(io_struct, "PluginWeightUpdateReqInput")
#: From 0.5.23 on, the Rust server leaves the bootstrap port to a backend that has its own server.
RUST_SERVER_YIELDS_BOOTSTRAP = hasattr(disagg_service, "start_disagg_service_for_rust_server")
#: From 1.0 on, the radix cache has all that reuse needs of its linker.
LINKS = bool(importlib.util.find_spec("sglang.srt.mem_cache.unified_cache.linker_attachment"))
#: What the older versions do, where they lack the setting.
_LATER_OPTIONS = {
    "disaggregation_decode_allocation_policy": "early",
    "enable_kv_cache_sharding": False,
    "attn_dp_size": 1,
}
_SEND_EVENTS = ("_early_send_wait_event", "_next_send_wait_event")
_HOST_RECEIVE = "disaggregation_decode_host_receive_threshold"


def warn_if_untested() -> None:
    oldest, *_, newest = TESTED
    if not _numbers(oldest) <= _numbers(sglang.__version__) <= _numbers(newest):
        logger.warning(
            "kvferry: SGLang %s is outside the tested range, %s to %s",
            sglang.__version__,
            oldest,
            newest,
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)[:3]]


def server_options(given: dict[str, Any] | None = None) -> dict[str, Any]:
    """The server's resolved arguments, with the names and meanings of the newest version."""
    if given is None:
        given = runtime_context.get_context().resolved_server_args_dict()
    options = _LATER_OPTIONS | given
    # In 0.5.21 it is 0 that turns this off.
    if any(f.name == _HOST_RECEIVE and f.default == 0 for f in record_fields(ServerArgs)):
        options[_HOST_RECEIVE] = 0 if given[_HOST_RECEIVE] else 1
    return options


def overlaps(scheduler: Any) -> bool:
    """Whether the scheduler launches a pass before it has the result of the last."""
    if hasattr(scheduler, "enable_overlap"):
        return bool(scheduler.enable_overlap)
    return bool(runtime_context.get_schedule().launches_before_result)


def event_publisher(scheduler: Any) -> Any:
    if not hasattr(scheduler, "kv_events_publisher"):
        # 0.5.21 makes it later than a rank attaches, and must then not make a second.
        scheduler.init_kv_events_publisher()
        scheduler.init_kv_events_publisher = lambda: None
    return scheduler.kv_events_publisher.kv_event_publisher


def shares_prefixes(tree_cache: Any) -> bool:
    if hasattr(tree_cache, "supports_prefix_sharing"):
        return bool(tree_cache.supports_prefix_sharing())
    return not (tree_cache.is_chunk_cache() or tree_cache.disable)


def window_tokens(scheduler: Any) -> int:
    """How much of a prompt's end the windows keep. From 1.0 on, a drafter may widen it."""
    if not importlib.util.find_spec("sglang.srt.mem_cache.static_kv_storage"):
        return scheduler.sliding_window_size or 0
    from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

    storage = kv_storage_of(scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator)
    return int(max(storage.retained_window_lengths().values(), default=0))


def drafts_in_rings(queue: Any) -> bool:
    """Whether the drafter keeps a ring for each request, as some may from 1.0 on."""
    ring = getattr(queue, "draft_kv_ring", None) or getattr(queue, "corrector_context", None)
    asked = getattr(runtime_context.get_spec(), "speculative_dflash_draft_kv_ring", False)
    return bool(ring or asked or getattr(queue, "corrector_on_wire", False))


def kv_rank(projection: Any) -> int:
    """This rank's place among those that share the keys and values of a ``QKVParallelLinear``."""
    if hasattr(projection, "kv_tp_group"):
        return int(projection.kv_tp_group.rank_in_group) if projection.kv_tp_group else 0
    return int(projection.kv_tp_rank)


def take_send_event(sender: Any) -> Any:
    """The event that SGLang leaves on a sender whose next pages a pass may still be writing."""
    left = [vars(sender).pop(name, None) for name in _SEND_EVENTS]
    return next((event for event in left if event is not None), None)


def queue_transfer(scheduler: Any, req: Any) -> None:
    """Adds a copy of a request to prefill's queue of transfers."""
    if hasattr(scheduler, "disagg_prefill_inflight_queue"):
        scheduler.disagg_prefill_inflight_queue.append(req)
        return
    from sglang.srt.managers.scheduler_components.request_list import move

    req.owner_list = req.exit_via = None
    move([req], scheduler.disagg_prefill_transfer_queue)
