"""What each request is computed with, and keeping vLLM's own caches apart by that.

vLLM knows a cached block by its tokens and its adapter's name, and an encoded image by its hash.
Neither says which weights made it. So once they have changed, a request's keys in those caches are
*tagged*, and it finds nothing from before. Connectors that offload blocks use the same keys.
"""

from __future__ import annotations

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from kvferry import lora
from kvferry.vllm.commands import Epoch

if TYPE_CHECKING:
    from vllm.v1.request import Request

_MEDIA_TAG = "#kvferry-"
_stamps: WeakKeyDictionary[Request, Stamp] = WeakKeyDictionary()


@dataclass
class Stamp:
    epoch: Epoch
    #: Empty until the weights or its adapter have changed, unless only a ticket names its media.
    tag: str = ""
    #: The name of what its adapter's files held when it came.
    on_disk: str | None = None
    #: Its adapter, as other engines know it.
    adapter: str | None = None
    #: False if vLLM might compute it with either of two contents of its adapter.
    is_sure: bool = True
    #: Whether it was running when its epoch ended.
    is_mixed: bool = False


def stamp_of(request: Request) -> Stamp:
    """Until the scheduler has put one, it has only what the request itself tells."""
    if (stamp := _stamps.get(request)) is None:
        stamp = _stamps[request] = Stamp(Epoch())
        if adapter := request.lora_request:
            stamp.on_disk = lora.name_adapter(adapter.lora_path)
            stamp.adapter = describe_adapter(adapter, stamp.on_disk)
            stamp.is_sure = stamp.on_disk is not None
    return stamp


def describe_adapter(adapter: Any, content: str | None) -> str:
    return f"{content}{' in 3D' if adapter.is_3d_lora_weight else ''}"


def travels(request: Request) -> bool:
    """Whether the request's pages may go to another engine, or come from one."""
    stamp = stamp_of(request)
    return stamp.is_sure and not stamp.is_mixed


def put_stamp(request: Request, stamp: Stamp) -> None:
    """The request must have no block, and no encoded medium."""
    old, _stamps[request] = stamp_of(request).tag, stamp
    if stamp.tag == old:
        return
    pad = _pad(stamp.tag)
    both = _pad(old) ^ pad
    request.block_hashes[:] = [_xor(one, both) for one in request.block_hashes]
    if (hasher := request._block_hasher) is not None:
        request._block_hasher = _TaggedHasher(getattr(hasher, "untagged", hasher), pad)
    suffix = f"{_MEDIA_TAG}{pad % (1 << 64):x}"
    request.mm_features = [
        dataclasses.replace(item, identifier=untagged(item.identifier) + suffix)
        for item in request.mm_features
    ]


def untagged(identifier: str) -> str:
    """A medium's name, as the request came with it."""
    return identifier.rpartition(_MEDIA_TAG)[0] or identifier


@dataclass(frozen=True)
class _TaggedHasher:
    untagged: Any
    pad: int

    def __call__(self, request: Request) -> list[bytes]:
        """Each hash follows from the one before, which must be as it was made."""
        hashes = request.block_hashes
        last = hashes[-1:]
        hashes[-1:] = [_xor(one, self.pad) for one in last]
        new = self.untagged(request)
        hashes[-1:] = last
        return [_xor(one, self.pad) for one in new]


def _pad(tag: str) -> int:
    return int.from_bytes(hashlib.sha256(tag.encode()).digest(), "little") if tag else 0


def _xor(block_hash: bytes, pad: int) -> bytes:
    size = len(block_hash)
    mixed = int.from_bytes(block_hash, "little") ^ pad % (1 << 8 * size)
    return mixed.to_bytes(size, "little")
