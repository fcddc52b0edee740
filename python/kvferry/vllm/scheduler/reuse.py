"""The scheduler's half of reuse: which engines and requests take part, and what is heard when."""

from __future__ import annotations

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from kvferry.client.errors import Error
from kvferry.client.finder import Finder
from kvferry.vllm import patches
from kvferry.vllm.commands import FullPrompt
from kvferry.vllm.groups import Caches
from kvferry.vllm.patches import Patch, Watch
from kvferry.vllm.scheduler import media
from kvferry.vllm.scheduler.fetching import Fetching
from kvferry.vllm.scheduler.prompts import name_of
from kvferry.vllm.scheduler.requests import asks_for
from kvferry.vllm.scheduler.sharing import Sharing
from kvferry.vllm.scheduler.stamps import travels
from kvferry.vllm.settings import Settings
from kvferry.vllm.worker.shares import unshare_all

if TYPE_CHECKING:
    from vllm.v1.request import Request

# These leave gaps in a request's blocks, or keep some for all requests.
_REFUSED = ("RSWA", "SinkFullAttention", "DFlash")


def refuse_unsupported(vllm_config: Any, caches: Caches) -> None:
    remedy = 'remove "reuse" from kv_connector_extra_config'
    for group in caches.groups:
        if group.vllm_kind.startswith(_REFUSED):
            raise Error(
                "reuse serves attention, windows and states, but this model's cache group "
                f"{group.index} is a {group.vllm_kind}; {remedy}"
            )
    if len(caches.groups) < caches.total_groups:
        raise Error(f"reuse needs every cache group, but vLLM transfers only some; {remedy}")
    if getattr(vllm_config.model_config, "is_diffusion", False):
        raise Error(f"a diffusion model rewrites the pages of tokens that it has made; {remedy}")
    if not vllm_config.cache_config.enable_prefix_caching:
        raise Error(f"reuse shares the prefix cache; pass --enable-prefix-caching, or {remedy}")
    patches.require(patches.Need.REUSE)


class Reuse:
    def __init__(
        self, settings: Settings, engine_id: str, caches: Caches, manager: Any, watch: Watch
    ) -> None:
        """``manager`` is vLLM's KVCacheManager."""
        self._retries = caches.keeps_every_token
        self._lookahead = caches.lookahead_tokens
        self._media_from_ticket = settings.media_from_ticket
        self._manager = manager
        self._finder = Finder(settings.socket, engine_id)
        self.sharing = Sharing(caches, manager, watch, settings.events is not None)
        self.fetching = Fetching(caches, manager, self._finder, settings.reuse_min_tokens)
        # A request is made on another thread, during the step before its first. A lookup that
        # starts there has its answer in time, where a later one would cost the request a step.
        watch.after(Patch.MAKE_REQUEST, self._made)
        watch.after(Patch.RESET_ENGINE, self._was_reset)
        self._sleeps_begun = 0
        watch.around(Patch.SLEEP_ENGINE, self._sleeps)

    def covers(self, request: Request) -> bool:
        # A streaming session drops tokens that it has made. Dynamo's decode has no real media.
        unnamed = self._media_from_ticket and asks_for(request, media.TOLD)
        return travels(request) and not (request.resumable or unnamed)

    def prefix_for_retry(self, request: Request, tokens: int) -> FullPrompt | None:
        """What to fetch if a ticket of so many tokens is spent."""
        if not (self._retries and self.covers(request)):
            return None
        known = max(0, request.num_tokens - self._lookahead)
        return name_of(request, 0, min(tokens, known), self._lookahead)

    def reset(self) -> None:
        """vLLM has passed a reset on to its connector."""
        self.sharing.evict_all(clears_cache=not self._sleeps_begun)

    def close(self) -> None:
        self._finder.close()

    def _made(self, made: tuple[Request, int], core: Any, *_: object) -> None:
        request = made[0]
        if self._runs(core) and self.covers(request) and not asks_for(request, "do_remote_prefill"):
            self.fetching.look(request)

    def _was_reset(self, _succeeded: bool, core: Any, *_: object) -> None:
        """vLLM resets as it pauses or goes to sleep, and must then have no step left to take."""
        if self._runs(core) and (reset := self.sharing.take_reset()):
            core.model_executor.collective_rpc(unshare_all, args=(reset.clears_cache,))

    def _sleeps(self, sleep: Any, core: Any, *given: Any, **more: Any) -> Any:
        """An engine with requests left returns a future, and resets when those have ended."""

        def end(*_: object) -> None:
            self._sleeps_begun -= 1

        if not self._runs(core):
            return sleep(core, *given, **more)
        self._sleeps_begun += 1
        result = None
        try:
            result = sleep(core, *given, **more)
        finally:
            if isinstance(result, Future):
                result.add_done_callback(end)
            else:
                end()
        return result

    def _runs(self, core: Any) -> bool:
        return core.scheduler.kv_cache_manager is self._manager
