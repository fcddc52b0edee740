"""Filling and reading pools through their NumPy views."""

import numpy as np

import kvferry

CANARY = 0xCA
SMALL = kvferry.Layout(layers=3, heads=2, block_tokens=16, cell_bytes=128, format="bfloat16")


def scattered(num_blocks, count, seed=0):
    return np.random.default_rng(seed).permutation(num_blocks)[:count].tolist()


def fill(rank, layers, blocks, seed):
    """Writes seeded random bytes to whole blocks."""
    rng = np.random.default_rng(seed)
    for index in range(layers):
        layer = rank.layer(index)
        shape = (len(blocks), *layer.shape[1:])
        layer[blocks] = np.frombuffer(rng.bytes(int(np.prod(shape))), np.uint8).reshape(shape)


def cells(rank, layers, blocks):
    """A copy of the blocks, as ``[layer, token, head, cell]``."""
    pages = np.stack([rank.layer(index)[blocks] for index in range(layers)]).swapaxes(2, 3)
    return pages.reshape(layers, -1, *pages.shape[3:])
