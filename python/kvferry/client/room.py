"""Having the sidecar take its share of a GPU before an engine has a pool there.

The sidecar takes it for the GPU's first rank, and keeps it until it exits. So a rank with next to
no memory is enough, and costs nothing more where the sidecar already has its share.
"""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator

from kvferry.client import vmm
from kvferry.client.layout import Layout
from kvferry.client.rank import Rank, attach
from kvferry.cuda import CudaRegion

_ONE_CELL = Layout(layers=1, heads=1, block_tokens=1, cell_bytes=16, format="bytes")


@contextlib.contextmanager
def hold_room(socket: str, ordinal: int, timeout: float) -> Iterator[Rank]:
    """The sidecar has its share while the rank is attached, as it is again after a restart.

    The GPU's context must be current.
    """
    with (
        vmm.smallest_chunk(ordinal) as chunk,
        attach(
            socket,
            engine_id=f"room-{uuid.uuid4().hex}",
            role="kv_consumer",
            model="none",
            layout=_ONE_CELL,
            num_blocks=1,
            regions=[CudaRegion.at(chunk.address, chunk.size)],
            timeout=timeout,
        ) as rank,
    ):
        yield rank
