// Allocations, which are memfds, and CUDA IPC, which opens another process's through /proc.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "state.h"

// No padding, so that one allocation always has one handle.
struct Handle {
    pid_t pid;
    int fd;
    int64_t physical;
    uint64_t inode, bytes;
};

static std::map<CUdeviceptr, Allocation> allocations;
static size_t device_bytes;

Allocation& remember(const Allocation& made) { return allocations[made.base] = made; }

Allocation* allocation_at(CUdeviceptr address) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    Allocation& found = (--after)->second;
    return address - found.base < found.bytes ? &found : nullptr;
}

Allocation* reach(const char* call, CUcontext context, CUdeviceptr address, size_t bytes) {
    Allocation* found = allocation_at(address);
    const char* why = nullptr;
    if (!found) {
        why = "an address that is in no allocation";
    } else if (!found->opened) {
        why = "a use after close";
    } else if (bytes > found->bytes - (address - found->base)) {
        why = "a range that leaves its allocation";
    } else if (found->kind == Kind::Reserved) {
        why = why_inaccessible(context, address, bytes);
    } else if (found->context != context && !found->portable &&
               !(found->kind == Kind::Device && context->peers[ordinal_of(found->context)])) {
        why = "memory that this context cannot reach";
    }
    if (why) violation(call, why);
    return why ? nullptr : found;
}

// What queries see: an open allocation, or of a reservation the chunk. Valid until the next call.
static const Allocation* backing_of(CUdeviceptr address) {
    static Allocation chunk;
    const Allocation* found = allocation_at(address);
    if (!found || !found->opened) return nullptr;
    if (found->kind != Kind::Reserved) return found;
    return find_chunk(address, &chunk) ? &chunk : nullptr;
}

// For a rehearsal of the GPU suite, whose engines have no kernels to write with.
extern "C" char* stand_in_bytes(CUdeviceptr address) {
    std::lock_guard<std::mutex> lock(big_lock);
    const Allocation* found = allocation_at(address);
    return found->data + (address - found->base);
}

uint64_t inode_of(int fd) {
    struct stat status;
    return fstat(fd, &status) ? 0 : status.st_ino;
}

static Allocation& map(Kind kind, int fd, size_t bytes) {
    char* data = (char*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    void* base = data;
    const bool is_open = kind == Kind::Pinned || (kind == Kind::Device && getenv("STAND_IN_GPUDIRECT"));
    if (!is_open) base = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (data == MAP_FAILED || base == MAP_FAILED) abort();
    return remember({kind, current(), CUdeviceptr(base), bytes, data, fd, inode_of(fd)});
}

static Allocation& make(Kind kind, size_t bytes) {
    const int fd = memfd_create("stand-in-allocation", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, bytes)) abort();
    return map(kind, fd, bytes);
}

static CUresult unmap(const char* call, Kind kind, CUdeviceptr address, CUcontext context) {
    Allocation* found = reach(call, context, address, 1);
    if (!found) return CUDA_ERROR_INVALID_VALUE;
    if (found->base != address || found->kind != kind || found->context != context) {
        return violation(call, "the wrong address, kind of memory or context");
    }
    if (--found->opened) return CUDA_SUCCESS;
    if (found->queued_uses) violation(call, "memory that queued work still uses");
    // Its addresses stay taken, so that a later use is recognised.
    mmap(found->data, found->bytes, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0);
    close(found->fd);
    if (kind == Kind::Device) device_bytes -= found->bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    ENTER_IN_CONTEXT();
    const char* limit = getenv("STAND_IN_GPU_BYTES");
    if (!bytes) return CUDA_ERROR_INVALID_VALUE;
    if (limit && device_bytes + bytes > strtoull(limit, nullptr, 10)) return CUDA_ERROR_OUT_OF_MEMORY;
    device_bytes += bytes;
    Allocation& made = make(Kind::Device, bytes);
    // Fresh memory holds anything.
    memset(made.data, 0xee, std::min(bytes, size_t(1) << 20));
    *address = made.base;
    return CUDA_SUCCESS;
}

