"""Naming a request's pages, for tickets and for reuse.

Two requests have the same name up to a position only if their pages are the same up to there. What
holds for the whole prompt is its context. What begins somewhere in it, a medium or an embedding,
takes the place of the ids that it stands for.

vLLM makes a request on its input thread, during the step before the request's first. What is done
there is remembered for as long as the request lives. What is not is done when it is asked for.
"""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from kvferry.client.ticket import ticket_tokens
from kvferry.client.tokens import Tokens
from kvferry.vllm.commands import FullPrompt, Prompt
from kvferry.vllm.groups import Caches
from kvferry.vllm.patches import Patch, Watch
from kvferry.vllm.scheduler import media
from kvferry.vllm.scheduler.requests import asks_for, handoff_tokens
from kvferry.vllm.scheduler.stamps import stamp_of

if TYPE_CHECKING:
    from vllm.v1.request import Request

# No token's id is negative.
_NOT_A_TOKEN = -(1 << 63)

_prompts: WeakKeyDictionary[Request, Tokens] = WeakKeyDictionary()


def name_of(request: Request, first: int, end: int, lookahead: int = 0) -> FullPrompt:
    """Names the positions from ``first`` to ``end``, be they of the prompt or generated.

    With a drafter that reads ahead, a position's pages also depend on the next ``lookahead``
    tokens. So the ids start that many tokens late, and the context takes the first ones.
    """
    stamp = stamp_of(request)
    context = {
        "salt": request.cache_salt,
        "lora": stamp.adapter,
        "ahead": lookahead and _ids(request, 0, lookahead).tolist(),
    }
    present = {key: value for key, value in context.items() if value}
    encoded = json.dumps(present).encode() if present else b""
    return FullPrompt(_ids(request, first + lookahead, end + lookahead), encoded, stamp.epoch)


def prompt_of(request: Request, num_tokens: int) -> FullPrompt:
    """The first ``num_tokens`` of the prompt, or all of it if it is shorter."""
    return name_of(request, 0, min(num_tokens, request.num_prompt_tokens))


def digest_of(request: Request, num_tokens: int) -> Prompt:
    """The same, as a digest, so that no worker is sent its tokens or hashes them again."""
    prompt = prompt_of(request, num_tokens)
    digest = read_prompt(request).digest(len(prompt.token_ids), prompt.context)
    return Prompt(digest, b"", prompt.epoch)


def read_prompt(request: Request, told: list[media.Medium] | None = None) -> Tokens:
    """The prompt's ids. In the first call, ``told`` may stand in for the request's own media."""
    if (tokens := _prompts.get(request)) is None:
        # `all_token_ids` is a wrapper, which is read one id at a time.
        tokens = Tokens(request._all_token_ids)[: request.num_prompt_tokens]
        items = told or media.media_of(request, len(tokens))
        if items or request.prompt_embeds is not None:
            tokens = _with_inputs(request, tokens, items)
        # A streaming session rewrites its prompt.
        if not request.resumable:
            _prompts[request] = tokens
    return tokens


def read_on_arrival(watch: Watch, manager: Any, caches: Caches, media_from_ticket: bool) -> None:
    """Prepares the requests of the engine whose KVCacheManager is ``manager``."""

    def made(result: tuple[Request, int], core: Any, *_: object) -> None:
        request = result[0]
        if getattr(core.scheduler, "kv_cache_manager", None) is not manager:
            return
        stamp_of(request)
        loads = asks_for(request, "do_remote_prefill")
        if loads or asks_for(request, "do_remote_decode"):
            read_prompt(request, media.told(request) if loads and media_from_ticket else None)
            tokens = ticket_tokens(request.kv_transfer_params) if loads else None
            prompt = prompt_of(request, tokens or handoff_tokens(request, caches))
            read_prompt(request).digest(len(prompt.token_ids), prompt.context).compute()

    watch.after(Patch.MAKE_REQUEST, made)


def _ids(request: Request, first: int, end: int) -> Tokens:
    # Prefill may have cut the prompt short since it was read.
    kept = min(end, request.num_prompt_tokens)
    if first >= kept:
        return Tokens(request.all_token_ids[first:end])
    return read_prompt(request)[first:kept] + Tokens(request.all_token_ids[kept:end])


def _with_inputs(request: Request, tokens: Tokens, items: list[media.Medium]) -> Tokens:
    ids = np.frombuffer(tokens.packed, "<i8").copy()
    if request.prompt_embeds is not None:
        rows = request.prompt_embeds.detach().cpu().contiguous().view(torch.uint8).numpy()
        is_token = request.prompt_is_token_ids or [False] * len(ids)
        for at, row in enumerate(rows[: len(ids)]):
            if not is_token[at]:
                digest = hashlib.sha256(row).digest()
                ids[at] = int.from_bytes(digest[:8], "little", signed=True) | _NOT_A_TOKEN
    for identifier, start, length in items:
        placeholders = tokens[start : start + length]
        named = json.dumps(identifier).encode() + placeholders.packed
        digest = hashlib.shake_256(named).digest(8 * len(placeholders))
        # Media may overlap, as a video does with its sound.
        ids[start : start + length] ^= np.frombuffer(digest, "<i8")
        ids[start : start + length] |= _NOT_A_TOKEN
    return Tokens(ids)
