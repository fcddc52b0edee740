"""The prefill scheduler's decisions: which requests get a ticket, and for how many tokens."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvferry.ticket import Ticket, new_ticket
from kvferry.vllm.commands import Blocks, Command, Offer
from kvferry.vllm.groups import Caches
from kvferry.vllm.requests import Kin, asks_for, prompt_of, stop_after

if TYPE_CHECKING:
    from vllm.v1.request import Request

# Nothing says when a prompt's last sample has finished, so the latest tickets are remembered.
_MAX_PARENTS = 4096


class Producer:
    def __init__(self, caches: Caches, engine_id: str, addresses: Sequence[str]) -> None:
        self._caches = caches
        self._engine_id = engine_id
        self._addresses = addresses
        self._tokens: dict[str, int] = {}
        self._tickets: OrderedDict[str, Ticket] = OrderedDict()
        self._commands: list[Command] = []

    def arrive(self, request: Request) -> None:
        if not asks_for(request, "do_remote_decode") or Kin.of(request.request_id).prompt_index:
            return
        tokens = request.num_prompt_tokens - self._caches.tokens_left_to_decode
        # A window or a state describes one point in the prompt, and cannot be wound back to it.
        if tokens > 0 and (self._caches.keeps_every_token or stop_after(request, tokens)):
            self._tokens[request.request_id] = tokens

    def finish(
        self, request: Request, blocks: Blocks, *, completed: bool
    ) -> tuple[bool, Ticket | None]:
        """Whether the request's blocks are now lent, and the ticket to return."""
        tokens = self._tokens.pop(request.request_id, None)
        if tokens is None or not completed:
            return False, None
        kin = Kin.of(request.request_id)
        # The reply carries the ticket of whichever sample finishes last, so all return the same.
        if kin.child is not None and kin.parent in self._tickets:
            return False, dict(self._tickets[kin.parent])
        beyond = request.num_computed_tokens - tokens
        if beyond < 0 or (beyond > 0 and not self._caches.keeps_every_token):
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
        commands, self._commands = self._commands, []
        return commands
