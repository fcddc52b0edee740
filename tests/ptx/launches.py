"""The tables that the sidecar gives each kernel, with what NumPy and zlib say must come of them."""

import re
import struct
import zlib
from dataclasses import dataclass

import numpy as np

from ptx.gpu import READ, SOURCES, WRITE, Memory


def _constant(file, name):
    """The shape of a launch is read from the code that makes the real ones."""
    return int(re.search(rf"const {name}: u32 = (\d+);", (SOURCES / file).read_text())[1])


@dataclass(frozen=True)
class Tile:
    """``count`` stretches of ``size`` bytes. Each pair is for the source, and then the target."""

    size: int
    count: int = 1
    gaps: tuple[int, int] = (0, 0)
    misalign: tuple[int, int] = (0, 0)
    zeroes: bool = False
    #: What the tile's veto holds, if it has one.
    veto: int | None = None


def check_copy(kernel, tiles, seed=0, **options):
    room = sum(2 * (tile.size + max(tile.gaps)) * tile.count + 256 for tile in tiles)
    memory, table, writes = Memory(np.random.default_rng(seed), room), b"", []
    for tile in tiles:
        strides = [tile.size + gap for gap in tile.gaps]
        places = zip(strides, tile.misalign, strict=True)
        source, target = (memory.take(stride * tile.count, by) for stride, by in places)
        if tile.zeroes:
            source = strides[0] = 0
        veto = 0 if tile.veto is None else memory.put(struct.pack("<I", tile.veto), misalign=12)
        table += struct.pack("<5Q2I", source, target, *strides, veto, tile.size, tile.count)
        if not tile.veto:
            data = 0
            if not tile.zeroes:
                data = memory.bytes[memory.grant(READ, source, tile.size, strides[0], tile.count)]
            writes.append((memory.grant(WRITE, target, tile.size, strides[1], tile.count), data))
    parameter = memory.put(table)
    expected = memory.bytes.copy()
    for indices, data in writes:
        expected[indices] = data
    threads = _constant("tiles.rs", "THREADS")
    found = kernel.launch(memory, parameter, len(tiles), threads, **options)
    np.testing.assert_array_equal(found, expected)


def check_checksums(kernel, extents, seed=0, **options):
    """Each extent is a size, and how far its address is past a multiple of 16."""
    random = np.random.default_rng(seed)
    memory, table, results = Memory(random, sum(size + 128 for size, _ in extents)), b"", []
    for size, misalign in extents:
        data, before = random.bytes(size), int(random.integers(1 << 32))
        table += struct.pack("<Q2I", memory.put(data, misalign), size, before)
        results.append(before ^ zlib.crc32(data))
    parameter = memory.put(table)
    expected = memory.bytes.copy()
    crcs = memory.grant(WRITE, parameter + 12, 4, stride=16, count=len(extents))
    expected[crcs] = np.array(results, "<u4").view(np.uint8)
    blocks = len(extents) * _constant("extent.rs", "EXTENT_BLOCKS")
    threads = _constant("extent.rs", "EXTENT_THREADS")
    found = kernel.launch(memory, parameter, blocks, threads, **options)
    np.testing.assert_array_equal(found, expected)
