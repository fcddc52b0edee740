"""A worker process's handle on its sidecar.

Every offer gets one `Released` and every load or fetch one `Outcome`, whatever happens to the
sidecar. Only `attach`, `close`, `sleep`, `wake`, `rename` and a future's `result` block.
"""

from __future__ import annotations

import logging
import operator
import threading
import time
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from kvferry.client.admin import SocketPath, find_socket
from kvferry.client.attachment import MAX_BACKLOG, Attachment, Hooks
from kvferry.client.claim import Claim
from kvferry.client.errors import Error
from kvferry.client.events import BYPASS_REMOTE_PREFILL, Events
from kvferry.client.ids import BlockIds, Blocks, TokenIds, read_blocks
from kvferry.client.layout import Layout, PoolLayout
from kvferry.client.link import Link
from kvferry.client.message import Message
from kvferry.client.naming import read_identity
from kvferry.client.outcome import PHASES, Outcome, Pending, Released, pending_outcome
from kvferry.client.pool import Pool, Region
from kvferry.client.reuse import Reuse
from kvferry.client.source import MAX_REUSED_TOKENS, Sources
from kvferry.client.ticket import MAX_TOKENS, encode_ticket, ticket_tokens
from kvferry.client.tokens import Digest, Tokens, first_tokens, name_prompt
from kvferry.v1 import worker_pb2 as pb

logger = logging.getLogger("kvferry")

_MAX_EXTRA_BYTES = 1 << 20
# Mapping a large pool takes a while, however soon the sidecar answered.
_ATTACH_SECONDS = 30.0
_PROGRESS_SECONDS = 0.1


def attach(
    socket: SocketPath | None = None,
    *,
    engine_id: str,
    role: str | None = None,
    model: str,
    settings: Mapping[str, str] | None = None,
    layout: Layout | PoolLayout,
    num_blocks: int | None = None,
    on_load_failure: str = "fail",
    regions: Sequence[Region] | None = None,
    events: Events | None = None,
    reuse: bool = False,
    timeout: float = 10.0,
) -> Rank:
    """Attaches one rank to the sidecar at ``socket``, waiting ``timeout`` seconds for it to start.

    ``role`` is ``kv_producer`` or ``kv_consumer``. ``model`` names the weights and ``settings`` is
    all else that decides a page: two ranks exchange pages only if both are equal.

    A `Layout` needs ``num_blocks``. Without ``regions``, a host pool is allocated. With ``events``,
    the sidecar relays the engine's KV events. With ``reuse``, the rank may share and fetch.
    ``socket`` defaults to ``KVFERRY_SOCKET``.
    """
    if isinstance(layout, Layout):
        if num_blocks is None:
            raise Error("a Layout needs num_blocks, the number of blocks in the pool")
        layout = layout.pool(num_blocks)
    settings = read_identity(model, settings)
    try:
        request = pb.Attach(
            engine_id=engine_id,
            role=role,
            model=model,
            settings=settings,
            on_load_failure=on_load_failure,
            rank=layout.rank,
            num_ranks=layout.num_ranks,
            layout=layout.encode(),
            events=events.encode() if events else None,
            reuse=[
                pb.GroupReuse(left_out=not group.reused, id_space=group.id_space)
                for group in layout.groups
            ],
        )
    except (TypeError, ValueError) as error:
        raise Error(f"an argument or a field of the layout is out of range: {error}") from None
    if role == "kv_both":
        logger.warning("the role kv_both is deprecated; use kv_producer or kv_consumer")
    return Rank(find_socket(socket), Pool(layout, regions), request, timeout, reuse)


@dataclass
class _Lease:
    claim: Claim
    num_tokens: int
    ready_tokens: int


@dataclass
class _Load:
    future: Future[Outcome]
    claim: Claim
    #: What is sure to be valid if the sidecar gives no outcome.
    valid_tokens: int
    cancelled: bool = False
    bypassed: bool = False
    fetch: bool = False


