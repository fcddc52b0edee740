// A strict stand-in for libcuda, compiled against NVIDIA's cuda.h. It checks how the API is used,
// and proves nothing about hardware.
//
// - Stream work runs as late as it may: only once somebody waits for it.
// - Device addresses cannot be touched by the CPU, and are never used twice.
// - A wrong context, a range outside an allocation and a use after close are violations.
// - So is a VMM call that breaks a rule of granularity, handle types, access or release order.
// - So is a kernel that moves pages to or from the host or another GPU, and a huge batch of copies.
//
// The folder $STAND_IN_DIR is its link to a test:
//   violations  written: one line for each
//   calls       written: one line for each call that queues a copy
//   batches     written: the size of each copy, a line for each batch
//   launches    written: "kvferry_copy BYTES" or "kvferry_checksum EXTENTS" for each launch
//   checksums   written: "BYTES CRC" for each extent that the checksum kernel has read
//   downloads   written: the size of each tile that the copy kernel has written to the host
//   vmm         written: "WHAT CHANGE" as handles, mappings and reservations come and go
//   fail        read once: "FUNCTION CODE" makes that function's next call return that code.
//               A kernel's name stands for its launch.
//   damage      read once: the next extent that the checksum kernel reads first has a bit flipped
//   stranger    while it exists, an IPC handle opens fresh memory of the same size
//   hold        while it exists, a wait for an event creates `held` and its work does not run,
//               unless that is only DMA between slots
//   hold-slots  the same, for DMA between slots
//   hold-one    the same, for only the first stream that is waited for
//   hold-launch the same, for a launch
// $STAND_IN_GPU_BYTES limits a process's allocations, and $STAND_IN_NO_PEERS forbids peer access.
// $STAND_IN_VERSION is the driver's CUDA version, if not the header's.
// NVML reports NVLink between the GPUs, unless $STAND_IN_NO_NVLINK is set.
// Fabric handles need $STAND_IN_IMEX, which stands for an IMEX channel.
// $STAND_IN_CLIQUE puts the GPUs on multi-node NVLink, and $STAND_IN_MPS under MPS.
// $STAND_IN_GPUDIRECT lets the CPU, and so soft-RoCE, reach a process's own device memory.
// $STAND_IN_DMABUF claims support for dma-buf, whose export then fails.
// There are two GPUs, which $CUDA_VISIBLE_DEVICES selects by number.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <mutex>
#include <string>

struct CUctx_st {
    int physical = 0;
    int retained = 0;
    bool peers[2] = {};
};

enum class Kind { Device, Managed, Imported, Pinned, Reserved };

struct Allocation {
    Kind kind;
    CUcontext context;
    CUdeviceptr base;
    size_t bytes;
    // Where the stand-in itself finds the bytes.
    char* data;
    int fd;
    uint64_t inode;
    bool portable = false;
    int opened = 1;
    int queued_uses = 0;
};

// Held by every call.
extern std::mutex big_lock;

CUcontext current();
int ordinal_of(CUcontext);
// Null if there is no such device.
CUcontext context_at(int ordinal);
uint64_t inode_of(int fd);
std::string control_file(const char* name);
void append(const char* file, const std::string& line);
CUresult violation(const char* call, const std::string& what, CUresult = CUDA_ERROR_INVALID_VALUE);
// The error that the call must return at once, if any.
CUresult enter(const char* call, bool needs_context);

Allocation& remember(const Allocation&);
// The allocation that holds an address, even a closed one.
Allocation* allocation_at(CUdeviceptr);
// The allocation that holds a whole range which `context` may use. Otherwise a violation, and null.
Allocation* reach(const char* call, CUcontext context, CUdeviceptr, size_t bytes);
// Describes the VMM chunk that is mapped to an address, if there is one.
bool find_chunk(CUdeviceptr, Allocation* out);
// What keeps `context` from a range of a reservation, or null.
const char* why_inaccessible(CUcontext context, CUdeviceptr, size_t bytes);

#define ENTER_IF(needs_context)                 \
    std::unique_lock<std::mutex> lock(big_lock); \
    if (CUresult error = enter(__func__, needs_context)) return error
#define ENTER() ENTER_IF(false)
#define ENTER_IN_CONTEXT() ENTER_IF(true)