// Stands for every kind of memory that cannot be shared.
CUresult cuMemAllocManaged(CUdeviceptr* address, size_t bytes, unsigned) {
    ENTER_IN_CONTEXT();
    *address = make(Kind::Managed, bytes).base;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER();
    // UCX frees on threads that have no context, which the real driver allows.
    const Allocation* found = allocation_at(address);
    return unmap(__func__, Kind::Device, address, found && !current() ? found->context : current());
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned flags) {
    ENTER_IN_CONTEXT();
    Allocation& made = make(Kind::Pinned, bytes);
    made.portable = flags & CU_MEMHOSTALLOC_PORTABLE;
    *address = made.data;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
    ENTER_IN_CONTEXT();
    return unmap(__func__, Kind::Pinned, CUdeviceptr(address), current());
}

// UCX registers its own buffers, and only ever gives them to copies that take any host memory.
CUresult cuMemHostRegister(void*, size_t, unsigned) { return CUDA_SUCCESS; }
CUresult cuMemHostUnregister(void*) { return CUDA_SUCCESS; }

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr address) {
    ENTER_IN_CONTEXT();
    const Allocation* found = backing_of(address);
    if (!found) return CUDA_ERROR_NOT_FOUND;
    if (base) *base = found->base;
    if (bytes) *bytes = found->bytes;
    return CUDA_SUCCESS;
}

static CUresult describe(void* out, CUpointer_attribute attribute, const Allocation* found) {
    const bool known = found;
    switch (attribute) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            *(unsigned*)out = !known                        ? 0
                              : found->kind == Kind::Pinned ? CU_MEMORYTYPE_HOST
                                                            : CU_MEMORYTYPE_DEVICE;
            break;
        case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext*)out = known ? found->context : nullptr; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
            *(int*)out = known ? ordinal_of(found->context) : CU_DEVICE_INVALID;
            break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(int*)out = known && found->kind == Kind::Managed; break;
        case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
            *(int*)out = known && found->kind == Kind::Device;
            break;
        case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(uint64_t*)out = known ? found->inode : 0; break;
        case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: *(uint64_t*)out = 0; break;
        default: return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER();
    const Allocation* found = backing_of(address);
    return found ? describe(out, attribute, found) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** out,
                                CUdeviceptr address) {
    ENTER();
    for (unsigned n = 0; n < count; n++) {
        if (CUresult error = describe(out[n], attributes[n], backing_of(address))) return error;
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void*, CUpointer_attribute, CUdeviceptr) { return CUDA_SUCCESS; }

CUresult cuIpcGetMemHandle(CUipcMemHandle* out, CUdeviceptr address) {
    ENTER_IN_CONTEXT();
    const Allocation* found = allocation_at(address);
    if (!found || !found->opened || found->kind != Kind::Device) return CUDA_ERROR_INVALID_VALUE;
    if (found->context != current()) return violation(__func__, "another context's memory");
    const Handle handle{getpid(), found->fd, found->context->physical, found->inode, found->bytes};
    *out = {};
    memcpy(out, &handle, sizeof handle);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle given, unsigned flags) {
    ENTER_IN_CONTEXT();
    Handle handle;
    memcpy(&handle, &given, sizeof handle);
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return violation(__func__, "the wrong flags");
    if (handle.pid == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    if (handle.physical != current()->physical && getenv("STAND_IN_NO_PEERS")) {
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    }
    for (auto& [base, known] : allocations) {
        if (known.opened && known.inode == handle.inode && known.context == current()) {
            known.opened++;
            *address = base;
            return CUDA_SUCCESS;
        }
    }
    if (!access(control_file("stranger").c_str(), F_OK)) {
        *address = make(Kind::Imported, handle.bytes).base;
        return CUDA_SUCCESS;
    }
    const auto path = "/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.fd);
    struct stat status;
    if (stat(path.c_str(), &status) || status.st_ino != handle.inode) return CUDA_ERROR_INVALID_VALUE;
    const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (fd < 0) return CUDA_ERROR_INVALID_VALUE;
    *address = map(Kind::Imported, fd, handle.bytes).base;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER_IN_CONTEXT();
    return unmap(__func__, Kind::Imported, address, current());
}
