#include "device.h"

#include <pthread.h>

#include <atomic>
#include <vector>

using namespace stand_in;

struct CUctx_st {
  int retained = 0;
};

namespace {

CUctx_st contexts[DEVICES];
thread_local std::vector<CUcontext> context_stack;
std::atomic<bool> started, forked;

bool exists(CUdevice device) { return device >= 0 && device < DEVICES; }

#define ERROR(code, meaning) {code, #code, meaning}
constexpr struct {
  CUresult code;
  const char *name, *meaning;
} ERRORS[] = {
    ERROR(CUDA_SUCCESS, "no error"),
    ERROR(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    ERROR(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    ERROR(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
    ERROR(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    ERROR(CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid"),
    ERROR(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
    ERROR(CUDA_ERROR_NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"),
    ERROR(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
    ERROR(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
    ERROR(CUDA_ERROR_NOT_READY, "device not ready"),
    ERROR(CUDA_ERROR_CONTEXT_IS_DESTROYED, "context is destroyed"),
    ERROR(CUDA_ERROR_LAUNCH_FAILED, "unspecified launch failure"),
};
#undef ERROR

}  // namespace

bool stand_in::initialized() { return started && !forked; }

int stand_in::current_device() {
  require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
  require(context_stack.back()->retained > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the current context was released");
  return context_stack.back() - contexts;
}

void stand_in::require_current(int device, const char *kind) {
  require(current_device() == device, CUDA_ERROR_INVALID_CONTEXT, "the ", kind, " is device ", device,
          "'s, but another device's context is current");
}

CUresult cuInit(unsigned flags) {
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  if (!started.exchange(true)) pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return initialized() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDriverGetVersion(int *version) {
  *version = 13000;
  return CUDA_SUCCESS;
}

// NVRTC crashes without this function. With this answer it uses no cache, and PyTorch's runtime sees no GPU.
CUresult cuGetExportTable(const void **table, const CUuuid *) {
  *table = nullptr;
  return CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult code, const char **name) {
  *name = nullptr;
  for (auto &error : ERRORS)
    if (error.code == code) *name = error.name;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char **meaning) {
  *meaning = nullptr;
  for (auto &error : ERRORS)
    if (error.code == code) *meaning = error.meaning;
  return *meaning ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count) {
  return driver_call(__func__, [&](Lock &) { *count = DEVICES; });
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  if (!exists(ordinal)) return CUDA_ERROR_INVALID_DEVICE;
  return driver_call(__func__, [&](Lock &) { *device = ordinal; });
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  if (!exists(device)) return CUDA_ERROR_INVALID_DEVICE;
  return driver_call(__func__, [&](Lock &) {
    require_value(length > 0, "the name has no room");
    snprintf(name, length, "Stand-in %d (no GPU)", device);
  });
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  if (!exists(device)) return CUDA_ERROR_INVALID_DEVICE;
  return driver_call(__func__, [&](Lock &) {
    // No NVRTC knows sm_91, so this is a card that is newer than the compiler.
    const std::map<CUdevice_attribute, int> known = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9}, {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 1},
        {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1},   {CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 1},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 4},     {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
    };
    require_value(known.contains(attribute), "the stand-in does not model attribute ", attribute);
    *value = known.at(attribute);
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  if (!exists(device)) return CUDA_ERROR_INVALID_DEVICE;
  return driver_call(__func__, [&](Lock &) {
    *context = &contexts[device];
    ++contexts[device].retained;
  });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  if (!exists(device)) return CUDA_ERROR_INVALID_DEVICE;
  return driver_call_despite_fault(__func__, [&](Lock &) {
    require(contexts[device].retained > 0, CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    --contexts[device].retained;
  });
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  return driver_call_despite_fault(__func__, [&](Lock &) {
    bool known = context >= contexts && context < contexts + DEVICES;
    require(known && context->retained > 0, CUDA_ERROR_INVALID_CONTEXT, "the context is unknown or was released");
    context_stack.push_back(context);
  });
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
  return driver_call_despite_fault(__func__, [&](Lock &) {
    require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
    if (context) *context = context_stack.back();
    context_stack.pop_back();
  });
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  return driver_call(__func__, [&](Lock &) {
    current_device();
    if (least) *least = LEAST_PRIORITY;
    if (greatest) *greatest = GREATEST_PRIORITY;
  });
}
