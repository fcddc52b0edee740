"""The scheduler's decisions on fetching: which requests look for a prefix, and which take one.

A request looks once and fetches at most once. vLLM is never told that a fetch fell short, since its
failure policy might then fail the request. The request is wound back to what arrived instead.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from kvferry.client.finder import Finder, Found
from kvferry.vllm.commands import Blocks, Cancel, Command, Fetch
from kvferry.vllm.groups import Caches
from kvferry.vllm.scheduler.hints import sources_of
from kvferry.vllm.scheduler.prompts import name_of
from kvferry.vllm.scheduler.requests import takes_no_load, wind_back

if TYPE_CHECKING:
    from vllm.v1.request import Request

# A lookup that takes this long was ended by the finder, because the engine's own sidecar is frozen.
_FROZEN_SECONDS = 1.5


@dataclass
class _Lookup:
    answer: Future[Found]
    #: What the request's own engine had when vLLM last asked.
    cached_tokens: int = 0


@dataclass
class _Fetch:
    request: Request
    cached_tokens: int
    #: vLLM's hash of the first block that it brings.
    first_hash: bytes
    #: The least that any worker has reported.
    valid_tokens: int | None = None


class Fetching:
    def __init__(self, caches: Caches, manager: Any, finder: Finder, min_tokens: int) -> None:
        """``manager`` is vLLM's KVCacheManager."""
        self._caches = caches
        self._span = caches.reused_span
        self._manager = manager
        self._finder = finder
        self._min_tokens = max(1, min_tokens)
        #: None once a request has had its turn. vLLM may drop one that it never scheduled.
        self._lookups: WeakKeyDictionary[Request, _Lookup | None] = WeakKeyDictionary()
        self._fetches: dict[str, _Fetch] = {}
        self._first_hashes: set[bytes] = set()
        self._sidecar_answers = True
        self._commands: list[Command] = []

    def look(self, request: Request) -> None:
        """Starts the request's lookup. Any thread may call it before the request is scheduled."""
        if not self.may_fetch(request):
            return
        prompt = name_of(request, 0, self._most(request), self._caches.lookahead_tokens)
        answer = self._finder.lookup(prompt.token_ids, sources_of(request), prompt.context)
        asked = time.monotonic()
        self._lookups[request] = _Lookup(answer)
        answer.add_done_callback(lambda _: self._answered(asked))

    def may_fetch(self, request: Request, cached_tokens: int = 0) -> bool:
        return (
            self._most(request) - cached_tokens >= self._min_tokens
            and not takes_no_load(request)
            and self._lookups.get(request, True) is not None
        )

    def tokens_to_fetch(self, request: Request, cached_tokens: int) -> int | None:
        """None means to ask again later."""
        if not self.may_fetch(request, cached_tokens):
            return 0
        if self._hash_at(request, cached_tokens) in self._first_hashes:
            # Another request is fetching the same blocks, and will leave them in the prefix cache.
            return None
        if request not in self._lookups:
            self.look(request)
        lookup = self._lookups[request]
        assert lookup is not None
        if not lookup.answer.done():
            return None if self._sidecar_answers else 0
        lookup.cached_tokens = cached_tokens
        found = min(lookup.answer.result().tokens, self._most(request))
        gain = found - found % self._span - cached_tokens
        return gain if gain >= self._min_tokens else 0

    def fetch(self, request: Request, blocks: Blocks, tokens: int) -> None:
        """Call once vLLM has made room for the ``tokens`` that `tokens_to_fetch` claimed."""
        lookup, self._lookups[request] = self._lookups[request], None
        assert lookup is not None
        cached, source = lookup.cached_tokens, lookup.answer.result().source
        fetch = _Fetch(request, cached, self._hash_at(request, cached))
        self._fetches[request.request_id] = fetch
        self._first_hashes.add(fetch.first_hash)
        prompt = name_of(request, 0, cached + tokens, self._caches.lookahead_tokens)
        self._commands.append(Fetch(request.request_id, source, prompt, blocks, cached))

    def give_up(self, request: Request) -> None:
        """The request goes on without a fetch, or has ended."""
        if request in self._lookups:
            self._lookups[request] = None
        if self._take(request.request_id):
            self._commands.append(Cancel(request.request_id))

    def reported(self, valid_tokens: Iterable[tuple[str, int]]) -> None:
        for request_id, tokens in valid_tokens:
            if fetch := self._fetches.get(request_id):
                known = fetch.valid_tokens
                fetch.valid_tokens = tokens if known is None else min(known, tokens)

    def fetch_ended(self, request_id: str) -> None:
        """Call once every worker has reported, before vLLM caches what it takes to be fetched."""
        if fetch := self._take(request_id):
            valid = fetch.valid_tokens or fetch.cached_tokens
            wind_back(fetch.request, valid, self._caches, self._manager)

    def take_commands(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    def _answered(self, asked: float) -> None:
        self._sidecar_answers = time.monotonic() - asked < _FROZEN_SECONDS

    def _take(self, request_id: str) -> _Fetch | None:
        if fetch := self._fetches.pop(request_id, None):
            self._first_hashes.discard(fetch.first_hash)
        return fetch

    def _most(self, request: Request) -> int:
        """Whole blocks that leave this engine the last token, and all that a drafter reads."""
        tokens: int = max(0, request.num_tokens - max(1, self._caches.lookahead_tokens))
        return tokens - tokens % self._span

    def _hash_at(self, request: Request, position: int) -> bytes:
        hashes, index = request.block_hashes, position // self._manager.block_pool.hash_block_size
        return bytes(hashes[index]) if index < len(hashes) else request.request_id.encode()
