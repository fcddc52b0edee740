"""Reading vLLM's requests: their kinship and their ids, and how much of them is handed over."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvferry.client import dispatch
from kvferry.vllm.front_end import ROUTERS_ID
from kvferry.vllm.groups import Caches

if TYPE_CHECKING:
    from vllm.v1.request import Request

_CHILD = re.compile(r"([0-9]{1,7})_(.+)", re.DOTALL)
# Clients choose the middle of an id, so only its ends are read. vLLM may add 8 random digits.
# On other routes, such as a batch of chats, a number is an index only right after the router's id.
_PROMPT_INDEX = re.compile(
    r"(?:cmpl-.*-|.*_[0-9a-f]{32}[-_])([0-9]{1,7})(?:-[0-9a-f]{8})?", re.DOTALL
)


@dataclass(frozen=True)
class Kin:
    """A request's place among those made by one HTTP request, which all share one ticket."""

    #: What the ``n`` samples of one prompt have in common.
    parent: str
    #: Which sample this is, or None if ``n`` is 1.
    child: int | None
    #: Which of a list of prompts this is. vLLM returns only the first one's ticket.
    prompt_index: int

    @classmethod
    def of(cls, request_id: str) -> Kin:
        child = _CHILD.fullmatch(request_id)
        parent = child[2] if child else request_id
        prompt = _PROMPT_INDEX.fullmatch(parent)
        return cls(parent, int(child[1]) if child else None, int(prompt[1]) if prompt else 0)

    @property
    def first_child_id(self) -> str:
        return f"0_{self.parent}"


def asks_for(request: Request, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))


def takes_no_load(request: Request) -> bool:
    """Whether vLLM disregards a connector's answer, even None, as it does for prompt logprobs."""
    # The second is vLLM 0.35's, for requests that may use only part of the local cache.
    flags = ("skip_reading_prefix_cache", "skip_reading_external_kv")
    return any(getattr(request, flag, False) for flag in flags)


def routers_id(request: Request) -> str | None:
    """vllm-router's id of a request that has params, if its route has passed that on."""
    passed_on = request.kv_transfer_params.get(ROUTERS_ID)
    return dispatch.routers_id(passed_on if isinstance(passed_on, str) else request.request_id)


def handoff_tokens(request: Request, caches: Caches) -> int:
    """How many tokens prefill hands over, or 0 for none. Decode can work it out as well."""
    tokens: int = max(0, request.num_prompt_tokens - caches.tokens_left_to_decode)
    if caches.keeps_every_token:
        return tokens
    tokens = tokens - tokens % caches.handoff_step or tokens
    # A window or a state describes one point in the prompt, so prefill must be able to stop there.
    wants_every_token = request.sampling_params.prompt_logprobs is not None
    cuts_media = any(
        item.mm_position.offset + item.mm_position.length > tokens for item in request.mm_features
    )
    return 0 if wants_every_token or cuts_media else tokens


def wind_back(request: Request, valid_tokens: int, caches: Caches, manager: Any) -> None:
    """Does for a load that has ended what vLLM does itself under the policy `recompute`."""
    if request.num_computed_tokens <= valid_tokens:
        return
    # A window or a state cannot be wound back.
    kept = valid_tokens - valid_tokens % caches.common_span if caches.keeps_every_token else 0
    request.num_computed_tokens = kept if len(caches.groups) == caches.total_groups else 0
    if request.num_computed_tokens:
        # Blocks that were to be loaded have not been zeroed, as some caches need.
        manager.record_blocks_for_zeroing(request.request_id, request.num_computed_tokens)
    else:
        manager.free(request)


def stop_after(request: Request, num_tokens: int) -> None:
    """Makes the engine compute exactly ``num_tokens`` of the prompt."""
    for name in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        if (value := getattr(request, name)) is not None:
            setattr(request, name, value[:num_tokens])
    del request._all_token_ids[num_tokens:]
    request.num_prompt_tokens = num_tokens
    request.max_tokens = 1
    # A hash may cover the tokens that were cut.
    request.block_hashes.clear()
    request.update_block_hashes()
