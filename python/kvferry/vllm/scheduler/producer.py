"""The prefill scheduler's decisions: which requests get a ticket, and for how many tokens."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvferry.client import dispatch
from kvferry.client.ticket import Ticket, new_ticket
from kvferry.vllm.commands import Blocks, Command, Offer, Reject
from kvferry.vllm.groups import Caches
from kvferry.vllm.scheduler import media
from kvferry.vllm.scheduler.growing import Growing
from kvferry.vllm.scheduler.prompts import digest_of
from kvferry.vllm.scheduler.requests import Kin, asks_for, handoff_tokens, routers_id, stop_after
from kvferry.vllm.scheduler.stamps import travels

if TYPE_CHECKING:
    from vllm.v1.request import Request

# Nothing says when a prompt's last sample has finished, so the latest tickets are remembered.
_MAX_PARENTS = 4096


@dataclass
class _Handoff:
    tokens: int
    #: The ticket of a growing lease.
    derived: Ticket | None = None
    #: Whether the reply tells the router who answered, so that it may dispatch concurrently.
    invites: bool = False
    revoked: bool = False
    #: The last step that computed any of the request.
    written_in: int | None = None


class Producer:
    def __init__(
        self,
        caches: Caches,
        engine_id: str,
        addresses: Sequence[str],
        manager: Any,
        overlap: bool = True,
        leads_only_here: Callable[[str], bool] = lambda routers_id: True,
    ) -> None:
        """With ``overlap``, vllm-router is invited to dispatch concurrently.

        That is unless ``leads_only_here`` doubts the address that is in the router's request id.
        """
        self._caches = caches
        self._engine_id = engine_id
        self._addresses = addresses
        self._overlap = overlap
        self._leads_only_here = leads_only_here
        self._handoffs: dict[str, _Handoff] = {}
        #: The number of the latest step.
        self.steps = 0
        self._tickets: OrderedDict[str, Ticket] = OrderedDict()
        self._commands: list[Command] = []
        self.growing = Growing(caches, manager, len(addresses), self._commands)

    def arrive(self, request: Request) -> None:
        kin = Kin.of(request.request_id)
        if not asks_for(request, "do_remote_decode") or kin.prompt_index:
            return
        asked = dispatch.asked_id(request.kv_transfer_params)
        # The ticket is derived even with no invitation, since the router may have an earlier one.
        shared = asked or (routers_id(request) if self._overlap else None)
        tokens = handoff_tokens(request, self._caches)
        if request.abort_immediately and shared:
            ticket = new_ticket(self._engine_id, self._addresses, 1, derive_from=shared)
            self._commands.append(Reject(ticket))
        if not tokens or request.abort_immediately:
            return
        if not self._caches.keeps_every_token:
            stop_after(request, tokens)
        handoff = self._handoffs[request.request_id] = _Handoff(tokens)
        if shared is None:
            return
        handoff.invites = bool(asked) or self._leads_only_here(shared)
        handoff.derived = new_ticket(self._engine_id, self._addresses, tokens, derive_from=shared)
        if not kin.child:
            prompt = digest_of(request, tokens)
            self.growing.begin(request, handoff.derived, prompt, handoff.invites)
        if not travels(request):
            self.revoke(request)

    def revoke(self, request: Request) -> None:
        """Ends any growing lease of the request's. A decode that waits for it prefills instead."""
        if handoff := self._handoffs.get(request.request_id):
            handoff.revoked = True
            self.growing.revoke(request.request_id)

    def step(self, scheduled_tokens: Mapping[str, int], preempted: Iterable[str]) -> None:
        self.steps += 1
        for request_id in self._handoffs.keys() & scheduled_tokens.keys():
            self._handoffs[request_id].written_in = self.steps
        for request_id in self.growing.step(scheduled_tokens, preempted):
            self._handoffs[request_id].revoked = True

    def finish(
        self, request: Request, blocks: Blocks, *, completed: bool
    ) -> tuple[bool, Ticket | None]:
        """Whether vLLM must keep the request's blocks for a lease, and the ticket to return."""
        handoff = self._handoffs.pop(request.request_id, None)
        if handoff is None:
            return False, None
        tokens = handoff.tokens
        beyond = request.num_computed_tokens - tokens
        usable = completed and (beyond == 0 or (beyond > 0 and self._caches.keeps_every_token))
        usable &= travels(request)
        # A router that was not invited waits for this reply, and can still use an ordinary ticket.
        if handoff.derived is not None and (handoff.invites or not handoff.revoked):
            if not usable or handoff.revoked:
                self.growing.revoke(request.request_id)
                return False, None
            self.growing.finish(request.request_id, blocks, handoff.written_in)
            identity = dispatch.identity(self._engine_id, self._addresses)
            return False, handoff.derived | (identity if handoff.invites else {})
        kin = Kin.of(request.request_id)
        # The reply carries the ticket of whichever sample finishes last, so all return the same.
        if completed and kin.child is not None and kin.parent in self._tickets:
            return False, dict(self._tickets[kin.parent])
        if not usable:
            return False, None
        ticket = new_ticket(self._engine_id, self._addresses, tokens) | media.tell(request, tokens)
        if kin.child is not None:
            self._tickets[kin.parent] = ticket
            if len(self._tickets) > _MAX_PARENTS:
                self._tickets.popitem(last=False)
        lent, prompt = {"kvferry": ticket["kvferry"]}, digest_of(request, tokens)
        self._commands.append(
            Offer(request.request_id, lent, prompt, blocks, written_in=handoff.written_in)
        )
        # vLLM adds keys of its own to what it is given.
        return True, dict(ticket)

    def take_commands(self) -> list[Command]:
        commands = self._commands.copy()
        self._commands.clear()
        return commands
