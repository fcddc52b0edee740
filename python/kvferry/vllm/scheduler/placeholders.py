"""Keeps an engine that was not given a prompt's media from computing their placeholders.

Such a request can only start from pages that were loaded or cached. If those are not to be had, as
after a broken load or a preemption, it fails under either policy.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from kvferry.vllm.patches import Patch, Watch
from kvferry.vllm.scheduler import media
from kvferry.vllm.scheduler.requests import Kin, takes_no_load

if TYPE_CHECKING:
    from vllm.v1.request import Request

logger = logging.getLogger("vllm.kvferry")


class Placeholders:
    def __init__(self, manager: Any, watch: Watch) -> None:
        """``manager`` is vLLM's KVCacheManager."""
        self._manager = manager
        #: By request id, the request and the first position that can be computed here.
        self._lacking: dict[str, tuple[Request, int]] = {}
        self._refused: set[str] = set()
        watch.after(Patch.SCHEDULE, self._scheduled)

    def arrive(self, request: Request) -> None:
        # A ticket describes only the first of a list of prompts.
        if not Kin.of(request.request_id).prompt_index and (end := media.missing_until(request)):
            self._lacking[request.request_id] = request, end

    def allow(self, request: Request, cached_tokens: int, tokens_to_load: int | None) -> int | None:
        """Passes on ``tokens_to_load``, or gives None to keep the request from being scheduled."""
        if request.request_id not in self._lacking:
            return tokens_to_load
        if request.request_id in self._refused:
            # With asynchronous scheduling, vLLM asks once more before it ends the request.
            return None
        if takes_no_load(request):
            tokens_to_load = 0
        if tokens_to_load is None:
            return None
        start = min(cached_tokens + tokens_to_load, request.num_tokens - 1)
        if start >= self._lacking[request.request_id][1]:
            return tokens_to_load
        self._refuse(request)
        return None

    def _refuse(self, request: Request) -> None:
        logger.error(
            "kvferry: %r fails, since its media's pages are neither loaded nor cached, and this "
            "engine was not given the media; send it through prefill again, or to an engine that "
            "takes media if it asks for prompt logprobs",
            request.request_id,
        )
        # Each of these would make vLLM disregard the refusal: the first in 0.32, the others later.
        request.skip_reading_prefix_cache = request.has_failed_kv_load = False
        request.prefix_cache_hit_limit = None
        self._refused.add(request.request_id)

    def load_ended(self, request_id: str) -> None:
        """vLLM asks about a request again only if it has no tokens, so too few are dropped."""
        request, end = self._lacking.get(request_id, (None, 0))
        if request is not None and 0 < request.num_computed_tokens < end:
            request.num_computed_tokens = 0
            self._manager.free(request)

    def finish(self, request: Request) -> None:
        self._lacking.pop(request.request_id, None)
        self._refused.discard(request.request_id)

    def _scheduled(self, _output: object, scheduler: Any, *_: object) -> None:
        if scheduler.kv_cache_manager is self._manager:
            # vLLM ends these with an error, as it takes the step's output.
            scheduler.encoder_cache_mismatch_reqs |= self._refused
