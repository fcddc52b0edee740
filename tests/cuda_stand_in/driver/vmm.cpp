// Virtual memory management, with the rules that cuda.h gives for it. A chunk is a memfd whose name
// says what it was made with. A reservation has a twin, in which the stand-in maps the chunks.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>

#include "state.h"

// A GPU's is 2 MiB. With this one small pools have many chunks, and no caller can assume it.
constexpr size_t GRANULARITY = 64 << 10;
constexpr int FD = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, FABRIC = CU_MEM_HANDLE_TYPE_FABRIC;

struct Chunk {
    CUcontext device;
    size_t bytes;
    int handle_types;
    int fd;
    bool imported;
    CUmemGenericAllocationHandle handle = 0;
    int references = 0;

    ~Chunk() { close(fd); }
};

struct Mapping {
    std::shared_ptr<Chunk> chunk;
    // By the device's ordinal.
    CUmemAccess_flags access[2] = {};
};

struct FabricHandle {
    pid_t pid;
    int fd;
    uint64_t inode;
};

// Those that have a reference.
static std::map<CUmemGenericAllocationHandle, std::shared_ptr<Chunk>> handles;
static std::map<CUdeviceptr, Mapping> mappings;

static CUmemGenericAllocationHandle retain(const std::shared_ptr<Chunk>& chunk) {
    static CUmemGenericAllocationHandle last;
    if (!chunk->handle) chunk->handle = ++last;
    chunk->references++;
    append("vmm", "handles 1");
    handles[chunk->handle] = chunk;
    return chunk->handle;
}

static auto mapping_at(CUdeviceptr address) {
    auto found = mappings.upper_bound(address);
    if (found == mappings.begin()) return mappings.end();
    --found;
    return address - found->first < found->second.chunk->bytes ? found : mappings.end();
}

// Whether the range is one or more whole mappings, end to end.
static bool is_whole_mappings(CUdeviceptr address, size_t bytes) {
    CUdeviceptr at = address;
    while (at < address + bytes && mappings.count(at)) at += mappings[at].chunk->bytes;
    return bytes && at == address + bytes;
}

static CUcontext device_of(const CUmemLocation& location) {
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? context_at(location.id) : nullptr;
}

static char* inaccessible(void* at, size_t bytes) {
    const int flags = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE | (at ? MAP_FIXED : 0);
    return (char*)mmap(at, bytes, PROT_NONE, flags, -1, 0);
}

bool find_chunk(CUdeviceptr address, Allocation* out) {
    const auto found = mapping_at(address);
    if (found == mappings.end()) return false;
    const Chunk& chunk = *found->second.chunk;
    *out = {Kind::Reserved, chunk.device, found->first, chunk.bytes, nullptr, -1, chunk.handle};
    return true;
}

const char* why_inaccessible(CUcontext context, CUdeviceptr address, size_t bytes) {
    for (CUdeviceptr at = address; at < address + bytes;) {
        const auto found = mapping_at(at);
        if (found == mappings.end()) return "a reserved address with no chunk mapped to it";
        if (found->second.access[ordinal_of(context)] != CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
            return "a mapping to which this GPU has not been given access";
        }
        at = found->first + found->second.chunk->bytes;
    }
    return nullptr;
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags) {
    ENTER();
    if (properties->type != CU_MEM_ALLOCATION_TYPE_PINNED || !device_of(properties->location)) {
        return violation(__func__, "properties that name no memory of a GPU");
    }
    *bytes = GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t alignment, CUdeviceptr,
                             unsigned long long flags) {
    ENTER();
    if (!bytes || bytes % getpagesize() || (alignment & (alignment - 1)) || flags) {
        return violation(__func__, "a size that is not whole pages, a wrong alignment, or flags");
    }
    if (bytes > size_t(1) << 40) return CUDA_ERROR_OUT_OF_MEMORY;
    alignment = std::max(alignment, GRANULARITY);
    char *range = inaccessible(nullptr, bytes + alignment), *twin = inaccessible(nullptr, bytes);
    if (range == MAP_FAILED || twin == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = (CUdeviceptr(range) + alignment - 1) / alignment * alignment;
    remember({Kind::Reserved, nullptr, *address, bytes, twin, -1, 0});
    append("vmm", "reservations 1");
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
    ENTER();
    Allocation* found = allocation_at(address);
    if (!found || found->kind != Kind::Reserved || !found->opened || found->base != address ||
        found->bytes != bytes) {
        return violation(__func__, "a range that is not exactly a reservation");
    }
    if (mappings.lower_bound(address) != mappings.lower_bound(address + bytes)) {
        return violation(__func__, "a reservation that still has mappings");
    }
    found->opened = 0;
    append("vmm", "reservations -1");
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
    ENTER();
    const CUcontext device = device_of(properties->location);
    const int types = properties->requestedHandleTypes;
    if (properties->type != CU_MEM_ALLOCATION_TYPE_PINNED || !device || flags) {
        return violation(__func__, "properties that name no memory of a GPU, or flags");
    }
    if (!bytes || bytes % GRANULARITY) return violation(__func__, "a size that is not whole granules");
    if (types & ~(FD | FABRIC)) return CUDA_ERROR_NOT_SUPPORTED;
    if (types & FABRIC && !getenv("STAND_IN_IMEX")) return CUDA_ERROR_NOT_PERMITTED;
    const auto name = "stand-in-chunk-" + std::to_string(device->physical) + "-" + std::to_string(types);
    const int fd = memfd_create(name.c_str(), MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = retain(std::shared_ptr<Chunk>(new Chunk{device, bytes, types, fd, false}));
    return CUDA_SUCCESS;
}

#define ENTER_WITH_CHUNK(handle)                                                     \
    ENTER();                                                                         \
    if (!handles.count(handle)) return violation(__func__, "a handle that has been released"); \
    const std::shared_ptr<Chunk> chunk = handles[handle]

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER_WITH_CHUNK(handle);
    append("vmm", "handles -1");
    if (--chunk->references) return CUDA_SUCCESS;
    handles.erase(handle);
    // A mapping costs its importer no descriptor.
    if (chunk->imported) close(chunk->fd), chunk->fd = -1;
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
    ENTER();
    // Callers use this one to learn whether memory is of this kind.
    const auto found = mapping_at(CUdeviceptr(address));
    if (found == mappings.end()) return CUDA_ERROR_INVALID_VALUE;
    *handle = retain(found->second.chunk);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties,
                                                CUmemGenericAllocationHandle handle) {
    ENTER_WITH_CHUNK(handle);
    *properties = {};
    properties->type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties->requestedHandleTypes = CUmemAllocationHandleType(chunk->handle_types);
    properties->location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal_of(chunk->device)};
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER_WITH_CHUNK(handle);
    if ((type != FD && type != FABRIC) || !(chunk->handle_types & type) || flags) {
        return violation(__func__, "a type of handle that the chunk was not made with, or flags");
    }
    if (type == FD) {
        return (*(int*)out = dup(chunk->fd)) < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
    }
    // It must work from another PID namespace, so it has the number that /proc knows.
    char self[16] = {};
    if (readlink("/proc/self", self, sizeof self - 1) < 0) abort();
    const FabricHandle fabric{atoi(self), chunk->fd, inode_of(chunk->fd)};
    memset(out, 0, sizeof(CUmemFabricHandle));
    memcpy(out, &fabric, sizeof fabric);
    return CUDA_SUCCESS;
}

