"""The shipped kernels give the right bytes, with no race and no access that a GPU would refuse."""

import itertools
import random

import pytest

from ptx.gpu import WORKERS, Kernel, shipped
from ptx.launches import Tile, check_checksums, check_copy
from ptx.translate import accesses

WORDS = (1, 4, 16)


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return Kernel(shipped("copy"), tmp_path_factory.mktemp("copy"))


@pytest.fixture(scope="module")
def checksum(tmp_path_factory):
    return Kernel(shipped("checksum"), tmp_path_factory.mktemp("checksum"))


@pytest.mark.parametrize("workers", WORKERS)
def test_every_word_size_is_copied_and_zeroed_at_the_edges_of_the_unrolled_loop(copy, workers):
    lengths = [1, *(edge + by for edge in range(128, 641, 128) for by in (-1, 0, 1)), 2048]
    tiles = [
        Tile(word * length, misalign=(word % 16,) * 2, zeroes=zeroes, veto=0)
        for word, length, zeroes in itertools.product(WORDS, lengths, (False, True))
    ]
    check_copy(copy, tiles, workers=workers)
    assert copy.reached == accesses(copy.ptx)


def test_any_one_number_of_a_tile_narrows_its_words(copy):
    tiles = []
    for by in (1, 2, 4, 8):
        tiles.append(Tile(64 + by, 9, gaps=(16 - by, 16 - by)))
        for pair in ((by, 0), (0, by)):
            tiles += [Tile(64, 9, gaps=pair), Tile(64, 9, misalign=pair)]
    check_copy(copy, tiles)


def test_any_bit_of_a_veto_keeps_its_own_tile_untouched(copy):
    vetoes = [veto for bit in range(32) for veto in (1 << bit, 0, None)]
    check_copy(copy, [Tile(48, 3, zeroes=n % 2 == 0, veto=v) for n, v in enumerate(vetoes)])


@pytest.mark.parametrize("seed", range(4))
def test_random_tiles_are_copied(copy, seed):
    draw, tiles = random.Random(seed), []
    for _ in range(100):
        word = draw.choice(WORDS)
        size = word * draw.randint(1, draw.choice([3, 40, 700]))
        count = draw.randint(1, max(1, min(300, 8192 // size)))
        gaps = word * draw.randrange(5), word * draw.randrange(5)
        misalign = draw.randrange(0, 16, word), draw.randrange(0, 16, word)
        veto = draw.choice([None, None, 0, 0, 1])
        tiles.append(Tile(size, count, gaps, misalign, draw.random() < 0.25, veto))
    check_copy(copy, tiles, seed, workers=WORKERS[seed % 2])


def test_short_extents_have_zlibs_crc_at_every_alignment(checksum):
    sizes = [*range(18), 127, 128, 129, 255, 256, 257]
    check_checksums(checksum, list(itertools.product(sizes, range(8))))
    assert checksum.reached == accesses(checksum.ptx)


@pytest.mark.parametrize("workers", WORKERS)
def test_long_extents_have_zlibs_crc_across_blocks(checksum, workers):
    # One block takes 16 KiB, and above 2 MiB each thread's piece grows.
    extents = [(16383, 0), (16384, 3), (16385, 0), (2 << 20, 0), ((2 << 20) + 1, 5), (4 << 20, 0)]
    check_checksums(checksum, extents, seed=workers, workers=workers)


@pytest.mark.parametrize("seed", range(2))
def test_random_extents_have_zlibs_crc(checksum, seed):
    draw = random.Random(seed)
    extents = [(draw.randrange(1 << draw.randint(8, 18)), draw.randrange(16)) for _ in range(24)]
    check_checksums(checksum, extents, seed, workers=WORKERS[seed])


def test_a_launch_does_not_depend_on_where_the_libraries_land(copy):
    # The libraries lie below the stack's limit. With this one about half of all starts have them
    # where ThreadSanitizer cannot work, as more random bits would, and ASLR stays on.
    for _ in range(10):
        check_copy(copy, [Tile(64)], prefix=["prlimit", f"--stack={1 << 40}:"])
