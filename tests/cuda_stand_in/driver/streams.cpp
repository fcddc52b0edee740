// Streams, events, copies and the kernels. Nothing runs before somebody waits for it.
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#include "kernel.h"
#include "state.h"

struct Work {
    std::vector<Allocation*> uses;
    std::function<void()> run;
    // A kernel, or a batched copy of which an end is not the process's own.
    bool may_touch_a_pool = false;
};

struct CUstream_st {
    CUcontext context;
    std::deque<Work> queued = {};
    uint64_t finished = 0;
};

struct CUevent_st {
    CUcontext context;
    CUstream stream = nullptr;
    uint64_t position = 0;
    bool polled = false;
};

struct CUmod_st {
    CUcontext context;
    std::string ptx;
};

struct CUfunc_st {
    CUcontext context;
    bool is_checksum;
};

// For the calls that take no stream. A copy to a GPU may return before it has landed.
static CUstream_st default_streams[2];

static CUstream default_stream() {
    CUstream stream = &default_streams[ordinal_of(current())];
    stream->context = current();
    return stream;
}

#define ENTER_WITH(thing)                                                                    \
    ENTER_IN_CONTEXT();                                                                      \
    if (!thing || thing->context != current())                                               \
    return violation(__func__, "the " #thing " is not of the thread's context", CUDA_ERROR_INVALID_HANDLE)

static void enqueue(CUstream stream, Work work) {
    for (Allocation* used : work.uses) used->queued_uses++;
    stream->queued.push_back(std::move(work));
}

static uint64_t end_of(CUstream stream) { return stream->finished + stream->queued.size(); }

static void run_until(CUstream stream, uint64_t position) {
    for (; stream->finished < position; stream->finished++) {
        const Work work = std::move(stream->queued.front());
        stream->queued.pop_front();
        bool mapped = true;
        for (Allocation* used : work.uses) used->queued_uses--, mapped &= used->opened > 0;
        mapped ? work.run() : void(violation("stream work", "a use after close"));
    }
}

// Checks a range, and finds its bytes.
static char* use(const char* call, Work& work, CUcontext context, CUdeviceptr address, size_t bytes) {
    Allocation* found = reach(call, context, address, bytes);
    if (!found) return nullptr;
    work.uses.push_back(found);
    return found->data + (address - found->base);
}

// Either side may be host memory that the driver does not know, which it then copies at once.
static CUresult copy(const char* call, CUstream stream, CUdeviceptr to, CUdeviceptr from, size_t bytes) {
    Work work;
    char* target = allocation_at(to) ? use(call, work, current(), to, bytes) : (char*)to;
    char* source = allocation_at(from) ? use(call, work, current(), from, bytes) : (char*)from;
    if (!target || !source) return CUDA_ERROR_INVALID_VALUE;
    if (allocation_at(from)) {
        work.run = [=] { memmove(target, source, bytes); };
    } else {
        work.run = [=, staged = std::string(source, bytes)] { memcpy(target, staged.data(), bytes); };
    }
    enqueue(stream, std::move(work));
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
    ENTER_IN_CONTEXT();
    *stream = new CUstream_st{current()};
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER_WITH(stream);
    run_until(stream, end_of(stream));
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
    ENTER_IN_CONTEXT();
    run_until(default_stream(), end_of(default_stream()));
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
    ENTER_IN_CONTEXT();
    *event = new CUevent_st{current()};
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent) { return CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER_WITH(stream);
    if (event->context != current()) return violation(__func__, "another context's event");
    *event = {current(), stream, end_of(stream)};
    return CUDA_SUCCESS;
}

static bool exists(const char* file) { return !access(control_file(file).c_str(), F_OK); }

static void hold_while(const char* file, std::unique_lock<std::mutex>& lock) {
    if (!exists(file)) return;
    append("held", "");
    lock.unlock();
    while (exists(file)) usleep(2000);
    lock.lock();
}

CUresult cuEventSynchronize(CUevent event) {
    ENTER_WITH(event);
    const auto is_for_slots = [](const Work& work) { return !work.may_touch_a_pool; };
    if (event->stream && !event->stream->queued.empty() &&
        std::all_of(event->stream->queued.begin(), event->stream->queued.end(), is_for_slots)) {
        hold_while("hold-slots", lock);
    } else {
        hold_while("hold", lock);
        if (!exists("held")) hold_while("hold-one", lock);
    }
    if (event->stream) run_until(event->stream, event->position);
    return CUDA_SUCCESS;
}

// cuda.h lists no error of context for this one.
CUresult cuEventQuery(CUevent event) {
    ENTER();
    if (!event->stream || event->stream->finished >= event->position) return CUDA_SUCCESS;
    if (!event->polled) {
        event->polled = true;
        return CUDA_ERROR_NOT_READY;
    }
    run_until(event->stream, event->position);
    return CUDA_SUCCESS;
}

#define COPY_ASYNC(name, From)                                                   \
    CUresult name(CUdeviceptr to, From from, size_t bytes, CUstream stream) {    \
        ENTER_WITH(stream);                                                      \
        append("calls", __func__);                                               \
        return copy(__func__, stream, to, CUdeviceptr(from), bytes);             \
    }
COPY_ASYNC(cuMemcpyAsync, CUdeviceptr)
COPY_ASYNC(cuMemcpyDtoDAsync, CUdeviceptr)
COPY_ASYNC(cuMemcpyHtoDAsync, const void*)

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ENTER_WITH(stream);
    append("calls", __func__);
    if (!reach(__func__, current(), from, bytes)) return CUDA_ERROR_INVALID_VALUE;
    return copy(__func__, stream, CUdeviceptr(to), from, bytes);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
    ENTER_IN_CONTEXT();
    if (!reach(__func__, current(), to, bytes)) return CUDA_ERROR_INVALID_VALUE;
    return copy(__func__, default_stream(), to, CUdeviceptr(from), bytes);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
    ENTER_IN_CONTEXT();
    if (!reach(__func__, current(), from, bytes)) return CUDA_ERROR_INVALID_VALUE;
    const CUresult result = copy(__func__, default_stream(), CUdeviceptr(to), from, bytes);
    run_until(default_stream(), end_of(default_stream()));
    return result;
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t bytes) {
    ENTER_IN_CONTEXT();
    Work work;
    char* target = use(__func__, work, current(), to, bytes);
    if (!target) return CUDA_ERROR_INVALID_VALUE;
    work.run = [=] { memset(target, value, bytes); };
    enqueue(default_stream(), std::move(work));
    return CUDA_SUCCESS;
}

