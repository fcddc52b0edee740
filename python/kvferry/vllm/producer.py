"""The prefill scheduler's decisions: which requests get a ticket, and for how many tokens."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kvferry import dispatch
from kvferry.ticket import Ticket, new_ticket
from kvferry.vllm.commands import Blocks, Command, Offer
from kvferry.vllm.groups import Caches
from kvferry.vllm.growing import Growing
from kvferry.vllm.requests import Kin, asks_for, handoff_tokens, prompt_of, stop_after

if TYPE_CHECKING:
    from vllm.v1.request import Request

# Nothing says when a prompt's last sample has finished, so the latest tickets are remembered.
_MAX_PARENTS = 4096


class Producer:
    def __init__(
        self,
        caches: Caches,
        engine_id: str,
        addresses: Sequence[str],
        manager: Any,
        overlap: bool = True,
    ) -> None:
        """With ``overlap``, vllm-router is invited to dispatch concurrently."""
        self._caches = caches
        self._engine_id = engine_id
        self._addresses = addresses
        self._overlap = overlap
        #: Each request's tokens, and its ticket if that is derived.
        self._handoffs: dict[str, tuple[int, Ticket | None]] = {}
        self._tickets: OrderedDict[str, Ticket] = OrderedDict()
        self._commands: list[Command] = []
        self.growing = Growing(caches, manager, len(addresses), self._commands)

    def arrive(self, request: Request) -> None:
        kin = Kin.of(request.request_id)
        if not asks_for(request, "do_remote_decode") or kin.prompt_index:
            return
        tokens = handoff_tokens(request, self._caches)
        if not tokens:
            return
        if not self._caches.keeps_every_token:
            stop_after(request, tokens)
        shared, ticket = dispatch.asked_id(request.kv_transfer_params), None
        if shared is None and self._overlap:
            shared = dispatch.routers_id(request.request_id)
        if shared is not None:
            ticket = new_ticket(self._engine_id, self._addresses, tokens, derive_from=shared)
            if not kin.child:
                self.growing.begin(request, ticket, prompt_of(request, tokens))
        self._handoffs[request.request_id] = tokens, ticket

    def finish(
        self, request: Request, blocks: Blocks, *, completed: bool
    ) -> tuple[bool, Ticket | None]:
        """Whether vLLM must keep the request's blocks for a lease, and the ticket to return."""
        if request.request_id not in self._handoffs:
            return False, None
        tokens, derived = self._handoffs.pop(request.request_id)
        beyond = request.num_computed_tokens - tokens
        usable = completed and (beyond == 0 or (beyond > 0 and self._caches.keeps_every_token))
        if derived is not None:
            if not usable:
                self.growing.revoke(request.request_id)
                return False, None
            self.growing.finish(request.request_id, blocks)
            return False, derived | dispatch.identity(self._engine_id, self._addresses)
        kin = Kin.of(request.request_id)
        # The reply carries the ticket of whichever sample finishes last, so all return the same.
        if completed and kin.child is not None and kin.parent in self._tickets:
            return False, dict(self._tickets[kin.parent])
        if not usable:
            return False, None
        ticket = new_ticket(self._engine_id, self._addresses, tokens)
        if kin.child is not None:
            self._tickets[kin.parent] = ticket
            if len(self._tickets) > _MAX_PARENTS:
                self._tickets.popitem(last=False)
        self._commands.append(Offer(request.request_id, ticket, prompt_of(request, tokens), blocks))
        # vLLM adds keys of its own to what it is given.
        return True, dict(ticket)

    def take_commands(self) -> list[Command]:
        commands = self._commands.copy()
        self._commands.clear()
        return commands