class Rank:
    """Made by `attach`. Safe to call from any thread. It attaches again after a sidecar restart."""

    def __init__(
        self, socket: str, pool: Pool, request: pb.Attach, timeout: float, reuse: bool = False
    ) -> None:
        hooks = Hooks(self._connect, self._greet, self._receive, self._end_lookups, self._end_all)
        self._attachment = Attachment(socket, hooks)
        self._socket = socket
        self._pool = pool
        self._request = request
        self._lock = self._attachment.lock
        # Held while it falls asleep, wakes or is renamed, so that a rename never ends a sleep.
        self._changing = threading.Lock()
        self._leases: dict[str, _Lease] = {}
        self._loads: dict[str, _Load] = {}
        self._holds: dict[str, Claim] = {}
        self._released: list[Released] = []
        # Tickets that died with a sidecar. The next one is told, so that nobody waits for them.
        self._unsent: list[Claim] = []
        self._batches = 0
        # The last that was sent, and when.
        self._progress: pb.Progress | None = None
        self._progress_sent = 0.0
        self._reuse = Reuse(pool) if reuse else None
        self._attachment.open(timeout)

    @property
    def address(self) -> str:
        """What tickets should name for this rank: its sidecar's advertised address."""
        return self._attachment.address

    @property
    def attached(self) -> bool:
        """False between the loss of a sidecar and the attachment to the next, and in a child."""
        return self._attachment.attached

    def layer(self, index: int, *, cache: int = 0, part: int = 0) -> npt.NDArray[np.uint8]:
        """A writable view ``[block, head, token, cell]`` of a host pool's layer."""
        return self._pool.view(index, cache, part)

    def offer(
        self,
        request_id: str,
        ticket: object,
        block_ids: BlockIds,
        token_ids: TokenIds | Digest,
        context: bytes = b"",
        ready_tokens: int | None = None,
        extra: bytes = b"",
    ) -> None:
        """Lends blocks to the ticket until `poll_released` names ``request_id``.

        With ``ready_tokens``, only that many tokens are written so far, and `extend` adds the rest.
        """
        self._attachment.check_process()
        ids, tokens = read_blocks(block_ids), ticket_tokens(ticket)
        prompt, digest = name_prompt(token_ids, tokens, context)
        if self._request.role == "kv_consumer":
            raise Error("a kv_consumer cannot offer; attach with role kv_producer")
        if tokens is None:
            raise Error("this is not a ticket; make one with kvferry.new_ticket")
        if digest is None:
            raise Error(f"the ticket covers {tokens} tokens, but {len(prompt)} were given")
        ready = tokens if ready_tokens is None else ready_tokens
        _check_part(ready, 0, tokens, extra)
        lease = _Lease(Claim(encode_ticket(ticket), digest), tokens, ready)
        offer = pb.Offer(
            request_id=_checked(request_id),
            ticket=lease.claim.ticket,
            ready_tokens=ready,
            extra=extra,
        )
        blocks = self._pool.blocks(ids, ready, final=ready == tokens)
        message = Message(pb.WorkerMessage(offer=offer)).with_arrays("offer.blocks.ids", blocks)
        with self._lock:
            self._check_new(request_id, self._leases)
            if self._attachment.send(message.with_digest("offer.digest", digest)):
                self._leases[request_id] = lease
            else:
                cause = "refused" if self._link else "sidecar_lost"
                self._released.append(Released(request_id, cause, self._attachment.why_unsent()))
                self._release(lease.claim)

    def extend(
        self, request_id: str, block_ids: BlockIds, ready_tokens: int, extra: bytes = b""
    ) -> None:
        """Grows a lease. Does nothing if it has ended, which the caller may not have seen yet."""
        self._attachment.check_process()
        ids = read_blocks(block_ids)
        with self._lock:
            lease = self._leases.get(request_id)
            if lease is None:
                return
            _check_part(ready_tokens, lease.ready_tokens, lease.num_tokens, extra)
            final = ready_tokens == lease.num_tokens
            blocks = self._pool.blocks(ids, ready_tokens, final=final)
            lease.ready_tokens = ready_tokens
            extend = pb.Extend(request_id=request_id, ready_tokens=ready_tokens, extra=extra)
            message = Message(pb.WorkerMessage(extend=extend))
            self._attachment.send(message.with_arrays("extend.blocks.ids", blocks))

    def poll_released(self) -> list[Released]:
        """The leases that have ended since the last call. Their blocks are the engine's again."""
        self._attachment.check_process()
        with self._lock:
            released, self._released = self._released, []
        return released

    def hold(
        self,
        request_id: str,
        ticket: object,
        token_ids: TokenIds | Digest | None = None,
        context: bytes = b"",
    ) -> None:
        """Keeps the ticket's leases alive until ``request_id`` is loaded or cancelled.

        With ``token_ids``, `cancel` also releases the ticket, if it was made for that prompt.
        """
        self._attachment.check_process()
        claim = Claim.of(ticket, token_ids, context)
        message = claim.hold(_checked(request_id))
        with self._lock:
            if len(self._holds) >= MAX_BACKLOG:
                del self._holds[next(iter(self._holds))]
            self._holds[request_id] = claim
            if not self._attachment.send(message):
                claim.shrink()

    def load(
        self,
        request_id: str,
        ticket: object,
        block_ids: BlockIds,
        token_ids: TokenIds | Digest,
        context: bytes = b"",
        cached_tokens: int = 0,
        annotations: Sequence[str] = (),
        or_fetch: tuple[TokenIds, bytes] | None = None,
    ) -> Future[Outcome]:
        """Fetches the ticket's tokens into ``block_ids``, which are lent until the outcome.

        With `BYPASS_REMOTE_PREFILL` in ``annotations`` it only releases the ticket, if any.

        With reuse and the policy ``recompute``, a load whose lease is gone fetches instead: the
        tokens and the context in ``or_fetch``, or else its own, unless those are a `Digest`.
        """
        self._attachment.check_process()
        ids, tokens = read_blocks(block_ids), ticket_tokens(ticket)
        prompt, digest = name_prompt(token_ids, tokens, context)
        bypassed = BYPASS_REMOTE_PREFILL in annotations
        cached_tokens = _check_cached(cached_tokens)
        # A ticket that does not fit this prompt is not the caller's mistake, and moves nothing.
        covered = tokens if tokens and digest and cached_tokens < tokens and not bypassed else 0
        request = pb.Load(
            request_id=_checked(request_id),
            ticket=encode_ticket(ticket),
            cached_tokens=cached_tokens,
            annotations=[BYPASS_REMOTE_PREFILL] if bypassed else [],
        )
        blocks = self._pool.blocks(ids, covered, final=True, written_from=cached_tokens)
        claim = Claim(request.ticket, digest)
        load = _Load(pending_outcome(), claim, min(cached_tokens, tokens or cached_tokens))
        load.bypassed = bypassed
        both = None
        if self._reuse and covered and self._request.on_load_failure == "recompute":
            shared, shared_context = or_fetch or (prompt, context)
            if not isinstance(shared, Digest):
                shared = shared if isinstance(shared, Tokens) else first_tokens(shared, covered)
                both = _load_or_fetch(request, blocks, digest, shared[:covered], shared_context)
        message = Message(pb.WorkerMessage(load=request)).with_arrays("load.blocks.ids", blocks)
        with self._lock:
            self._check_new(request_id, self._loads)
            self._holds.pop(request_id, None)
            if self._reuse:
                self._reuse.evict_loaded(blocks, cached_tokens)
            sent = both and self._send_spare(both)
            if sent or self._attachment.send(message.with_digest("load.digest", digest)):
                if covered:
                    load.valid_tokens = self._pool.untouched(cached_tokens)
                self._loads[request_id] = load
                return load.future
            outcome = self._give_up(load, "overloaded" if self._link else "sidecar_lost")
        load.future.set_result(outcome)
        return load.future

    def share(
        self,
        block_ids: BlockIds,
        token_ids: TokenIds,
        context: bytes = b"",
        *,
        request_id: str | None = None,
        first_token: int = 0,
        block_hashes: Sequence[int | bytes] = (),
        written: Callable[[], bool] | None = None,
    ) -> bool:
        """Lets other engines fetch the whole blocks of this prefix, until they are evicted.

        With ``request_id``, a later call may continue: it gives as ``first_token`` how many tokens
        have been shared, and only the blocks and the tokens from there on. With ``block_hashes``,
        by which the engine's KV events name these blocks, routers hear of those that are kept.

        Windows and states make an end point at the last token, if that ends a block. A window's
        list begins at the prompt's first token even in a later call. Empty lists make none.

        With ``written``, such as a fence, the share waits for a `send_shares` that finds it true.

        It returns false if the share is dropped, because the sidecar is gone or too far behind.
        """
        reuse = self._reusing()
        name = None if request_id is None else _checked(request_id)
        if prefix := reuse.share(block_ids, token_ids, context, name, first_token, block_hashes):
            with self._lock:
                return reuse.send_share(self._link, prefix, written)
        return True

    def send_shares(self) -> bool:
        """Sends the shares whose blocks are written by now, and says whether any still waits."""
        reuse = self._reusing()
        with self._lock:
            return reuse.send_written(self._link)

    def evict(self, block_ids: BlockIds | Set[int], group: int | None = None) -> None:
        """Unshares blocks, which may be overwritten once it returns. It waits for nothing.

        With ``group``, the ids are only of that group's id space.
        """
        self._reusing().evict(block_ids, group)

    def evict_all(self) -> None:
        """Unshares every block. No earlier share can be continued."""
        self._reusing().evict_all()

    def clear_cache(self) -> None:
        """Does `evict_all`, and has the node forget all that it keeps of this rank's identity."""
        reuse = self._reusing()
        reuse.evict_all()
        with self._lock:
            reuse.clear_cache(self._link)

    def lookup(
        self, token_ids: TokenIds, sources: Sources = None, context: bytes = b""
    ) -> Future[int]:
        """The tokens of the longest prefix on offer. It may be gone when it is fetched.

        Without ``sources``, its partners, the node's cache and ``--reuse-from`` are asked.
        """

        def send(lookup: pb.Lookup, tokens: Tokens) -> bool:
            message = Message(pb.WorkerMessage(lookup=lookup))
            return self._send_spare(message.with_tokens("lookup.prompt.token_ids", tokens))

        return self._reusing().lookups.start(token_ids, sources, context, send)

    def fetch(
        self,
        request_id: str,
        block_ids: BlockIds,
        token_ids: TokenIds,
        sources: Sources = None,
        context: bytes = b"",
        cached_tokens: int = 0,
        *,
        exact: bool = False,
    ) -> Future[Outcome]:
        """Takes the longest prefix on offer into ``block_ids``, which are lent as for a load.

        With ``exact`` it takes only a prefix of all the tokens, and ignores ids before a window.
        """
        reuse = self._reusing()
        cached = _check_cached(cached_tokens)
        name = _checked(request_id)
        prefix = reuse.fetch(name, block_ids, token_ids, sources, context, cached, exact)
        fetch = _Load(Pending("fetch"), Claim(b"", None), cached, fetch=True)
        with self._lock:
            self._check_new(request_id, self._loads)
            if prefix:
                reuse.evict_lent(prefix.blocks)
            if prefix is None:
                outcome = Outcome("fetched", cached)
            elif self._send_spare(prefix.message):
                fetch.valid_tokens = self._pool.untouched(cached)
                self._loads[request_id] = fetch
                return fetch.future
            else:
                outcome = self._give_up(fetch, "overloaded" if self._link else "sidecar_lost")
        fetch.future.set_result(outcome)
        return fetch.future

    def cancel(self, request_id: str) -> None:
        """Ends a load, a fetch or a hold. Blocks are lent until the future resolves."""
        self._attachment.check_process()
        with self._lock:
            hold = self._holds.pop(request_id, None)
            load = self._loads.get(request_id)
            if hold is None and (load is None or load.cancelled):
                return
            if load is not None:
                load.cancelled = True
            if self._link is not None:
                self._link.send(Message(pb.WorkerMessage(cancel=pb.Cancel(request_id=request_id))))
            elif hold is not None and hold.digest:
                self._release(hold)

    def release(
        self, ticket: object, token_ids: TokenIds | Digest | None = None, context: bytes = b""
    ) -> None:
        """Ends the ticket's leases. With ``token_ids``, only if it was made for that prompt."""
        self._attachment.check_process()
        claim = Claim.of(ticket, token_ids, context)
        if token_ids is None or claim.digest:
            with self._lock:
                self._release(claim)

    def reject(self, ticket: object) -> None:
        """Says that this engine will not serve the ticket's request. It needs no prompt.

        On the ticket's own engine, call it on every rank: loads that wait for the ticket then end.
        On any other, it ends the ticket's leases unless a load of them has come.
        """
        self._attachment.check_process()
        reject = pb.Reject(ticket=encode_ticket(ticket))
        with self._lock:
            self._attachment.send(Message(pb.WorkerMessage(reject=reject)))

    def report_progress(self, requests: int, *, offers_on_arrival: bool = False) -> None:
        """Call as each step begins, with how many accepted requests are not finished or offered.

        A drain then waits for those. With ``offers_on_arrival``, the engine promises to offer each
        derived ticket in the step after its request arrives, so that no load waits long in vain.
        """
        self._attachment.check_process()
        if not 0 <= requests < 1 << 32:
            raise Error(f"requests is {requests}; it must be a count")
        with self._lock:
            last, now = self._progress, time.monotonic()
            is_news = last is None or bool(last.requests) != bool(requests)
            if is_news or now - self._progress_sent >= _PROGRESS_SECONDS:
                self._progress = pb.Progress(requests=requests, offers_on_arrival=offers_on_arrival)
                self._progress_sent = now
                # An idle engine takes no further step, so news is sent whatever the backlog.
                if self._link is not None and (is_news or self._link.has_spare_room()):
                    self._link.send(Message(pb.WorkerMessage(progress=self._progress)))

    def publish_events(self, payload: bytes) -> None:
        """Sends one msgpack batch of KV events. If it cannot be sent, routers hear a clear."""
        self._attachment.check_process()
        if not self._request.HasField("events") or self._request.events.source:
            raise Error("to publish events, attach with events=kvferry.Events() and no source")
        if not isinstance(payload, bytes):
            raise Error(f"a batch is msgpack bytes, not {type(payload).__name__}")
        with self._lock:
            self._batches += 1
            # Events never take the room of offers and loads.
            if self._link is None or self._link.backlog() >= MAX_BACKLOG // 2:
                return
            publish = pb.Publish(sequence=self._batches, payload=payload)
            if not self._link.send(Message(pb.WorkerMessage(publish=publish))):
                # The sidecar takes an empty batch as malformed, and so clears the view at once.
                publish.ClearField("payload")
                self._link.send(Message(pb.WorkerMessage(publish=publish)))

    def close(self) -> None:
        """Detaches. Returns once every load and lease has ended and the pool is the caller's.

        In a forked child it does nothing, so that the child can leave a ``with`` block.
        """
        if self._attachment.is_ours:
            self._attachment.detach(to_sleep=False)

    def sleep(self) -> None:
        """Detaches as `close` does, so that the pool's memory may be unmapped, until `wake`.

        Meanwhile offers and loads end as they do without a sidecar.
        """
        self._attachment.check_may_wait("sleep")
        with self._changing:
            self._attachment.detach(to_sleep=True)

    def wake(self, timeout: float = 10.0) -> bool:
        """Attaches again, with the memory that is now at the pool's addresses.

        Returns whether it is attached within ``timeout`` seconds. If not, it keeps trying.
        """
        self._attachment.check_may_wait("wake")
        with self._changing:
            self._attachment.resume()
        return self._attachment.wait_attached(timeout)

    def rename(
        self, model: str, settings: Mapping[str, str] | None = None, timeout: float = 10.0
    ) -> bool:
        """Takes another identity, as weights that change in place need, by attaching again.

        Once it returns, its leases, loads, fetches and shares have all ended. It waits for that as
        `sleep` does, and then as `wake` does. A rank that is asleep stays so. With the identity
        that it already has, it only returns `attached`.
        """
        self._attachment.check_may_wait("be renamed")
        settings = read_identity(model, settings)
        with self._changing:
            with self._lock:
                self._attachment.check_open()
            if (model, settings) == (self._request.model, dict(self._request.settings)):
                return self.attached
            was_asleep = self._attachment.asleep
            self._attachment.detach(to_sleep=True)
            request = pb.Attach()
            request.CopyFrom(self._request)
            request.ClearField("settings")
            request.MergeFrom(pb.Attach(model=model, settings=settings))
            self._request = request
            if self._reuse:
                self._reuse.evict_all()
            if not was_asleep:
                self._attachment.resume()
        return self._attachment.wait_attached(timeout)

    def __enter__(self) -> Rank:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _link(self) -> Link | None:
        return self._attachment.link

    def _reusing(self) -> Reuse:
        self._attachment.check_process()
        if self._reuse is None:
            raise Error("this rank has no reuse; attach with reuse=True")
        return self._reuse

    def _check_new(self, request_id: str, active: dict[str, _Lease] | dict[str, _Load]) -> None:
        self._attachment.check_open()
        if request_id in active:
            raise Error(f"request id {request_id!r} is already active; wait for it to end")

    def _send_spare(self, message: Message) -> bool:
        return self._reusing().send(self._link, message)

    def _release(self, claim: Claim) -> None:
        if not self._attachment.send(claim.release()) and len(self._unsent) < MAX_BACKLOG:
            claim.shrink()
            self._unsent.append(claim)

    def _give_up(self, load: _Load, reason: str) -> Outcome:
        if load.claim.digest:
            self._release(load.claim)
        if load.bypassed:
            return Outcome("bypassed", load.valid_tokens)
        if load.cancelled:
            return Outcome("cancelled", load.valid_tokens)
        status = "recompute" if self._request.on_load_failure == "recompute" else "failed"
        status = "fetched" if load.fetch else status
        why = self._reusing().limit if load.fetch and self._link else self._attachment.why_unsent()
        return Outcome(status, load.valid_tokens, reason, why)

    def _connect(self) -> Link:
        reused = self._reuse.blocks if self._reuse else 0
        link = Link(self._socket, self._pool, self._request, _ATTACH_SECONDS, reused)
        if self._reuse:
            self._reuse.attached(link)
        return link

    def _greet(self, link: Link) -> None:
        for claim in self._unsent:
            link.send(claim.release())
        self._unsent.clear()
        if self._reuse:
            self._reuse.send_owed(link)
        if self._progress is not None:
            link.send(Message(pb.WorkerMessage(progress=self._progress)))
        for request_id, claim in self._holds.items():
            link.send(claim.hold(request_id))

    def _receive(self, message: pb.SidecarMessage) -> None:
        if message.HasField("released"):
            end = message.released
            if end.cause == "refused":
                logger.warning("the offer for %r was refused: %s", end.request_id, end.message)
            with self._lock:
                if self._leases.pop(end.request_id, None) is not None:
                    self._released.append(Released(end.request_id, end.cause, end.message))
        elif message.HasField("found") and self._reuse:
            self._reuse.lookups.answer(message.found)
        elif message.HasField("outcome"):
            got = message.outcome
            with self._lock:
                load = self._loads.pop(got.request_id, None)
            if load is not None:
                reason, text = got.failure.reason or None, got.failure.message
                route = got.transport or None, got.fabric or None
                seconds = {phase: getattr(got.nanoseconds, phase) / 1e9 for phase in PHASES}
                load.future.set_result(
                    Outcome(got.status, got.valid_tokens, reason, text, *route, got.extra, seconds)
                )

    def _end_lookups(self) -> None:
        if self._reuse:
            self._reuse.lookups.end_all()

    def _end_all(self) -> None:
        with self._lock:
            closed = self._attachment.closed.is_set()
            for request_id, lease in self._leases.items():
                self._released.append(
                    Released(request_id, "released" if closed else "sidecar_lost")
                )
                self._release(lease.claim)
            ends = []
            for load in self._loads.values():
                load.cancelled |= closed
                ends.append((load.future, self._give_up(load, "sidecar_lost")))
            self._leases.clear()
            self._loads.clear()
        for future, outcome in ends:
            future.set_result(outcome)


