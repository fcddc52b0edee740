// Devices, contexts, and the link to the test.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "state.h"

std::mutex big_lock;

static bool initialised;
static CUresult sticky = CUDA_SUCCESS;
static CUctx_st contexts[2];
static int count;
static thread_local std::vector<CUcontext> stack;

CUcontext current() { return stack.empty() ? nullptr : stack.back(); }
int ordinal_of(CUcontext context) { return context - contexts; }
CUcontext context_at(int ordinal) { return ordinal >= 0 && ordinal < count ? &contexts[ordinal] : nullptr; }

std::string control_file(const char* name) {
    const char* folder = getenv("STAND_IN_DIR");
    return std::string(folder ? folder : "/nonexistent") + "/" + name;
}

void append(const char* file, const std::string& line) {
    if (FILE* out = fopen(control_file(file).c_str(), "a")) {
        fprintf(out, "%s\n", line.c_str());
        fclose(out);
    }
}

CUresult violation(const char* call, const std::string& what, CUresult code) {
    fprintf(stderr, "stand-in driver: %s: %s\n", call, what.c_str());
    append("violations", call + (": " + what));
    return code;
}

static CUresult injected(const char* call) {
    FILE* file = fopen(control_file("fail").c_str(), "r");
    if (!file) return CUDA_SUCCESS;
    char name[64];
    int code;
    const bool matches = fscanf(file, "%63s %d", name, &code) == 2 && !strcmp(name, call);
    fclose(file);
    if (!matches) return CUDA_SUCCESS;
    unlink(control_file("fail").c_str());
    if (code == CUDA_ERROR_ILLEGAL_ADDRESS || code == CUDA_ERROR_UNKNOWN) sticky = CUresult(code);
    return CUresult(code);
}

CUresult enter(const char* call, bool needs_context) {
    if (!initialised) return CUDA_ERROR_NOT_INITIALIZED;
    if (sticky) return sticky;
    if (needs_context && !(current() && current()->retained)) {
        return violation(call, "the thread has no live context", CUDA_ERROR_INVALID_CONTEXT);
    }
    return injected(call);
}

#define ENTER_ON(device) \
    ENTER();             \
    if (device < 0 || device >= count) return CUDA_ERROR_INVALID_DEVICE

CUresult cuInit(unsigned) {
    std::lock_guard<std::mutex> lock(big_lock);
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    for (const char* c = visible ? visible : "0,1"; !initialised && *c && count < 2; c++) {
        if (*c == '0' || *c == '1') contexts[count++].physical = *c - '0';
    }
    initialised = count > 0;
    return initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
    const char* chosen = getenv("STAND_IN_VERSION");
    *version = chosen ? atoi(chosen) : CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult code, const char** name) {
#define NAME(error) \
    case error: *name = #error; return CUDA_SUCCESS
    switch (code) {
        NAME(CUDA_ERROR_INVALID_VALUE);
        NAME(CUDA_ERROR_OUT_OF_MEMORY);
        NAME(CUDA_ERROR_NO_DEVICE);
        NAME(CUDA_ERROR_INVALID_CONTEXT);
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
        NAME(CUDA_ERROR_NOT_FOUND);
        NAME(CUDA_ERROR_NOT_PERMITTED);
        NAME(CUDA_ERROR_NOT_SUPPORTED);
        NAME(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
        default: *name = nullptr; return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuGetErrorString(CUresult code, const char** text) { return cuGetErrorName(code, text); }

CUresult cuGetProcAddress(const char*, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
    *function = nullptr;
    if (status) *status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* out) {
    ENTER();
    *out = count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    ENTER_ON(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
    ENTER_ON(device);
    // Bytes on both sides of 0x80, so that a signed one shows.
    for (int n = 0; n < 16; n++) uuid->bytes[n] = char(n * 16 + contexts[device].physical);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) { return cuDeviceGetUuid_v2(uuid, device); }

CUresult cuDeviceGetName(char* name, int bytes, CUdevice device) {
    ENTER_ON(device);
    snprintf(name, bytes, "stand-in");
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
    ENTER_ON(device);
    *bytes = size_t(80) << 30;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    ENTER_ON(device);
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: *value = 0xe0 + contexts[device].physical; break;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
        case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED: *value = !!getenv("STAND_IN_CLIQUE"); break;
        case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: *value = !!getenv("STAND_IN_DMABUF"); break;
        case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
            cuDriverGetVersion(value);
            if (*value < 12030) return CUDA_ERROR_INVALID_VALUE;
            *value = !!getenv("STAND_IN_MPS");
            break;
        default: *value = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    ENTER_ON(device);
    (*context = &contexts[device])->retained++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ENTER_ON(device);
    if (!contexts[device].retained) return violation(__func__, "the context is not retained");
    contexts[device].retained--;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
    ENTER_ON(device);
    *flags = 0;
    *active = contexts[device].retained > 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER();
    if (!stack.empty()) stack.pop_back();
    if (context) stack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER();
    stack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    ENTER_IN_CONTEXT();
    if (context) *context = current();
    stack.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    ENTER();
    *context = current();
    return CUDA_SUCCESS;
}

// Callers use this one to learn whether there is a context.
CUresult cuCtxGetDevice(CUdevice* device) {
    ENTER();
    if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
    *device = ordinal_of(current());
    return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned* flags) {
    ENTER_IN_CONTEXT();
    *flags = 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
    ENTER();
    if (!context && !current()) return CUDA_ERROR_INVALID_CONTEXT;
    *id = 1 + ordinal_of(context ? context : current());
    return CUDA_SUCCESS;
}

// NVML knows every GPU, whichever are visible. A handle is the last digit of the UUID.
extern "C" int nvmlDeviceGetHandleByUUID(const char* uuid, uintptr_t* handle) {
    if (strncmp(uuid, "GPU-", 4) || strlen(uuid) != 40) return 6;
    *handle = uuid[39];
    return 0;
}

extern "C" int nvmlDeviceGetP2PStatus(uintptr_t one, uintptr_t other, int capability, int* status) {
    const int nvlink = 2, capable = 0, not_supported = 5;
    if (one == other || capability != nvlink) return 2;
    *status = getenv("STAND_IN_NO_NVLINK") ? not_supported : capable;
    return 0;
}

struct FabricInfo {
    unsigned version;
    unsigned char cluster[16];
    int status;
    unsigned clique;
    unsigned char state;
    unsigned health;
};

// A GPU that is in no cluster is still registered, as on a single machine with NVSwitches.
extern "C" int nvmlDeviceGetGpuFabricInfoV(uintptr_t, FabricInfo* info) {
    const int version_mismatch = 25, completed = 3;
    if (info->version != (sizeof *info | 2 << 24)) return version_mismatch;
    const char* clique = getenv("STAND_IN_CLIQUE");
    *info = {info->version, {clique != nullptr}, 0, unsigned(clique ? atoi(clique) : 0), completed, 0};
    return 0;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER_IN_CONTEXT();
    if (flags || peer == current()) return violation(__func__, "flags, or the context itself");
    if (getenv("STAND_IN_NO_PEERS")) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    bool& enabled = current()->peers[ordinal_of(peer)];
    if (enabled) return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    enabled = true;
    return CUDA_SUCCESS;
}
