"""The decode scheduler's decisions: which requests load, wait or are prefilled locally.

Every ticket that arrives is loaded or released once, by one of the requests that share it. A
request is asked about again after a failed load or a preemption, and is then prefilled locally.
"""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from kvferry.client import dispatch
from kvferry.client.ticket import Ticket, ticket_id, ticket_tokens
from kvferry.params import is_bypassed
from kvferry.vllm.commands import (
    Blocks,
    Bypass,
    Cancel,
    Command,
    Hold,
    Load,
    Prompt,
    Reject,
    Release,
    Unused,
)
from kvferry.vllm.groups import Caches
from kvferry.vllm.scheduler import media
from kvferry.vllm.scheduler.prompts import digest_of, read_prompt
from kvferry.vllm.scheduler.requests import Kin, asks_for, handoff_tokens, routers_id, wind_back
from kvferry.vllm.scheduler.stamps import travels

if TYPE_CHECKING:
    from vllm.v1.request import Request

    from kvferry.vllm.scheduler.reuse import Reuse

logger = logging.getLogger("vllm.kvferry")

_MAX_SEEN = 16384


class _Stage(Enum):
    ARRIVED = auto()
    HELD = auto()
    LOADING = auto()


@dataclass
class _Handoff:
    request: Request
    ticket: object
    prompt: Prompt
    guessed: bool
    #: How many tokens the request may start from, once its load has ended.
    usable: int
    stage: _Stage = _Stage.ARRIVED
    cached_tokens: int = 0
    #: The least that any worker has, of a load that ended short and is not to fail its request.
    kept: int | None = None


