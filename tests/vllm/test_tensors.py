"""Moving torch storage onto memory that the sidecar can map."""

import fcntl
import mmap
import os

import pytest
import torch

import kvferry
from kvferry.tensors import Placement, share


def test_every_view_of_a_storage_follows_it_onto_one_sealed_memfd():
    whole = torch.arange(2 * 3 * 4096, dtype=torch.int16)
    before = whole.clone()
    layers = whole.view(2, 3, 64, 64)
    regions, places = share([layers[0], layers[1].transpose(0, 1), torch.ones(5)])
    assert [region.size for region in regions] == [whole.nbytes, 20]
    assert places[1] == Placement(0, whole.nbytes // 2, (64, 3, 128), (128, 8192, 1))
    assert torch.equal(whole, before)
    assert fcntl.fcntl(regions[0].fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
    with mmap.mmap(regions[0].fd, regions[0].size) as theirs:
        theirs[places[1].offset : places[1].offset + 2] = (-7).to_bytes(2, "little", signed=True)
        assert layers[1, 0, 0, 0] == -7
        whole[0] = 0x0102
        assert theirs[:2] == b"\x02\x01"


def test_no_second_copy_of_a_pool_stays_in_memory():
    def resident():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    pool = torch.ones(256 << 20, dtype=torch.uint8)
    before = resident()
    share([pool])
    assert resident() - before < pool.nbytes // 4
    assert pool[:: 1 << 12].all()


@pytest.mark.parametrize(
    ("tensor", "complaint"),
    [
        (torch.zeros(4, 4).T, "must be dense"),
        (torch.zeros(4, device="meta"), "all on CPU or all on CUDA"),
        (torch.zeros(0), "empty"),
    ],
)
def test_a_tensor_that_cannot_be_shared_is_refused(tensor, complaint):
    with pytest.raises(kvferry.Error, match=complaint):
        share([tensor])
