"""Turning the indices that SGLang has for a request into one block list for each group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sglang.srt.disaggregation.base.conn import StateType

from kvferry.client.layout import PoolLayout
from kvferry.sglang.pools.cache import RING

#: SGLang never allocates this page. Whatever is written to it is thrown away.
SPARE_BLOCK = 0
# For the last of these, every version of SGLang gives the request's row, whatever the pool.
_STATE_TYPES = {"window": StateType.SWA, "state": StateType.MAMBA, "ring": StateType.QSA_PENDING}


@dataclass(frozen=True)
class BlockLists:
    #: The kind of each of the layout's groups, with rings told apart from other states.
    kinds: Sequence[str] = ("full",)

    @classmethod
    def for_layout(cls, layout: PoolLayout) -> BlockLists:
        return cls(["ring" if one.format.startswith(RING) else one.kind for one in layout.groups])

    @property
    def state_types(self) -> list[Any]:
        """What SGLang is to give the indices of, besides pages, once the prompt is whole."""
        return [_STATE_TYPES[kind] for kind in self._asked]

    @property
    def _asked(self) -> list[str]:
        return [kind for kind in _STATE_TYPES if kind in self.kinds]

    def of(self, pages: list[int], state_indices: Sequence[Any] | None) -> list[list[int]]:
        if state_indices is None:
            return self.by_kind(pages)
        asked = zip(self._asked, state_indices, strict=True)
        return self.by_kind(pages, **{kind: np.ravel(indices).tolist() for kind, indices in asked})

    def by_kind(self, pages: list[int], **others: list[int]) -> list[list[int]]:
        lists = {"full": pages} | others
        if window := lists.get("window"):
            # SGLang names only the window's own pages, which are the prompt's last.
            lists["window"] = [SPARE_BLOCK] * (len(pages) - len(window)) + window
        return [lists.get(kind, []) for kind in self.kinds]