CUresult cuMemcpyBatchAsync(CUdeviceptr* targets, CUdeviceptr* sources, size_t* sizes, size_t count,
                            CUmemcpyAttributes* attributes, size_t* firsts, size_t attribute_count,
                            size_t* failed_at, CUstream stream) {
    ENTER_WITH(stream);
    append("calls", __func__);
    if (!count || attribute_count != 1 || firsts[0] || !failed_at ||
        attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM) {
        return violation(__func__, "an empty batch, or the wrong attributes");
    }
    if (count > 4096) return violation(__func__, "a batch within reach of the driver's crash");
    std::string line;
    for (size_t n = 0; n < count; n++) line += std::to_string(sizes[n]) + " ";
    append("batches", line);
    for (size_t n = count; n--;) {
        if (!reach(__func__, current(), targets[n], sizes[n]) ||
            !reach(__func__, current(), sources[n], sizes[n])) {
            *failed_at = n;
            return CUDA_ERROR_INVALID_VALUE;
        }
        copy(__func__, stream, targets[n], sources[n], sizes[n]);
        Work& work = stream->queued.back();
        for (const Allocation* used : work.uses) {
            work.may_touch_a_pool |= used->kind == Kind::Imported || used->kind == Kind::Reserved;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    ENTER_IN_CONTEXT();
    *module = new CUmod_st{current(), (const char*)image};
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    ENTER_WITH(module);
    if (module->ptx.find(std::string(".entry ") + name + "(") == std::string::npos) {
        return CUDA_ERROR_NOT_FOUND;
    }
    *function = new CUfunc_st{current(), !strcmp(name, "kvferry_checksum")};
    return CUDA_SUCCESS;
}

// A kernel holds its GPU while it waits for a bus. It may cross one only for a checksum's few bytes,
// whose buffers are smaller than any staging.
static bool is_too_far(CUcontext context, CUdeviceptr address) {
    const Allocation* found = allocation_at(address);
    Allocation chunk;
    if (!found) return false;
    if (found->kind == Kind::Pinned) return found->bytes >= 1 << 20;
    return (find_chunk(address, &chunk) ? chunk.context : found->context) != context;
}

// Checks each tile as the table stands when the kernel starts, and runs it.
static void run_tiles(CUcontext context, const char* table, unsigned count) {
    for (unsigned n = count; n--;) {
        Tile tile = ((const Tile*)table)[n];
        Work work;
        auto find = [&](u64 address, u64 stride) {
            const u64 bytes = (tile.count - 1) * stride + tile.bytes;
            return u64(use("the kernel", work, context, address, bytes));
        };
        if (is_too_far(context, tile.from) || is_too_far(context, tile.to)) {
            return void(violation("the kernel", "pages that are on the host or on another GPU"));
        }
        const Allocation* target = allocation_at(tile.to);
        if (target && target->kind == Kind::Pinned) append("downloads", std::to_string(tile.bytes * tile.count));
        if (tile.veto && !(tile.veto = u64(use("the kernel", work, context, tile.veto, sizeof(u32))))) return;
        if (!(tile.to = find(tile.to, tile.to_stride))) return;
        if (tile.from && !(tile.from = find(tile.from, tile.from_stride))) return;
        run_kernel(kvferry_copy, &tile, 1, THREADS);
    }
}

// The same for the checksum kernel, which leaves its results in the table.
static void run_extents(CUcontext context, Extent* extents, unsigned count) {
    for (unsigned n = count; n--;) {
        Extent extent = extents[n];
        Work work;
        extent.address = u64(use("the kernel", work, context, extent.address, extent.bytes));
        if (!extent.address) return;
        if (!unlink(control_file("damage").c_str())) *(char*)extent.address ^= 1;
        extent.crc = 0;
        run_kernel(kvferry_checksum, &extent, EXTENT_BLOCKS, EXTENT_THREADS);
        extents[n].crc ^= extent.crc;
        append("checksums", std::to_string(extent.bytes) + " " + std::to_string(extent.crc));
    }
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
    ENTER_WITH(stream);
    const std::string name = function->is_checksum ? "kvferry_checksum" : "kvferry_copy";
    if (CUresult error = enter(name.c_str(), true)) return error;
    hold_while("hold-launch", lock);
    append("calls", __func__);
    if (function->context != current()) return violation(__func__, "another context's kernel");
    const bool fits = function->is_checksum ? threads == EXTENT_THREADS && blocks % EXTENT_BLOCKS == 0
                                            : threads == THREADS;
    if (!blocks || !fits || grid_y * grid_z * block_y * block_z != 1 || shared_bytes || extra) {
        return violation(__func__, "a shape that the kernel was not written for");
    }
    Work work;
    work.may_touch_a_pool = true;
    const CUdeviceptr table = *(CUdeviceptr*)parameters[0];
    const unsigned count = function->is_checksum ? blocks / EXTENT_BLOCKS : blocks;
    const size_t entry_bytes = function->is_checksum ? sizeof(Extent) : sizeof(Tile);
    char* entries = use(__func__, work, current(), table, count * entry_bytes);
    if (!entries) return CUDA_ERROR_INVALID_VALUE;
    uint64_t bytes = 0;
    if (function->is_checksum) {
        if (work.uses[0]->kind == Kind::Pinned) return violation(__func__, "atomics on host memory");
        work.run = [=] { run_extents(stream->context, (Extent*)entries, count); };
    } else {
        for (unsigned n = 0; n < count; n++) {
            const Tile tile = ((const Tile*)entries)[n];
            bytes += tile.bytes * tile.count;
        }
        work.run = [=] { run_tiles(stream->context, entries, count); };
    }
    append("launches", name + " " + std::to_string(function->is_checksum ? count : bytes));
    enqueue(stream, std::move(work));
    return CUDA_SUCCESS;
}