def _load_or_fetch(
    load: pb.Load, blocks: list[Blocks], digest: Digest | None, tokens: Tokens, context: bytes
) -> Message:
    both = pb.LoadOrFetch(load=load, prompt=pb.Prompt(context=bytes(context)))
    return (
        Message(pb.WorkerMessage(load_or_fetch=both))
        .with_arrays("load_or_fetch.load.blocks.ids", blocks)
        .with_digest("load_or_fetch.load.digest", digest)
        .with_tokens("load_or_fetch.prompt.token_ids", tokens[:MAX_REUSED_TOKENS])
    )


def _checked(request_id: str) -> str:
    if not isinstance(request_id, str) or not request_id:
        raise Error(f"a request id must be a string that is not empty, not {request_id!r}")
    return request_id


def _check_cached(cached_tokens: int) -> int:
    if not 0 <= cached_tokens <= MAX_TOKENS:
        raise Error(f"cached_tokens is {cached_tokens}; it must be 0 to {MAX_TOKENS}")
    return operator.index(cached_tokens)


def _check_part(ready: int, least: int, tokens: int, extra: bytes) -> None:
    if not least <= ready <= tokens:
        raise Error(f"ready_tokens is {ready}; it must be from {least} to the ticket's {tokens}")
    if len(extra) > _MAX_EXTRA_BYTES:
        raise Error(f"extra has {len(extra)} bytes; the limit is {_MAX_EXTRA_BYTES}")
