"""A fault that is planted in the PTX is reported, even where the bytes come out right."""

import re

import pytest

from ptx.gpu import Fault, Kernel, shipped
from ptx.launches import Tile, check_checksums, check_copy
from ptx.translate import Unknown, translate

RACE = "ThreadSanitizer: data race"


@pytest.fixture
def plant(tmp_path):
    def plant(name, pattern, replacement):
        ptx, count = re.subn(pattern, replacement, shipped(name))
        assert count, f"{name}.ptx no longer has {pattern}; plant this fault another way"
        return Kernel(ptx, tmp_path)

    return plant


def test_a_plain_load_and_store_in_place_of_the_atomic_is_a_race(plant):
    plain = r"ld.global.u32 \1, \2;\n xor.b32 \1, \1, \3;\n st.global.u32 \2, \1;"
    kernel = plant("checksum", r"atom\.global\.xor\.b32\s+(\S+), (\S+), (\S+);", plain)
    # One thread takes all of this, so the planted code is right but for its race.
    check_checksums(kernel, [(128, 0)])
    for size in (16 << 10, 1 << 20):
        with pytest.raises(Fault, match=RACE):
            check_checksums(kernel, [(size, 0)])


def test_threads_of_a_block_whose_words_overlap_are_a_race(plant):
    kernel = plant("copy", r"(add\.s32\s.*), 512;", r"\1, 511;")
    for word in (1, 4, 16):
        for zeroes in (False, True):
            tile = Tile(word * 1000, misalign=(word % 16,) * 2, zeroes=zeroes)
            # A tile has one overlap in each round of the loop, and the sanitizer may miss any one.
            with pytest.raises(Fault, match=RACE):
                check_copy(kernel, [tile] * 32)


def test_blocks_that_share_a_tile_are_a_race(plant):
    kernel = plant("copy", r"%ctaid\.x", "0")
    check_copy(kernel, [Tile(8192)])
    with pytest.raises(Fault, match=RACE):
        check_copy(kernel, [Tile(8192)] * 2)


def test_a_pair_of_words_that_is_aligned_only_as_one_is_a_fault(plant):
    kernel = plant("copy", r"(and\.b64\s.*), 15;", r"\1, 7;")
    for misalign in ((8, 0), (0, 8)):
        with pytest.raises(Fault, match="misaligned"):
            check_copy(kernel, [Tile(64, misalign=misalign)])


def test_one_word_too_many_is_a_fault(plant):
    kernel = plant("copy", r"setp\.ge\.u32", "setp.gt.u32")
    for zeroes in (False, True):
        with pytest.raises(Fault, match="out of range"):
            check_copy(kernel, [Tile(33, zeroes=zeroes)])


def test_a_wrong_polynomial_is_a_wrong_result(plant):
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        check_checksums(plant("checksum", "-306674912", "-306674911"), [(1000, 0)])


@pytest.mark.parametrize(
    "line",
    [
        "bar.sync 0;",
        ".shared .align 4 .b8 scratch[64];",
        "ld.shared.u32 %r1, [%rd1];",
        "ld.global.nc.u32 %r1, [%rd1];",
        "ld.v2.u32 %r1, [%rd1];",
        "atom.global.add.u32 %r1, [%rd1], 1;",
        "add.f32 %r1, %r2, %r3;",
        "add.sat.s32 %r1, %r2, %r3;",
        "add.s32 %r1, %r2, %r3, %r4;",
        "mov.u32 %r1, %laneid;",
        "mov.u64 %rd1, THREADS;",
        "@!%p1 ret;",
    ],
)
def test_what_is_not_known_is_refused(line):
    with pytest.raises(Unknown, match=rf"line \d+ has no translation: {re.escape(line)}"):
        translate(shipped("copy").replace("ret;", line))
