// The copy kernel's own source, compiled for the CPU.
#pragma once

struct Index {
    unsigned x;
};
static thread_local Index threadIdx, blockIdx;

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#include "../../../src/memory/cuda/copy.cu"

// Backwards, since a GPU promises no order.
extern "C" void run_kernel(const Tile* tiles, unsigned blocks, unsigned threads) {
    for (blockIdx.x = blocks; blockIdx.x--;) {
        for (threadIdx.x = threads; threadIdx.x--;) kvferry_copy(tiles);
    }
}
