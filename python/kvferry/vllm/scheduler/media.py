"""The names of a prompt's media, which prefill tells a decode that is not given them."""

from __future__ import annotations

import contextlib
import json
from typing import TYPE_CHECKING, Any

from kvferry.vllm.front_end import BESIDE
from kvferry.vllm.scheduler.requests import asks_for
from kvferry.vllm.scheduler.stamps import untagged

if TYPE_CHECKING:
    from vllm.v1.request import Request

#: Beside a ticket, prefill's names for the media, as JSON text that no router will reformat.
TOLD = "kvferry_media"
#: A medium's name, and the position and the number of its tokens.
Medium = tuple[str, int, int]

# Media overlap only in pairs, as a video does with its sound.
_MAX_OVERLAP = 4


def media_of(request: Request, num_tokens: int) -> list[Medium]:
    """The name and the place of each item that starts within the first ``num_tokens``."""
    return [
        (_name(item), item.mm_position.offset, item.mm_position.length)
        for item in request.mm_features
        if item.mm_position.offset < num_tokens
    ]


def _name(item: Any) -> str:
    return str(item.mm_hash or untagged(item.identifier)).rpartition(BESIDE)[2]


def tell(request: Request, num_tokens: int) -> dict[str, str]:
    media = media_of(request, num_tokens)
    return {TOLD: json.dumps(media)} if media else {}


def missing_until(request: Request) -> int:
    """The end of the last medium that prefill had and this request lacks, or 0.

    To compute a position before that would be to read a placeholder in the medium's stead.
    """
    given = told(request) if asks_for(request, TOLD) else None
    missing = set(given or ()) - set(media_of(request, request.num_prompt_tokens))
    return max((start + length for _, start, length in missing), default=0)


def told(request: Request) -> list[Medium] | None:
    """What `tell` said on prefill, if anything. Names that are wrong fail the load."""
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        media = [tuple(item) for item in json.loads(request.kv_transfer_params[TOLD])]
        is_sound = all(
            list(map(type, item)) == [str, int, int] and item[1] >= 0 and item[2] > 0
            for item in media
        )
        if is_sound and sum(item[2] for item in media) <= _MAX_OVERLAP * request.num_prompt_tokens:
            return media
    return None
