"""A worker's transfers, with no engine around them."""

from types import SimpleNamespace

from kvferry.vllm.groups import CacheGroup, Caches
from kvferry.vllm.worker.transfers import Transfers

GROUP = CacheGroup(0, "full", 16, 1, {})
_UNCHANGING = SimpleNamespace(has_weights_of=lambda _: True, computed=lambda _: True)


def transfers(rank, caught_up=lambda: True, groups=1):
    """``caught_up`` stands for the device."""
    return Transfers(rank, Caches([GROUP], groups), [GROUP], lambda: caught_up, _UNCHANGING)