static int open_fabric_handle(const void* given) {
    FabricHandle fabric;
    memcpy(&fabric, given, sizeof fabric);
    const auto path = "/proc/" + std::to_string(fabric.pid) + "/fd/" + std::to_string(fabric.fd);
    struct stat status;
    if (stat(path.c_str(), &status) || status.st_ino != fabric.inode) return -1;
    return open(path.c_str(), O_RDWR | O_CLOEXEC);
}

// What it is given comes from another process, so a wrong handle is an error and no violation.
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* given,
                                        CUmemAllocationHandleType type) {
    ENTER();
    if (type != FD && type != FABRIC) return violation(__func__, "a type of handle that Linux lacks");
    if (type == FABRIC && !getenv("STAND_IN_IMEX")) return CUDA_ERROR_NOT_PERMITTED;
    // The caller keeps its descriptor.
    const int fd = type == FD ? fcntl(intptr_t(given), F_DUPFD_CLOEXEC, 0) : open_fabric_handle(given);
    const std::shared_ptr<Chunk> chunk(new Chunk{nullptr, 0, 0, fd, true});
    char name[128] = {};
    int physical;
    if (readlink(("/proc/self/fd/" + std::to_string(fd)).c_str(), name, sizeof name - 1) < 0 ||
        sscanf(name, "/memfd:stand-in-chunk-%d-%d", &physical, &chunk->handle_types) != 2 ||
        !(chunk->handle_types & type)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    for (int ordinal = 0; context_at(ordinal); ordinal++) {
        if (context_at(ordinal)->physical == physical) chunk->device = context_at(ordinal);
    }
    if (!chunk->device) return CUDA_ERROR_INVALID_DEVICE;
    chunk->bytes = lseek(fd, 0, SEEK_END);
    *handle = retain(chunk);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER_WITH_CHUNK(handle);
    if (offset || flags) return violation(__func__, "an offset, or flags");
    if (!bytes || address % GRANULARITY || bytes % GRANULARITY) {
        return violation(__func__, "a range that is not whole granules");
    }
    const Allocation* found = allocation_at(address);
    if (!found || found->kind != Kind::Reserved || !found->opened ||
        bytes > found->bytes - (address - found->base)) {
        return violation(__func__, "a range that is not inside one reservation");
    }
    if (mapping_at(address) != mappings.end() ||
        mappings.lower_bound(address) != mappings.lower_bound(address + bytes)) {
        return violation(__func__, "a range that is already mapped");
    }
    // An importer has no way to ask for a chunk's size.
    if (bytes != chunk->bytes) return CUDA_ERROR_INVALID_VALUE;
    char* twin = found->data + (address - found->base);
    if (mmap(twin, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, chunk->fd, 0) != twin) abort();
    mappings[address] = {chunk};
    append("vmm", "mappings 1");
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* wanted, size_t count) {
    ENTER();
    if (!count || !is_whole_mappings(address, bytes)) {
        return violation(__func__, "no location, or a range that is not whole mappings");
    }
    for (size_t n = 0; n < count; n++) {
        const CUcontext device = device_of(wanted[n].location);
        if (!device) return violation(__func__, "a location that is no GPU");
        for (auto at = mappings.find(address); at != mappings.lower_bound(address + bytes); ++at) {
            if (at->second.chunk->device != device && getenv("STAND_IN_NO_PEERS")) {
                return CUDA_ERROR_INVALID_DEVICE;
            }
            at->second.access[ordinal_of(device)] = wanted[n].flags;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    ENTER();
    if (!is_whole_mappings(address, bytes)) {
        return violation(__func__, "a range that is not whole mappings");
    }
    const Allocation* found = allocation_at(address);
    if (found->queued_uses) return violation(__func__, "memory that queued work still uses");
    inaccessible(found->data + (address - found->base), bytes);
    for (auto at = mappings.find(address); at != mappings.end() && at->first < address + bytes;) {
        at = mappings.erase(at);
        append("vmm", "mappings -1");
    }
    return CUDA_SUCCESS;
}