class Consumer:
    def __init__(
        self,
        caches: Caches,
        manager: Any = None,
        media_from_ticket: bool = False,
        reuse: Reuse | None = None,
    ) -> None:
        """``manager`` is vLLM's KVCacheManager."""
        self._caches = caches
        self._manager = manager
        self._media_from_ticket = media_from_ticket
        self._handoffs: dict[str, _Handoff] = {}
        self._arrived: list[str] = []
        self._seen: OrderedDict[int, None] = OrderedDict()
        self._commands: list[Command] = []
        self._reuse = reuse

    def has_ticket(self, request: Request) -> bool:
        """Whether the request's ticket is yet to be used."""
        return request.request_id in self._handoffs

    def arrive(self, request: Request) -> None:
        bypassed = is_bypassed(request.sampling_params)
        has_ticket = asks_for(request, "do_remote_prefill")
        if not has_ticket and not bypassed:
            return
        ticket = self._ticket(request) if has_ticket else None
        if request.abort_immediately:
            self._rejected(ticket)
            return
        kin = Kin.of(request.request_id)
        if kin.child or kin.prompt_index or (ticket is None and not bypassed):
            _mark_local(request)
            return
        read_prompt(request, media.told(request) if self._media_from_ticket else None)
        prompt = digest_of(request, ticket_tokens(ticket) or 0)
        if bypassed:
            _mark_local(request)
            self._commands.append(Bypass(request.request_id, ticket, prompt))
        else:
            guessed = "kvferry" not in request.kv_transfer_params
            handoff = _Handoff(request, ticket, prompt, guessed, request.num_prompt_tokens)
            self._handoffs[request.request_id] = handoff
            self._arrived.append(request.request_id)
        self._seen[hash(ticket_id(ticket))] = None
        if len(self._seen) > _MAX_SEEN:
            self._seen.popitem(last=False)

    def _ticket(self, request: Request) -> Ticket | None:
        """None if prefill hands nothing of this prompt over, so that no ticket is to be had."""
        params = request.kv_transfer_params
        if "kvferry" not in params:
            # A rejected request's stand-in has a prompt of its own, and only the id matters.
            tokens = 1 if request.abort_immediately else handoff_tokens(request, self._caches)
            if not tokens:
                return None
            if asked := dispatch.asked_id(params):
                if not (request.abort_immediately or _prefill_knows(asked, request)):
                    return None
                params = dispatch.derived_ticket(params, tokens) or params
        # Routers put other things beside the ticket, even the whole prompt.
        return {"kvferry": params.get("kvferry")}

    def _rejected(self, ticket: object) -> None:
        """vLLM sends a stand-in, without the prompt, for each request that ends in an error.

        If the request itself came here too, it has dealt with the ticket, which may be another's.
        """
        key = hash(ticket_id(ticket))
        if key in self._seen:
            del self._seen[key]
        elif ticket is not None:
            self._commands.append(Reject(ticket))

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int | None:
        """None means to ask again later."""
        handoff = self._handoffs.get(request.request_id)
        if handoff is None:
            kin = Kin.of(request.request_id)
            # Once the first sample has loaded, the others find the prompt in the prefix cache.
            return None if kin.child and kin.first_child_id in self._handoffs else 0
        handoff.cached_tokens = cached_tokens
        if not travels(request):
            return 0
        length: int = request.num_prompt_tokens
        tokens = ticket_tokens(handoff.ticket)
        if tokens is None or tokens > length:
            # This load will fail with its cause, and only a load can bring the policy to bear.
            return length - cached_tokens
        handoff.usable = min(tokens, max(0, length - self._caches.tokens_left_to_decode))
        if handoff.usable < tokens and not self._caches.keeps_every_token:
            # A window or a state cannot be wound back.
            handoff.usable = 0
        if not self._caches.can_continue(cached_tokens, tokens):
            # Less than a window is left to compute, and vLLM replays the rest of the window.
            return 0
        # A ticket loads whole, and the last token of the prompt is computed here in any case.
        return tokens - cached_tokens if cached_tokens < min(handoff.usable, length - 1) else 0

    def load(self, request: Request, blocks: Blocks) -> None:
        handoff = self._handoffs[request.request_id]
        handoff.stage = _Stage.LOADING
        _mark_local(request)
        self._count_unused(handoff)
        ticket, cached = handoff.ticket, handoff.cached_tokens
        tokens = len(handoff.prompt.token_ids)
        retry = self._reuse.prefix_for_retry(request, tokens) if self._reuse else None
        prompt = digest_of(request, tokens)
        self._commands.append(
            Load(request.request_id, ticket, prompt, blocks, cached, handoff.guessed, retry)
        )

    def reported(self, valid_tokens: Iterable[tuple[str, int]]) -> None:
        """A worker has only so much of each of these loads, and has told vLLM of no failure."""
        for request_id, tokens in valid_tokens:
            if handoff := self._handoffs.get(request_id):
                handoff.kept = tokens if handoff.kept is None else min(handoff.kept, tokens)

    def load_ended(self, request_id: str) -> None:
        """Call once every worker has reported, before vLLM caches what it takes to be loaded."""
        handoff = self._handoffs.pop(request_id, None)
        if handoff is None:
            return
        if handoff.kept is not None:
            wind_back(handoff.request, handoff.kept, self._caches, self._manager)
        if handoff.request.num_computed_tokens > handoff.usable:
            handoff.request.num_computed_tokens = handoff.usable
            if not handoff.usable:
                self._manager.free(handoff.request)

    def _count_unused(self, handoff: _Handoff) -> None:
        tokens = ticket_tokens(handoff.ticket) or 0
        unused = tokens - max(handoff.usable, handoff.cached_tokens)
        if unused > 0 and tokens <= handoff.request.num_prompt_tokens:
            self._commands.append(Unused(handoff.request.request_id, tokens, unused))

    def give_up(self, request: Request) -> None:
        """The request needs nothing from its ticket, or has ended."""
        handoff = self._handoffs.pop(request.request_id, None)
        if handoff is None:
            return
        _mark_local(request)
        if handoff.stage is not _Stage.LOADING:
            self._count_unused(handoff)
        if handoff.stage is _Stage.ARRIVED:
            self._commands.append(Release(handoff.ticket, handoff.prompt))
        else:
            self._commands.append(Cancel(request.request_id))

    def take_commands(self) -> list[Command]:
        """Called after each round of scheduling, so that only requests left queuing are held."""
        for request_id in self._arrived:
            handoff = self._handoffs.get(request_id)
            if handoff is not None and handoff.stage is _Stage.ARRIVED:
                handoff.stage = _Stage.HELD
                self._commands.append(Hold(request_id, handoff.ticket, handoff.prompt))
        self._arrived.clear()
        commands, self._commands = self._commands, []
        return commands


def _prefill_knows(asked: str, request: Request) -> bool:
    """Prefill has vllm-router's id only as decode's own route has it, from a header."""
    if dispatch.routers_id(asked) in (None, routers_id(request)):
        return True
    logger.warning(
        "kvferry: %r is prefilled here, since its route does not pass the router's id on to "
        'prefill; to hand such requests off, set "overlap": false there, and restart the router',
        request.request_id,
    )
    return False


def _mark_local(request: Request) -> None:
    """vLLM reads this flag too. Siblings may share the dict, so it is replaced, not changed."""
    if asks_for(request, "do_remote_prefill"):
        request.kv_transfer_params = {**request.kv_transfer_params, "do_remote_prefill": False}
