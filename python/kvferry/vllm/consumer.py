"""The decode scheduler's decisions: which requests load, wait or are prefilled locally.

Every ticket that arrives is loaded or released once, by one of the requests that share it. A
request is asked about again after a failed load or a preemption, and is then prefilled locally.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

from kvferry import dispatch
from kvferry.params import is_bypassed
from kvferry.ticket import Ticket, ticket_id, ticket_tokens
from kvferry.vllm.commands import Blocks, Bypass, Cancel, Command, Hold, Load, Prompt, Release
from kvferry.vllm.groups import Caches
from kvferry.vllm.requests import Kin, asks_for, handoff_tokens, prompt_of

if TYPE_CHECKING:
    from vllm.v1.request import Request

_MAX_SEEN = 16384


class _Stage(Enum):
    ARRIVED = auto()
    HELD = auto()
    LOADING = auto()


@dataclass
class _Handoff:
    ticket: object
    prompt: Prompt
    stage: _Stage = _Stage.ARRIVED
    cached_tokens: int = 0


class Consumer:
    def __init__(self, caches: Caches) -> None:
        self._caches = caches
        self._handoffs: dict[str, _Handoff] = {}
        self._arrived: list[str] = []
        self._seen: OrderedDict[int, None] = OrderedDict()
        self._commands: list[Command] = []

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
        prompt = prompt_of(request, ticket_tokens(ticket) or 0)
        if bypassed:
            _mark_local(request)
            self._commands.append(Bypass(request.request_id, ticket, prompt))
        else:
            self._handoffs[request.request_id] = _Handoff(ticket, prompt)
            self._arrived.append(request.request_id)
        self._seen[hash(ticket_id(ticket))] = None
        if len(self._seen) > _MAX_SEEN:
            self._seen.popitem(last=False)

    def _ticket(self, request: Request) -> Ticket | None:
        """None if the dispatch is concurrent, and prefill hands nothing of this prompt over."""
        params = request.kv_transfer_params
        if "kvferry" not in params and dispatch.asked_id(params):
            tokens = handoff_tokens(request, self._caches)
            if not tokens:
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
            self._commands.append(Release(ticket, None))

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int | None:
        """None means to ask again later."""
        handoff = self._handoffs.get(request.request_id)
        if handoff is None:
            kin = Kin.of(request.request_id)
            # Once the first sample has loaded, the others find the prompt in the prefix cache.
            return None if kin.child and kin.first_child_id in self._handoffs else 0
        handoff.cached_tokens = cached_tokens
        length: int = request.num_prompt_tokens
        tokens = ticket_tokens(handoff.ticket)
        if tokens is None or tokens > length:
            # This load will fail with its cause, and only a load can bring the policy to bear.
            return length - cached_tokens
        if tokens > length - self._caches.tokens_left_to_decode:
            return 0
        # The last token of the prompt is computed here in any case.
        return tokens - cached_tokens if cached_tokens < min(tokens, length - 1) else 0

    def load(self, request: Request, blocks: Blocks) -> None:
        handoff = self._handoffs[request.request_id]
        handoff.stage = _Stage.LOADING
        _mark_local(request)
        self._commands.append(
            Load(request.request_id, handoff.ticket, handoff.prompt, blocks, handoff.cached_tokens)
        )

    def load_ended(self, request_id: str) -> None:
        self._handoffs.pop(request_id, None)

    def give_up(self, request: Request) -> None:
        """The request needs nothing from its ticket, or has ended."""
        handoff = self._handoffs.pop(request.request_id, None)
        if handoff is None:
            return
        _mark_local(request)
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


def _mark_local(request: Request) -> None:
    """vLLM reads this flag too. Siblings may share the dict, so it is replaced, not changed."""
    if asks_for(request, "do_remote_prefill"):
        request.kv_transfer_params = {**request.kv_transfer_params, "do_remote_prefill": False}
