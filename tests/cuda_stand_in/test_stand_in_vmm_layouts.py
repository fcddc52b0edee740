"""The layout tests of host pools, on VMM pools of the stand-in driver."""

import pytest

from cuda_stand_in import tensor
from cuda_stand_in.rig import Rig
from gpu.vmm import Chunked
from harness import SMALL
from kvferry import Layout
from kvferry.client.pool import Pool
from kvferry.cuda import CudaRegion
from sidecar import test_layouts as on_host

# So that no region starts where a chunk does.
OFFSET = 40_000


class VmmRig(Rig):
    def attach(self, sidecar, role, layout=SMALL, num_blocks=128, **options):
        pool = layout.pool(num_blocks) if isinstance(layout, Layout) else layout
        regions, arrays = [], []
        for size in pool.region_bytes():
            self.chunked.add(memory := Chunked(len(self.ranks) % 2, OFFSET + size))
            regions.append(CudaRegion.at(memory.address + OFFSET, size))
            arrays.append(tensor.bytes_at(memory.address + OFFSET, size))
        rank = super().attach(sidecar, role, layout, num_blocks, regions=regions, **options)
        views = Pool(pool, regions)
        views._map = arrays.__getitem__
        rank.layer = lambda index: views.view(index, 0, 0)
        return rank


@pytest.fixture(scope="module", params=["nixl", "tcp"])
def sidecars(request):
    with VmmRig() as rig:
        yield rig, [rig.sidecar(transport=request.param) for _ in range(3)]
        rig.wait_idle()


@pytest.mark.parametrize("seed", range(6))
def test_random_pairs_arrive_exact_and_every_lease_ends(sidecars, seed):
    on_host.test_random_pairs_arrive_exact_and_every_lease_ends(sidecars, seed)


def test_a_hybrid_pool_moves_the_windows_tail_and_the_live_state(sidecars):
    on_host.test_a_hybrid_pool_moves_the_windows_tail_and_the_live_state(sidecars)


def test_a_hybrid_pool_loads_whole_or_not_at_all(sidecars):
    on_host.test_a_hybrid_pool_loads_whole_or_not_at_all(sidecars)
